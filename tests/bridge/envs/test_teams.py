"""TorchRL's groups of agents, as teams."""

import functools

import jax
import numpy as np
import pytest
import torch
from mpe2 import simple_adversary_v3
from numpy.testing import assert_array_equal
from pettingzoo import ParallelEnv
from torchrl import envs as torch_envs
from torchrl.envs import GymEnv, MarlGroupMapType, PettingZooWrapper, SerialEnv, VmasEnv

import bridge
import jrl
from jrl import collectors, envs, specs
from jrl.specs import Box, Discrete
from tests.envs import test_contract as contract
from tests.envs import toys
from tests.envs.adapted import N, gate_state, walk
from tests.trees import assert_same

KEY = jax.random.key(0)
TOGETHER = MarlGroupMapType.ALL_IN_ONE_GROUP


class Solo(toys.ParallelCounter, ParallelEnv):
    """TorchRL wants PettingZoo's own class, and counts the agents before a reset."""

    possible_agents = agents = ["solo"]  # noqa: RUF012


class Leaver(Solo):
    """`toys.Trio`'s rewards and flags, with homogeneous agents."""

    possible_agents = agents = list(toys.Trio.possible_agents)  # noqa: RUF012
    observe = toys.Trio.observe

    def observation_space(self, agent):
        return toys.Trio().observation_space("c")

    def reset(self, seed=None, options=None):
        return toys.Trio.reset(self)[0], {name: {} for name in self.agents}

    def step(self, actions):  # TorchRL sends the actions of absent agents too.
        return toys.Trio.step(self, {name: actions[name] for name in self.agents})


class Gate(toys.Gate):
    def step(self, action):  # TorchRL takes no key in `info` that the reset did not give.
        *results, info = super().step(action)
        return *results, {key: x for key, x in info.items() if key != "success"}


def wrapped(make, count=N, **options):
    def one():
        return PettingZooWrapper(make(), categorical_actions=True, **options)

    return bridge.from_torchrl(SerialEnv(count, one), team=True)


@pytest.fixture(scope="module")
def counter():
    with wrapped(functools.partial(Solo, toys.CopyingCounter)) as env:
        yield env


@pytest.mark.parametrize("promise", contract.promises(counters=True), ids=lambda f: f.__name__)
def test_contract(promise, counter):
    promise(counter)


def test_masks_reach_each_agent():
    observation, mask, next_ = walk(wrapped(functools.partial(Solo, Gate)), 7)
    t, tag = gate_state(observation)
    assert_array_equal(mask["solo"], np.arange(3) != ((t + tag) % 3)[..., None])
    going_on = ~next_["done"][:-1]
    assert_array_equal(next_["action_mask"]["solo"][:-1][going_on], mask["solo"][1:][going_on])


def test_an_agent_that_leaves_is_recorded_as_by_jrls_own_adapter():
    ours = wrapped(Leaver, 2, use_mask=True, done_on_any=False, group_map=TOGETHER)
    found, wanted = (
        collectors.rollout(env, None, KEY, 5)["next"]
        for env in (ours, envs.from_pettingzoo(Leaver, 2))
    )
    for key in ("agents", "reward", "done", "terminated", "truncated"):
        assert_same(found[key], wanted[key])


def test_groups_and_the_global_state():
    env = PettingZooWrapper(simple_adversary_v3.parallel_env(), return_state=True)
    team = bridge.from_torchrl(env, team=True)
    assert team.action_spec == dict.fromkeys(("adversary_0", "agent_0", "agent_1"), Discrete(5))
    seen = collectors.rollout(team, None, KEY, 2)["next"]["observation"]
    assert_array_equal(seen.pop("state"), np.concatenate(list(seen.values()), -1))
    with pytest.raises(ValueError, match=r"from_torchrl\(env, team=True\)"):
        jrl.train(jrl.agents.MAPPO(), bridge.from_torchrl(env), steps=1)


@pytest.mark.parametrize(
    ("scenario", "options"),
    [("navigation", {"n_agents": 2}), ("simple_adversary", {"group_map": TOGETHER})],
    ids=["stacked", "lazy stack"],
)
def test_vmas_agents_get_their_own_actions_and_give_their_own_results(scenario, options):
    ours, theirs = (VmasEnv(scenario, num_envs=2, **options) for _ in range(2))
    env = bridge.from_torchrl(ours, team=True)
    envs.check(env, steps=2)
    env._reset(7)
    theirs.set_seed(7)
    td, action = theirs.reset(), jax.device_get(specs.sample(env.action_spec, KEY, (2,)))
    next_, *_ = env._step(jax.tree.leaves(action))
    td = theirs.rand_action(td)
    for i, name in enumerate(theirs.group_map["agents"]):
        td["agents"][:, i]["action"].copy_(torch.tensor(action[name]))
    after = theirs.step(td)["next", "agents"]
    for i, name in enumerate(theirs.group_map["agents"]):
        assert isinstance(env.observation_spec[name], Box)  # Without `info`.
        assert_array_equal(next_["observation"][name], after[:, i]["observation"])
        assert_array_equal(next_["agents"][name]["reward"], after[:, i]["reward"][:, 0])


def test_an_env_without_groups_or_with_turns_is_refused():
    with pytest.raises(ValueError, match="this env's agents take turns"):
        wrapped(simple_adversary_v3.env, 1, use_mask=True)
    with pytest.raises(ValueError, match="the action 'action' is no group of agents"):
        bridge.from_torchrl(GymEnv("CartPole-v1"), team=True)


def test_a_teams_normaliser_and_reward_transform_reach_each_agent():
    def make():
        return PettingZooWrapper(Solo(toys.CopyingCounter), categorical_actions=True)

    norm = torch_envs.ObservationNorm([1.0, 0.0], [2.0, 1.0], [("solo", "observation")])
    clip = torch_envs.RewardClipping(0, 0.5, [("solo", "reward")])
    env = bridge.from_torchrl(make().append_transform(torch_envs.Compose(norm, clip)), team=True)
    next_ = walk(env, 6)[2]
    own = next_["agents"]["solo"]
    np.testing.assert_allclose(next_["observation"]["solo"][..., 0], 2 * own["raw_reward"] + 1)
    assert (own["reward"] == 0.5).all()
    fit = jrl.train(jrl.agents.IPPO(hidden=(), rollout_steps=4), env, steps=4, progress=False)
    assert len(fit.policy.normalizers) == 1
