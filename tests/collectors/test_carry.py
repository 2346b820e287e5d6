"""A policy's memory, in the compiled scan and in the loop around a host env."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jrl
from jrl import collectors, envs
from jrl._common import transfer as _transfer

KEY = jax.random.key(0)


def counting(observation, key, carry=None):
    """Remembers how many steps the episode has had."""
    count = jnp.zeros((len(observation), 1)) if carry is None else carry["count"]
    return {"action": jnp.zeros(len(observation), int), "next": {"carry": {"count": count + 1}}}


@pytest.fixture(params=["jax", "host", "packed"])
def env(request, monkeypatch):
    monkeypatch.setattr(_transfer, "is_worth_packing", lambda arrays: request.param == "packed")
    make = envs.from_gymnax if request.param == "jax" else envs.from_gymnasium
    return envs.StepLimit(make("CartPole-v1", num_envs=2), 3)


def test_the_carry_goes_on_across_batches_and_is_zero_after_an_episodes_end(env):
    collector = collectors.Collector(env, counting, KEY, 4)
    first, second = next(collector), next(collector)
    counts = np.concatenate([first["carry"]["count"], second["carry"]["count"]])
    assert_array_equal(counts[..., 0].T, [[0, 1, 2, 0, 1, 2, 0, 1]] * 2)
    assert "carry" not in first["next"]
    assert_array_equal(collector.state.carry["count"], [[2], [2]])
    restarted = collectors.start(env, KEY, statistics=collector.state)
    assert_array_equal(restarted.carry["count"], [[0], [0]])
    assert "carry" not in collectors.collect(env, None, restarted, 1)[1]


def test_a_state_that_starts_with_a_carry_can_be_scanned_over():
    env = envs.from_gymnax("CartPole-v1", num_envs=2)
    state = collectors.start(env, KEY, policy=counting)
    _, batch = jax.lax.scan(lambda s, _: collectors.collect(env, counting, s, 2), state, length=2)
    assert_array_equal(batch["carry"]["count"][:, :, 0, 0], [[0, 1], [2, 3]])


def test_the_carry_of_another_policy_is_refused():
    def other(observation, key, carry=None):
        return counting(observation, key, carry) | {"next": {"carry": observation}}

    env = envs.from_gymnasium("CartPole-v1")
    with pytest.raises(ValueError, match="needs a state of its own"):
        collectors.collect(env, other, collectors.start(env, KEY, policy=counting), 1)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda x, key: counting(x, key), "takes no 'carry' keyword"),
        (lambda x, key, carry=None: counting(x[:1], key), r"'next.carry.count' has shape \(1, 1\)"),
        (lambda x, key, carry=None: counting(x, key) | {"carry": x}, "returned 'carry'"),
    ],
)
def test_a_carry_that_cannot_be_handed_back_is_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        jrl.collectors.rollout(envs.from_gymnasium("CartPole-v1", num_envs=2), policy, KEY, 1)
