"""Watches a model as it runs, and records what it calls."""
