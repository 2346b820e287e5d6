"""Weights between torch and the networks that `from_module` made, which have torch's names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn

from bridge.data._conversion import to_jax, to_torch
from bridge.modules._buffers import CONVERTED, equal
from jrl._aten.networks import TorchNetwork
from jrl._common.fixed import Fixed
from jrl.batch import key_name


def is_converted(net: Any, names: Mapping[str, str] | None, example: Any) -> bool:
    """Whether it holds any such network."""
    found = any(isinstance(node, TorchNetwork) for _, node in _nodes(net))
    if found and (names or example is not None):
        raise ValueError(
            "what from_module made has torch's names, so needs no 'names' or 'example'"
        )
    return found


def weights(net: Any, module: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """Each weight's name, with the module's tensor and the network's array."""
    for name, tensor, variable in _pairs(net, module):
        yield name, tensor, variable.get_value()


def write(weights: Iterable[tuple[str, Tensor, Any]], modules: Iterable[nn.Module]) -> None:
    """Write all, or none if one does not fit. A buffer that torch has changed since stays."""
    weights = list(weights)
    for name, tensor, array in weights:
        _check_shapes(name, tensor, array)
    noted = {module: [*CONVERTED.noted(module)] for module in modules}
    changed = {id(x): has_changed for found in noted.values() for _, x, has_changed in found}
    written = []
    with torch.no_grad():
        for _, tensor, array in weights:
            new = to_torch(jnp.asarray(array))
            if id(tensor) not in changed:
                tensor.copy_(new)
            elif not changed[id(tensor)] and not equal(tensor, new):  # As from a checkpoint.
                written.append(tensor.copy_(new))
    for module in noted if written else ():
        CONVERTED.note(module, written, again=True)


def read(net: Any, module: Any) -> None:
    """Give `net` the module's weights, in place."""
    for name, tensor, variable in _pairs(net, module):
        _check_shapes(name, tensor, variable.get_value())
        old = variable.get_value()
        new = to_jax(tensor).astype(old.dtype)
        variable.set_value(Fixed(new) if isinstance(old, Fixed) else new)


def _pairs(net: Any, module: Any) -> Iterator[tuple[str, Tensor, Any]]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module; got a {type(module).__name__}")
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    seen: dict[str, str] = {}
    for path, node in _nodes(net):
        advice = "Pass one network, such as nets.actor, with the module that it came from."
        if not isinstance(node, TorchNetwork):
            raise ValueError(f"'{path}' did not come from a torch module. {advice}")
        for name, variable in node.weights.items():
            if name not in tensors:
                raise ValueError(f"the {type(module).__name__} has no '{name}'. {advice}")
            if seen.setdefault(name, path) != path:
                raise ValueError(f"'{seen[name]}' and '{path}' both have a '{name}'. {advice}")
            yield name, tensors[name], variable


def _nodes(net: Any) -> list[tuple[str, Any]]:
    nodes = jax.tree.leaves_with_path(net, lambda node: isinstance(node, TorchNetwork))
    return [(key_name(path), node) for path, node in nodes]


def _check_shapes(name: str, tensor: Tensor, array: Any) -> None:
    if tuple(tensor.shape) != array.shape:
        raise ValueError(
            f"'{name}' has shape {tuple(tensor.shape)} in torch, and {array.shape} in JAX"
        )
