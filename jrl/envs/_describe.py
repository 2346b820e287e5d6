"""What an env was made of, as JSON."""

import dataclasses
import enum
import hashlib
import math
import os
import re
import sys
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from jrl.envs._code import parts_of
from jrl.envs._env import Adapter, Env
from jrl.envs._jax import JaxEnv
from jrl.envs._transforms.base import Transform, Wrapper, layers

_LISTED_NUMBERS, _LISTED_CHARACTERS = 64, 200
_MOST_TWINS = 10  # So many tosses of a coin all agree once in 512 times.
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
# A date with its time, or the seconds since 1970, as the name of a run or its folder has them.
_TIME = re.compile(r"(?<![\d.])(20\d\d([-_.T]?\d\d){4,5}|[12]\d{9})(\.\d+)?(?!\d)")


def describe(env: Env) -> dict[str, Any]:
    """Say how an env was made, in values that JSON holds and that every process gives alike.

    Returns:
        `env`, the id, or else the name of its class or `step` function; `num_envs`; `transforms`,
        outermost first, with their settings; and `env_keywords`, the simulator's keywords,
        parameters and wrappers. There a large array is a checksum. A function is its name, with a
        checksum of its code and of the values that it reads, which holds for one version of Python.
        Any other object is the name of its kind.

    Examples:
        >>> from jrl.envs import StepLimit, from_gymnasium
        >>> describe(StepLimit(from_gymnasium("Pendulum-v1", g=3.7), 50))
        {'env': 'Pendulum-v1', 'num_envs': 1, 'transforms': [{'StepLimit': {'steps': 50}}],
         'env_keywords': {'g': 3.7}}
    """
    *_, innermost = layers(env)
    keywords = dict(innermost._keywords) if isinstance(innermost, Adapter) else {}
    keywords.pop("render_mode", None)  # It changes nothing that a policy meets.
    return {
        "env": innermost._id if isinstance(innermost, Adapter) else type(innermost).__name__,
        "num_envs": env.num_envs,
        "transforms": [_settings(layer) for layer in layers(env) if isinstance(layer, Wrapper)],
        "env_keywords": stable(keywords),
    }


def _settings(transform: Wrapper) -> dict[str, Any]:
    def number(value: Any) -> Any:
        if callable(value) or not isinstance(transform, Transform):
            return stable(value)
        return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value

    names = [field.name for field in dataclasses.fields(transform)[1:] if field.repr]
    return {type(transform).__name__: {name: number(getattr(transform, name)) for name in names}}


def stable(value: Any) -> Any:
    """Leave out all that differs between processes: addresses, and the order of sets."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        if array.size <= _LISTED_NUMBERS or array.dtype.hasobject:
            return stable(array.tolist())
        return (
            f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
        )
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(stable(key)): stable(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [stable(part) for part in value]
    if isinstance(value, Set):
        return sorted(map(stable, value), key=str)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    parts = callable(value) and parts_of(value, stable)
    return f"{name} ({_PYTHON}: {_checksum(parts)})" if parts else name


def checksum_of_code(members: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """One for each function or value, under the version of Python for which they hold."""
    return {_PYTHON: {name: _checksum(stable(x)) for name, x in members.items()}}


def _checksum(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def checksum_of(env: Env, earlier: Mapping[str, Any] | None = None) -> dict[str, str]:
    """What tells envs apart beyond `describe`: a JAX env's operations, or a host env's settings.

    Args:
        earlier: A stored one. Settings that differ from it are left out if chance sets them, which
            shows in twins of the env. Those are built only then.
    """
    *_, innermost = layers(env)
    if isinstance(innermost, JaxEnv) and innermost._keywords.keys() <= {"reset_period"}:
        return {"step": _checksum(_numbers_in(innermost._computation, (int, float, bytes)))}
    if not isinstance(innermost, Adapter):
        return {}
    found, first = _as_texts(innermost._settings()), None
    changed = {name for name, x in (earlier or {}).items() if found.get(name, x) != x}
    for _ in range(_MOST_TWINS):
        if not changed & found.keys():
            break
        twin = _as_texts(innermost._settings_of_twin())
        first = first or twin
        found = {name: x for name, x in found.items() if twin.get(name) == first.get(name)}
    return found


def _as_texts(copies: list[dict[str, Any]]) -> dict[str, str]:
    found = {}
    for name in sorted({name for copy in copies for name in copy}):
        texts = [repr(without_times(copy[name])) for copy in copies if name in copy]
        text = ", ".join(texts if len({*texts}) > 1 else texts[:1])
        name += f" on {_PYTHON}" * (_PYTHON in text)
        found[name] = (
            text if len(text) <= _LISTED_CHARACTERS or name == "classes" else _checksum(text)
        )
    return found


def without_times(value: Any) -> Any:
    """A script that names its videos or logs by the time of day still builds the same env."""
    return jax.tree.map(lambda x: _TIME.sub("", x) if isinstance(x, str) else x, value)


def _numbers_in(tree: Any, kinds: tuple[type, ...]) -> list[Any]:
    if isinstance(tree, tuple | list | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [x for part in parts for x in _numbers_in(part, kinds)]
    return [tree.name] if isinstance(tree, Primitive) else [tree] * (type(tree) in kinds)


def hides_score(env: Env) -> bool:
    """Whether the simulator may be clipping its rewards where jrl cannot read the true ones."""
    *_, innermost = layers(env)
    return isinstance(innermost, Adapter) and innermost._hides_score


def origin_of(env: Env) -> dict[str, Any]:
    """What rebuilding an env takes beyond `describe`.

    That is the `library` that built it from its id, if one did, and the keywords that are
    `objects`, of which `describe` has only a description.
    """
    *_, innermost = layers(env)
    if not isinstance(innermost, Adapter):
        return {"library": None, "objects": []}
    objects = [name for name, value in innermost._keywords.items() if not is_literal(value)]
    return {"library": innermost._library, "objects": objects}


def is_literal(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and is_literal(part) for key, part in value.items())
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    is_plain = isinstance(value, int | float | str | np.number | os.PathLike | None)
    return is_plain and not isinstance(value, enum.Enum)
