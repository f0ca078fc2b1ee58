"""Searches for the operators at fault."""
