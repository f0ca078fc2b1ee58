"""The process that runs a model. It needs only torch, the engine and the standard library."""
