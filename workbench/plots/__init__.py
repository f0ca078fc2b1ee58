"""Matplotlib figures of saved results."""
