"""Where a model runs: one small protocol, one file an engine."""
