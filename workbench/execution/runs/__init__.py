"""Repeated runs of a case, and the rows that record them."""
