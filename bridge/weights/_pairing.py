"""Finding the partner of each torch layer in a JAX network: by name, by order or by shape."""

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from torch import nn

from bridge.data._unpack import join
from bridge.weights._recurrent import RECURRENT, TorchCell, torch_cells
from jrl import networks
from jrl.batch import key_name

_KINDS: dict[str, tuple[Any, Any]] = {
    "dense layers": (nn.Linear, nnx.Linear),
    "convolutions": (nn.Conv1d | nn.Conv2d | nn.Conv3d, nnx.Conv),
    "layer norms": (nn.LayerNorm, nnx.LayerNorm),
    "recurrent layers": (TorchCell, networks.GRUCell | networks.LSTMCell),
    "other parameters": (nn.Parameter, nnx.Variable),
}
# The names of containers, which say nothing of a layer's purpose.
_WRAPPERS = {"module", "_orig_mod", "layers", "mlp", "convs", "norms", "cells"}


class Layer(NamedTuple):
    """A layer or a lone parameter. In JAX, `owners` are the modules around it, outermost first."""

    name: str
    layer: Any
    owners: tuple[Any, ...] = ()


Pairs = list[tuple[Layer, Layer]]


def pair_layers(module: nn.Module, net: Any, names: Mapping[str, str]) -> Pairs:
    """Each torch layer with its partner, in the order of torch's registration."""
    theirs, ours = list(_torch_layers(module, "")), list(_jax_layers(net, "", ()))
    for side, given, layers in (("torch", names, theirs), ("JAX", names.values(), ours)):
        known = [layer.name for layer in layers]
        for name in set(given) - set(known):
            raise ValueError(f"'names' has '{name}', which is not a layer of {side}: {known}")
    partners: dict[str, Layer] = {}
    for kind, (torch_type, jax_type) in _KINDS.items():
        left = [x for x in theirs if isinstance(x.layer, torch_type)]
        right = [x for x in ours if isinstance(x.layer, jax_type)]
        given_pairs = [(a, b) for a in left for b in right if names.get(a.name) == b.name]
        rest = _unpaired(left, right, given_pairs)
        if len(rest[0]) != len(rest[1]) or any(x.name in names for x in rest[0]):
            raise ValueError(
                f"cannot pair the {kind}: {_list(left)} in torch, {_list(right)} in JAX"
            )
        partners |= {a.name: b for a, b in given_pairs + _pair(*rest, kind)}
    return [(layer, partners[layer.name]) for layer in theirs]


def _pair(left: list[Layer], right: list[Layer], kind: str) -> Pairs:
    pairs = _by_name(left, right, _words)
    pairs += _by_name(*_unpaired(left, right, pairs), lambda layer: _words(layer)[-1:])
    if len(pairs) < len(left) and _is_chain(right):  # A few names may agree by chance.
        pairs = []
    left, right = _unpaired(left, right, pairs)
    if (ordered := _by_order(left, right)) is not None:
        return pairs + ordered
    theirs, ours = _grouped(left, _shape), _grouped(right, _shape)
    for shape, group in theirs.items():
        if len(group) != len(ours[shape]):
            raise ValueError(
                f"cannot pair the {kind}: {_list(group)} in torch, but {_list(ours[shape])} of "
                f"{_list(right)} in JAX, have the inputs and outputs {shape}"
            )
        if (ordered := _by_order(group, ours[shape])) is None:
            raise ValueError(
                f"cannot tell which of {_list(group)} in torch is which of {_list(ours[shape])} in "
                "JAX. Give them the same names, or say so, as in "
                f"names={{'{group[0].name}': '{ours[shape][0].name}'}}."
            )
        pairs += ordered
    return pairs


def _by_name(left: list[Layer], right: list[Layer], key: Callable[[Layer], Hashable]) -> Pairs:
    """Pair single layers, or numbered runs of them, that have one name on both sides."""
    ours = _grouped(right, key)
    pairs: Pairs = []
    for name, group in _grouped(left, key).items():
        runs = (set(map(_words, side)) for side in (group, ours[name]))
        if name and len(group) == len(ours[name]) and all(len(run) == 1 for run in runs):
            pairs += zip(group, ours[name], strict=True)
    return pairs


def _by_order(left: list[Layer], right: list[Layer]) -> Pairs | None:
    """None if either side's order means nothing."""
    if _is_chain(right):
        return list(zip(left, right, strict=True))
    stems = ({re.sub(r"\d+", "", ".".join(_words(x))) for x in side} for side in (left, right))
    if any(len(stem) > 1 for stem in stems):
        return None
    return list(zip(sorted(left, key=_numbers), sorted(right, key=_numbers), strict=True))


def _is_chain(layers: list[Layer]) -> bool:
    """Whether these JAX layers are known to be used in this order, one after another."""
    for first, second in itertools.pairwise(layers):
        shared = [a for a, b in zip(first.owners, second.owners, strict=False) if a is b]
        owner = shared[-1] if shared else None
        is_ours = any(base.__module__.startswith("jrl.") for base in type(owner).__mro__)
        if isinstance(owner, networks.Encoder) or not (is_ours or type(owner) is nnx.Sequential):
            return False
    return True


def _torch_layers(module: nn.Module, name: str) -> Iterator[Layer]:
    if isinstance(module, RECURRENT):
        yield from (Layer(join(name, str(i)), x) for i, x in enumerate(torch_cells(module, name)))
        return
    if any(isinstance(module, torch_type) for torch_type, _ in _KINDS.values()):
        yield Layer(name, module)
        return
    for key, parameter in module.named_parameters(recurse=False):
        yield Layer(join(name, key), parameter)
    for key, child in module.named_children():
        yield from _torch_layers(child, join(name, key))


def _jax_layers(node: Any, name: str, owners: tuple[Any, ...]) -> Iterator[Layer]:
    if any(isinstance(node, jax_type) for _, jax_type in _KINDS.values()):
        yield Layer(name, node, owners)
        return
    if isinstance(node, nnx.Module) and not isinstance(node, nnx.List):
        owners = (*owners, node)
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if child is not node:
            yield from _jax_layers(child, join(name, key_name(path)), owners)


def _unpaired(
    left: list[Layer], right: list[Layer], pairs: Pairs
) -> tuple[list[Layer], list[Layer]]:
    taken = {id(layer) for pair in pairs for layer in pair}
    return [x for x in left if id(x) not in taken], [x for x in right if id(x) not in taken]


def _grouped(layers: list[Layer], key: Callable[[Layer], Hashable]) -> dict[Hashable, list[Layer]]:
    groups = collections.defaultdict(list)
    for layer in layers:
        groups[key(layer)].append(layer)
    return groups


def _words(layer: Layer) -> tuple[str, ...]:
    parts = layer.name.lower().split(".")
    return tuple(part for part in parts if part and not part.isdecimal() and part not in _WRAPPERS)


def _numbers(layer: Layer) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", layer.name)]


def _shape(layer: Layer) -> tuple[int, int] | None:
    for sizes in (("in_features", "out_features"), ("in_channels", "out_channels")):
        if hasattr(layer.layer, sizes[0]):
            return getattr(layer.layer, sizes[0]), getattr(layer.layer, sizes[1])
    if isinstance(layer.layer, nn.LayerNorm):
        return (layer.layer.normalized_shape[-1],) * 2
    return (layer.layer.num_features,) * 2 if isinstance(layer.layer, nnx.LayerNorm) else None


def _list(layers: list[Layer]) -> list[str]:
    return [layer.name for layer in layers]
