"""Gymnasium's own wrappers, beneath jrl."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import jrl
from jrl import collectors, envs
from tests.envs import toys

KEY = jax.random.key(0)


def cartpoles(size, **options):
    return gymnasium.make_vec("CartPole-v1", size, "sync", options)


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_partial_reset_spares_the_other_envs_in_vector_wrappers(mode):
    counting = wrappers.vector.RecordEpisodeStatistics(cartpoles(16, autoreset_mode=mode), 10_000)
    scaling = wrappers.vector.NormalizeReward(counting)
    env = envs.EpisodeStatistics(envs.from_gymnasium(scaling))
    next_ = collectors.rollout(env, None, KEY, 300)["next"]
    lengths = next_["episode_length"]
    assert list(counting.length_queue) == lengths[next_["done"]].tolist()
    np.testing.assert_array_equal(next_["episode_return"], lengths)
    discounted = np.where(next_["terminated"], 1, (1 - 0.99**lengths) / 0.01)
    np.testing.assert_allclose(1 / next_["reward"][-1], discounted.std(), rtol=1e-3)


def test_a_wrapper_of_ones_own_is_spared_too():
    class Elapsed(gymnasium.vector.VectorWrapper):
        def reset(self, **options):
            self.steps = np.zeros(self.num_envs)
            return self.env.reset(**options)

        def step(self, actions):
            observation, _, *rest = self.env.step(actions)
            self.steps += 1
            return observation, self.steps, *rest

    env = envs.from_gymnasium(Elapsed(SyncVectorEnv([toys.CopyingCounter] * 4)))
    next_ = collectors.rollout(env, None, KEY, 20)["next"]
    np.testing.assert_array_equal(next_["reward"], next_["observation"][..., 0])


def test_the_advice_for_a_vector_normaliser_works():
    scaled = wrappers.vector.NormalizeObservation(cartpoles(2))
    with pytest.raises(ValueError, match=r"out, and put jrl.envs.NormalizeObservation") as error:
        envs.from_gymnasium(scaled)
    assert "SAME_STEP" not in str(error.value)
    env = envs.NormalizeObservation(envs.from_gymnasium(scaled.env))
    assert collectors.rollout(env, None, KEY, 50)["next"]["done"].any()


def test_same_step_mode_is_not_advised_where_a_wrapper_rejects_it():
    inner = AsyncVectorEnv([toys.CopyingCounter], shared_memory=False, context="spawn")
    with pytest.raises(ValueError, match="Pass a factory that builds one env"):
        envs.from_gymnasium(wrappers.vector.FlattenObservation(inner))
    inner.close()


def test_statistics_that_stay_in_a_wrapper_are_announced():
    with pytest.warns(UserWarning, match="stay in that wrapper"):
        envs.from_gymnasium(lambda: wrappers.NormalizeObservation(toys.Counter()))


def scaled_counter():
    # Action 1 does nothing here, so every episode earns 1 + 2 + 3.
    steady = wrappers.TransformAction(toys.CopyingCounter(), lambda action: 0, None)
    return wrappers.ClipReward(wrappers.NormalizeReward(steady), 0, 0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.from_gymnasium(scaled_counter, 2),
        lambda: envs.from_gymnasium(SyncVectorEnv([scaled_counter] * 2)),
    ],
)
def test_returns_are_the_envs_own_beneath_reward_wrappers(make):
    env = make()
    assert jrl.evaluate(None, env, episodes=3).tolist() == [6, 6, 6]
    assert collectors.rollout(env, None, KEY, 6)["next"]["reward"].max() <= 0.5
