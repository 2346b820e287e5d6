"""Defaults and presets that have changed, so that a stored run can keep what it began with.

To change one, add a `Change` to `CHANGES`, with a `revision` above that of any release.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jrl import agents
from jrl.training._store.as_json import plain


class Change(NamedTuple):
    """One setting of one agent, in the values of `settings.json`.

    Attributes:
        before: What a run that is older than the change had, also if it did not record the setting.
        now: What the same call gives today.
        shapes_networks: Whether a run that starts from such a one needs the earlier value too.
        revision: Runs record the highest that they knew, which tells whether they are older.
    """

    before: Any
    now: Any
    shapes_networks: bool
    revision: int = 2


CHANGES: dict[str, dict[str, Change]] = {
    "CQL": {"bc_warmup_steps": Change(0, 40_000, False, revision=1)},
    "CrossQ": {"batch_norm": Change("renorm", "crossq", True, revision=1)},
    "FQL": {"critic_layer_norm": Change(False, True, True, revision=1)},
    "IQL": {"squashed": Change(True, False, True, revision=1)},
    "Rainbow": {
        "epsilon": Change(0.0, 0.05, False),
        "exploration_fraction": Change(0.0, 0.2, False),
        "n_quantiles": Change(None, 32, True),
        "support": Change([-10.0, 10.0, 51], None, True),
    },
    "SAC": {"target_entropy": Change(None, {"PerDimension": {"entropy": -0.5}}, False, revision=1)},
    "TD3BC": {"scale_cloning": Change(False, True, False)},
}
_LEARN_Q = "CQL CrossQ DDPG DQN DroQ FQL IQL PQN QMIX REDQ Rainbow SAC TD3 TD3BC TQC"
for _name in _LEARN_Q.split():
    CHANGES.setdefault(_name, {})["scale_small_rewards"] = Change(False, True, False, revision=3)
for _name in ("CQL", "IQL"):
    CHANGES[_name]["learning_rate"] = Change(3e-4, 1e-3, False, revision=3)
for _name in ("CrossQ", "DroQ", "TQC"):
    CHANGES[_name]["output_scale"] = Change(1.0, 0.01, False, revision=4)
for _name in ("DDPG", "TD3"):
    CHANGES[_name]["learning_rate"] = Change(1e-3, 3e-4, False, revision=4)
    CHANGES[_name]["output_scale"] = Change(1.0, 0.1, False, revision=4)


def completed(agent_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's options, with those that it had before they were settings."""
    changes = CHANGES.get(agent_name, {})
    return {name: change.before for name, change in changes.items()} | dict(options)


def to_record(kept: Iterable[str]) -> dict[str, Any]:
    """What a run that begins today records, given the names of the settings that it keeps."""
    latest = max(change.revision for changes in CHANGES.values() for change in changes.values())
    return {"kept_settings": sorted(kept), "defaults_revision": latest}


def kept_by(
    record: Mapping[str, Any] | None, agent: Any, only_networks: bool = False
) -> dict[str, Any]:
    """The earlier values that a run keeps, given its record or its policy's header."""
    if record is None:
        return {}
    known = record.get("defaults_revision", 1 if "kept_settings" in record else 0)

    def is_kept(name: str, change: Change) -> bool:
        if change.revision <= known:
            return name in record["kept_settings"]
        return bool(record["settings"]["options"].get(name, change.before) == change.before)

    changes = _changes_of(agent).items()
    return {
        name: change.before
        for name, change in changes
        if is_kept(name, change) and (change.shapes_networks or not only_networks)
    }


def as_it_began(agent: Any, kept: Mapping[str, Any]) -> Any:
    """The agent with the kept values in place of today's. Any others stay, and so conflict."""
    changes = _changes_of(agent)
    earlier = {k: x for k, x in kept.items() if plain(getattr(agent, k)) == changes[k].now}
    return agent.replace(**earlier) if earlier else agent


def built_in_class(agent: Any) -> type | None:
    """The agent's class, or for a user's the nearest one of `jrl.agents` that it extends."""
    return next((x for x in type(agent).__mro__ if getattr(agents, x.__name__, None) is x), None)


def _changes_of(agent: Any) -> dict[str, Change]:
    kind = built_in_class(agent)
    return CHANGES.get(kind.__name__, {}) if kind else {}
