import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.tree_util import Partial
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torchrl import data
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymEnv, SerialEnv, StepCounter

import jrl
from bridge import TorchPolicy, from_torchrl
from tests.bridge.envs.test_extras import Gate, named_gate


def balance(gains, observation, key):
    push = observation @ gains
    return {"action": (push > 0).astype(jnp.int32), "push": push}


BALANCE = Partial(balance, np.array([0.1, 0.5, 10, 2], np.float32))


def test_rollout_matches_the_same_policy_under_from_torchrl():
    env = GymEnv("CartPole-v1").append_transform(StepCounter())
    module = TorchPolicy(BALANCE, env)
    assert isinstance(module, TensorDictModule)
    assert (module.in_keys, module.out_keys) == (["observation"], ["action", "push"])
    env.set_seed(0)
    rollout = env.rollout(100, module)
    assert len(rollout) == 100  # At random, the pole falls after about 20 steps.
    assert env.action_spec.is_in(rollout["action"][0])
    expected = BALANCE(rollout["observation"].numpy(), None)
    np.testing.assert_array_equal(rollout["action"].argmax(-1), expected["action"])
    np.testing.assert_allclose(rollout["push"], expected["push"], atol=1e-6)
    batch = jrl.collectors.rollout(from_torchrl(env), BALANCE, jax.random.key(0), 100)
    assert not batch["next"]["done"].any()


def test_a_collector_sees_new_weights_without_a_new_trace():
    traces = []

    def constant(torque, observation, key):
        traces.append(len(observation))
        return jnp.full((len(observation), 1), torque)

    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
    module = TorchPolicy(Partial(constant, 0.5), env)
    collector, torques = Collector(env, module, frames_per_batch=6, total_frames=12), []
    for batch in collector:
        assert batch["action"].shape == (2, 3, 1)
        torques += batch["action"].unique().tolist()
        module.policy = Partial(constant, -5.0)  # Beyond the bound of -2.
    collector.shutdown()
    assert (torques, traces.count(2)) == ([0.5, -2.0], 1)


def test_randomness_follows_torchs_seed():
    env = GymEnv("Pendulum-v1")
    module = TorchPolicy(lambda x, key: jax.random.uniform(key, (len(x), 1)), env)

    def actions(seed):
        torch.manual_seed(seed)
        return env.rollout(4, module)["action"].flatten().tolist()

    assert actions(0) == actions(0) != actions(1)
    assert len(set(actions(0))) == 4


def test_any_batch_size_a_bare_tensor_and_a_pickled_copy():
    module = TorchPolicy(BALANCE, GymEnv("CartPole-v1", categorical_action_encoding=True))
    module = pickle.loads(pickle.dumps(module))
    batch = module(TensorDict(observation=torch.ones(2, 3, 4), batch_size=[2, 3]))
    assert (batch["action"].dtype, batch["action"].tolist()) == (torch.int64, [[1] * 3] * 2)
    assert module(-torch.ones(4))[0].item() == 0


def test_a_forked_worker_gets_an_error_instead_of_a_hang(monkeypatch):
    module = TorchPolicy(BALANCE, GymEnv("CartPole-v1"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(RuntimeError, match=r"forked.*spawn"):
            module(torch.ones(4))


class Unlike(EnvBase):
    """Two agents, whose observations and actions have sizes 3 and 2."""

    def __init__(self):
        super().__init__()

        def per_agent(key):
            members = [data.Composite({key: data.Unbounded(n)}) for n in (3, 2)]
            return data.Composite(agents=torch.stack(members))

        self.observation_spec, self.action_spec = per_agent("observation"), per_agent("action")

    def _reset(self, tensordict):
        return TensorDict(
            agents=lazy_stack([TensorDict(observation=torch.ones(n)) for n in (3, 2)])
        )

    def _step(self, tensordict):
        seen = [TensorDict(observation=agent["action"]) for agent in tensordict["agents"]]
        return TensorDict(
            agents=lazy_stack(seen), reward=torch.zeros(1), done=torch.zeros(1).bool()
        )

    def _set_seed(self, seed):
        pass


def test_unlike_agents():
    def double(observation, key):
        return tuple({"action": 2 * agent["observation"]} for agent in observation)

    env = Unlike()
    rollout = env.rollout(2, TorchPolicy(double, env))
    assert [agent["action"].tolist() for agent in rollout[1]["agents"]] == [[4] * 3, [4] * 2]


@pytest.mark.parametrize("action", [np.zeros((1, 2), int), np.zeros(1), np.full(1, 2)])
def test_a_wrong_action_is_refused(action):
    env = GymEnv("CartPole-v1")
    with pytest.raises(ValueError, match="'action'"):
        env.rollout(1, TorchPolicy(lambda observation, key: action, env))


@pytest.mark.parametrize("make", [Gate, named_gate])
def test_a_policy_gets_the_envs_masks_though_it_does_not_observe_them(make):
    def first_legal(observation, key, action_mask):
        return jnp.argmax(action_mask, -1)

    env = make()
    policy = TorchPolicy(first_legal, env, observation_keys=["observation"])
    rollout = env.rollout(12, policy, break_when_any_done=False)
    masks = rollout[policy.in_keys[-1]]
    assert torch.equal(rollout["action"], masks.int().argmax(-1))
    assert rollout["action"].any()
