"""Choosing the precision of a whole network."""

from typing import Any

import jax
from flax import nnx

from jrl.networks._convolution import layer_convolution, mixed_layer_convolution
from jrl.networks._layers import Tree, copy
from jrl.networks._precision import ComputeDtype, is_mixed, mixed_dot
from jrl.networks._roles import Networks

_CONVOLUTIONS = (jax.lax.conv_general_dilated, layer_convolution, mixed_layer_convolution)


def with_compute_dtype(net: Tree, compute_dtype: ComputeDtype) -> Tree:
    """A copy of any network, whose `nnx.Linear` and `nnx.Conv` layers multiply in this dtype.

    With `"bfloat16"`, their inputs and weights are rounded for each product, in the gradient too.
    The weights, the results and all other layers stay float32. Forward-mode differentiation
    (`jax.jvp`) is then not available. A CPU's convolutions stay float32, which is faster there.

    Examples:
        >>> net = with_compute_dtype(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), "bfloat16")
        >>> net.kernel.dtype, net(jax.numpy.ones(3)).dtype
        (dtype('float32'), dtype('float32'))
    """
    net = copy(net)
    roles = vars(net) if isinstance(net, Networks) else {"the network": net}
    for name, role in roles.items():
        layers = set_compute_dtype(role, compute_dtype)
        computes = role is net or (callable(role) and jax.tree.leaves(role))
        if is_mixed(compute_dtype) and not layers and computes:
            raise ValueError(
                f"'compute_dtype' is {compute_dtype!r}, but {name} has no nnx.Linear or nnx.Conv "
                "layer that it could apply to"
            )
    return net


def set_compute_dtype(net: Any, compute_dtype: ComputeDtype) -> int:
    """Change the layers in place, and count them. One with a product of its own keeps it."""
    mixed, count = is_mixed(compute_dtype), 0
    for layer in jax.tree.leaves(net, lambda node: isinstance(node, nnx.Linear | nnx.Conv)):
        if isinstance(layer, nnx.Linear) and layer.dot_general in (jax.lax.dot_general, mixed_dot):
            layer.dot_general = mixed_dot if mixed else jax.lax.dot_general
            count += 1
        elif isinstance(layer, nnx.Conv) and layer.conv_general_dilated in _CONVOLUTIONS:
            layer.conv_general_dilated = mixed_layer_convolution if mixed else layer_convolution
            count += 1
    return count
