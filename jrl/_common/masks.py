"""Masks of legal actions: their one layout, and how each convention is brought into it."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.batch import Shape
from jrl.specs import Box, Discrete, Spec

MASK = "action_mask"
_WAY_OUT = "To ignore the env's masks, pass masks=False to its adapter."


def mask_spec(action_spec: Spec) -> Spec:
    """Describe the mask of an action: `[*shape, max n]` flags for a Discrete, None for a Box.

    Examples:
        >>> mask_spec({"gear": Discrete(3), "throttle": Box()})
        {'gear': Discrete(2, (3,), bool), 'throttle': None}
    """

    def describe(leaf: Box | Discrete) -> Discrete | None:
        return Discrete(2, _mask_shape(leaf), bool) if isinstance(leaf, Discrete) else None

    return jax.tree.map(describe, action_spec)


def mask_in(observation: Any, action_spec: Spec, observation_spec: Spec | None = None) -> Any:
    """Find the `action_mask` entries of an observation, and lay them out as `mask_spec` says.

    An entry may lie beside one agent's observation or stand for the whole action. Of frames that
    `FrameStack` has stacked, the newest counts. This works under `jit`.

    Args:
        observation: A batch `[N, ...]`, before any normalisation.
        action_spec: The action of one env.
        observation_spec: With it, the observation may have any batch axes, or none.

    Returns:
        The mask, or None if the observation holds none or the action has no discrete part.

    Examples:
        >>> observation = {"board": np.zeros((2, 9)), "action_mask": np.array([[1, 0], [0, 0]])}
        >>> mask_in(observation, Discrete(2)).tolist()
        [[True, False], [True, True]]
    """
    given = locate(observation, action_spec)
    if given is None:
        return None
    shape = np.shape(jax.tree.leaves(given)[0])
    if observation_spec is None:
        batch_shape = shape[:1] if len(shape) > 1 else ()
    else:
        own = jax.tree.leaves(locate(observation_spec, action_spec))[0].shape
        batch_shape = shape[: len(shape) - len(own)]
    return _fit(given, action_spec, batch_shape, f"observation.{MASK}", stacked=True)


def as_mask(given: Any, action_spec: Spec, batch_shape: Shape = (), name: str = MASK) -> Any:
    """Lay a simulator's mask out as `mask_spec` says.

    Args:
        given: Flags, nested as the action is; a lone array will do for the action's only discrete
            part. Several choices may come as rows, joined end to end, or as a tuple. A part that
            is None or left out is all legal, and so is a row with no legal action.
        action_spec: The action of one env.
        batch_shape: The leading axes of `given`.
        name: What messages call `given`.

    Examples:
        >>> as_mask(np.array([0, 1, 1, 0, 1]), Discrete([2, 3])).tolist()
        [[False, True, False], [True, False, True]]
    """
    return _fit(given, action_spec, batch_shape, name, stacked=False)


def holds_mask(observation_spec: Spec, action_spec: Spec) -> bool:
    """Whether observations of this spec hold a mask. Raises if it does not fit the action."""
    given = locate(observation_spec, action_spec)
    if given is None:
        return False
    example = jax.tree.map(lambda leaf: np.zeros(leaf.shape, bool), given)
    as_mask(example, action_spec, name=f"observation.{MASK}")
    return True


def locate(observation: Any, action_spec: Spec) -> Any:
    """Pick the masks out of an observation or its spec, and nest them as the action is."""
    if not count_choices(action_spec):
        return None
    parts = _parts(observation)
    if MASK in parts:
        return parts[MASK]
    holders = [key for key, part in parts.items() if _has_entry(part)]
    wanted = _parts(action_spec)
    if holders and wanted.keys() >= set(holders):
        found = {key: locate(parts[key], wanted[key]) for key in holders}
        return found if jax.tree.leaves(found) else None
    if len(holders) > 1:
        raise ValueError(
            f"the observation has an '{MASK}' under each of {holders}, "
            f"which are not parts of the action {action_spec}. {_WAY_OUT}"
        )
    return locate(parts[holders[0]], action_spec) if holders else None


def count_choices(action_spec: Spec) -> int:
    """How many parts of the action are discrete."""
    return sum(isinstance(leaf, Discrete) for leaf in jax.tree.leaves(action_spec))


def _parts(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    return dict(enumerate(node)) if isinstance(node, tuple | list) else {}


def _has_entry(node: Any) -> bool:
    return any(key == MASK or _has_entry(part) for key, part in _parts(node).items())


def _mask_shape(leaf: Discrete) -> Shape:
    return (*leaf.shape, int(np.max(leaf.n)))


def _fit(given: Any, spec: Spec, batch_shape: Shape, name: str, stacked: bool) -> Any:
    if isinstance(spec, Discrete):
        return _fit_choice(given, spec, batch_shape, name, stacked)
    if isinstance(spec, Box):
        return None
    wanted = _parts(spec)
    parts = _parts(given) if _is_nested(given) else {}
    if given is not None and not (parts and wanted.keys() >= parts.keys()):
        if count_choices(spec) > 1:
            got = f"the parts {list(parts)}" if parts else "one array"
            raise ValueError(f"'{name}' has {got}; expected a mask for each of {spec}. {_WAY_OUT}")
        parts = {key: given for key, part in wanted.items() if count_choices(part)}
    fitted = {
        key: _fit(parts.get(key), part, batch_shape, f"{name}.{key}", stacked)
        for key, part in wanted.items()
    }
    return fitted if isinstance(spec, Mapping) else type(spec)(fitted.values())


def _is_nested(given: Any) -> bool:
    """Whether this holds several masks. An array or a plain list of flags is one."""
    if isinstance(given, tuple | list):
        return not all(map(np.isscalar, given))
    return isinstance(given, Mapping)


def _fit_choice(given: Any, leaf: Discrete, batch_shape: Shape, name: str, stacked: bool) -> Any:
    shape = _mask_shape(leaf)
    exists = np.arange(shape[-1]) <= leaf.high[..., None]
    if given is None:
        return np.broadcast_to(exists, (*batch_shape, *shape))
    if isinstance(given, Mapping):
        raise ValueError(f"'{name}' is a dict of {list(given)}; expected an array. {_WAY_OUT}")
    xp = jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(given)) else np
    axes = len(batch_shape)
    flags = xp.concatenate(given, axes) if _is_nested(given) else xp.asarray(given)
    if flags.dtype.kind not in "biuf":
        raise ValueError(f"'{name}' is {given!r}; expected flags of shape {shape}. {_WAY_OUT}")
    came = flags.shape[axes:]
    while not _has_rows(own := flags.shape[axes:], shape):
        if own == (exists.sum(),):  # Choices of different sizes, joined end to end.
            flags = flags[..., np.cumsum(exists) - 1]
            break
        if not stacked or len(own) < 2:
            raise ValueError(f"'{name}' has shape {came}; expected {shape} for {leaf}. {_WAY_OUT}")
        flags = flags[..., -1]
    legal = (flags > 0).reshape(*batch_shape, *shape) & exists
    return legal | (exists & ~legal.any(-1, keepdims=True))


def _has_rows(own: Shape, shape: Shape) -> bool:
    """Whether only a reshape is wanting: for unit axes, or for one choice among a board's cells."""
    if math.prod(shape[:-1]) == 1:
        return math.prod(own) == shape[-1]
    return [size for size in own if size != 1] == [size for size in shape if size != 1]
