import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl import collectors, envs
from jrl.specs import Box
from tests.envs import toys
from tests.envs.adapted import host_counter, jax_counter, stopping
from tests.trees import assert_same

KEY = jax.random.key(0)
POLICY = stopping(2, 0)


@pytest.fixture(scope="module", params=[host_counter, jax_counter], ids=["host", "jax"])
def env(request):
    return request.param(2)


@pytest.fixture(scope="module")
def raw(env):
    return rollout(env)


def blind(observation, key):
    return jnp.array([1, 0])


def rollout(env, policy=POLICY):
    return jax.device_get(collectors.rollout(env, policy, KEY, 6))


def test_episode_statistics_count_whole_episodes_of_raw_rewards(env):
    # Rewards are 1, 2, 3, so clipping makes each 1.
    next_ = rollout(envs.EpisodeStatistics(envs.ClipReward(env)))["next"]
    np.testing.assert_array_equal(next_["episode_length"].T, [[1, 2] * 3, [1, 2, 3] * 2])
    np.testing.assert_array_equal(next_["episode_return"].T, [[1, 3] * 3, [1, 3, 6] * 2])
    np.testing.assert_array_equal(next_["reward"], 1)
    np.testing.assert_array_equal(next_["raw_reward"], next_["episode_length"])


def test_frames_never_cross_episodes_even_under_an_outer_limit(env):
    batch = rollout(envs.StepLimit(envs.FrameStack(env, 3), 2), blind)
    before, after = batch["observation"][:, :, 0], batch["next"]["observation"][:, :, 0]
    np.testing.assert_array_equal(before[:, 0], [[0, 0, 0]] * 6)
    np.testing.assert_array_equal(before[:, 1], [[0, 0, 0], [0, 0, 1]] * 3)
    np.testing.assert_array_equal(after[:, 1], [[0, 0, 1], [0, 1, 2]] * 3)
    assert not np.ptp(batch["next"]["observation"][:, :, 1], axis=-1).any()


def test_observations_are_standardised_by_all_that_was_acted_on(env):
    seen = rollout(env, blind)
    batch = rollout(envs.NormalizeObservation(env, clip=1.5), blind)
    moments = gymnasium.wrappers.utils.RunningMeanStd(epsilon=0, shape=(2,))
    for t in range(6):
        moments.update(seen["observation"][t].astype(float))

        def expected(x):
            return np.clip((x - moments.mean) / np.sqrt(moments.var + 1e-8), -1.5, 1.5)

        np.testing.assert_allclose(
            batch["observation"][t], expected(seen["observation"][t]), atol=1e-4
        )
        if t:
            final = expected(seen["next"]["observation"][t - 1])
            np.testing.assert_allclose(batch["next"]["observation"][t - 1], final, atol=1e-4)


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return(env, raw):
    next_ = rollout(envs.NormalizeReward(env, gamma=0.5))["next"]
    np.testing.assert_array_equal(next_["raw_reward"], raw["next"]["reward"])
    moments, discounted = gymnasium.wrappers.utils.RunningMeanStd(epsilon=0), np.zeros(2)
    for reward, done, scaled in zip(
        next_["raw_reward"], next_["done"], next_["reward"], strict=True
    ):
        discounted = 0.5 * discounted + reward
        moments.update(discounted)
        np.testing.assert_allclose(scaled, np.minimum(reward / np.sqrt(moments.var), 10), rtol=1e-5)
        discounted[done] = 0


@pytest.mark.parametrize("kind", ["host", "jax"])
def test_rescaled_actions_reach_the_env_within_its_bounds(kind):
    low, high = np.array([0, -4], "f"), np.array([10, 0], "f")
    if kind == "host":
        env = envs.from_gymnasium(lambda: toys.Echo(gymnasium.spaces.Box(low, high)), 2)
    else:
        spec = Box((2,), low=low, high=high)
        env = envs.from_functions(
            lambda key: ((), low), lambda s, a, key: (s, a, 0, False, False), spec, spec, 2
        )
    env = envs.RescaleAction(env)
    assert env.action_spec == Box((2,), low=-1, high=1)
    action = np.array([[0, -1], [3, 0.5]], "f")
    batch = rollout(env, lambda observation, key: action)
    np.testing.assert_array_equal(batch["action"][0], action)
    np.testing.assert_array_equal(batch["next"]["observation"][0], [[5, -4], [10, -1]])


