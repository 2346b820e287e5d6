"""One of jrl's losses with the options and key names of a TorchRL loss. It runs no torch."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jrl import estimators
from jrl._common.fixed import as_leaves
from jrl._common.pytrees import pytree
from jrl.batch import MASK_KEYS, Batch, Shape, key_name, padding_mask, per_sample
from jrl.losses import Loss, Nets
from jrl.networks import Networks

Key = tuple[str, ...]
Extra = tuple[Key, bool]  # An optional entry, and whether each agent of a team has its own.

MASKS = tuple(tuple(key.split(".")) for key in MASK_KEYS)
BATCH_EXTRAS = (*MASKS, ("priority_weight",), ("steps_to_next_obs",))
USE_JIT = "bridge.jit runs an update with the module itself."

_MIN_STD = 1e-4
_BOOKKEEPING = ("collector", "index", "td_error")  # Collectors, buffers and losses add these.
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class BatchSchema:
    """Where a TorchRL batch keeps what jrl's losses read.

    Attributes:
        observation: The entries that the networks read.
        entries: Pairs of jrl's key and TorchRL's. Of several for one key, the first found counts.
        optional: Those of jrl's keys that may be missing.
        rank: The number of axes that the first observation has after the batch's.
        team: The axes that samples have after the batch's, such as one for the agents.
        refusals: Optional entries with which the loss differs from its module, and how.
        checked: For a subclass, which may read any entry, those that it has been compared with.
    """

    observation: tuple[Key, ...]
    entries: tuple[tuple[Key, Key], ...]
    optional: frozenset[Key]
    rank: int
    team: Shape
    refusals: tuple[tuple[Extra, str], ...] = ()
    checked: frozenset[Key] | None = None

    def __call__(self, batch: Batch, successor: bool) -> Batch:
        """A batch with jrl's keys. Without `successor` it has nothing under `next`."""
        if self.checked is not None:
            self._refuse_unchecked(batch, self.checked)
        ours: Batch = {}
        for root in ((), ("next",)) if successor else ((),):
            for key in self.observation:
                _put(ours, (*root, "observation", *key), _required(batch, (*root, *key)))
        entries = [pair for pair in self.entries if successor or pair[0][0] != "next"]
        shape = self.batch_shape(batch)
        for key, theirs in entries:
            if _find(ours, key) is None and (found := _find(batch, theirs)) is not None:
                if key in BATCH_EXTRAS:
                    self.check(key, theirs, jnp.shape(found), shape)
                    found = self._for_each_agent(found, shape)
                _put(ours, key, found)
        for key, theirs in entries:
            if key not in self.optional and _find(ours, key) is None:
                _required(batch, theirs)
        return ours

    def batch_shape(self, batch: Batch) -> Shape:
        shape = jnp.shape(_required(batch, self.observation[0]))
        return shape[: len(shape) - self.rank]

    def check(self, key: Key, theirs: Key, shape: Shape, batch_shape: Shape) -> None:
        """Raise if the loss differs from its module on a batch with this optional entry."""
        each = bool(self.team) and shape not in (batch_shape, (*batch_shape, 1))
        if refusal := dict(self.refusals).get((key, each)):
            raise ValueError(f"the batch has '{'.'.join(theirs)}', and with it {refusal} {USE_JIT}")

    def _refuse_unchecked(self, batch: Batch, checked: frozenset[Key]) -> None:
        read = {root + key for root in ((), ("next",)) for key in self.observation}
        known = checked | read | {theirs for _, theirs in self.entries}
        for path, _ in jax.tree.leaves_with_path(batch):
            key = tuple(key_name((part,)) for part in path)
            if key not in known and key[0] not in _BOOKKEEPING:
                raise ValueError(
                    f"the batch has '{'.'.join(key)}' and the example did not, so it is not known "
                    "whether the loss's subclass reads it. Convert on an example that has it."
                )

    def _for_each_agent(self, x: Any, shape: Shape) -> Any:
        if not self.team or jnp.shape(x) not in (shape, (*shape, 1)):
            return x
        return jnp.broadcast_to(jnp.reshape(x, shape + (1,) * len(self.team)), shape + self.team)


