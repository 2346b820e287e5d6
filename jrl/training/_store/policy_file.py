"""A trained policy as one `.npz` file: its arrays by name, and a JSON header to rebuild it from."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import agents
from jrl._common.acting import CompletePolicy
from jrl._common.files import publish
from jrl._common.flat import Flat
from jrl._common.moments import Moments, Normalizer
from jrl.collectors import Policy
from jrl.training._store import changed_defaults, fingerprints, format_1
from jrl.training._store.arrays import bits_of, fill, is_key, named_leaves
from jrl.training._store.as_json import CUSTOM, spec_from_json
from jrl.training._store.checkpoint import open_arrays

POLICY_FILE, BEST_POLICY_FILE = "policy.npz", "best_policy.npz"
FORMAT_VERSION = 2
# Only static settings shape a policy. These do not, and JSON cannot rebuild them.
_TRAINING_ONLY = ("optimizer", "frames")


def save_policy(path: Path, policy: Any, record: dict[str, Any], step: int) -> None:
    """Save a `CompletePolicy`. `record` is its run's, and `step` that of its checkpoint."""
    arrays: dict[str, Any] = {k: _as_numpy(x) for k, x in stored_leaves(policy).items()}
    header = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "began_in_format": record["began_in_format"],
        "settings": record["settings"],
        "kept_settings": record["kept_settings"],
        "defaults_revision": record["defaults_revision"],
        "networks": record["fingerprints"]["networks"],
        "reads_mask": policy.masked,
        "takes_raw": policy.takes_raw,
        "normalizers": [
            {"clip": layer.clip, "shapes": [m and m.mean.shape for m in layer.moments]}
            for layer in policy.normalizers
        ],
    }
    with publish(path) as draft, draft.open("wb") as file:
        np.savez(file, header=json.dumps(header), **arrays)


def step_of(path: Path) -> int:
    """The step of the checkpoint that a policy was saved with, or 0 if the file does not tell."""
    with (
        contextlib.suppress(OSError, ValueError),
        _blaming(path),
        contextlib.ExitStack() as closing,
    ):
        return int(json.loads(np.asarray(open_arrays(path, closing)["header"]).item())["step"])
    return 0


def load_policy(
    path: str | os.PathLike[str], agent: agents.Agent | None = None, *, best: bool = False
) -> Policy:
    """Load the policy that `train` left in a directory, or a copy of that `policy.npz`.

    Args:
        path: The directory or the file.
        agent: The agent as it was given to `train`. It is needed only if it had networks of your
            own, or is of a class of your own.
        best: Whether to load the directory's best policy by its evaluations, and not its latest.

    Raises:
        ValueError: The file is damaged, is from a newer jrl, or does not fit `agent`.
    """
    path = _file_of(Path(path).expanduser(), best)
    with _blaming(path), contextlib.ExitStack() as closing:
        arrays = {name: np.asarray(x) for name, x in open_arrays(path, closing).items()}
        header = json.loads(arrays.pop("header").item())
        version = header["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{path} has format {version}, from a newer jrl than this one")
    with _blaming(path):
        settings = header["settings"]
        specs = [spec_from_json(settings[key]) for key in ("observation_spec", "action_spec")]
        if header.get("began_in_format", version) == 1:
            specs[0] = format_1.observation_spec(specs[0])
        builder = agent or _agent_of(settings, len(arrays))
    if builder is None:
        raise ValueError(
            f"{path} is from your own networks, cell or class ({settings['agent']}): "
            "pass that 'agent'"
        )
    # An error in building the user's own agent is not the file's.
    with contextlib.nullcontext() if agent else _blaming(path):
        builder = changed_defaults.as_it_began(builder, changed_defaults.kept_by(header, builder))
        skeleton, nets = _skeleton(builder, header, specs)
    expected = stored_leaves(skeleton, "policy." if version > 1 else "")
    for name in sorted(arrays.keys() | expected.keys()):
        stored, needed = (tree[name].shape if name in tree else None for tree in (arrays, expected))
        if stored != needed and not (name in expected and is_key(expected[name])):
            raise ValueError(f"{path} has {stored} for '{name}', where the agent has {needed}")
    if agent is not None and "networks" in header:
        ours = fingerprints.of_networks(nets, *specs)
        if changed := fingerprints.differences(header["networks"], ours, "agent"):
            raise ValueError(f"{path} is from other networks: {'; '.join(changed)}")
    leaves = [_as_jax(arrays[name], like) for name, like in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(skeleton), leaves)


