"""Packs a user's model, and all that it needs, for workers."""
