"""Weights of MLPs and CNNs, between torch modules and Flax NNX networks.

Layers of each kind (dense, convolution, layer norm) are paired in order: in torch, the order of
registration; in JAX, that of the pytree, which for `jrl.networks` is the order of use.

torch's images are `[C, H, W]` and JAX's `[H, W, C]`. So the two flatten a convolution's output in
different orders, and the inputs of the dense layer after it are reordered to match.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn

from bridge._unpack import join
from bridge.conversion import to_jax, to_torch
from jrl.batch import key_name
from jrl.networks import MLP, Ensemble, NatureCNN

__all__ = ["weights_to_jax", "weights_to_torch"]

Net = TypeVar("Net")

_KINDS: dict[str, tuple[Any, Any]] = {
    "dense layers": (nn.Linear, nnx.Linear),
    "convolutions": (nn.Conv1d | nn.Conv2d | nn.Conv3d, nnx.Conv),
    "layer norms": (nn.LayerNorm, nnx.LayerNorm),
    "other parameters": (nn.Parameter, nnx.Variable),
}
_ACTIVATIONS = {
    "relu": nn.ReLU(),
    "tanh": nn.Tanh(),
    "elu": nn.ELU(),
    "gelu": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "leaky_relu": nn.LeakyReLU(),
    "mish": nn.Mish(),
}


def weights_to_jax(module: nn.Module | Sequence[nn.Module], *, like: Net) -> Net:
    """Return a copy of the network `like` that holds the weights of `module`.

    Args:
        module: A torch module of the same architecture, or for an `Ensemble` one per member.
        like: A network of `jrl.networks`, or any NNX module made of such layers.

    Raises:
        ValueError: A weight has no partner, or two layers differ in shape or settings.

    Examples:
        >>> module = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> net = weights_to_jax(module, like=MLP(3, 2, hidden=(8,), rngs=nnx.Rngs(0)))
        >>> torch.allclose(to_torch(net(jax.numpy.ones(3))), module(torch.ones(3)), atol=1e-3)
        True
    """
    if isinstance(like, Ensemble):
        members = [weights_to_jax(m, like=net) for m, net in _members(module, like)]
        return Ensemble(members)  # type: ignore[return-value]
    net = jax.tree.map(lambda leaf: leaf, like)
    for pair in _pairs(module, net):
        pair.variable[...] = to_jax(pair.in_jax_layout()).astype(pair.variable.dtype)
    return net


def weights_to_torch(net: Any, *, into: nn.Module | Sequence[nn.Module]) -> None:
    """Write the weights of `net` into the torch module `into`, in place, or into none of it.

    The arguments and errors are those of `weights_to_jax`.
    """
    members = _members(into, net) if isinstance(net, Ensemble) else [(into, net)]
    pairs = [pair for module, member in members for pair in _pairs(module, member)]
    with torch.no_grad():
        for pair in pairs:
            pair.write_to_torch()


@dataclasses.dataclass(frozen=True)
class _Pair:
    """One weight on both sides. Its first axis in JAX lists `channels` fastest, if it is given."""

    parameter: torch.Tensor
    variable: Any
    channels: int = 1

    def in_jax_layout(self) -> torch.Tensor:
        return self._view().flatten(0, 1)

    def write_to_torch(self) -> None:
        view = self._view()
        view.copy_(to_torch(self.variable[...]).reshape(view.shape))

    def _view(self) -> torch.Tensor:
        weight = self.parameter.detach()
        if weight.ndim > 1:  # [out, in, *window] -> [*window, in, out]
            weight = weight.permute(*range(2, weight.ndim), 1, 0)
        return weight.unflatten(0, (self.channels, -1)).transpose(0, 1)


def _members(modules: Any, ensemble: Ensemble) -> list[tuple[nn.Module, Any]]:
    count = len(jax.tree.leaves(ensemble)[0])
    if not isinstance(modules, list | tuple | nn.ModuleList) or len(modules) != count:
        raise ValueError(f"an Ensemble of {count} needs a list of {count} torch modules")
    return [
        (module, jax.tree.map(lambda leaf, i=i: leaf[i], ensemble.members))
        for i, module in enumerate(modules)
    ]


def _pairs(module: Any, net: Any) -> list[_Pair]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module; got a {type(module).__name__}")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise ValueError("the torch module has lazy layers without weights yet: call it once first")
    theirs, ours = list(_torch_layers(module, "")), _jax_layers(net)
    partners: dict[str, tuple[str, Any]] = {}
    for kind, (torch_type, jax_type) in _KINDS.items():
        left = [name for name, layer in theirs if isinstance(layer, torch_type)]
        right = [item for item in ours if isinstance(item[1], jax_type)]
        # Other parameters have no known order. One, such as a policy's log scale, needs none.
        if len(left) != len(right) or (torch_type is nn.Parameter and len(left) > 1):
            raise ValueError(
                f"cannot pair the {kind}: {left} in torch, {[name for name, _ in right]} in JAX"
            )
        partners.update(zip(left, right, strict=True))
    pairs, channels = [], 1
    for name, layer in theirs:
        jax_name, partner = partners[name]
        pairs += _weights(layer, partner, channels, f"'{name}' in torch and '{jax_name}' in JAX")
        if isinstance(partner, nnx.Conv | nnx.Linear):
            channels = partner.out_features if isinstance(partner, nnx.Conv) else 1
    _compare_activations(module, net)
    return pairs


def _torch_layers(module: nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    if any(isinstance(module, torch_type) for torch_type, _ in _KINDS.values()):
        yield name, module
        return
    for key, parameter in module.named_parameters(recurse=False):
        yield join(name, key), parameter
    for key, child in module.named_children():
        yield from _torch_layers(child, join(name, key))


def _jax_layers(net: Any) -> list[tuple[str, Any]]:
    types = tuple(jax_type for _, jax_type in _KINDS.values())
    found = jax.tree.leaves_with_path(net, is_leaf=lambda node: isinstance(node, types))
    return [(key_name(path), layer) for path, layer in found]


def _weights(layer: Any, partner: Any, channels: int, names: str) -> list[_Pair]:
    """The pairs of two layers. `channels` is that of a convolution just before them, or 1."""
    if isinstance(partner, nnx.Linear):
        parts = [(layer.weight, partner.kernel, channels), (layer.bias, partner.bias, 1)]
    elif isinstance(partner, nnx.Conv):
        _require_equal(*_geometries(layer, partner), "strides, dilations and paddings", names)
        parts = [(layer.weight, partner.kernel, 1), (layer.bias, partner.bias, 1)]
    elif isinstance(partner, nnx.LayerNorm):
        _require_equal(layer.eps, partner.epsilon, "epsilons", names)
        parts = [(layer.weight, partner.scale, channels), (layer.bias, partner.bias, channels)]
    else:
        parts = [(layer.view(-1), partner, 1)]
    pairs = []
    for parameter, variable, group in parts:
        theirs = None if parameter is None else _Pair(parameter, None).in_jax_layout().shape
        ours = None if variable is None else variable.shape
        _require_equal(theirs and tuple(theirs), ours, "weights, in JAX's layout,", names)
        if ours is not None:
            _require_equal(ours[0] % group, 0, "inputs left over from the convolution", names)
            pairs.append(_Pair(parameter, variable, group))
    return pairs


def _geometries(layer: Any, partner: nnx.Conv) -> tuple[Any, Any]:
    def per_axis(value: Any) -> tuple[Any, ...]:
        return tuple(value) if np.ndim(value) else (value,) * len(layer.kernel_size)

    def padding(value: Any) -> Any:
        value = {"valid": 0, "same": "same"}.get(str(value).lower(), value)
        if value == "same" and set(layer.stride) == {1}:
            reach = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
            return [(n // 2, n - n // 2) for n in reach]
        return [tuple(p) if np.ndim(p) else (p, p) for p in per_axis(value)]

    theirs = padding(layer.padding) if layer.padding_mode == "zeros" else layer.padding_mode
    strides, dilation = per_axis(partner.strides or 1), per_axis(partner.kernel_dilation or 1)
    return (layer.stride, layer.dilation, theirs), (strides, dilation, padding(partner.padding))


def _require_equal(theirs: Any, ours: Any, what: str, names: str) -> None:
    if theirs != ours:
        raise ValueError(f"{names} differ: their {what} are {theirs} and {ours}")


def _compare_activations(module: nn.Module, net: Any) -> None:
    """Only warn: an activation that the module calls as a function cannot be seen."""
    known = tuple(map(type, _ACTIVATIONS.values()))
    theirs = {repr(m).replace("inplace=True", "") for m in module.modules() if isinstance(m, known)}
    theirs = {text.replace(", )", ")") for text in theirs}
    for block in jax.tree.leaves(net, is_leaf=lambda node: isinstance(node, MLP | NatureCNN)):
        if isinstance(block, NatureCNN):
            name = "relu"
        elif isinstance(block, MLP) and (len(block.layers) > 1 or block.activate_final):
            name = block.activation
        else:
            continue
        if theirs and repr(_ACTIVATIONS[name]) not in theirs:
            warnings.warn(
                f"outputs will differ: the JAX network uses {name}, which is torch's "
                f"{_ACTIVATIONS[name]}, but the torch module has {', '.join(sorted(theirs))}",
                stacklevel=4,
            )
