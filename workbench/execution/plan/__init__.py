"""What is run, as frozen values: the calls of a case on one backend, their order, and the form of each."""
