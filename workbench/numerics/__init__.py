"""Pure functions on tensors: statistics, comparison, error patterns."""
