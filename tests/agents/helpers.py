"""What the tests of agents share."""

import functools
import inspect

import jax
import numpy as np

import jrl
from jrl.agents import (
    Agent,
    trainable,
)
from jrl.specs import Box
from tests.agents import tiny

AGENTS = {
    name: kind
    for name in jrl.agents.__all__
    if inspect.isclass(kind := getattr(jrl.agents, name))
    if issubclass(kind, Agent) and not inspect.isabstract(kind)
}
PRESETS = [(name, preset) for name, kind in AGENTS.items() for preset in kind.presets()]
KEY = jax.random.key(0)
train = functools.partial(jrl.train, progress=False)
# Enough to learn the tiny envs.
QUICK = {"gamma": 0.5, "hidden": (32,), "learning_rate": 1e-2, "anneal": True}
# Enough to make a few updates.
TINY = {"hidden": (4,), "batch_size": 8}
ONLINE = TINY | {"warmup_steps": 8, "updates_per_step": 0.125}


def moved(before, after):
    return any(map(np.any, jax.tree.leaves(jax.tree.map(np.not_equal, before, after))))


def one_update(agent, discrete, state=None):
    env = tiny.make(discrete)
    state = state or agent.init(KEY, env.observation_spec, env.action_spec)
    return state, agent.update(state, tiny.dataset(discrete)[:16], KEY)[0]


def weights_of(agent, observation_spec=None, action_spec=None):
    specs = observation_spec or Box((2,)), action_spec or Box((1,), low=-1, high=1)
    return trainable(jax.eval_shape(lambda: agent.init(KEY, *specs)).nets)
