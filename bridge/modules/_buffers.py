"""Noticing that torch has changed a buffer or a frozen parameter since it was converted."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


class Buffers:
    """Copies of tensors by the modules that hold them, since a script may assign new tensors."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def note(self, module: nn.Module, tensors: Iterable[Tensor], *, again: bool = False) -> None:
        """Copy these tensors of the module. An earlier copy stays, unless `again`."""
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
        for owner, name, tensor in held_tensors(module):
            if id(tensor) in copies and (again or name not in self._copies.get(owner, ())):
                self._copies.setdefault(owner, {})[name] = copies[id(tensor)]

    def noted(self, module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
        """The name of each noted tensor of the module, the tensor, and whether it has changed."""
        for owner, name, tensor in held_tensors(module):
            if (copy := self._copies.get(owner, {}).get(name)) is not None:
                yield name, tensor, not equal(tensor, copy)


CONVERTED = Buffers()


def equal(tensor: Tensor, other: Tensor) -> bool:
    """Whether they are equal at the precision of `other`."""
    same_shape = tensor.shape == other.shape
    return same_shape and torch.allclose(tensor.to(other), other, 0, 0, equal_nan=True)


def all_modules(module: nn.Module) -> list[nn.Module]:
    """With those that are not registered, as the networks of a TorchRL loss are not."""
    found, waiting = {}, [module]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            inner = (*part._modules.values(), *vars(part).values())
            waiting += [x for x in inner if isinstance(x, nn.Module)]
    return [*found.values()]


def held_tensors(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each tensor, after the module that holds it and its name there."""
    for owner in all_modules(module):
        for name, value in (vars(owner) | owner._parameters | owner._buffers).items():
            if isinstance(value, Tensor):
                yield owner, name, value
