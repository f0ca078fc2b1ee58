"""Chooses the next probe from what is known so far."""
