"""Metrics that add up inside compiled code between two reports, and the watch for NaN."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl import collectors
from jrl._common.flat import Flat
from jrl._common.moments import add
from jrl._common.pytrees import pytree
from jrl.batch import Batch, align, key_name
from jrl.losses import Info
from jrl.specs import Discrete

# The names of `train`'s own metrics.
_TAKEN = ("step", "seconds", "episode_return", "episode_length")


class Readings(NamedTuple):
    """What one round gives: each metric's sum and count, and for each key whether it went bad."""

    sums: dict[str, tuple[Any, Any]]
    faults: dict[str, jax.Array]

    def join(self, other: "Readings") -> "Readings":
        """Add the loss's readings to these. One whose name is taken becomes `info_NAME`."""
        renamed = {f"info_{k}" if k in self.sums else k: x for k, x in other.sums.items()}
        return Readings(self.sums | renamed, self.faults | other.faults)


def scalars(info: Info) -> Info:
    return {name: jnp.asarray(x, jnp.float32) for name, x in info.items() if jnp.ndim(x) == 0}


def of_updates(sums: Info, count: Any) -> Readings:
    """From the sums of `count` updates' scalars. Only loss terms can go bad."""
    return Readings(
        {_unique(name, "info"): (x, count) for name, x in sums.items()},
        {name: ~jnp.isfinite(x) for name, x in sums.items() if name.startswith("loss")},
    )


def of_rollout(batch: Batch, episodes: Batch, info_keys: Sequence[str]) -> Readings:
    """From the episodes that ended, by `track_episodes`, and from the data themselves."""
    done, after = episodes["done"], batch["next"]

    def at_ends(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        counted = align(done, values, "next.done", "info") & ~jnp.isnan(values)
        return jnp.sum(values, where=counted, dtype=jnp.float32), counted.sum()

    sums = {name: at_ends(episodes[name]) for name in ("episode_return", "episode_length")}
    sums |= {_unique(key, "env"): at_ends(after[key]) for key in info_keys}
    watched = {key: batch[key] for key in ("observation", "action", "next")}
    return Readings(sums, of_data(watched).faults)


def of_data(batch: Batch) -> Readings:
    """Whether a batch's observations, actions and rewards went bad, outside its padding."""
    after = batch.get("next", {})
    watched: Batch = {key: batch[key] for key in ("observation", "action") if key in batch}
    watched["next"] = {key: after[key] for key in ("observation", "reward") if key in after}
    faults = {}
    for path, x in jax.tree.leaves_with_path(watched):
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            continue
        name, good = key_name(path), jnp.isfinite(x)
        if name.startswith("next.observation") and "terminated" in after:
            # Nothing reads the successor of an ending.
            good |= align(after["terminated"], x, "next.terminated", name) != 0
        if isinstance(batch.get("mask"), jax.Array):
            good |= align(batch["mask"], x, "mask", name) == 0
        faults[name] = ~good.all()
    return Readings({}, faults)


def _unique(name: str, owner: str) -> str:
    return f"{owner}_{name}" if name in _TAKEN or name.startswith("evaluation_") else name


@pytree
@dataclasses.dataclass(frozen=True)
class Totals:
    """The readings of many rounds, in two arrays, so that they reach the host in two transfers.

    Attributes:
        sums: `[2, 2, metrics]`: sums and counts, and then the rounding error of each.
        failed_at: For each watched key, the first round in which it went bad, or -1.
    """

    sums: Any
    failed_at: Any
    metrics: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    watched: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, metrics: Any, watched: Any, earlier: dict[str, Any] | None = None) -> Self:
        """Totals with a place for each name. They start from 0, or from earlier `sums_by_name`."""
        sums = np.zeros((2, 2, len(metrics)), np.float32)
        for i, name in enumerate(metrics):
            sums[..., i] = (earlier or {}).get(name, 0)
        return cls(sums, np.full(len(watched), -1, np.int32), tuple(metrics), tuple(watched))

    def add(self, readings: Readings, rounds: jax.Array) -> Self:
        pairs = [readings.sums.get(name, (0, 0)) for name in self.metrics]
        terms = jnp.array(pairs, jnp.float32).reshape(-1, 2).T
        faults = jnp.array([readings.faults.get(name, False) for name in self.watched], bool)
        return dataclasses.replace(
            self,
            sums=jnp.stack(add(self.sums[0], self.sums[1], terms)),
            failed_at=jnp.where(faults & (self.failed_at < 0), rounds, self.failed_at),
        )

    def means(self) -> dict[str, Any]:
        """Each metric's mean, or NaN where it had no values."""
        with np.errstate(invalid="ignore"):
            return dict(zip(self.metrics, self.sums[0, 0] / self.sums[0, 1], strict=True))

    def failures(self) -> dict[str, int]:
        """The keys that went bad, each with its first such round."""
        pairs = zip(self.watched, self.failed_at, strict=True)
        return {name: int(rounds) for name, rounds in pairs if rounds >= 0}

    def sums_by_name(self) -> dict[str, Any]:
        """The sums as JSON."""
        return {name: self.sums[..., i].tolist() for i, name in enumerate(self.metrics)}


