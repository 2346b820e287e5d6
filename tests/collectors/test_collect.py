import copy
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jrl import collectors, envs
from tests.envs import toys
from tests.envs.adapted import host_counter, jax_counter, stopping
from tests.trees import assert_same

KEY = jax.random.key(0)


@pytest.fixture(scope="module", params=[host_counter, jax_counter], ids=["host", "jax"])
def env(request):
    return request.param(2)


def _stamp(version, observation, key):
    action = jax.random.bernoulli(key, 0.3, (len(observation),)).astype(int)
    return {"action": action, "version": jnp.full(len(observation), version)}


def stamping(version):
    return jax.tree_util.Partial(_stamp, jnp.asarray(version, jnp.int32))


@pytest.mark.parametrize("policy", [None, stamping(0)], ids=["random", "policy"])
def test_batches_carry_on_where_the_last_one_stopped(env, policy):
    collector = collectors.Collector(env, policy, KEY, 4)
    parts = jax.tree.map(lambda *x: np.concatenate(x), next(collector), next(collector))
    assert_same(parts, jax.device_get(collectors.rollout(env, policy, KEY, 8)))
    assert len(set(parts["action"].ravel())) == 2


def test_replacing_the_policy_does_not_recompile(env):
    traces = []

    class Net(nnx.Module):
        def __init__(self, seed):
            self.layer = nnx.Linear(2, 1, rngs=nnx.Rngs(seed))

        def __call__(self, observation, key):
            traces.append(1)
            return {"action": jnp.zeros(2, int), "value": self.layer(observation)[:, 0]}

    collector = collectors.Collector(env, Net(0), KEY, 4)
    for seed in range(3):
        collector.policy = net = Net(seed)
        batch = next(collector)
        np.testing.assert_allclose(
            batch["value"], net.layer(batch["observation"])[..., 0], atol=1e-6
        )
    assert len(traces) == 1


def test_host_and_jax_envs_give_the_policy_the_same_keys():
    for key in (KEY, jax.random.PRNGKey(0)):
        host, pure = (
            collectors.rollout(make(2), stamping(0), key, 8) for make in (host_counter, jax_counter)
        )
        np.testing.assert_array_equal(host["action"], pure["action"])
        assert isinstance(host["action"], np.ndarray)


def test_a_whole_run_on_a_jax_env_maps_over_seeds():
    env = envs.NormalizeObservation(jax_counter(2))

    @jax.jit
    def run(key):
        def iteration(state, version):
            return collectors.collect(env, stamping(version), state, 4)

        return jax.lax.scan(iteration, collectors.start(env, key), jnp.arange(3))[1]

    keys = jax.random.split(KEY)
    both, second = jax.vmap(run)(keys), run(keys[1])
    np.testing.assert_array_equal(both["version"][0, :, 0, 0], [0, 1, 2])
    np.testing.assert_array_equal(both["action"][1], second["action"])
    np.testing.assert_allclose(both["observation"][1], second["observation"], atol=1e-4)
    assert (both["action"][0] != both["action"][1]).any()


def test_gymnax_compiles_once_to_a_program_that_does_not_grow_and_lowers_everywhere():
    env = envs.from_gymnax("CartPole-v1", 2)
    env = envs.EpisodeStatistics(
        envs.FrameStack(envs.NormalizeObservation(envs.StepLimit(env, 5)), 2)
    )

    def program(steps):
        def run(key):
            first = collectors.start(env, key)
            state, batch = collectors.collect(env, None, first, steps)
            assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
            return collectors.track_episodes(None, batch)

        return jax.jit(run)

    sizes = [len(program(steps).lower(KEY).as_text().splitlines()) for steps in (10, 1000)]
    assert sizes[0] == sizes[1]
    assert jax.export.export(program(10), platforms=["cuda", "tpu"])(KEY).platforms == (
        "cuda",
        "tpu",
    )


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (3, TypeError, "a policy is a callable"),
        (lambda o, key: {"action": o, "next": o}, ValueError, "returned 'next'"),
        (lambda o, key: None, TypeError, "returned no action"),
        (lambda o, key: object(), TypeError, "returned a object as 'action'"),
        (lambda o, key: {"move": o[:, 0]}, ValueError, "'action' is a dict of ..move"),
    ],
)
def test_bad_policies(env, policy, error, message):
    with pytest.raises(error, match=message):
        collectors.rollout(env, policy, KEY, 4)


