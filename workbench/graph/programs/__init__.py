"""A model as lines of Python: captured with its control flow, or printed from a graph."""
