"""A recipe is the few lines that load a model on an engine. Reproducers and workarounds are made of them."""
