"""Judges one operator on the inputs that it really got."""
