"""Shrinks a fault, and writes and checks its reproducer."""
