import functools

import gymnasium
import jax
import numpy as np
import pytest
import torch
from torchrl import data
from torchrl import envs as torch_envs
from torchrl.collectors import Collector
from torchrl.testing import mocking_classes as mocks

import bridge
from jrl import collectors, envs
from jrl.replay import Buffer
from jrl.specs import Box, Discrete
from tests.envs import toys
from tests.envs.adapted import host_counter, jax_counter, stopping
from tests.envs.gymnasium.test_gymnasium import echo
from tests.trees import assert_same

KEY = jax.random.key(0)


def cartpole():
    transforms = torch_envs.Compose(torch_envs.StepCounter(12), torch_envs.RewardSum())
    return torch_envs.TransformedEnv(torch_envs.GymEnv("CartPole-v1"), transforms)


def test_a_rollout_matches_torchrls_own():
    class Seeded(torch_envs.SerialEnv):
        def set_seed(self, seed, static_seed=False):
            return super().set_seed(0)

    def lean(td):
        return td.set(
            "action", torch.nn.functional.one_hot((td["observation"][:, 0] > 0).long(), 2)
        )

    theirs = Seeded(2, cartpole)
    theirs.set_seed(0)
    expected = theirs.rollout(30, lean, break_when_any_done=False).transpose(0, 1)
    env = bridge.from_torchrl(Seeded(2, cartpole), check=True)
    batch = collectors.rollout(env, lambda o, key: (o[:, 0] > 0).astype(int), KEY, 30)
    assert batch["next"]["terminated"].any()
    np.testing.assert_array_equal(batch["action"], expected["action"].argmax(-1))
    np.testing.assert_array_equal(batch["observation"], expected["observation"])
    assert set(batch["next"]) == set(expected["next"].keys())
    for key, value in batch["next"].items():
        np.testing.assert_array_equal(value, expected["next", key].squeeze(-1))


def test_a_parallel_env_gives_the_serial_envs_batches():
    make = functools.partial(torch_envs.GymEnv, "CartPole-v1")
    batches = []
    for cls in (torch_envs.SerialEnv, torch_envs.ParallelEnv):
        inner = cls(2, make)
        with envs.StepLimit(bridge.from_torchrl(inner), 15) as env:
            batches.append(collectors.rollout(env, None, KEY, 64))
        assert inner.is_closed
    assert batches[0]["next"]["truncated"].any()
    assert batches[0]["next"]["terminated"].any()
    assert_same(*batches)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_torchrls_wrapper_of_a_vector_env(mode):
    inner = gymnasium.vector.SyncVectorEnv([toys.CopyingCounter] * 2, autoreset_mode=mode)
    batch = collectors.rollout(
        bridge.from_torchrl(torch_envs.GymWrapper(inner)), stopping(2, 0), KEY, 6
    )
    np.testing.assert_array_equal(batch["observation"][..., 0].T, [[0, 1] * 3, [0, 1, 2] * 2])
    np.testing.assert_array_equal(
        batch["next"]["observation"][..., 0], batch["observation"][..., 0] + 1
    )


def test_observation_keys_choose_what_the_policy_sees_and_the_rest_is_kept():
    env = bridge.from_torchrl(cartpole(), observation_keys=["step_count"])
    assert env.observation_spec.shape == (1,)
    assert set(env.extras_spec) == {"env_observation", "episode_reward"}
    with pytest.raises(KeyError, match="no observation 'pixels'"):
        bridge.from_torchrl(cartpole(), observation_keys=["pixels"])


