"""Runs that tests start in processes of their own: `python -m tests.training.child WHAT ...`."""

import functools
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import jrl
from tests.agents import tiny


@functools.cache
def cartpole():
    return jrl.envs.NormalizeObservation(jrl.envs.from_gymnax("CartPole-v1", num_envs=8))


def dqn(directory=None, **options):
    """It has every kind of state: optimiser, targets, priorities, a normaliser and keys."""
    agent = jrl.agents.DQN(hidden=(16,), warmup_steps=64, sampler=jrl.replay.Prioritized())
    options = {"steps": 640, "report_every": 160, "checkpoint_seconds": 0} | options
    return jrl.train(agent, cartpole(), directory=directory, progress=False, **options)


def ppo(**options):
    agent = jrl.agents.PPO(hidden=(16,), rollout_steps=8, epochs=2)
    return jrl.train(agent, cartpole(), steps=128, progress=False, **options)


def iql(**options):
    agent = jrl.agents.IQL(hidden=(8,), batch_size=16)
    return jrl.train(agent, tiny.dataset(True), steps=10, progress=False, **options)


def killed_while_saving(directory):
    """Die when the third checkpoint is written, but not yet in its place."""

    def watch(event, arguments):
        if event == "os.rename" and Path(arguments[1]).name == "480":
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    dqn(directory)


def sharded(directory, devices, address=None, process=None):
    jax.config.update("jax_num_cpu_devices", int(devices))
    if address:
        jax.distributed.initialize(
            address,
            2,
            int(process),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("anything",))
    run = ppo(mesh=mesh, directory=directory, checkpoint_seconds=0)
    observation = run.state.collector.observation
    assert len(observation.sharding.device_set) == jax.device_count() == 8
    assert observation.addressable_shards[0].data.shape == (1, 4)
    resumed = ppo(mesh=mesh, directory=directory)
    jax.tree.map(np.testing.assert_array_equal, resumed.policy, run.policy)
    if not address:
        for train in (dqn, iql):
            ours, alone = (jax.device_get(train(mesh=m).policy) for m in (mesh, None))
            jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ours, alone)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
