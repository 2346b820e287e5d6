"""Goal relabelling, in datasets and in both kinds of buffer."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from experiments.examples.bit_flipping import make_env
from jrl.replay import Buffer, Goals, HostBuffer, Prioritized
from tests.trees import assert_same

KEY, COUNT = jax.random.key(0), 4_000
OWN = -1.0


def rollout():
    """Two envs, in which step t of episode e reaches 10 e + t + 1.

    Episodes 0 and 1 have 3 and 5 steps, and 2 and 3 have 4. Episode 0 ends by reaching its own
    goal, 2 ends in a fall, and the others are still open.
    """
    place = np.array([[0, 1, 2, 10, 11, 12, 13, 14], [20, 21, 22, 23, 30, 31, 32, 33]], "f").T
    goal, ended = np.where(place < 10, 3, OWN).astype("f"), np.isin(place, (2, 23))
    before, after = ({"achieved_goal": x, "desired_goal": goal} for x in (place, place + 1))
    flags = {"terminated": ended, "truncated": ended & False, "done": ended}
    after = {"observation": after, "reward": 0 * place + 7, **flags}
    return {"observation": before, "action": np.zeros(place.shape, "i"), "next": after}


LAST = np.array([3, 15, 24, 34])


def from_buffer(kind, goals, sampler=None):
    rows = rollout()
    buffer = kind.create(jax.tree.map(lambda x: x[0, 0], rows), 16, sampler, num_envs=2)
    buffer = buffer.add(jax.tree.map(lambda x: x[:3], rows)).add(rows)  # It goes round its end.
    return jax.device_get(buffer.sample(KEY, COUNT, goals=goals)[1])


SOURCES = {
    "dataset": lambda goals: (
        jrl.datasets.from_rollout(rollout()).with_goals(goals).sample(KEY, COUNT)
    ),
    "Buffer": functools.partial(from_buffer, Buffer, sampler=Prioritized()),
    "HostBuffer": functools.partial(from_buffer, HostBuffer),
}


@pytest.fixture(params=SOURCES)
def sample(request):
    def sample(**options):
        batch = SOURCES[request.param](Goals(**{"horizon": 8} | options))
        goal, after = batch["observation"]["desired_goal"], batch["next"]
        assert_array_equal(after["observation"]["desired_goal"], goal)
        assert_array_equal(after["done"], after["terminated"] | after["truncated"])
        return after["observation"]["achieved_goal"], goal, after

    return sample


def test_each_kind_of_goal(sample):
    reached, goal, _ = sample(final=1.0)
    assert_array_equal(goal, LAST[reached.astype(int) // 10])
    reached, goal, _ = sample(current=1.0)
    assert_array_equal(goal, reached)
    reached, goal, _ = sample(future=1.0)
    assert ((reached <= goal) & (goal <= LAST[reached.astype(int) // 10])).all()
    assert_allclose([np.mean(goal[reached == 11] == x) for x in range(11, 16)], 0.2, atol=0.08)
    reached, goal, _ = sample(random=1.0)
    assert_allclose(np.unique(goal, return_counts=True)[1], [COUNT / 16] * 16, rtol=0.25)
    assert abs(np.corrcoef(reached, goal)[0, 1]) < 0.06
    reached, goal, _ = sample(future=0.3, final=0.2, random=0.1)
    assert_allclose(np.mean(goal[reached > 10] == OWN), 0.4, atol=0.03)


def test_a_discount_and_a_horizon_bring_goals_closer(sample):
    reached, goal, _ = sample(future=1.0, discount=0.5, horizon=3)
    ahead = (goal - reached)[np.isin(reached, (11, 12, 13, 21, 22, 31, 32))].astype(int)
    assert_allclose(np.bincount(ahead) / len(ahead), [0.5, 0.25, 0.25], atol=0.04)


def test_rewards_and_endings_follow_the_goal(sample):
    reached, goal, after = sample(future=0.4, random=0.4, tolerance=1.0)
    success = abs(reached - goal) <= 1
    assert_array_equal(after["reward"], success - 1.0)
    assert_array_equal(after["terminated"], success | (reached == 24))
    assert after["truncated"][(reached == 3) & ~success].all()

    reached, goal, after = sample(random=1.0, terminate=False, reward=lambda x, y: -abs(x - y))
    assert_array_equal(after["reward"], -abs(reached - goal))
    assert_array_equal(after["terminated"], np.isin(reached, (3, 24)))


def test_observations_are_the_goals_of_data_that_has_none(monkeypatch):
    rows = np.arange(12.0)[:, None]
    data = jrl.datasets.load({"observations": rows, "actions": rows, "terminals": rows % 4 == 3})
    goals = Goals(future=0.5, random=0.5)
    batch = data.with_goals(goals).sample(KEY, 64)
    assert_same(jax.device_get(data.with_goals(goals).to_device().sample(KEY, 64)), batch)
    reached, goal = (batch["next"]["observation"][x][:, 0] for x in ("observation", "desired_goal"))
    assert_array_equal(batch["next"]["reward"], (reached == goal) - 1.0)
    assert set(goal) == {1, 2, 3, 5, 6, 7, 9, 10, 11}
    with pytest.raises(ValueError, match=r"add up to 0\.8, but the rest cannot keep their goals"):
        data.with_goals(Goals(future=0.8))

    train = functools.partial(jrl.train, jrl.agents.BC(hidden=(4,), goals=goals), data, steps=3)
    on_device = train(progress=False)
    monkeypatch.setattr("jrl.training._rounds.loaders._MOST_BYTES_ON_CPU", 0)
    assert_allclose(train(progress=False).metrics["loss_bc"], on_device.metrics["loss_bc"], 1e-5)


def test_dqn_flips_bits_with_relabelling():
    env, goals = make_env(8), Goals(future=0.8, horizon=8)
    agent = jrl.agents.DQN(hidden=(64,), n_step=1, gamma=0.9, learning_rate=3e-3, goals=goals)
    policy = jrl.train(agent, env, steps=16_000, progress=False).policy
    assert np.mean(jrl.evaluate(policy, env, episodes=64) > -8) > 0.9


@pytest.mark.parametrize(
    ("goals", "options", "message"),
    [
        (Goals(future=0.8), {}, "give Goals a 'horizon'"),
        (Goals(horizon=4), {}, "add up to 0"),
        (Goals(future=0.8, final=0.8, horizon=4), {}, "add up to 1.6"),
        (Goals(future=0.8, horizon=4, desired="target"), {}, "has no 'achieved_goal' and 'target'"),
        (Goals(future=0.8, horizon=4), {"n_step": 2, "gamma": 0.9}, "an 'n_step' of 1"),
        (Goals(future=0.8, horizon=4, reward=lambda x, y: 0.0), {}, "'reward' returned shape"),
    ],
)
def test_what_cannot_work_is_named(goals, options, message):
    rows = rollout()
    buffer = HostBuffer.create(jax.tree.map(lambda x: x[0, 0], rows), 16, num_envs=2).add(rows)
    with pytest.raises(ValueError, match=message):
        buffer.sample(KEY, 4, goals=goals, **options)
