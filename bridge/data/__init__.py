"""TensorDicts, buffers and loaders, to JAX and back. Loader workers import this: no JAX here."""
