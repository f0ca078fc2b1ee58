"""The notebook panel."""
