"""Finds the rule that says where a fault shows, from few points. Pure: the caller runs the points."""
