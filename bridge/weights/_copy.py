"""Weights of MLPs, CNNs, GRUs and LSTMs, between torch modules and Flax NNX networks.

`_pairing` finds each layer's partner, and `_heads` compares what the two do with their outputs.

torch's images are `[C, H, W]` and JAX's `[H, W, C]`. So the two flatten a convolution's output in
different orders, and the inputs of the dense layer after it are reordered to match.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn

from bridge.data._conversion import to_jax, to_torch
from bridge.weights import _by_name
from bridge.weights._branches import refuse_joined_branches
from bridge.weights._heads import compare_activations, compare_distributions
from bridge.weights._pairing import pair_layers
from bridge.weights._recurrent import TorchCell
from jrl._common.fixed import as_leaves
from jrl.networks import Ensemble

__all__ = ["weights_to_jax", "weights_to_torch"]

Net = TypeVar("Net")


def weights_to_jax(
    module: nn.Module | Sequence[nn.Module], *, like: Net, names: Mapping[str, str] | None = None
) -> Net:
    """Return a copy of the network `like` that holds the weights of `module`.

    Layers are paired by name. Those whose names differ are paired by their order, where both sides
    have one, and else by their shapes.

    Args:
        module: A torch module of the same architecture, or for an `Ensemble` one per member.
        like: A network of `jrl.networks`, any NNX module made of such layers, or what
            `from_module` made, whose weights have torch's names.
        names: The JAX name of a torch layer, such as `{"fc_mean": "mu"}`, where they differ.

    Raises:
        ValueError: A weight has no partner or could have several, two layers differ in shape or
            settings, or two actors differ in their distribution.

    Examples:
        >>> import jrl
        >>> module = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> like = jrl.networks.MLP(3, 2, hidden=(8,), rngs=nnx.Rngs(0))
        >>> net = weights_to_jax(module, like=like)
        >>> torch.allclose(to_torch(net(jax.numpy.ones(3))), module(torch.ones(3)), atol=1e-3)
        True
    """
    if isinstance(like, Ensemble):
        members = [weights_to_jax(m, like=net, names=names) for m, net in _members(module, like)]
        return Ensemble(members)  # type: ignore[return-value]
    net = jax.tree.map(lambda leaf: leaf, like)
    if _by_name.is_converted(net, names):
        _by_name.read(net, module)
        return net
    for pair in _pairs(module, net, names or {}):
        pair.variable[...] = to_jax(pair.in_jax_layout()).astype(pair.variable.dtype)
    return net


def weights_to_torch(
    net: Any,
    *,
    into: nn.Module | Sequence[nn.Module],
    names: Mapping[str, str] | None = None,
    targets: Any = None,
) -> None:
    """Write the weights of `net` into the torch module `into`, in place, or into none of it.

    What `from_module` or `from_loss` made is written by name, into the module or the loss that it
    came from, or into one of the same architecture. A buffer that torch has changed since the
    conversion keeps its value. Other networks are paired as by `weights_to_jax`, with its `names`
    and its errors.

    Args:
        targets: Where `into` is a loss, its target networks, to write them too.
    """
    if hasattr(into, "convert_to_functional") and _by_name.is_converted(net, names):
        from bridge.losses._from_loss import write_back  # Needs TorchRL, as `into` shows.

        write_back(net, targets, into)
        return
    if targets is not None:
        raise ValueError("'targets' is for a TorchRL loss, and the networks that from_loss gave")
    members: list[tuple[Any, Any]]
    members = _members(into, net) if isinstance(net, Ensemble) else [(into, net)]
    if _by_name.is_converted(net, names):
        weights = [x for module, member in members for x in _by_name.weights(member, module)]
        _by_name.write(weights, [module for module, _ in members])
        return
    pairs = [pair for module, member in members for pair in _pairs(module, member, names or {})]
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
    ensemble = as_leaves(ensemble)
    count = len(jax.tree.leaves(ensemble)[0])
    if not isinstance(modules, list | tuple | nn.ModuleList) or len(modules) != count:
        raise ValueError(f"an Ensemble of {count} needs a list of {count} torch modules")
    return [
        (module, jax.tree.map(lambda leaf, i=i: leaf[i], ensemble.members))
        for i, module in enumerate(modules)
    ]


def _pairs(module: Any, net: Any, names: Mapping[str, str]) -> list[_Pair]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module; got a {type(module).__name__}")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise ValueError("the torch module has lazy layers without weights yet: call it once first")
    compare_distributions(module, net)
    layers, pairs = pair_layers(module, net, names), []
    refuse_joined_branches(module, layers)
    # The dense layer after a convolution reads its output, as do those beside that one.
    channels, flattened = 1, None
    for theirs, ours in layers:
        layer, partner = theirs.layer, ours.layer
        if isinstance(partner, nnx.Linear) and flattened not in (None, partner.in_features):
            channels = 1
        group = channels if flattened is None or isinstance(partner, nnx.Linear) else 1
        both = f"'{theirs.name}' in torch and '{ours.name}' in JAX"
        pairs += _weights(layer, partner, group, both)
        if isinstance(partner, nnx.Conv):
            channels, flattened = partner.out_features, None
        elif isinstance(partner, nnx.Linear):
            flattened = partner.in_features
            channels = 1 if partner.out_features == flattened else channels
        elif isinstance(layer, TorchCell):
            channels = 1
    compare_activations(module, net)
    return pairs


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
    elif isinstance(layer, TorchCell):
        parts = layer.parts(partner, channels, names)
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
