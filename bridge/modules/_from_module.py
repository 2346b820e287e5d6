"""A torch module as a JAX network."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from bridge.data._conversion import to_torch
from bridge.modules._export import named_tensors
from bridge.modules._network import convert
from bridge.modules._roles import Key, as_key, is_a, role_of, share, stages_of


def from_module(
    module: nn.Module | Callable[..., Any],
    *example_inputs: Any,
    distribution: Callable[..., Any] | None = None,
    action_key: str | tuple[str, ...] = "action",
) -> Any:
    """Convert a torch module to a callable pytree of pure JAX, which takes any batch axes.

    The result is an NNX module with copies of the weights, in `weights` under torch's names. Its
    results and gradients are compared with the module's on the example before it is returned.

    A TensorDict module becomes the role that it has in a loss: a function of the observation, and
    of the action if it reads that. An actor-critic operator becomes networks with `actor` and
    `value` or `critic`, whose trunk stays one.

    Args:
        module: An `nn.Module`, or a method of one.
        *example_inputs: Its arguments, as a batch along the first axis or as one sample: tensors,
            or dicts and tuples of them. A TensorDict module takes one TensorDict.
        distribution: Makes the result a distribution, such as `jrl.distributions.Categorical` for
            logits. It is called on the module's result, or on the parts of a tuple.
        action_key: The entry that a TensorDict module reads or writes as the action.

    Raises:
        ValueError: The module cannot be reproduced. The message names the submodule and the cause,
            such as control flow on data, an unknown operation or a layer in training mode.

    Examples:
        >>> module = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> net = from_module(module, torch.zeros(1, 3))
        >>> net(jax.numpy.ones((5, 4, 3))).shape, net.weights["2.weight"].shape
        ((5, 4, 2), (2, 8))
    """
    owner = module if isinstance(module, nn.Module) else getattr(module, "__self__", None)
    if not isinstance(owner, nn.Module):
        raise TypeError(f"expected an nn.Module, or a method of one; got a {type(module).__name__}")
    if not example_inputs:
        raise TypeError("from_module needs an example of the module's inputs, after the module")
    if not isinstance(module, TensorDictModuleBase):
        return _from_function(owner, module, example_inputs, distribution)
    example, *others = example_inputs
    if others or not isinstance(example, TensorDictBase):
        raise TypeError(f"a {type(module).__name__} takes one TensorDict as its example")
    key = as_key(action_key)
    if is_a(module, "ActorValueOperator") or is_a(module, "ActorCriticWrapper"):
        if distribution is not None:
            raise ValueError("'distribution' is given, but the module has an actor and a critic")
        return _from_operator(module, example, key)
    return role_of([*stages_of(module)], key).convert(module, example, key, distribution)


def _from_function(
    module: nn.Module,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    head: Callable[..., Any] | None,
) -> Any:
    leaves, structure = jax.tree.flatten_with_path(tuple(arguments))
    examples = {}
    for path, leaf in leaves:
        place = tuple(getattr(key, "key", getattr(key, "idx", None)) for key in path)
        if not isinstance(leaf, torch.Tensor | np.ndarray | jax.Array) or None in place:
            raise TypeError(
                f"argument {place[0]} of the example holds a {type(leaf).__name__}; expected "
                "tensors, in dicts and tuples if need be"
            )
        examples[place] = leaf if isinstance(leaf, torch.Tensor) else to_torch(leaf)

    def on_leaves(*inputs: torch.Tensor) -> Any:
        return function(*jax.tree.unflatten(structure, inputs))

    return convert(module, on_leaves, examples, head=head)


def _from_operator(operator: Any, example: TensorDictBase, action_key: Key) -> Any:
    *trunk, policy, critic = ([*stages_of(part)] for part in operator.module)
    shared = trunk[0] if trunk else [s for s in policy if action_key not in map(as_key, s.out_keys)]
    actor = role_of([*(trunk[0] if trunk else ()), *policy], action_key)
    value = role_of(critic, action_key)
    value = dataclasses.replace(value, stages=[*shared, *critic])
    roles = {"actor": actor, "critic" if action_key in value.needed()[1] else "value": value}
    nets = {name: role.convert(operator, example, action_key) for name, role in roles.items()}
    tensors = named_tensors(operator)
    return share(nets, {role: {x: tensors[x] for x in net.weights} for role, net in nets.items()})
