"""A trained policy as one `.npz` file: its arrays by name, and a JSON header to rebuild it from."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import agents
from jrl._files import publish
from jrl.collectors import Policy
from jrl.envs._normalize import FrozenPolicy, Moments
from jrl.training._settings import CUSTOM, is_key, named_leaves, spec_from_json

POLICY_FILE = "policy.npz"
FORMAT_VERSION = 1
# These settings have no bearing on how a policy acts, and JSON cannot rebuild them.
_TRAINING_ONLY = ("optimizer", "sampler", "frames")


def save_policy(path: Path, policy: Policy, settings: dict[str, Any]) -> None:
    header = {"format_version": FORMAT_VERSION, "settings": settings}
    arrays: dict[str, Any] = {name: _as_numpy(leaf) for name, leaf in named_leaves(policy).items()}
    normalizers = []
    while isinstance(policy, FrozenPolicy):
        shapes = [None if moments is None else moments.mean.shape for moments in policy.moments]
        normalizers.append({"clip": policy.clip, "shapes": shapes})
        policy = policy.policy
    with publish(path) as draft, draft.open("wb") as file:
        np.savez(file, header=json.dumps(header | {"normalizers": normalizers}), **arrays)


def load_policy(path: str | os.PathLike[str], agent: agents.Agent | None = None) -> Policy:
    """Load the policy that `train` left in a directory, or a copy of that `policy.npz`.

    Args:
        path: The directory or the file.
        agent: The agent as it was given to `train`. It is needed only if it had networks of your
            own, or is of a class of your own.

    Raises:
        ValueError: The file is damaged, is from a newer jrl, or does not fit `agent`.
    """
    path = Path(path).expanduser()
    path = path / POLICY_FILE if path.is_dir() else path
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").item())
        version = header["format_version"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or not a jrl policy: {error!r}") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, from a newer jrl than this one")

    skeleton = _skeleton(agent or _agent_of(header["settings"], path), header)
    expected = named_leaves(skeleton)
    for name in sorted(arrays.keys() | expected.keys()):
        stored, needed = (tree[name].shape if name in tree else None for tree in (arrays, expected))
        if stored != needed and not (name in expected and is_key(expected[name])):
            raise ValueError(f"{path} has {stored} for '{name}', where the agent has {needed}")
    leaves = [_as_jax(arrays[name], like) for name, like in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(skeleton), leaves)


def _agent_of(settings: dict[str, Any], path: Path) -> agents.Agent:
    name, options = settings["agent"], settings["options"]
    if name not in agents.__all__ or options["networks"] == CUSTOM:
        raise ValueError(f"{path} is from your own networks or class ({name}): pass that 'agent'")
    return getattr(agents, name)(**{k: x for k, x in options.items() if k not in _TRAINING_ONLY})


def _skeleton(agent: agents.Agent, header: dict[str, Any]) -> Policy:
    """The policy's structure and shapes."""
    specs = [spec_from_json(header["settings"][key]) for key in ("observation_spec", "action_spec")]

    def build() -> Policy:
        policy = agent.policy(agent.init(jax.random.key(0), *specs))
        for layer in reversed(header["normalizers"]):
            moments = [
                None if shape is None else Moments(*map(jnp.zeros, (shape, shape, ())))
                for shape in layer["shapes"]
            ]
            policy = FrozenPolicy(policy, tuple(moments), layer["clip"])
        return policy

    return jax.eval_shape(build)


def _as_numpy(leaf: jax.Array) -> np.ndarray:
    """NumPy's format knows neither keys nor bfloat16."""
    array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _as_jax(array: Any, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(array) if is_key(like) else jnp.asarray(array, like.dtype)
