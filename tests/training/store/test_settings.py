"""A directory belongs to one run: a call that would act otherwise is refused by name."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import pytest

import jrl
from jrl.agents import A2C, DQN
from jrl.specs import Box, Discrete
from jrl.training import Evaluation, load_settings
from tests.agents import tiny
from tests.training import child
from tests.training.tasks import bits

train = functools.partial(jrl.train, progress=False)


def scaled(base, factor):
    class Mine(base):
        def loss(self, state, batch, key):
            total, info = super().loss(state, batch, key)
            return factor * total, info

    return Mine


@pytest.mark.parametrize(
    ("base", "options", "make"),
    [
        (A2C, {"rollout_steps": 2}, tiny.make),
        (DQN, {"warmup_steps": 0, "rollout_steps": 2}, tiny.make),
        (DQN, {}, tiny.dataset),
    ],
)
def test_an_edited_loss_is_refused(tmp_path, base, options, make):
    def run(factor):
        agent = scaled(base, factor)(hidden=(4,), **options)
        return train(agent, make(True), steps=16, directory=tmp_path)

    assert bits(run(1.0).state) == bits(run(1.0).state)
    with pytest.raises(ValueError, match="'loss' computes something else"):
        run(1.1)


def test_an_env_whose_functions_compute_something_else_is_refused(tmp_path):
    def run(gravity):
        def step(height, action, key):
            return height - gravity, (height - gravity)[None], 1.0, False, False

        env = jrl.envs.from_functions(
            lambda key: (jnp.float32(0), jnp.zeros(1)), step, Box((1,)), Discrete(2), 2
        )
        return train(A2C(hidden=(), rollout_steps=2), env, steps=4, directory=tmp_path)

    assert bits(run(10.0).state) == bits(run(10.0).state)
    with pytest.raises(ValueError, match="'env' computes something else for 'observation'"):
        run(1.0)


def test_an_env_from_a_factory_has_its_name_and_its_keywords(tmp_path):
    def run(g):
        env = jrl.envs.from_gymnasium(lambda: gymnasium.make("Pendulum-v1", g=g))
        return train(A2C(hidden=(), rollout_steps=2), env, steps=2, directory=tmp_path)

    run(10.0)
    assert load_settings(tmp_path)["settings"]["env"] == "Pendulum-v1"
    with pytest.raises(ValueError, match=r"'env_keywords\.g' was 10\.0 and is 1\.0"):
        run(1.0)


def test_another_evaluation_is_refused_while_its_timing_may_change(tmp_path):
    env = child.cartpole()
    child.dqn(tmp_path, evaluation=Evaluation(env, every=320, episodes=2))
    child.dqn(tmp_path, evaluation=Evaluation(env, every=160, episodes=2, stop_at=500))
    child.dqn(tmp_path, steps=672)
    with pytest.raises(ValueError, match=r"'evaluation\.episodes' was 2 and is 3"):
        child.dqn(tmp_path, steps=672, evaluation=Evaluation(env, episodes=3))
    with pytest.raises(ValueError, match=r"'evaluation\.transforms' was"):
        child.dqn(
            tmp_path, steps=672, evaluation=Evaluation(jrl.envs.StepLimit(env, 5), episodes=2)
        )


def test_a_probe_lets_a_fault_through(tmp_path):
    class Faulty(jrl.agents.DQN):
        def make_networks(self, *arguments):
            def value(observation):
                raise MemoryError

            nets = super().make_networks(*arguments)
            return nets.replace(value=jax.tree_util.Partial(value))

    with pytest.raises(MemoryError):
        train(Faulty(hidden=(4,)), tiny.dataset(True), steps=1, directory=tmp_path)
