"""What the probes share: searches, cutting a fault out of its model, and writing it as a script."""
