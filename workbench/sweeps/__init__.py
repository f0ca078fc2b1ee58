"""Many investigations over a grid of parameters."""
