"""torch modules as pure JAX, and policies as torch modules."""
