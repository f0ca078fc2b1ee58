"""What every probe builds on: the fault that it is given, and experiments with a control."""
