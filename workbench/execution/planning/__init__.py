"""Makes a plan. This is where it is asked what kind of case there is, so that later layers need not."""
