"""Calls whose defaults or presets have changed since 0.2, which stored `defaults_v2` with them.

Each sample is such a run, stopped after half its steps. `expected.npz` holds what 0.2's policy did
then on `OBSERVATIONS`, and the metrics of the last report when 0.2 went on with the run.
"""

import functools

import jax
import numpy as np

import jrl
from jrl.agents import CQL, DQN, FQL, IQL, SAC, TD3BC, CrossQ, Rainbow
from tests.agents import tiny

OBSERVATIONS = np.random.RandomState(0).normal(size=(16, 2)).astype("f")
_SMALL = {"hidden": (4,), "batch_size": 8}
_ONLINE = _SMALL | {"warmup_steps": 8}
AGENTS = {
    # A bias before a batch norm has only rounding for a gradient, and Adam makes full steps of it.
    "crossq": CrossQ.preset("mujoco", critic_hidden=(6,), learning_rate=1e-6, **_ONLINE),
    "rlpd": SAC.preset("rlpd", **_ONLINE),
    "iql": IQL.preset("d4rl", **_SMALL),
    "cql": CQL.preset("d4rl", **_SMALL),
    "fql": FQL(flow_steps=2, **_SMALL),
    "rainbow": Rainbow(**_ONLINE),
    "td3_bc": TD3BC(**_SMALL),
}
# It recorded an `n_step` of 3, and used 1.
OFFLINE_DQN = DQN(**_SMALL)


@functools.cache
def source(online, discrete):
    return tiny.make(discrete, num_envs=2) if online else tiny.dataset(discrete)


def train(name, agent=None, **options):
    agent = agent or AGENTS[name]
    options = {"steps": 32, "report_every": 16, "checkpoint_seconds": 0} | options
    given = source(isinstance(agent, SAC | Rainbow), isinstance(agent, DQN))
    if isinstance(agent, TD3BC):  # Within a range of 2, `scale_cloning` would change nothing.
        options["action_spec"] = jrl.specs.Box((1,), low=-2, high=2)
    return jrl.train(agent, given, progress=False, **options)


def actions(policy):
    return np.asarray(policy(OBSERVATIONS, jax.random.key(0)))
