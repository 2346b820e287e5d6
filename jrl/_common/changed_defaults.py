"""Defaults and presets that have changed, so that a stored run can keep what it began with."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Change(NamedTuple):
    """One setting of one agent, in the values of `settings.json`.

    Attributes:
        before: What a run that is older than the change had, also if it did not record the setting.
        now: What the same call gives today.
        shapes_networks: Whether a run that starts from such a one needs the earlier value too.
    """

    before: Any
    now: Any
    shapes_networks: bool


CHANGES: dict[str, dict[str, Change]] = {
    "CQL": {"bc_warmup_steps": Change(0, 40_000, False)},
    "CrossQ": {"batch_norm": Change("renorm", "crossq", True)},
    "FQL": {"critic_layer_norm": Change(False, True, True)},
    "IQL": {"squashed": Change(True, False, True)},
    "SAC": {"target_entropy": Change(None, {"PerDimension": {"entropy": -0.5}}, False)},
}


def completed(agent_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's options, with those that it had before they were settings."""
    changes = CHANGES.get(agent_name, {})
    return {name: change.before for name, change in changes.items()} | dict(options)
