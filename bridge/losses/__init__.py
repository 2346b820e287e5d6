"""A TorchRL loss as JAX networks and one of jrl's losses, checked against the original."""
