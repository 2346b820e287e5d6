"""The protocol that every env follows, whatever its source."""

import abc
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, ModuleType
from typing import Any, NoReturn, Self, TypeAlias

import jax
import numpy as np

from jrl import specs
from jrl.batch import Batch
from jrl.specs import Box, Discrete, Spec, entries

Step: TypeAlias = tuple[Any, Batch, Any]

AGENTS = "agents"
FLAG = Discrete(2, (), bool)
NAN_FLAG = "an env gave NaN as 'terminated' or 'truncated'; expected True or False"
TAKEN_NAMES = frozenset(
    {"observation", "reward", "terminated", "truncated", "done", "action_mask", "raw_reward"}
    | {"episode_return", "episode_length", "agents"}
)


class Env(abc.ABC):
    """`num_envs` copies of an environment, which step together and restart as they end.

    Every array has the leading axis `[num_envs]`. A JAX env is pure: what changes is in `state`,
    a pytree, so its calls work under `jit`, `scan` and `vmap`. A host env takes the same calls and
    returns NumPy arrays, but it cannot go back: it accepts only the state that it last returned.
    No env may write to an array after returning it.

    Attributes:
        num_envs: How many copies there are.
        observation_spec: The observation of one copy.
        action_spec: The action of one copy.
        extras_spec: Any entries of `next` beyond the five standard ones, by name. An env with
            masks has `action_mask` among them; see `action_mask`.
        info_keys: Those of the extras that are numbers from the simulator's `info`.
        jittable: Whether this is a JAX env.
    """

    num_envs: int
    observation_spec: Spec
    action_spec: Spec
    extras_spec: Mapping[str, Spec] = MappingProxyType({})
    info_keys: tuple[str, ...] = ()
    jittable: bool

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Start an episode in every copy, and return `(state, observation)`.

        The key also seeds all the episodes that follow.
        """

    @abc.abstractmethod
    def step(self, state: Any, action: Any, truncate: Any = None) -> Step:
        """Take one step in every copy.

        Args:
            state: What `reset` or the last `step` returned.
            action: Continuous actions outside the spec's bounds reach the simulator clipped. NaN
                raises; inside `jit`, where nothing can, it makes that copy's reward NaN.
            truncate: Optional flags `[num_envs]`: the episodes to cut short after this step.

        Returns:
            `(state, next, observation)`. `next` holds the true successor `observation`, and
            `reward`, `terminated`, `truncated` and `done`, each `[num_envs]`. The last result is
            what to act on: the successor, or the new episode's first observation where `done`.
        """

    def render(self, state: Any = None) -> np.ndarray:
        """Draw the first copy as it is now, as uint8 RGB `[height, width, 3]`.

        Args:
            state: The env's latest state. Only a JAX env needs it.

        Raises:
            ValueError: The env cannot draw itself. The message says what it lacks.
        """
        raise ValueError(f"{type(self).__name__} cannot render: it has no `render` method")

    def close(self) -> None:  # noqa: B027
        """Release simulators and worker processes. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Adapter(Env):
    """An env that stands between jrl and a simulator.

    Attributes:
        check: Whether every step compares the simulator's own output, before any cast, with what
            the simulator declares.
    """

    check: bool
    # What it was built from, by which a resumed run tells envs apart.
    _id: str | None = None
    _library: str | None = None  # Only if that library built it from the id.
    _keywords: Mapping[str, Any] = MappingProxyType({})
    _settings: Callable[[], list[dict[str, Any]]] = list  # Each copy's, where no id tells them.
    _settings_of_twin: Callable[[], list[dict[str, Any]]] = list  # Those of one built anew.
    _hides_score = False


def successor(observation: Any, reward: Any, terminated: Any, truncated: Any) -> Batch:
    """Lay out the standard entries of `next`."""
    return {
        "observation": observation,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }


def reward_spec() -> Box:
    """One reward, or a sum of them."""
    return Box((), jax.dtypes.canonicalize_dtype(float))


def agents_spec(names: Sequence[str]) -> Spec:
    """Describe `next["agents"]`: each agent's `reward`, `terminated`, `truncated` and `active`."""
    flags = dict.fromkeys(("terminated", "truncated", "active"), Box((), bool, 0, 1))
    return {name: {"reward": reward_spec(), **flags} for name in names}


