"""The reports of a sweep."""
