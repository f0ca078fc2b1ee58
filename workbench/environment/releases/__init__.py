"""Python environments that hold one published release of an engine: finding, resolving, building and keeping them."""