def test_multi_one_hot_and_nested_actions_arrive_intact():
    space = gymnasium.spaces.Dict(
        pick=gymnasium.spaces.MultiDiscrete([2, 3]), push=gymnasium.spaces.Box(-1, 1, (2,))
    )
    inner = torch_envs.GymWrapper(toys.Echo(space))
    assert isinstance(inner.full_action_spec["pick"], data.MultiOneHot)
    env = bridge.from_torchrl(inner, check=True)
    assert env.action_spec == {"pick": Discrete([2, 3]), "push": Box((2,), low=-1, high=1)}
    batch = collectors.rollout(env, None, KEY, 6)
    assert_same(batch["next"]["observation"], batch["action"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: mocks.HeterogeneousCountingEnv(max_steps=2, batch_size=(2,)),
        lambda: torch_envs.SerialEnv(2, lambda: mocks.HeterogeneousCountingEnv(max_steps=2)),
    ],
    ids=["batched", "serial"],
)
def test_lazy_stacks_lose_nothing_through_collection_replay_and_back(make):
    env = bridge.from_torchrl(make(), check=True)
    agents = env.observation_spec["lazy"]
    assert [agent["vector"].shape for agent in agents] == [(3,), (2,), (2,)]
    assert ["lidar" in agent for agent in agents] == [True, True, False]

    def policy(observation, key):  # Only the last agent of the first env makes the count rise.
        last = np.array([[1, 1], [0, 0]], "f")
        return tuple({"action": a} for a in (np.zeros((2, 3), "f"), np.zeros((2, 2), "f"), last))

    batch = collectors.rollout(env, policy, KEY, 5)
    for leaf in jax.tree.leaves(batch["observation"]):
        np.testing.assert_array_equal(leaf.reshape(5, 2, -1)[..., 0].T, [[0, 1, 2, 0, 1], [0] * 5])
    np.testing.assert_array_equal(
        batch["next"]["observation"]["lazy"][1]["lidar"][:, 0, 0], [1, 2, 3, 1, 2]
    )
    np.testing.assert_array_equal(batch["next"]["terminated"].T, [[0, 0, 1, 0, 0], [0] * 5])
    assert batch["next"]["lazy"]["reward"].shape == (5, 2, 3)

    rows = jax.tree.map(lambda x: x[:, 0], batch)
    buffer = Buffer.create(jax.tree.map(lambda x: x[0], rows), capacity=5).add(rows)
    drawn = buffer.sample(KEY, 4)[1]
    index = np.asarray(drawn.pop("index"))
    back = bridge.to_jax(bridge.to_torch(drawn, batch_size=(4,)))
    assert_same(back, jax.tree.map(lambda x: x[index], rows))


def test_groups_of_agents_keep_their_own_rewards():
    task = pytest.importorskip("mpe2.simple_speaker_listener_v4")
    with pytest.warns(UserWarning, match="PettingZoo"):
        inner = torch_envs.PettingZooWrapper(task.parallel_env(max_cycles=3))
    next_ = collectors.rollout(bridge.from_torchrl(inner, check=True), None, KEY, 4)["next"]
    total = next_["speaker"]["reward"] + next_["listener"]["reward"]
    np.testing.assert_allclose(next_["reward"], total[..., 0], rtol=1e-6)
    np.testing.assert_array_equal(next_["truncated"][:, 0], [0, 0, 1, 0])


def test_check_looks_at_the_tensor_before_any_cast():
    class Wrong(mocks.CountingEnv):
        def _step(self, td):
            out = super()._step(td)
            return out.set("observation", out["observation"].long())

    with pytest.raises(
        ValueError, match=r"'observation' has dtype torch.int64; expected torch.int32"
    ):
        envs.check(bridge.from_torchrl(Wrong()))


def test_what_cannot_cross_is_announced():
    with pytest.warns(UserWarning, match="'string' is not a tensor"):
        bridge.from_torchrl(mocks.CountingEnvWithString())
    with pytest.raises(TypeError, match="expected a TorchRL EnvBase"):
        bridge.from_torchrl(toys.Counter())


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.EpisodeStatistics(envs.from_gymnax("Pendulum-v1", 2)),
        lambda: envs.from_gymnasium(echo, 2),
        lambda: envs.from_pettingzoo(toys.Trio, 2),
        lambda: bridge.from_torchrl(mocks.HeterogeneousCountingEnv(max_steps=2, batch_size=(2,))),
    ],
    ids=["gymnax", "every space", "pettingzoo", "lazy stack"],
)
def test_to_torchrl_passes_torchrls_checks_and_feeds_its_collector(make):
    inner = make()
    env = bridge.to_torchrl(inner)
    torch_envs.check_env_specs(env)
    collector = Collector(env, None, frames_per_batch=10, total_frames=10)
    (td,) = collector
    collector.shutdown()
    assert td.shape == (2, 5)
    observed = td.select("observation").keys(True, True)
    assert len(list(observed)) == len(jax.tree.leaves(inner.observation_spec))


@pytest.mark.parametrize("make", [host_counter, jax_counter])
def test_torchrl_can_cut_a_jrl_episode_short(make):
    inner = bridge.to_torchrl(envs.EpisodeStatistics(make(2)))
    env = torch_envs.TransformedEnv(inner, torch_envs.StepCounter(2))
    actions = iter([[1, 0]] + [[0, 0]] * 4)
    td = env.rollout(
        5, lambda td: td.set("action", torch.tensor(next(actions))), break_when_any_done=False
    )
    assert td["observation"][..., 0].tolist() == [[0, 0, 1, 0, 1], [0, 1, 0, 1, 0]]
    assert td["next", "observation"][..., 0].tolist() == [[1, 1, 2, 1, 2], [1, 2, 1, 2, 1]]
    assert td["next", "episode_length"].tolist() == [[1, 1, 2, 1, 2], [1, 2, 1, 2, 1]]
