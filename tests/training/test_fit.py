"""A whole run as a pure function."""

import functools

import jax
import jax.numpy as jnp
from numpy.testing import assert_allclose

import jrl
from jrl.agents import IQL, PPO
from jrl.specs import Discrete
from jrl.training import fit
from tests.agents import tiny

train = functools.partial(jrl.train, progress=False)
OFFLINE = IQL(hidden=(8,), batch_size=16)


def assert_same(first, second, **tolerance):
    jax.tree.map(functools.partial(assert_allclose, **tolerance), first, second)


def test_a_sweep_under_vmap_holds_the_single_runs():
    agent, env = PPO(hidden=(8,), rollout_steps=4, epochs=1), tiny.make(True)

    def run(rate, seed):
        return fit(agent.replace(learning_rate=rate), env, jax.random.key(seed), steps=96).policy

    policies = jax.jit(jax.vmap(run))(jnp.array([1e-3, 1e-2]), jnp.array([0, 7]))
    single = train(agent.replace(learning_rate=1e-2), env, steps=96, seed=7).policy
    assert_same(jax.tree.map(lambda x: x[1], policies), single, atol=1e-5)


def test_a_whole_run_lowers_for_accelerators_at_a_size_that_ignores_its_length():
    data = tiny.dataset(True).to_device()

    def size(steps):
        run = functools.partial(fit, OFFLINE, steps=steps, reports=1, action_spec=Discrete(2))
        metrics = jax.jit(lambda data, key: run(data, key).metrics)
        exported = jax.export.export(metrics, platforms=["cuda", "tpu"])(data, jax.random.key(0))
        return exported.mlir_module().count("stablehlo.")

    assert size(10) == size(1_000)
