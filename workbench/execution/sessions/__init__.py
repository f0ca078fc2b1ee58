"""A backend's processes, and the calls that are made in them."""
