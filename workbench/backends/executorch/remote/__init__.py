"""Running the user's `executor_runner`, here or on another machine. Needs only torch and the standard library."""
