"""Arguments that are refused."""

import functools

import pytest

import jrl
from jrl.agents import DQN, IQL, PPO
from jrl.training import Evaluation
from tests.agents import tiny
from tests.training import child

train = functools.partial(jrl.train, progress=False)


def test_arguments_that_cannot_take_effect_are_refused():
    env, data, dqn = tiny.make(True), tiny.dataset(True), DQN(hidden=(8,), warmup_steps=0)
    host = jrl.envs.from_gymnasium("CartPole-v1")
    for agent, source, options, message in [
        (PPO(), env, {"prior_data": data}, "mixed into replay"),
        (dqn, env, {"prior_fraction": 0.1}, "no 'prior_data'"),
        (dqn, env, {"prior_data": data, "prior_fraction": 0.001}, "0 of the 64 rows"),
        (dqn, host, {"prior_data": data}, r"has shape \(2,\) for '.*observation'"),
        (dqn, env, {"policy_device": "cpu"}, "'policy_device' would be ignored"),
        (dqn, env, {"checkpoint_seconds": -1}, "'checkpoint_seconds' is -1"),
        (dqn, host, {"evaluation": Evaluation(host)}, "make a second env"),
        (dqn, env, {"evaluation": Evaluation(host)}, "env's 'observation_spec'"),
        (PPO(normalize_observations=True), child.cartpole(), {}, "Keep one of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(agent, source, steps=32, **options)


def test_misuse_is_named():
    env = tiny.make(True)

    class DataOnly(IQL):
        learns_from = ("data",)

    with pytest.raises(TypeError, match="DataOnly is an offline agent"):
        train(DataOnly(), env, steps=10)
    with pytest.raises(TypeError, match=r"PPO .* needs a jrl\.envs\.Env"):
        train(PPO(), tiny.dataset(True), steps=10)
    with pytest.raises(TypeError, match=r"from_gymnasium\('CartPole-v1'\)"):
        train(PPO(), "CartPole-v1", steps=10)
    with pytest.raises(TypeError, match="expected an agent"):
        train(PPO, env, steps=10)
    with pytest.raises(ValueError, match=r"'steps' is .*; expected a whole number"):
        train(PPO(), env, steps=0)


def test_a_preset_leaves_out_the_settings_that_the_call_overrides():
    assert PPO.preset("atari").hidden != PPO.hidden
    assert PPO.preset("atari", networks=lambda *specs: None).hidden == PPO.hidden
