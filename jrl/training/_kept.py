"""The settings that a stored run keeps, where the call that began it would now give others."""

from collections.abc import Mapping
from typing import Any

from jrl._common.changed_defaults import CHANGES, Change, completed
from jrl.agents import Agent
from jrl.training._json import plain


def kept_by(record: Mapping[str, Any], agent: Agent) -> dict[str, Any]:
    """Those of a run's record, or of a policy's header. One that is newer than `CHANGES` says."""
    changes = _changes_of(agent)
    if "kept_settings" in record:
        return {name: changes[name].before for name in record["kept_settings"] if name in changes}
    options = completed(_our_name(agent), record["settings"]["options"])
    return {name: x.before for name, x in changes.items() if options[name] == x.before}


def of_networks(kept: Mapping[str, Any], agent: Agent) -> dict[str, Any]:
    """The part that a new run takes over with an earlier one's networks."""
    changes = _changes_of(agent)
    return {name: kept[name] for name in kept.keys() & changes if changes[name].shapes_networks}


def as_it_began(agent: Agent, kept: Mapping[str, Any]) -> Agent:
    """The agent with the kept values in place of today's. Any others stay, and so conflict."""
    changes = _changes_of(agent)
    earlier = {k: x for k, x in kept.items() if plain(getattr(agent, k)) == changes[k].now}
    return agent.replace(**earlier) if earlier else agent


def _changes_of(agent: Agent) -> dict[str, Change]:
    return CHANGES.get(_our_name(agent), {})


def _our_name(agent: Agent) -> str:
    """That of its class, or of the one of jrl's that a user's class extends."""
    ours = (base for base in type(agent).__mro__ if base.__module__.startswith("jrl."))
    return next(ours, type(agent)).__name__
