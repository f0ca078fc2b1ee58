"""Which layers of a quantized model cost its accuracy, and why."""
