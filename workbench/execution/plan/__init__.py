"""What is run: the calls of a case on one backend, their order, and the form in which each reaches the engine."""
