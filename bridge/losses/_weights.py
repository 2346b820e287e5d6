"""The weights of a TorchRL loss as those of converted networks, and the other way round."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from bridge.data._conversion import to_jax
from bridge.losses._options import counterpart
from bridge.modules._export import named_tensors
from bridge.modules._network import variables
from bridge.modules._roles import as_key, without_tied
from jrl._aten.networks import SharedNetworks, TorchEnsemble, member, with_weights
from jrl._common.fixed import Fixed
from jrl.networks import Ensemble

TEMPERATURES = ("log_alpha", "log_alpha_prime")


def weights_of_loss(nets: Any, targets: Any, loss_module: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """Each tensor of the loss, with its name and the array that belongs there."""
    held = nets.held if isinstance(nets, SharedNetworks) else nets
    for name in TEMPERATURES:
        if hasattr(loss_module, name):
            yield name, getattr(loss_module, name), getattr(nets, name)
    for role, attribute in counterpart(loss_module).networks.items():
        for prefix, source in (("", held), ("target_", targets)):
            if source is None or not (tensors := tensors_of(loss_module, role, prefix)):
                continue
            net = getattr(source, role)
            for name, first in _first_names(getattr(loss_module, attribute)).items():
                if (variable := member(net).weights.get(first)) is not None:
                    array, tensor = variable.get_value(), tensors[name]
                    alone = isinstance(net, Ensemble) and array.shape == (1, *tensor.shape)
                    yield (
                        f"{prefix}{attribute}.{name}",
                        tensor,
                        _first_member(array) if alone else array,
                    )
            for name in member(net).weights.keys() - tensors.keys():
                raise ValueError(f"the loss's {attribute} has no '{name}', only {sorted(tensors)}")


def _first_member(array: Any) -> Any:
    return Fixed(np.asarray(array)[0]) if isinstance(array, Fixed) else array[0]


def tensors_of(loss: Any, role: str, prefix: str = "") -> dict[str, Tensor]:
    """What the loss holds for a role. An ensemble's have its axis in front."""
    attribute = counterpart(loss).networks[role]
    if (params := loss._modules.get(f"{prefix}{attribute}_params")) is not None:
        return {".".join(as_key(key)): x for key, x in params.items(True, True)}
    module = getattr(loss, attribute)
    return {} if prefix or module is None else module.state_dict(keep_vars=True)


def _first_names(module: nn.Module) -> dict[str, str]:
    """For each name of a weight its first one, which differs where it is tied."""
    first = {id(tensor): name for name, tensor in named_tensors(module).items()}
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {name: first[id(tensor)] for name, tensor in named}


def online_tensors(loss: Any, role: str, module: nn.Module) -> dict[str, Tensor]:
    """A tensor for each weight of `module`, which is the role's, perhaps with the actor's trunk."""
    own = named_tensors(module)
    held = tensors_of(loss, role)
    for name, first in _first_names(module).items():
        if name not in held:
            continue
        if own[first].requires_grad and held[name].data_ptr() != held[first].data_ptr():
            raise ValueError(f"'{name}' is tied to '{first}', but not in the loss's copies of them")
        is_constant = not (own[first].is_floating_point() or name.endswith("num_batches_tracked"))
        if is_constant and (held[name] != own[first]).any():
            raise ValueError(f"the critics differ in '{name}', which holds no floats")
    # With `separate_losses`, TorchRL detaches the features that a value head reads.
    separate = getattr(loss, "separate_losses", False)
    return {name: x.detach() if separate else x for name, x in own.items()} | held


def loaded(net: Any, tensors: Mapping[str, Tensor], is_ensemble: bool) -> Any:
    """The network with these weights, which are an ensemble's or a single member's."""
    weights = variables(tensors)
    if not is_ensemble:
        return with_weights(net, weights)
    for name, variable in weights.items():
        variable.set_value(variable.get_value().reshape(-1, *net.weights[name].shape))
    return with_weights(TorchEnsemble([net]), weights)


def targets_of(loss: Any, nets: Any, delayed: list[str]) -> Any:
    """Each leaf has its online one's path, as `soft_update` needs, also in a shared trunk."""
    targets = {}
    for role in delayed:
        net, tensors = getattr(nets, role), tensors_of(loss, role, "target_")
        weights = {
            name: type(variable)(to_jax(tensors[name]).reshape(variable.shape))
            for name, variable in member(net).weights.items()
        }
        targets[role] = with_weights(net, weights)
    ties = [tie for tie in getattr(nets, "ties", ()) if tie.role in delayed]
    for tie in (tie for tie in ties if tie.owner not in delayed):
        owner = getattr(nets, tie.owner)
        online = owner.weights[tie.owners_name]
        copies = member(targets[tie.role]).weights[tie.name].get_value()
        lent = {tie.owners_name: type(online)(copies.reshape(-1, *online.shape)[0])}
        so_far = targets[tie.owner].weights if tie.owner in targets else {}
        targets[tie.owner] = with_weights(owner, so_far | lent)
    return without_tied(targets, ties)
