"""Copying weights between torch modules and JAX networks."""
