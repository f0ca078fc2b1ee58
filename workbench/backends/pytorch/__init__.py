"""PyTorch's own ways to run a model: eagerly on a device, exported, or compiled."""
