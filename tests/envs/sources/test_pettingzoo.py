import jax
import numpy as np
import pytest

from jrl import collectors, envs
from jrl.replay import Buffer, HostBuffer
from tests.envs import toys
from tests.trees import assert_same

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def batch():
    return collectors.rollout(envs.from_pettingzoo(toys.Trio, 2, check=True), None, KEY, 4)


def test_each_agent_keeps_its_own_keys_shapes_and_actions(batch):
    shapes = jax.tree.map(lambda x: x.shape[2:], batch["next"]["observation"])
    assert shapes == {
        "a": {"vector": (3,), "sensor": (4,)},
        "b": {"vector": (2,), "sensor": (4,)},
        "c": {"vector": (2,)},
    }
    assert batch["action"]["a"].dtype == np.int32
    assert batch["action"]["b"].shape == (4, 2, 2)
    np.testing.assert_array_equal(
        batch["next"]["observation"]["a"]["sensor"][:, 0, 0], [2, 3, 4, 2]
    )


def test_an_agent_that_leaves_early_does_not_end_the_episode(batch):
    next_ = jax.tree.map(lambda x: x[:, 0], batch["next"])
    b = next_["agents"]["b"]
    np.testing.assert_array_equal([b["active"], b["terminated"]], [[1, 0, 0, 1]] * 2)
    np.testing.assert_array_equal(b["reward"], [2, 0, 0, 2])
    np.testing.assert_array_equal(next_["observation"]["b"]["vector"][:, 0], [2, 0, 0, 2])
    np.testing.assert_array_equal(next_["reward"], [6, 4, 4, 6])
    np.testing.assert_array_equal(next_["truncated"], [0, 0, 1, 0])
    assert not next_["terminated"].any()


@pytest.mark.parametrize("kind", [Buffer, HostBuffer])
def test_replay_keeps_all_of_it(batch, kind):
    rows = jax.tree.map(lambda x: x[:, 0], batch)
    buffer = kind.create(jax.tree.map(lambda x: x[0], rows), capacity=4).add(rows)
    drawn = jax.device_get(buffer.sample(KEY, 8)[1])
    index = drawn.pop("index")
    assert_same(drawn, jax.tree.map(lambda x: x[index], rows))


@pytest.fixture
def speaker_listener():
    return pytest.importorskip("mpe2.simple_speaker_listener_v4")


def test_mpe_matches_across_workers_and_sums_its_rewards(speaker_listener):
    batches = []
    for workers in (0, 1):
        make = speaker_listener.parallel_env
        with envs.from_pettingzoo(make, 2, workers=workers, check=True, max_cycles=3) as env:
            assert {k: s.n for k, s in env.action_spec.items()} == {"speaker_0": 3, "listener_0": 5}
            batches.append(collectors.rollout(env, None, KEY, 7))
    assert_same(*batches)
    next_ = batches[0]["next"]
    assert {k: x.shape[-1] for k, x in next_["observation"].items()} == {
        "speaker_0": 3,
        "listener_0": 11,
    }
    np.testing.assert_array_equal(np.flatnonzero(next_["truncated"][:, 0]), [2, 5])
    total = sum(agent["reward"] for agent in next_["agents"].values())
    np.testing.assert_allclose(next_["reward"], total, rtol=1e-6)


def test_a_turn_based_env_is_refused(speaker_listener):
    with pytest.raises(TypeError, match="ParallelEnv"):
        envs.from_pettingzoo(speaker_listener.env)
