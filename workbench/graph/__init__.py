"""A model as a list of operator calls: trace, evaluate, cut, tap and print it."""
