"""Checkpoints, through Orbax, which makes one visible only once it is whole."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.training._loops import RunState
from jrl.training._settings import is_key, named_leaves


class Checkpoints:
    """Keeps the two latest. Each holds the state's arrays by name, and the metrics so far."""

    def __init__(self, path: Path) -> None:
        import orbax.checkpoint as ocp  # Slow to import, and most runs keep nothing.

        self._path, self._args = path, ocp.args
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        with jax.set_mesh(None):
            self._manager = ocp.CheckpointManager(path, options=options)

    def save(self, step: int, state: RunState, metrics: list[Any]) -> None:
        arrays = _storable(state)
        for name, array in arrays.items():
            # The last step of a round can ruin the weights while its loss was still finite.
            if name.startswith("agent.nets") and not jnp.isfinite(array).all():
                raise FloatingPointError(
                    f"'{name}' became NaN or infinite by step {step:,}. "
                    "Checkpoints from before are kept."
                )
        items = {
            "state": self._args.StandardSave(arrays),
            "history": self._args.JsonSave({"rows": metrics}),
        }
        with jax.set_mesh(None):
            self._manager.save(step, args=self._args.Composite(**items))

    def restore(self, fresh: RunState) -> tuple[RunState, list[Any]]:
        """The latest state and its metrics, or `fresh` and none."""
        step = self._manager.latest_step()
        if step is None:
            return fresh, []
        expected = _storable(fresh)
        items = {"state": self._args.StandardRestore(expected), "history": self._args.JsonRestore()}
        try:
            with jax.set_mesh(None):
                found = self._manager.restore(step, args=self._args.Composite(**items))
        except (OSError, ValueError, KeyError) as error:
            raise ValueError(
                f"{self._path / str(step)} is damaged, or holds other networks or another "
                f"optimiser than this run's. Remove it to go on from an earlier one. {error}"
            ) from error

        def revive(name: str, like: Any) -> Any:
            value = found["state"].get(name, like)
            if not isinstance(like, jax.Array):
                return value
            if is_key(like):
                value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(like))
            return value.copy()  # Only what XLA owns can be donated.

        leaves = [revive(name, like) for name, like in named_leaves(fresh).items()]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves), found["history"]["rows"]

    def close(self) -> None:
        with jax.set_mesh(None):
            self._manager.close()


def _storable(state: RunState) -> dict[str, Any]:
    """Orbax stores no empty arrays, and keys go as their bits."""

    def as_array(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return np.asarray(leaf)
        return jax.random.key_data(leaf) if is_key(leaf) else leaf

    return {name: as_array(leaf) for name, leaf in named_leaves(state).items() if np.size(leaf)}
