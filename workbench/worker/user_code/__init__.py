"""The user's own code in a worker: found, printed, kept as they hold it, and called."""