class Watch:
    """Stops a run at values that are not finite, and names their first cause.

    Networks may be made for NaN in observations, and a loss may leave a dataset's column unused.
    So such a value is only a suspect, which is named if a loss, an action or a weight goes bad.

    Attributes:
        failed: Whether it has stopped the run, whose state must then not be saved.
    """

    def __init__(self, online: bool) -> None:
        self._may_be_unread = ("observation",) if online else ("observation", "action", "reward")
        self._suspects: dict[str, int] = {}
        self.failed = False

    def review(self, failures: dict[str, int], spoils_replay: Callable[[], bool]) -> None:
        """Raise or warn, given the first step at which each of these keys went bad."""
        faults = {
            name: step
            for name, step in failures.items()
            if name.removeprefix("next.").partition(".")[0] not in self._may_be_unread
        }
        known = faults | self._suspects
        new = {name: step for name, step in sorted(failures.items()) if name not in known}
        self._suspects |= new
        if faults:
            step = min(faults.values())
            names = sorted(name for name, at in faults.items() if at == step)
            names = [name for name in names if not name.startswith("loss")] or names
            listed = ", ".join(f"'{name}'" for name in names)
            self.fail(f"{listed} became NaN or infinite at step {step:,}.")
        if new and spoils_replay():
            self.fail("The networks give no action for it.")
        for name, step in new.items():
            warnings.warn(
                f"'{name}' is NaN or infinite at step {step:,}. "
                "The run goes on as long as that reaches no loss and no weight.",
                stacklevel=2,
            )

    def fail(self, message: str) -> NoReturn:
        self.failed = True
        suspects = sorted(self._suspects.items(), key=lambda pair: pair[1])
        causes = [f"'{name}' is NaN or infinite at step {step:,}." for name, step in suspects]
        raise FloatingPointError(" ".join([*causes, message, "Checkpoints from before are kept."]))


@jax.jit
def fails_on_bad_rows(policy: Flat, rows: Batch, specs: Flat) -> jax.Array:
    """Try the policy on the first bad observation among the rows, and on the first successor."""

    def fails(observation: Any, read: Any) -> jax.Array:
        leaves = [x.reshape(len(x), -1) for x in jax.tree.leaves(observation)]
        bad = read & ~jnp.concatenate([jnp.isfinite(x) for x in leaves], 1).all(1)
        first = jax.tree.map(lambda x: x[bad.argmax()][None], observation)
        # An infinity can give a valid action and still spoil a gradient, so it is tried as NaN.
        first = jax.tree.map(_infinity_to_nan, first)
        action = collectors.act(policy, first, jax.random.key(0))["action"]
        # NaN logits give the discrete action -1.
        pairs = zip(jax.tree.leaves(specs.tree[1]), jax.tree.leaves(action), strict=True)
        void = [(x == -1 if isinstance(leaf, Discrete) else x != x).any() for leaf, x in pairs]
        return bad.any() & jnp.array(void).any()

    after = rows["next"]
    return fails(rows["observation"], True) | fails(after["observation"], ~after["terminated"])


def _infinity_to_nan(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), np.nan, x) if jnp.issubdtype(x.dtype, jnp.floating) else x
