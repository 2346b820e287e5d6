"""TensorDict modules as the roles that jrl's losses call."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import Tensor, nn

from bridge.modules._distributions import deterministic_action, library_name
from bridge.modules._network import convert
from jrl._aten.networks import SharedNetworks, Tie, TorchNetwork, member, with_weights
from jrl.networks import Networks

Key: TypeAlias = tuple[str, ...]

_PLAIN_FORWARDS = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)
_DISTRIBUTION_METHODS = ("get_dist", "get_dist_params", "build_dist_from_params")


def as_key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(part for x in key for part in as_key(x))


def is_a(module: Any, name: str) -> bool:
    """Whether it is of a class of TorchRL, or of a subclass."""
    return any(library_name(kind) == name for kind in type(module).__mro__)


def stages_of(module: Any) -> Iterator[Any]:
    """The modules that a sequence runs, at any depth."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    methods = [getattr(module, name) for name in _DISTRIBUTION_METHODS if hasattr(module, name)]
    overridden = any(library_name(method) is None for method in methods)
    if type(module).forward not in _PLAIN_FORWARDS or hooked or overridden:
        yield module
        return
    stages = module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
    for stage in stages:
        yield from stages_of(stage)


def writes(stage: Any) -> list[Key]:
    return [key for key in map(as_key, stage.out_keys) if key != ("_",)]


@dataclasses.dataclass(frozen=True)
class Role:
    """What to take from a run of stages.

    Attributes:
        keys: The entries that make the result. Without any, it is the last stage's distribution.
        squeeze: Whether the result is one number for each sample, so loses its last axis.
    """

    stages: Sequence[Any]
    keys: Sequence[Key] = ()
    squeeze: bool = False

    def needed(self) -> tuple[list[Any], list[Key]]:
        """The stages that the result depends on, and the entries that they read from outside."""
        stages: list[Any] = []
        wanted = list(self.keys)
        for stage in reversed(self.stages):
            if set(writes(stage)) & set(wanted) or not (self.keys or stages):
                stages.insert(0, stage)
                wanted = [key for key in wanted if key not in writes(stage)]
                wanted += map(as_key, stage.in_keys)
        return stages, sorted(set(wanted))

    def convert(
        self,
        module: nn.Module,
        example: TensorDictBase,
        action_key: Key | None = None,
        head: Callable[..., Any] | None = None,
    ) -> TorchNetwork:
        """The network takes the entry `action_key`, if it reads that, as its second argument."""
        keys = self.needed()[1]
        examples = {
            (1,) if key == action_key else (0, *key): _rows(example, key, module) for key in keys
        }

        def function(*inputs: Tensor) -> Any:
            return self.apply(TensorDict(dict(zip(keys, inputs, strict=True)), inputs[0].shape[:1]))

        return convert(module, function, examples, batched=bool(example.ndim) or None, head=head)

    def apply(self, td: TensorDictBase) -> Any:
        """The result in torch."""
        stages = self.needed()[0]
        for stage in stages if self.keys else stages[:-1]:
            td = _run(stage, td, is_random=not self.keys)
        if not self.keys:
            return _distribution(stages[-1], td)
        if len(self.keys) > 1:
            return td.select(*self.keys).to_dict()
        result = td[self.keys[0]]
        return result.squeeze(-1) if self.squeeze and result.ndim > 1 else result


def _rows(example: TensorDictBase, key: Key, module: nn.Module) -> Tensor:
    entry = example.get(key, None)
    if not isinstance(entry, Tensor):
        held = sorted(".".join(as_key(key)) for key in example.keys(True, True))
        raise KeyError(
            f"the {type(module).__name__} reads '{'.'.join(key)}', which is none of the example's "
            f"tensors: {held}"
        )
    return entry.flatten(0, example.ndim - 1) if example.ndim else entry


def _run(stage: Any, td: TensorDictBase, is_random: bool) -> TensorDictBase:
    if is_a(stage, "QValueModule"):
        # Only its mask matters. Its choice of an action has checks on data.
        values, *mask = (td[key] for key in stage.in_keys)
        lowest = torch.finfo(values.dtype).min
        return td.set(stage.in_keys[0], torch.where(mask[0], values, lowest)) if mask else td
    if not isinstance(stage, ProbabilisticTensorDictModule):
        return stage(td)
    if is_random:
        raise ValueError(
            f"the actor draws {stage.out_keys} on the way to its distribution, and a network "
            "cannot draw random numbers"
        )
    key, action = stage.out_keys[0], deterministic_action(_distribution(stage, td))
    # The public `project` first asks whether it is needed, which is control flow on data.
    return td.set(key, stage.spec[key]._project(action) if _clips(stage) else action)


def _clips(stage: Any) -> bool:
    """Whether `safe=True` moves its action into bounds."""
    return getattr(stage, "safe", False) and is_a(stage.spec[stage.out_keys[0]], "Bounded")


def _distribution(stage: Any, td: TensorDictBase) -> Any:
    if not hasattr(stage, "get_dist"):
        raise ValueError(f"the actor ends in a {type(stage).__name__}, and not in a distribution")
    if getattr(getattr(stage, "distribution_class", None), "__name__", "") == "TanhDelta":
        stage = copy.copy(stage)  # Its safe form, which stops 1e-6 short of a bound, won't export.
        stage.distribution_kwargs = {**stage.distribution_kwargs, "safe": False}
    return stage.get_dist(td)


def role_of(stages: Sequence[Any], action_key: Key) -> Role:
    """The role that stages have, by what they end in."""
    if hasattr(last := stages[-1], "get_dist"):
        is_clipped = getattr(last, "distribution_class", type).__name__ == "Delta" and _clips(last)
        return Role(stages, [as_key(last.out_keys[0])] if is_clipped else [])
    for stage in stages:
        if is_a(stage, "QValueModule"):
            return Role(stages, [as_key(stage.in_keys[0])])
    final: list[Key] = []
    for stage in stages:
        used = [*map(as_key, stage.in_keys), *writes(stage)]
        final = [key for key in final if key not in used] + writes(stage)
    if action_key in final:
        return Role(stages, [action_key])
    names = {key[-1] for key in final}
    is_value = is_a(stages[-1], "ValueOperator") or names <= {"state_value", "state_action_value"}
    return Role(stages, final, squeeze=is_value)


def share(nets: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Tensor]]) -> Any:
    """Gather networks by role. Weights whose `tensors` are one in torch stay one."""
    owners: dict[Any, tuple[str, str]] = {}
    ties = []
    for role, named in tensors.items():
        for name, tensor in named.items():
            place = tensor.device, tensor.data_ptr()
            owner = owners.setdefault(place, (role, name))
            if owner[0] != role:
                ties.append(Tie(role, name, *owner, tensor.requires_grad))
    return without_tied(nets, ties)


def without_tied(nets: Mapping[str, Any], ties: Sequence[Tie]) -> Any:
    held = dict(nets)
    for tie in ties:
        weights = member(held[tie.role]).weights
        kept = {name: variable for name, variable in weights.items() if name != tie.name}
        held[tie.role] = with_weights(held[tie.role], kept)
    return SharedNetworks(Networks(**held), ties) if ties else Networks(**held)
