"""Finds the rule that says where a fault shows, from few points. Pure: the caller runs the points."""

from workbench.rules.search import Outcome, Tried, find_rule

__all__ = ["Outcome", "Tried", "find_rule"]
