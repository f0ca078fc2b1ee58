"""Reads what an app recorded earlier: its outputs, or only their statistics. Nothing here judges them."""
