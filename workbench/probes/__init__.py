"""One public probe a file, under its public name. `registry` lists them, and the packages hold what they share."""