def _file_of(path: Path, best: bool) -> Path:
    if not path.is_dir():
        if best and path.exists():
            raise ValueError(f"best=True chooses a file in a run's directory, and {path} is a file")
        return path
    if best and not (path / BEST_POLICY_FILE).exists():
        raise FileNotFoundError(f"{path} has no {BEST_POLICY_FILE}: its run saved no evaluation")
    return path / (BEST_POLICY_FILE if best else POLICY_FILE)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Whatever goes wrong in reading what a file says, the error names the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged, or not a jrl policy: {error!r}") from error


def _agent_of(settings: dict[str, Any], arrays: int) -> agents.Agent | None:
    """The built-in agent that a header describes, or None if it is the user's own."""
    name, options = settings["agent"], settings["options"]
    kind = getattr(agents, name) if name in agents.__all__ else None
    is_agent = isinstance(kind, type) and issubclass(kind, agents.Agent)
    if kind is None or not is_agent or CUSTOM in (options["networks"], options.get("cell")):
        return None
    if len(options["hidden"]) > arrays:  # Building so many layers could take hours.
        raise ValueError(f"it names {len(options['hidden'])} layers, and has {arrays} arrays")
    static = {field.name for field in dataclasses.fields(kind) if field.metadata.get("static")}
    return kind(**{k: x for k, x in options.items() if k in static and k not in _TRAINING_ONLY})


def _skeleton(agent: agents.Agent, header: dict[str, Any], specs: list[Any]) -> tuple[Policy, Any]:
    """The structure and shapes of the policy, and of all the networks."""

    def normalizer(stored: dict[str, Any]) -> Normalizer:
        shapes = [None if shape is None else (shape, shape, ()) for shape in stored["shapes"]]
        return Normalizer(tuple(x and Moments(*map(jnp.zeros, x)) for x in shapes), stored["clip"])

    def build() -> tuple[Policy, Any]:
        state = agent.init(jax.random.key(0), *specs)
        policy = agent.policy(state.replace(normalizer=None))  # The header lists them all.
        policy = CompletePolicy.of(policy, *map(normalizer, header["normalizers"]))
        if header["format_version"] > 1:
            policy = CompletePolicy.of(
                policy,
                specs=Flat.of(tuple(specs)),
                masked=header["reads_mask"],
                trained_on="env" if "num_envs" in header["settings"] else "data",
                takes_raw=header.get("takes_raw", False),
                maps=sum("MapObservation" in x for x in header["settings"].get("transforms", ())),
            )
        return policy, state.nets

    return jax.eval_shape(build)


def stored_leaves(policy: Any, prefix: str = "policy.") -> dict[str, Any]:
    """Its leaves in their order. In a file, each normaliser holds the rest as its `policy`."""
    moments: dict[str, Any] = {}
    for normalizer in policy.normalizers:
        moments |= named_leaves(normalizer.moments, f"{prefix}moments")
        prefix += "policy."
    return named_leaves(policy.policy, prefix.rstrip(".")) | moments


def filled(like: Policy, arrays: dict[str, Any], prefix: str, owner: str) -> Policy:
    """A policy like this one, with the leaves that a checkpoint has under `prefix`."""
    leaves = stored_leaves(like, prefix)
    found = fill(arrays, "", leaves, owner)
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in leaves])


def _as_numpy(leaf: jax.Array) -> np.ndarray:
    """NumPy's format knows neither keys nor bfloat16."""
    array = np.asarray(bits_of(leaf))
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _as_jax(array: Any, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(array) if is_key(like) else jnp.asarray(array, like.dtype)
