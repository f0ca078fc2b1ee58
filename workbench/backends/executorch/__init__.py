"""ExecuTorch and its delegates."""
