"""A case on a backend: packing the model, worker sessions, the cache, the reference and repeated runs."""
