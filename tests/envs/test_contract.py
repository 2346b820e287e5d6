"""One set of promises, held against every adapter."""

import jax
import numpy as np
import pytest

from jrl import collectors, envs, specs
from tests.envs.adapted import SIMULATORS, SOURCES, N, stopping
from tests.trees import assert_same

KEY = jax.random.key(0)
T = 6


@pytest.fixture(scope="module", params=SOURCES | SIMULATORS)
def env(request):
    with (SOURCES | SIMULATORS)[request.param]() as env:
        yield env


# For the promises that need an env whose endings and rewards the test decides.
counters = pytest.mark.parametrize("env", SOURCES, indirect=True)


def only(tree):
    (leaf,) = jax.tree.leaves(tree)
    return np.asarray(leaf)


def rollout(env, *stops):
    return collectors.rollout(env, stopping(*stops), KEY, T)


def idle(env, key=KEY):
    action = specs.zeros(env.action_spec, (N,))
    return collectors.rollout(env, jax.tree_util.Partial(_constant, action), key, T)


def _constant(action, observation, key):
    return {"action": action}


def test_layout(env):
    batch = collectors.rollout(env, None, KEY, T)
    assert set(batch) == {"observation", "action", "next"}
    standard = {"observation", "reward", "terminated", "truncated", "done"}
    assert set(batch["next"]) == standard | set(env.extras_spec)
    specs.check(env.observation_spec, batch["observation"], (T, N))
    specs.check(env.action_spec, batch["action"], (T, N))
    specs.check(specs.Box(), batch["next"]["reward"], (T, N))
    for flag in ("terminated", "truncated", "done"):
        specs.check(specs.Discrete(2, (), bool), batch["next"][flag], (T, N))


def test_a_time_out_is_not_an_ending(env):
    next_ = idle(env)["next"]
    np.testing.assert_array_equal(next_["truncated"].T, [[0, 0, 1, 0, 0, 1]] * N)
    np.testing.assert_array_equal(next_["done"], next_["truncated"])
    assert not next_["terminated"].any()


@counters
def test_an_ending_is_not_a_time_out(env):
    next_ = rollout(env, 1, 2, 3, 0)["next"]
    expected = [[1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1], [0, 0, 1, 0, 0, 1], [0] * T]
    np.testing.assert_array_equal(next_["terminated"].T, expected)
    assert not next_["truncated"][:, :2].any()
    np.testing.assert_array_equal(next_["done"], next_["terminated"] | next_["truncated"])


@counters
def test_every_row_is_a_real_step_with_its_true_successor(env):
    batch = rollout(env, 1, 2, 3, 0)
    before, after = only(batch["observation"]), only(batch["next"]["observation"])
    counts = np.array([[0] * T, [0, 1] * 3, [0, 1, 2] * 2, [0, 1, 2] * 2]).T
    np.testing.assert_array_equal(before[..., 0], counts)
    np.testing.assert_array_equal(after[..., 0], counts + 1)
    np.testing.assert_array_equal(batch["next"]["reward"], counts + 1)
    np.testing.assert_array_equal(after[..., 1], before[..., 1])
    new_episode = before[1:, :, 1] != before[:-1, :, 1]
    np.testing.assert_array_equal(new_episode, batch["next"]["done"][:-1])


@counters
def test_the_key_decides_the_episodes(env):
    first = rollout(env, 1, 2, 3, 0)
    other = collectors.rollout(env, stopping(1, 2, 3, 0), jax.random.key(1), T)
    assert_same(first, rollout(env, 1, 2, 3, 0))
    tags = np.concatenate([only(batch["observation"])[0, :, 1] for batch in (first, other)])
    assert len(set(tags)) == 2 * N


@counters
def test_a_step_limit_restarts_only_its_own_episodes(env):
    limited = envs.StepLimit(env, 2)
    state = collectors.start(limited, KEY)
    # One early ending puts env 0 out of step with the others.
    state, _ = collectors.collect(limited, stopping(1, 0, 0, 0), state, 1)
    state, batch = collectors.collect(limited, stopping(0, 0, 0, 0), state, 1)
    np.testing.assert_array_equal(batch["next"]["truncated"], [[0, 1, 1, 1]])
    np.testing.assert_array_equal(only(batch["next"]["observation"])[0, :, 0], [1, 2, 2, 2])
    np.testing.assert_array_equal(only(state.observation)[:, 0], [1, 0, 0, 0])
    _, batch = collectors.collect(limited, stopping(0, 0, 0, 0), state, 1)
    np.testing.assert_array_equal(batch["next"]["truncated"], [[1, 0, 0, 0]])
    np.testing.assert_array_equal(batch["next"]["reward"], [[2, 1, 1, 1]])


def test_the_key_alone_decides_the_observations(env):
    first, other, again = (idle(env, jax.random.key(seed)) for seed in (0, 1, 0))
    assert_same(first, again)
    assert (only(first["observation"]) != only(other["observation"])).any()


def test_an_episode_cut_short_leaves_the_others_running(env):
    state, _ = env.reset(KEY)
    action, cut = specs.zeros(env.action_spec, (N,)), np.array([False, True, False, True])
    ends = []
    for truncate in (cut, None, None, None):
        state, next_, observation = env.step(state, action, truncate)
        ends.append(next_["truncated"])
        same = (only(next_["observation"]) == only(observation)).reshape(N, -1).all(1)
        np.testing.assert_array_equal(same, ~next_["done"])
    np.testing.assert_array_equal(ends, [cut, [False] * N, ~cut, cut])


def test_results_are_never_overwritten(env):
    state, observation = env.reset(KEY)
    action = specs.zeros(env.action_spec, (N,))
    results, copies = [observation], [jax.tree.map(np.array, observation)]
    for _ in range(4):
        state, *result = env.step(state, action)
        results.append(result)
        copies.append(jax.tree.map(np.array, result))
    assert_same(jax.tree.map(np.asarray, results), copies)


def test_check_passes(env):
    assert envs.check(env, steps=5) is None


@counters
@pytest.mark.parametrize(
    ("action", "message"),
    [(np.zeros((N, 1), int), r"shape \(4, 1\); expected \(4,\)"), (np.zeros(N), "dtype float")],
)
def test_a_malformed_action_is_named(env, action, message):
    state, _ = env.reset(KEY)
    with pytest.raises(ValueError, match=f"'action.*' has {message}"):
        env.step(state, jax.tree.map(lambda _: action, env.action_spec))


def promises(counters=False):
    """The tests above that take an env alone, for adapters that are too heavy to import here."""
    tests = [test for name, test in globals().items() if name.startswith("test_")]
    plain = [test for test in tests if test.__code__.co_argcount == 1]
    return [test for test in plain if counters or not hasattr(test, "pytestmark")]