def admit_actions(
    spec: Spec, action: Any, num_envs: int, xp: ModuleType, step: int | None = None
) -> list[Any]:
    """Check a batch of actions, and return its leaves, clipped to the bounds of each Box.

    Args:
        spec: The action of one env.
        action: Arrays `[num_envs, ...]`.
        num_envs: How many envs act.
        xp: `numpy` or `jax.numpy`.
        step: How many steps have passed since the reset, for messages.

    Raises:
        ValueError: Its keys, shapes or dtypes are wrong, or it holds NaN and is not being traced.
    """
    leaves = []
    for name, leaf, value in entries(spec, action, "action"):
        if isinstance(value, dict):
            raise ValueError(f"'{name}' is a dict of {list(value)}; expected {leaf}")
        value = xp.asarray(value)
        if value.shape != (shape := (num_envs, *leaf.shape)):
            raise ValueError(f"'{name}' has shape {value.shape}; expected {shape}")
        if leaf.dtype.kind != "f" and value.dtype.kind not in "iub":
            raise ValueError(f"'{name}' has dtype {value.dtype}; expected integers for {leaf}")
        if isinstance(leaf, Box):
            value = xp.minimum(xp.maximum(value, leaf.low), leaf.high)
            known = xp is np or not isinstance(value, jax.core.Tracer)
            if known and np.count_nonzero(xp.isnan(value)):
                _refuse_nan(name, np.asarray(value), step)
        leaves.append(value)
    return leaves


def _refuse_nan(name: str, value: np.ndarray, step: int | None) -> NoReturn:
    copies = np.isnan(value).reshape(len(value), -1).any(1).nonzero()[0].tolist()
    when = "" if step is None else f" at step {step}"
    raise ValueError(
        f"'{name}' is NaN{when}, in envs {copies}. "
        "Look for NaN or infinity in the observation or in the policy's weights."
    )


def check_action_values(spec: Spec, leaves: list[Any]) -> None:
    """Raise if admitted actions are still invalid: NaN, or a choice that does not exist."""
    for (name, leaf, _), value in zip(entries(spec, spec, "action"), leaves, strict=True):
        dtype = np.int64 if isinstance(leaf, Discrete) else leaf.dtype
        allowed = Box(leaf.shape, dtype, leaf.low, leaf.high)
        specs.check(allowed, np.asarray(value, dtype), (len(value),), name=name)


def check_info_keys(keys: str | Sequence[str]) -> tuple[str, ...]:
    """Return the keys as a tuple, or raise if one cannot name a new entry of `next`."""
    keys = (keys,) if isinstance(keys, str) else tuple(keys)
    for key in keys:
        if not isinstance(key, str):
            raise ValueError(f"'info_keys' holds {key!r}; expected strings")
        if key in TAKEN_NAMES:
            raise ValueError(
                f"'info_keys' holds '{key}', which jrl itself uses in 'next'. "
                "Give the entry another name in the env's info."
            )
    return tuple(dict.fromkeys(keys))


def as_frame(image: Any) -> np.ndarray:
    """Copy what a simulator drew into uint8 RGB, or raise if it is no picture."""
    frame = np.asarray(image)
    frame = frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim != 3 or frame.shape[-1] not in (1, 3, 4) or frame.dtype.kind not in "iuf":
        raise ValueError(
            f"the env drew {frame.dtype} of shape {frame.shape}; expected [height, width, 3]"
        )
    if frame.dtype.kind == "f":
        frame = np.rint(frame * 255 if frame.max() <= 1 else frame)
    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).clip(0, 255).astype(np.uint8)


def check_signals(reward: Any, terminated: Any, truncated: Any) -> None:
    """Raise unless each env gave one finite reward and two boolean flags."""
    for value in reward:
        array = np.asarray(value)
        if array.shape or array.dtype.kind not in "iuf" or not np.isfinite(array):
            raise ValueError(f"'next.reward' is {value!r}; expected one finite number")
    for name, flags in (("next.terminated", terminated), ("next.truncated", truncated)):
        for flag in flags:
            specs.check(FLAG, flag, name=name)