@pytree
@dataclasses.dataclass(frozen=True)
class Estimator:
    """TorchRL's advantage estimators, all as GAE: TD(0) has λ = 0, and TD(1) has λ = 1.

    Attributes:
        time_axis: Among the batch's axes.
        rank: The number of batch axes for which `time_axis` holds, or None if it always does.
        on_returns: Whether it is TD(λ), which mixes in V(s') where GAE mixes in the next row's V.
        refusal: How it differs from the module's, if at all. That matters only if it is used.
    """

    gamma: Any
    lmbda: Any
    time_axis: int = dataclasses.field(metadata=_STATIC)
    rank: int | None = dataclasses.field(metadata=_STATIC)
    on_returns: bool = dataclasses.field(metadata=_STATIC)
    standardize: bool = dataclasses.field(metadata=_STATIC)
    refusal: str | None = dataclasses.field(default=None, metadata=_STATIC)

    def axis(self, shape: Shape, time_axis: int | None) -> int:
        """Which axis of a batch of this shape is time. A dict has no names that would tell."""
        if time_axis is None and len(shape) == 1 and self.rank is not None:
            return 0
        if time_axis is None and self.rank not in (None, len(shape)):
            raise ValueError(
                f"the batch has the axes {shape} and the example had {self.rank}, so it is not "
                "known which is time. Call loss.with_advantage(..., time_axis=) first, or convert "
                "on a rollout like this one."
            )
        axis = self.time_axis if time_axis is None else time_axis
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"'time_axis' is {axis}, but the batch has the axes {shape}")
        return axis % len(shape)

    def __call__(
        self, value: Callable[..., Any], bootstrap: Callable[..., Any], batch: Batch, axis: int
    ) -> Batch:
        refusal = self.refusal or (padding_mask(batch) is not None and "it has a mask for padding.")
        if refusal:
            raise ValueError(
                f"the batch has no advantage, and jrl cannot estimate the module's: {refusal} Run "
                f"TorchRL's estimator on the TensorDict first. {USE_JIT}"
            )
        after = batch["next"]
        v, next_v = jax.lax.stop_gradient(
            (value(batch["observation"]), bootstrap(after["observation"]))
        )
        reward, done, terminated = (
            per_sample(after[key], v.shape, f"next.{key}")
            for key in ("reward", "done", "terminated")
        )
        steps = batch.get("steps_to_next_obs")
        options = {"lmbda": self.lmbda, "time_axis": axis, "gamma": self.gamma}
        if steps is not None:
            options["gamma"] **= per_sample(steps, v.shape, "steps_to_next_obs")
        if self.on_returns:
            target = estimators.td_lambda(reward, next_v, done, terminated, **options)
            advantage = target - v
        else:
            advantage, target = estimators.gae(reward, v, next_v, done, terminated, **options)
        if self.standardize:
            spread = jnp.maximum(advantage.std(ddof=1), _MIN_STD)
            advantage = (advantage - advantage.mean()) / spread
        return {"advantage": advantage, "value_target": target, "state_value": v}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ConvertedLoss:
    """`(nets, targets, batch, key) -> (total, info)`, on a batch with TorchRL's keys.

    Attributes:
        function: The loss of `jrl.losses`.
        numbers: Its options that are traced.
        choices: Its other options.
        bootstraps: The roles that it reads from `targets`.
        delayed: Those of them that have target weights. The online ones stand in for the others.
        estimator: For on-policy losses.
        old_policy: For the KL penalty, the distribution that the batch's parameters stand for.
        watch: Takes the names of a call's keywords, and raises if the module has changed otherwise.
    """

    function: Callable[..., Loss] = dataclasses.field(metadata=_STATIC)
    numbers: dict[str, Any]
    choices: tuple[tuple[str, Any], ...] = dataclasses.field(metadata=_STATIC)
    schema: BatchSchema = dataclasses.field(metadata=_STATIC)
    bootstraps: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    delayed: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    estimator: Estimator | None = None
    old_policy: Callable[..., Any] | None = None
    watch: Callable[..., None] | None = dataclasses.field(default=None, metadata=_STATIC)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that `function` gets."""
        return dict(self.choices) | self.numbers

    def __call__(
        self, nets: Nets, targets: Nets, batch: Batch, key: jax.Array | None = None, **options: Any
    ) -> Loss:
        """Keywords override the module's options, as for a schedule."""
        takes = inspect.signature(self.function).parameters
        if key is None and "key" in takes and takes["key"].default is not None:
            raise TypeError(f"{self.function.__name__} draws random numbers, so it needs a 'key'")
        if self.watch:
            self.watch(options)
        nets, targets = as_leaves((nets, targets))
        options = self.options | options | ({"key": key} if "key" in takes else {})
        if self.estimator is None:
            ours = self.schema(batch, successor=True)
            return self.function(nets, self._targets(nets, targets), ours, **options)
        if "advantage" not in (ours := self.schema(batch, successor=False)):
            ours |= self._estimate(nets, targets, batch, None)
        if self.old_policy is not None:
            old = self.old_policy(batch)
            ours |= {x: getattr(old, x) for x in ("logits", "loc", "scale") if hasattr(old, x)}
        return self.function(nets, ours, **options)

    def with_advantage(
        self, nets: Nets, targets: Nets, batch: Batch, *, time_axis: int | None = None
    ) -> Batch:
        """Add what the module's estimator would write, to a rollout that is still in order.

        `time_axis` counts the batch's axes. Without it, it is the estimator's or the example's.
        """
        if self.estimator is None:
            raise TypeError(f"{self.function.__name__} is off-policy, and reads no advantage")
        if self.watch:
            self.watch(self.options, remember=False)
        result, names = jax.tree.map(lambda leaf: leaf, batch), dict(self.schema.entries)
        for key, value in self._estimate(nets, targets, batch, time_axis).items():
            _put(result, names[(key,)], value[..., None])
        return result

    def _estimate(self, nets: Nets, targets: Nets, batch: Batch, time_axis: int | None) -> Batch:
        assert self.estimator is not None
        bootstrap = self._targets(nets, targets).value
        axis = self.estimator.axis(self.schema.batch_shape(batch), time_axis)
        return self.estimator(nets.value, bootstrap, self.schema(batch, successor=True), axis)

    def _targets(self, nets: Nets, targets: Nets) -> Nets:
        roles = {x: getattr(targets if x in self.delayed else nets, x) for x in self.bootstraps}
        return Networks.tree_unflatten(tuple(roles), tuple(roles.values()))


def _find(batch: Any, key: Key) -> Any:
    for part in key:
        batch = batch.get(part) if isinstance(batch, Mapping) else None
    return batch


def _required(batch: Any, key: Key) -> Any:
    if not isinstance(batch, dict):
        raise TypeError(f"the batch is a {type(batch).__name__}; convert it with bridge.to_jax")
    if (found := _find(batch, key)) is None:
        raise KeyError(f"the batch has no '{'.'.join(key)}', which the loss reads")
    return found


def _put(batch: Batch, key: Key, value: Any) -> None:
    for part in key[:-1]:
        batch = batch.setdefault(part, {})
    batch[key[-1]] = value
