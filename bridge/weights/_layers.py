"""The layers of a torch module and of an NNX network, and their weights in one layout.

torch's images are `[C, H, W]` and JAX's `[H, W, C]`. So the two flatten a convolution's output in
different orders, and the inputs of the layer after it are reordered to match.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx
from torch import Tensor, nn

from bridge.data._unpack import join
from jrl import networks
from jrl.batch import key_name

CONVOLUTION, DENSE, NORM, CELL, OTHER = "convolution", "dense", "layer norm", "cell", "parameter"
_CELL_WEIGHTS = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")


class Layer(NamedTuple):
    """A layer or a lone parameter.

    Attributes:
        weights: Tensors or variables, in the same order on both sides. A missing bias is None.
        shapes: Theirs, in JAX's layout.
    """

    name: str
    kind: str
    weights: tuple[Any, ...]
    shapes: tuple[tuple[int, ...] | None, ...]


def torch_layers(module: Any, name: str = "") -> Iterator[Layer]:
    """In the order of their registration."""

    def layer(name: str, kind: str, *weights: Any) -> Layer:
        views = (x if x is None else in_jax_layout(x, kind).flatten(0, 1) for x in weights)
        return Layer(name, kind, weights, _shapes(views))

    if isinstance(module, nn.RNNBase):
        if module.bidirectional or module.proj_size:
            raise ValueError(
                f"'{name or type(module).__name__}' is bidirectional or has a projection, "
                "which jrl's cells do not"
            )
        for i in range(module.num_layers):
            weights = (getattr(module, f"{x}_l{i}", None) for x in _CELL_WEIGHTS)
            yield layer(join(name, str(i)), CELL, *weights)
    elif isinstance(module, nn.RNNCellBase):
        yield layer(join(name, "0"), CELL, *(getattr(module, x) for x in _CELL_WEIGHTS))
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        yield layer(name, CONVOLUTION, module.weight, module.bias)
    elif isinstance(module, nn.Linear):
        yield layer(name, DENSE, module.weight, module.bias)
    elif isinstance(module, nn.LayerNorm):
        yield layer(name, NORM, module.weight, module.bias)
    else:
        for key, parameter in module.named_parameters(recurse=False):
            yield layer(join(name, key), OTHER, parameter)
        for key, child in module.named_children():
            yield from torch_layers(child, join(name, key))


def jax_layers(node: Any, name: str = "") -> Iterator[Layer]:
    def layer(kind: str, *weights: Any) -> Layer:
        return Layer(name, kind, weights, _shapes(weights))

    if isinstance(node, networks.GRUCell | networks.LSTMCell):
        yield layer(CELL, node.input.kernel, node.input.bias, node.hidden.kernel, node.hidden.bias)
    elif isinstance(node, nnx.Conv | nnx.Linear):
        yield layer(CONVOLUTION if isinstance(node, nnx.Conv) else DENSE, node.kernel, node.bias)
    elif isinstance(node, nnx.LayerNorm):
        yield layer(NORM, node.scale, node.bias)
    elif isinstance(node, nnx.Param):
        yield layer(OTHER, node)
    else:
        for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            if child is not node:
                yield from jax_layers(child, join(name, key_name(path)))


def views(layers: list[Layer]) -> Iterator[list[Tensor | None]]:
    """Each torch layer's weights, as views whose values come in the order of JAX's."""
    channels, width = 1, None  # Those of the last convolution, and of its flattened output.
    for _, kind, weights, shapes in layers:
        if kind == CONVOLUTION:
            channels, width = len(weights[0]), None
        elif kind != OTHER and shapes[0]:
            width = width or shapes[0][0]
            channels = channels if shapes[0][0] == width and width % channels == 0 else 1
        reordered = {NORM: 2, DENSE: 1, CELL: 1}.get(kind, 0)
        yield [
            x if x is None else in_jax_layout(x, kind, channels if place < reordered else 1)
            for place, x in enumerate(weights)
        ]
        if kind in (DENSE, CELL) and len(weights[0]) == width:
            channels = 1  # The next layer of this width reads this one.


def in_jax_layout(weight: Tensor, kind: str, channels: int = 1) -> Tensor:
    """A view. Its first two axes are JAX's first, in which `channels` come fastest."""
    weight = weight.detach()
    if kind == OTHER:
        weight = weight.view(-1)
    elif weight.ndim > 1:  # [out, in, *window] -> [*window, in, out]
        weight = weight.permute(*range(2, weight.ndim), 1, 0)
    return weight.unflatten(0, (channels, -1)).transpose(0, 1)


def _shapes(weights: Any) -> tuple[tuple[int, ...] | None, ...]:
    return tuple(x if x is None else tuple(x.shape) for x in weights)