def trained(env):
    inner = envs.NormalizeObservation(envs.NormalizeReward(envs.StepLimit(env, 2)))
    return envs.EpisodeStatistics(envs.FrameStack(inner, 2))


def watching(observation, key):
    return {"action": jnp.zeros(2, int), "seen": observation}


def test_a_stack_of_transforms_matches_its_specs(env):
    assert envs.check(trained(env), steps=4) is None


def test_a_frozen_policy_sees_what_it_saw_in_training(env):
    training = trained(env)
    state, _ = collectors.collect(training, watching, collectors.start(training, KEY), 6)
    frozen = envs.freeze(training, state, watching)
    # Statistics travel with the leaves, as they do through a checkpoint.
    template = envs.freeze(training, collectors.start(training, KEY), watching)
    frozen = jax.tree.structure(template).unflatten(jax.device_get(jax.tree.leaves(frozen)))

    evaluation = envs.for_evaluation(training, frozen)
    assert evaluation == envs.EpisodeStatistics(envs.FrameStack(envs.StepLimit(env, 2), 2))
    state_after, batch = collectors.collect(
        evaluation, frozen, collectors.start(evaluation, KEY), 6
    )
    np.testing.assert_array_equal(batch["next"]["reward"].T, [[1, 2] * 3] * 2)
    # The same key replays the same episodes, and both runs stop on a first observation.
    np.testing.assert_allclose(
        frozen(state_after.observation, KEY)["seen"], state.observation, atol=1e-6
    )
    counts = np.asarray(batch["seen"])[:, 0, 0, -1]
    assert len(set(counts[::2])) == len(set(counts[1::2])) == 1

    with pytest.raises(ValueError, match="both the env and the frozen policy"):
        collectors.rollout(training, frozen, KEY, 6)
    with pytest.raises(ValueError, match="holds no statistics"):
        envs.for_evaluation(training, watching)


def test_without_a_normaliser_freezing_changes_nothing(env):
    assert envs.freeze(env, collectors.start(env, KEY), watching) is watching
    assert envs.for_evaluation(env, watching) is env


def test_statistics_outlive_a_restart(env):
    training = trained(env)
    state, _ = collectors.collect(training, watching, collectors.start(training, KEY), 6)
    before = envs.freeze(training, state, watching).normalizers[0].moments[0]
    state = collectors.start(training, KEY, statistics=state)
    after = envs.freeze(training, state, watching).normalizers[0].moments[0]
    assert (round(float(before.count)), round(float(after.count))) == (14, 16)
    expected = -after.mean[0, 0] / np.sqrt(after.variance[0, 0])
    np.testing.assert_allclose(state.observation[:, 0], expected, rtol=1e-5)


def test_normalisation_leaves_pixels_alone():
    env = envs.from_pettingzoo(toys.Trio)
    batches = [rollout(e, None) for e in (env, envs.NormalizeObservation(env))]
    assert_same(*(batch["observation"]["a"]["sensor"] for batch in batches))
    assert batches[1]["observation"]["a"]["vector"].min() < 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda env: envs.StepLimit(env, 0), "'steps' is 0"),
        (lambda env: envs.FrameStack(env, 1.5), "'frames' is 1.5"),
        (lambda env: envs.ClipReward(env, 1, 0), "low <= high"),
        (lambda env: envs.NormalizeReward(env, gamma=2), "'gamma' must"),
        (lambda env: envs.NormalizeObservation(env, clip=0), "'clip' must"),
        (envs.RescaleAction, "needs a continuous action"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build(host_counter())