@pytest.mark.parametrize("max_lag", [0, 1, 2])
def test_lag_is_bounded_and_reported(env, max_lag):
    collector = collectors.Collector(env, stamping(0), KEY, 4, max_lag=max_lag)
    for version in range(5):
        batch = next(collector)
        assert collector.lag == min(version, max_lag)
        np.testing.assert_array_equal(batch["version"], version - collector.lag)
        assert collector.state.step == 4 * (version + 1)
        collector.policy.args[0].delete()  # As a learner that donates its weights does.
        collector.policy = stamping(version + 1)
    collector.close(keep_env=True)
    with pytest.raises(RuntimeError, match="closed"):
        next(collector)
    assert collectors.rollout(env, None, KEY, 4)["action"].shape == (4, 2)


def test_collection_overlaps_the_learner_and_stops_at_the_bound():
    steps, ahead = [], threading.Event()

    class Watched(toys.Counter):
        def step(self, action):
            steps.append(action)
            if len(steps) == 8:
                ahead.set()
            return super().step(action)

    threads = set(threading.enumerate())
    with collectors.Collector(envs.from_gymnasium(Watched), None, KEY, 4, max_lag=1) as collector:
        next(collector)
        assert ahead.wait(60)
    assert len(steps) == 8
    assert set(threading.enumerate()) <= threads


def test_an_error_in_the_background_reaches_the_learner():
    env = envs.from_gymnasium(toys.Faulty, how="raise")
    with pytest.raises(toys.Unpicklable):
        next(collectors.Collector(env, stopping(2), KEY, 4, max_lag=1))


def test_episodes_of_three_steps_have_length_and_return_three(env):
    collector = collectors.Collector(envs.ClipReward(env), stopping(0, 0), KEY, 4)
    running, found = None, []
    for _ in range(3):
        batch = next(collector)
        del batch["next"]["raw_reward"]
        running, episodes = collectors.track_episodes(running, batch)
        done = np.asarray(episodes["done"])
        found += [np.asarray(episodes[k])[done] for k in ("episode_return", "episode_length")]
    np.testing.assert_array_equal(np.concatenate(found), [3] * 16)


def test_tracked_returns_are_the_envs_own(env):
    batch = collectors.rollout(envs.ClipReward(env), stopping(0, 0), KEY, 4)
    returns = collectors.track_episodes(None, batch)[1]["episode_return"]
    np.testing.assert_array_equal(returns[:, 0], [1, 3, 6, 1])


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=12, max_size=12))
def test_tracking_matches_a_plain_loop_on_torchrl_shapes(rows):
    expected, total, length = [], 0, 0
    for reward, done in rows:
        total, length = total + reward, length + 1
        expected.append((total, length))
        if done:
            total = length = 0
    running, found = None, []
    for part in np.array(rows, np.float32).reshape(3, 4, 1, 2):
        batch = {"next": {"reward": part[..., :1], "done": part[..., 1:]}}
        running, episodes = collectors.track_episodes(running, batch)
        found.append(np.hstack([episodes["episode_return"], episodes["episode_length"]]))
    np.testing.assert_array_equal(np.concatenate(found), expected)


def test_a_tracked_return_never_stalls():
    def ones(steps):
        return {"next": {"reward": np.ones((steps, 1), "f"), "done": np.zeros((steps, 1), bool)}}

    running, _ = collectors.track_episodes(None, ones(2**24 + 100))
    for _ in range(10):
        running, _ = collectors.track_episodes(copy.deepcopy(running), ones(1))
    assert running.total == running.length == 2**24 + 110
