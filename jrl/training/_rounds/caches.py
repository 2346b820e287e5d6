"""Keeping the compiled programs of a process few, and true to the user's code."""

import gc
import sys
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from jrl._common.flat import Flat
from jrl._common.pytrees import JITTED, jitted_in
from jrl.envs.adapters import layers
from jrl.training._plan import Plan
from jrl.training._rounds import edits, programs

# A run's programs take about a thousand memory mappings, and Linux ends a process at 65,530.
_MOST_COMPILED_RUNS = 16
_compiled_runs: set[Hashable] = set()
_traced_code = edits.Snapshot()


def make_room_for(plan: Plan, also: Hashable = None) -> bool:
    """Drop jrl's programs if this run needs new ones, and JAX holds those of many other runs.

    They also go if the user has edited what they were traced from.
    JAX bounds its caches by thousands of entries, which is more than a process can map.

    Args:
        also: Anything else for which the call compiles anew.

    Returns:
        Whether it needs new ones.
    """
    agent, source = Flat.of(plan.agent), plan.source
    shapes = *map(np.shape, agent.leaves), len(source.data) if source.has_dataset else None
    transforms = tuple(map(type, layers(plan.env))) if plan.env else ()
    run = plan.loop, plan.jax_env, plan.mesh, agent.structure, shapes, transforms, also
    code = edits.Snapshot(plan.agent)
    is_edited = _traced_code.is_outdated_by(code)
    if is_edited or (run not in _compiled_runs and len(_compiled_runs) >= _MOST_COMPILED_RUNS):
        own = [x for x in code.objects.values() if is_edited and isinstance(x, JITTED)]
        for function in _jitted_functions() + own:
            function.clear_cache()
        _compiled_runs.clear()
        _traced_code.clear()
        gc.collect()
    is_new = run not in _compiled_runs
    _compiled_runs.add(run)
    _traced_code.update(code)
    return is_new


def _jitted_functions() -> list[Any]:
    """Those that jrl's modules and classes define, also inside a wrapper, as the losses are."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jrl.")]
    members = [x for module in modules for x in vars(module).values()]
    members += [x for owner in members if isinstance(owner, type) for x in vars(owner).values()]
    members += [*programs.ROUNDS.values(), *programs.HOST_ROUND.values()]
    functions = [jitted_in(x) for x in members if type(x) in (JITTED, types.FunctionType)]
    return [x for x in functions if x and x.__module__.startswith("jrl.")]
