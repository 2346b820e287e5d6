"""One short script for each use of jrl."""
