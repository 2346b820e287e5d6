"""Weights of MLPs, CNNs, GRUs and LSTMs, between torch modules and Flax NNX networks."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
from torch import nn

from bridge.weights import _by_name
from bridge.weights._pairing import assign, checked_pairs, write
from jrl._common.fixed import as_leaves
from jrl.networks import Ensemble

Net = TypeVar("Net")


def weights_to_jax(
    module: nn.Module | Sequence[nn.Module],
    *,
    like: Net,
    example: Any = None,
    names: Mapping[str, str] | None = None,
) -> Net:
    """Return a copy of the network `like` that holds the weights of `module`.

    Layers of one kind and shape are paired so that both networks compute the same. That is checked
    on `example`, with random weights and with the real ones.

    Args:
        module: A torch module of the same architecture, or for an `Ensemble` one per member.
        like: A network of `jrl.networks`, any NNX module made of such layers, or what
            `from_module` made, whose weights have torch's names.
        example: A batch of the module's input: a tensor, a tuple of its arguments or a TensorDict.
            A module that starts with a dense or a recurrent layer needs none.
        names: Fixes the JAX partner of a torch layer, such as `{"fc_mean": "mu"}`.

    Raises:
        ValueError: A weight has no partner, or the two compute different functions.

    Examples:
        >>> import jrl, torch
        >>> from bridge import to_torch
        >>> from flax import nnx
        >>> module = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> like = jrl.networks.MLP(3, 2, hidden=(8,), rngs=nnx.Rngs(0))
        >>> net = weights_to_jax(module, like=like)
        >>> torch.allclose(to_torch(net(jax.numpy.ones(3))), module(torch.ones(3)), atol=1e-3)
        True
    """
    if isinstance(like, Ensemble):
        members = [
            weights_to_jax(m, like=net, example=example, names=names)
            for m, net in _members(module, like)
        ]
        return Ensemble(members)  # type: ignore[return-value]
    net = jax.tree.map(lambda leaf: leaf, like)
    if _by_name.is_converted(net, names, example):
        _by_name.read(net, module)
    else:
        assign(checked_pairs(module, net, example, names or {}, from_torch=True))
    return net


def weights_to_torch(
    net: Any,
    *,
    into: nn.Module | Sequence[nn.Module],
    example: Any = None,
    names: Mapping[str, str] | None = None,
    targets: Any = None,
) -> None:
    """Write the weights of `net` into the torch module `into`, in place, or into none of it.

    What `from_module` or `from_loss` made is written by name, into the module or the loss that it
    came from, or into one of the same architecture. A buffer that torch has changed since the
    conversion keeps its value. Other networks are paired as by `weights_to_jax`, with its
    `example`, its `names` and its errors.

    Args:
        targets: Where `into` is a loss, its target networks, to write them too.
    """
    if hasattr(into, "convert_to_functional") and _by_name.is_converted(net, names, example):
        from bridge.losses._from_loss import write_back  # Needs TorchRL, as `into` shows.

        write_back(net, targets, into)
        return
    if targets is not None:
        raise ValueError("'targets' is for a TorchRL loss, and the networks that from_loss gave")
    members: list[tuple[Any, Any]]
    members = _members(into, net) if isinstance(net, Ensemble) else [(into, net)]
    if _by_name.is_converted(net, names, example):
        weights = [x for module, member in members for x in _by_name.weights(member, module)]
        _by_name.write(weights, [module for module, _ in members])
        return
    found = (checked_pairs(a, b, example, names or {}, from_torch=False) for a, b in members)
    write([pair for pairs in found for pair in pairs])


def _members(modules: Any, ensemble: Ensemble) -> list[tuple[nn.Module, Any]]:
    ensemble = as_leaves(ensemble)
    count = len(jax.tree.leaves(ensemble)[0])
    if not isinstance(modules, list | tuple | nn.ModuleList) or len(modules) != count:
        raise ValueError(f"an Ensemble of {count} needs a list of {count} torch modules")
    return [
        (module, jax.tree.map(lambda leaf, i=i: leaf[i], ensemble.members))
        for i, module in enumerate(modules)
    ]
