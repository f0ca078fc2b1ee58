"""Tensor files from anyone: reading one runs no code, and its size is checked before its data is read."""
