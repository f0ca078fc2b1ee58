"""One public probe a file, under its public name. `registry` lists them, and `tools` holds what they share."""
