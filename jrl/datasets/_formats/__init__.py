"""The readers: each turns one format into `Steps`, which `assemble` makes a dataset of."""
