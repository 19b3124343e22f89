"""One file per algorithm, each written with public names alone."""
