"""Runs the user's own file or export in place of ours."""
