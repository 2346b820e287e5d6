"""Whether a JAX network computes what a torch module does, on an example of its input."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution

from bridge.data._conversion import to_jax
from bridge.modules._distributions import taken_apart
from bridge.modules._network import full_precision, varied
from bridge.modules._roles import as_key, is_a, role_of, stages_of
from bridge.weights._layers import CELL, CONVOLUTION, DENSE, NORM, jax_layers, torch_layers
from jrl.batch import History

ADVICE = "bridge.from_module converts a module as it is."
_ACTION = ("action",)
_MOST_ROWS = 256


def trial_inputs(module: nn.Module, net: Any, example: Any) -> list[Any]:
    """Examples to compare on. The first has varied values of an ordinary size."""
    if not callable(net) or type(module).forward is nn.Module.forward:
        raise ValueError(
            "a collection of networks cannot be called, and so cannot be checked. Copy each "
            "network by itself, such as nets.actor."
        )
    if example is None:  # Small and large values show a norm's epsilon, and a clip.
        return [_made_up(module, size, split=_arguments(net) == 2) for size in (2, 0.02, 50)]
    if isinstance(example, TensorDictBase):
        example = example.filter_non_tensor_data().reshape(-1).to_dict()
    elif not isinstance(example, tuple):
        example = (example,)
    given = jax.tree.map(lambda x: x.float() if x.is_floating_point() else x, example)
    given = jax.tree.map(lambda x: x[:_MOST_ROWS].detach().cpu(), given)
    return [jax.tree.map(varied, given), given]


class Comparison:
    """Holds the module's result, and the same input as the network takes it."""

    def __init__(self, module: nn.Module, net: Any, example: Any) -> None:
        try:
            with torch.no_grad(), torch.random.fork_rng([]), full_precision():
                call = _on_tensordict if isinstance(module, TensorDictModuleBase) else _on_tensors
                inputs, result = call(module, example)
        except (RuntimeError, TypeError, KeyError) as error:
            raise ValueError(_needs_example(f"calling the torch module gave {error!r}")) from error
        self._is_distribution = False
        if isinstance(result, Distribution):
            family, result = taken_apart(result)
            self._is_distribution = family is not None
            self._expected = family(*to_jax(result)) if family else to_jax(result)
        else:
            self._expected = to_jax(result)

        kinds = {layer.kind for layer in jax_layers(net)}
        if CONVOLUTION in kinds:
            inputs = jax.tree.map(lambda x: x.movedim(1, -1) if x.ndim > 2 else x, inputs)
        first, *others = to_jax(inputs)
        self._inputs = History(first, None) if CELL in kinds else first, *others

    def gap(self, net: Any, tolerance: float) -> str | None:
        try:
            with full_precision():
                result = net(*self._inputs)
        except (TypeError, ValueError) as error:
            raise ValueError(_needs_example(f"calling the JAX network gave {error!r}")) from error
        ours, theirs = self._comparable(result, self._expected)
        if [np.size(x) for x in ours] != [np.size(x) for x in theirs]:
            return f"torch's results have shapes {_shapes(theirs)}, and JAX's {_shapes(ours)}"
        for a, b in zip(map(np.ravel, ours), map(np.ravel, theirs), strict=True):
            if not (largest := np.abs(a - b).max()) <= tolerance * (size := np.abs(b).max()):
                return f"results of up to {size:.3g} differ by {largest:.3g}"
        return None

    def _comparable(self, ours: Any, theirs: Any) -> tuple[list[Any], list[Any]]:
        """A torch module may end in the parameters of the distribution that the network returns."""
        if self._is_distribution and hasattr(ours, "log_prob"):
            key = jax.random.key(0)
            return [*ours.sample_and_log_prob(seed=key)], [*theirs.sample_and_log_prob(seed=key)]
        theirs = jax.tree.leaves(theirs)
        if hasattr(ours, "logits"):
            return [jax.nn.log_softmax(ours.logits)], [*map(jax.nn.log_softmax, theirs)]
        if hasattr(ours, "scale"):
            return [*np.broadcast_arrays(ours.loc, ours.scale)], theirs
        return jax.tree.leaves(ours), theirs


def _on_tensors(module: nn.Module, inputs: Any) -> tuple[Any, Any]:
    if len(inputs) > 1 and _arguments(module.forward) < 2:  # A critic of the joined inputs.
        return inputs, module(torch.cat(inputs, -1))
    return inputs, module(*jax.tree.map(torch.clone, inputs))


def _on_tensordict(module: Any, example: Any) -> tuple[Any, Any]:
    """A memory takes one step from its empty state."""
    role = role_of([*stages_of(module)], _ACTION)
    memories = [x for x in role.stages if is_a(x, "GRUModule") or is_a(x, "LSTMModule")]
    state = {as_key(key) for memory in memories for key in memory.in_keys[1:]}
    after = {as_key(key) for memory in memories for key in memory.out_keys[1:]}
    role = dataclasses.replace(role, keys=[key for key in role.keys if key not in after])
    keys = sorted(set(role.needed()[1]) - state, key=lambda key: (key == _ACTION, key))
    rows = [TensorDict(example)[key] for key in keys] if isinstance(example, dict) else example
    if len(rows) != len(keys):
        raise KeyError(f"it reads {keys}")
    data = TensorDict(dict(zip(keys, rows, strict=True)), rows[0].shape[:1])
    seen = data.exclude(_ACTION)
    observation = rows[0] if len(keys) - (_ACTION in keys) == 1 else seen.to_dict()
    inputs = (observation, rows[-1]) if _ACTION in keys else (observation,)
    if memories:
        data["is_init"] = torch.ones(len(data), 1, dtype=torch.bool)
    return inputs, role.apply(data.clone())


def _made_up(module: nn.Module, size: float, split: bool) -> tuple[Tensor, ...]:
    """Vectors for a module that starts with a dense layer. A critic joins the two parts again."""
    layers = [x for x in torch_layers(module) if x.kind in (CELL, CONVOLUTION, DENSE, NORM)]
    if not layers or layers[0].kind == CONVOLUTION or not layers[0].shapes[0]:
        raise ValueError(_needs_example("the weights do not show the shape of its input"))
    x = size * torch.randn(8, layers[0].shapes[0][0], generator=torch.Generator().manual_seed(0))
    return (x[:, :-1], x[:, -1:]) if split else (x,)


def _arguments(function: Any) -> int:
    """How many it cannot do without."""
    parameters = inspect.signature(function).parameters.values()
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)


def _needs_example(cause: str) -> str:
    return (
        f"the copy cannot be checked, since {cause}. Pass a batch of the torch module's input as "
        f"`example`, which both must accept. {ADVICE}"
    )


def _shapes(arrays: list[Any]) -> list[tuple[int, ...]]:
    return [np.shape(x) for x in arrays]
