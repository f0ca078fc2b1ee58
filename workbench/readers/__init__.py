"""Users' files as values: tensors, images, logs, tables and recordings."""
