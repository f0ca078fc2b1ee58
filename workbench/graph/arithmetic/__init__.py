"""Our own arithmetic: a graph computed exactly, and on an ideal engine."""
