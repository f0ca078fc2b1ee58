"""Experiments, one a file. Each returns records and neither prints nor plots."""
