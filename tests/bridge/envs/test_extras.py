"""Masks, info, frames and scaled rewards, to and from TorchRL."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text import FrozenLakeEnv
from tensordict import TensorDict
from torchrl import data
from torchrl import envs as torch_envs

import bridge
import jrl
from jrl import collectors, envs
from jrl._common.acting import CompletePolicy
from jrl.envs.adapters import checksum_of
from tests.envs import toys
from tests.envs.adapted import assert_gate_masks, gate_state, jax_gate, walk
from tests.envs.test_masks import Told

KEY = jax.random.key(0)


class Gate(torch_envs.EnvBase):
    """`toys.Gate`, with its mask under `key`, or with None in the action spec alone."""

    def __init__(self, key="action_mask", kind=data.Categorical, extras=False):
        super().__init__()
        self.toy, self.key = toys.Gate(), key
        outputs = {"observation": data.Unbounded((2,))}
        outputs |= {key: data.Binary(3, dtype=torch.bool)} if key else {}
        if extras:
            outputs["success"] = data.Binary(1, dtype=torch.bool)
            outputs["pixels"] = data.Unbounded((5, 6, 3), dtype=torch.uint8)
        self.observation_spec, self.action_spec = data.Composite(outputs), kind(3)
        self.reward_spec = data.Unbounded((1,))
        flag = data.Categorical(2, (1,), dtype=torch.bool)
        self.full_done_spec = data.Composite(done=flag, terminated=flag, truncated=flag)

    def _set_seed(self, seed):
        self.toy.reset(seed=seed)

    def _reset(self, td):
        return self.show(*self.toy.reset())

    def _step(self, td):
        action = td["action"].int().argmax() if td["action"].ndim else td["action"]
        observation, reward, ended, cut, info = self.toy.step(int(action))
        signals = {"reward": reward, "terminated": ended, "truncated": cut, "done": ended or cut}
        return self.show(observation, info).update(
            {k: torch.tensor([v]) for k, v in signals.items()}
        )

    def show(self, observation, info):
        td, mask = TensorDict(observation=observation), torch.tensor(info["action_mask"]).bool()
        if "success" in self.observation_spec.keys():  # noqa: SIM118
            td.update({"success": [info.get("success", False)], "pixels": self.toy.render()})
        if self.key:
            return td.set(self.key, mask)
        self.action_spec.update_mask(mask)
        return td


def named_gate():
    return torch_envs.TransformedEnv(Gate("legal"), torch_envs.ActionMask(mask_key="legal"))


@pytest.mark.parametrize(
    "make",
    [
        Gate,
        lambda: Gate(kind=data.OneHot),
        lambda: torch_envs.SerialEnv(2, Gate),
        named_gate,
        lambda: torch_envs.SerialEnv(2, named_gate),
        lambda: Gate(None),
        lambda: torch_envs.SerialEnv(2, lambda: Gate(None)),
        lambda: torch_envs.TransformedEnv(Gate(None, data.OneHot), torch_envs.StepCounter()),
        lambda: torch_envs.GymWrapper(toys.Gate("observation")),
        lambda: bridge.to_torchrl(envs.from_gymnasium(toys.Gate, 2)),
        lambda: bridge.to_torchrl(jax_gate()),
    ],
)
def test_masks_come_from_keys_and_specs(make):
    env = bridge.from_torchrl(make())
    assert env.extras_spec["action_mask"] == jrl.specs.Discrete(2, (3,), bool)
    assert_gate_masks(env)
    assert_gate_masks(envs.StepLimit(env, 2))


def test_a_mask_counts_though_the_policy_does_not_see_it():
    assert_gate_masks(bridge.from_torchrl(Gate(), observation_keys=["observation"]))
    env = bridge.from_torchrl(Gate(), observation_keys=["observation"], masks=False)
    assert set(env.extras_spec) == {"env_action_mask"}


def counted_gate():
    return torch_envs.TransformedEnv(Gate(None), torch_envs.StepCounter())


def serial_gates():
    return torch_envs.SerialEnv(2, functools.partial(Gate, None))


def test_a_spec_mask_is_fetched_from_workers():

    with bridge.from_torchrl(torch_envs.ParallelEnv(1, counted_gate)) as env:
        assert_gate_masks(env)


def test_a_spec_mask_in_a_workers_own_batch_is_refused():
    with pytest.raises(ValueError, match="does not pass on its changes"):
        bridge.from_torchrl(torch_envs.ParallelEnv(2, serial_gates))


def test_a_spec_mask_that_comes_only_after_the_reset_is_refused():
    class Late(Gate):
        def _reset(self, td):
            td = super()._reset(td)
            self.action_spec.update_mask(None)
            return td

    env = bridge.from_torchrl(Late(None))
    state, observation = env.reset(KEY)
    with pytest.raises(ValueError, match="first reset set none"):
        env.step(state, (observation[:, 1].astype(int) + 1) % 3)


def test_torchrl_acts_legally_in_a_jrl_env():
    env = bridge.to_torchrl(envs.from_gymnasium(toys.Gate, 2))  # It asserts that actions are legal.
    torch_envs.check_env_specs(env)
    td = torch_envs.TransformedEnv(env, torch_envs.StepCounter(2)).rollout(
        9, break_when_any_done=False
    )
    assert (~td["action_mask"]).int().argmax(-1).equal(td["observation"].sum(-1).long() % 3)


def test_a_mask_of_a_partly_continuous_action_goes_there_and_back():
    spaces = gymnasium.spaces
    space, given = spaces.Tuple([spaces.Box(-1, 1), spaces.MultiDiscrete([2, 3])]), [0, 1, 1, 0, 1]
    inner = bridge.to_torchrl(envs.from_gymnasium(functools.partial(Told, space, given, given)))
    torch_envs.check_env_specs(inner)
    mask = walk(bridge.from_torchrl(inner), 2)[1]
    assert (mask["0"], mask["1"][1, 0].tolist()) == (None, [[0, 1, 0], [1, 0, 1]])


def test_info_keys_and_frames():
    env = bridge.from_torchrl(Gate(extras=True), info_keys=["success"])
    assert env.info_keys == ("success",)
    assert "success" not in env.observation_spec
    next_ = walk(env, 10)[2]
    t, tag = gate_state(next_["observation"])
    np.testing.assert_array_equal(
        next_["success"], ((t == 3) & (tag == 0)).astype("f"), strict=True
    )
    np.testing.assert_array_equal(env.render(), next_["observation"]["pixels"][-1, 0], strict=True)
    with pytest.raises(ValueError, match="holds 'pixels', but the env has no such entry of one"):
        bridge.from_torchrl(Gate(extras=True), info_keys=["pixels"])


def test_a_reward_that_no_spec_declares_is_not_taken_for_zero():
    inner = Gate()
    inner.full_reward_spec = data.Composite()
    with pytest.raises(ValueError, match="set its reward_spec"):
        walk(bridge.from_torchrl(inner), 1)


def test_describe_has_a_wrappers_keywords():
    inner = torch_envs.TransformedEnv(torch_envs.GymEnv("Pendulum-v1", g=2.0))
    keywords = envs.describe(bridge.from_torchrl(inner))["env_keywords"]
    assert (keywords["env_name"], keywords["g"]) == ("Pendulum-v1", 2.0)
    for env in (inner, torch_envs.SerialEnv(1, pendulum)):
        assert envs.describe(bridge.from_torchrl(env))["env"] == "Pendulum-v1"


def counter(*transforms):
    """Every episode earns 1 + 2 + 3."""
    steady = gymnasium.wrappers.TransformAction(toys.CopyingCounter(), lambda action: 0, None)
    return torch_envs.TransformedEnv(torch_envs.GymWrapper(steady), torch_envs.Compose(*transforms))


def scaled():
    return counter(
        torch_envs.RewardScaling(1, 0.1), torch_envs.RewardScaling(2, 4, standard_normal=True)
    )


@pytest.mark.parametrize(
    "make",
    [
        scaled,
        lambda: torch_envs.SerialEnv(2, scaled),
        lambda: torch_envs.ParallelEnv(1, scaled),
        lambda: torch_envs.TransformedEnv(
            torch_envs.SerialEnv(2, scaled), torch_envs.RewardScaling(0, 5)
        ),
    ],
)
def test_returns_are_the_envs_own_beneath_reward_scaling(make):
    with bridge.from_torchrl(make()) as env:
        np.testing.assert_allclose(jrl.evaluate(None, env, episodes=2), [6, 6], rtol=1e-5)
        assert (collectors.rollout(env, None, KEY, 3)["next"]["reward"] < 0).all()


@pytest.mark.filterwarnings("ignore:.*to be deprecated")
@pytest.mark.parametrize(
    "transform",
    [
        lambda: torch_envs.RewardClipping(0, 1),
        lambda: torch_envs.SignTransform(["reward"]),
        lambda: torch_envs.VecNorm(["observation", "reward"]),
        lambda: torch_envs.VecNormV2(["observation", "reward"]),
    ],
)
def test_returns_are_the_envs_own_beneath_transforms_that_lose_it(transform):
    for inner in (counter(transform()), torch_envs.SerialEnv(2, lambda: counter(transform()))):
        env = bridge.from_torchrl(inner)
        assert jrl.evaluate(None, env, episodes=2).tolist() == [6, 6]
        assert collectors.rollout(env, None, KEY, 3)["next"]["reward"].max() < 3
        assert "raw_reward" not in inner.observation_spec.keys()  # noqa: SIM118


def pendulum(*transforms):
    tail = torch_envs.RewardSum(), torch_envs.StepCounter(10), torch_envs.DoubleToFloat()
    inner = torch_envs.GymEnv("Pendulum-v1")
    return torch_envs.TransformedEnv(inner, torch_envs.Compose(*transforms, *tail))


def running():
    clip = torch_envs.ClipTransform(["observation"], low=-1.5, high=1.5)
    return pendulum(torch_envs.VecNormV2(["observation"]), clip)


def fixed():
    return pendulum(
        torch_envs.ObservationNorm(torch.arange(3.0), torch.ones(3) * 4, ["observation"])
    )


def watching(observation, key):
    return {"action": observation[:, :1] * 0, "seen": observation}


@pytest.mark.parametrize(
    "batched",
    [lambda make: make(), lambda make: torch_envs.ParallelEnv(1, make)],
    ids=["single", "parallel"],
)
def test_jrl_keeps_the_statistics_of_vec_norm(batched):
    twin = envs.NormalizeObservation(bridge.from_torchrl(pendulum()), 1.5)
    with bridge.from_torchrl(batched(running)) as env:
        found, wanted = (collectors.rollout(e, watching, KEY, 15)["seen"] for e in (env, twin))
    np.testing.assert_array_equal(found, wanted)


def test_observation_norm_gives_its_own_values_and_ends_up_in_the_policy():
    given, plain = fixed(), bridge.from_torchrl(pendulum())
    env = bridge.from_torchrl(given)
    scaled, raw = (collectors.rollout(e, watching, KEY, 15)["seen"] for e in (env, plain))
    np.testing.assert_allclose(scaled, raw * 4 + np.arange(3), atol=1e-5)

    agent = jrl.agents.PPO(hidden=(8,), rollout_steps=16, learning_rate=0.01)
    policy = jrl.train(agent, env, steps=32, progress=False).policy
    np.testing.assert_array_equal(jrl.evaluate(policy, env), jrl.evaluate(policy, plain))
    actions = []
    for inner in (given, pendulum()):
        inner.set_seed(0)
        actions.append(inner.rollout(5, bridge.TorchPolicy(policy, inner))["action"])
    np.testing.assert_allclose(*actions, atol=1e-5)
    with pytest.raises(ValueError, match="both the env and the policy normalise"):
        bridge.TorchPolicy(policy, running())


def test_a_transform_that_needs_normalised_observations_is_refused():
    later = torch_envs.UnsqueezeTransform(-1, in_keys=["observation"])
    with pytest.raises(ValueError, match="Put the normaliser after that transform"):
        bridge.from_torchrl(pendulum(torch_envs.VecNormV2(["observation"]), later))


def test_a_time_out_whose_final_observation_is_lost_is_refused():
    inner = torch_envs.GymWrapper(toys.CopyingCounter(), auto_reset=True)
    env = bridge.from_torchrl(inner)
    assert collectors.rollout(env, lambda x, key: np.ones(1, int), KEY, 1)["next"]["terminated"]
    with pytest.raises(ValueError, match="has lost the final observation"):
        collectors.rollout(env, lambda x, key: np.zeros(1, int), KEY, 3)


def test_an_action_on_a_rounded_bound_is_inside_torchrls_spec():
    space = gymnasium.spaces.Box(-0.1, 0.1, (2,), np.float64)  # Echo asserts that it is.
    env = bridge.from_torchrl(torch_envs.GymWrapper(toys.Echo(space)))
    _, next_, _ = env.step(env.reset(KEY)[0], np.array([[-5, 5]], "f"))
    np.testing.assert_array_equal(next_["observation"], np.float32([[-0.099999994, 0.099999994]]))
    assert float(env.action_spec.high[0]) < 0.1


def test_ppo_takes_no_illegal_action_under_torchrls_action_mask():
    env = bridge.from_torchrl(torch_envs.SerialEnv(2, named_gate))  # Gate asserts that it is legal.
    run = jrl.train(jrl.agents.PPO(hidden=(), rollout_steps=16), env, steps=64, progress=False)
    assert (jrl.evaluate(run.policy, env, episodes=6) == toys.LIMIT).all()


def published():
    """CleanRL's wrappers for continuous actions."""
    wrappers = gymnasium.wrappers
    env = wrappers.ClipAction(gymnasium.make("Pendulum-v1", max_episode_steps=5))
    env = wrappers.NormalizeObservation(env)
    space = gymnasium.spaces.Box(-1.5, 1.5, (3,))
    env = wrappers.TransformObservation(env, lambda x: x.clip(-1.5, 1.5), space)
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -1, 1)


def short_pendulum():
    return bridge.from_torchrl(torch_envs.GymEnv("Pendulum-v1", max_episode_steps=5))


def in_vector():
    return gymnasium.vector.SyncVectorEnv([published], autoreset_mode="Disabled")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch_envs.GymWrapper(published()),
        lambda: torch_envs.GymWrapper(published()).append_transform(torch_envs.RewardSum()),
        lambda: torch_envs.SerialEnv(1, lambda: torch_envs.GymWrapper(published())),
        lambda: torch_envs.GymWrapper(in_vector()),
    ],
)
def test_gymnasiums_wrappers_leave_observations_bounds_and_scores_to_jrl(make):
    with pytest.raises(ValueError, match="both the env and the policy normalise"):
        bridge.TorchPolicy(CompletePolicy.of(watching, takes_raw=True), make())
    env = bridge.from_torchrl(make(), check=True)
    twin = envs.NormalizeObservation(short_pendulum(), 1.5)
    assert env.action_spec == twin.action_spec
    found, wanted = (collectors.rollout(e, watching, KEY, 12) for e in (env, twin))
    np.testing.assert_allclose(found["seen"], wanted["seen"], atol=1e-5)
    np.testing.assert_allclose(found["next"]["raw_reward"], wanted["next"]["reward"], rtol=1e-5)
    assert found["next"]["reward"].min() == -1 > wanted["next"]["reward"].min()


def test_a_policy_from_beneath_gymnasiums_wrappers_scores_the_same_on_the_plain_env():
    env = bridge.from_torchrl(torch_envs.GymWrapper(published()))
    agent = jrl.agents.A2C(hidden=(), rollout_steps=8, learning_rate=0.1)
    policy = jrl.train(agent, env, steps=16, progress=False).policy
    plain = short_pendulum()
    np.testing.assert_allclose(jrl.evaluate(policy, env), jrl.evaluate(policy, plain), rtol=1e-5)


def test_a_policy_is_not_normalised_twice_through_to_torchrl():
    env = envs.NormalizeObservation(envs.from_gymnasium("Pendulum-v1"))
    policy = envs.freeze(env, env.reset(KEY)[0], lambda observation, key: observation[:, :1])
    with pytest.raises(ValueError, match="both the env and the frozen policy normalise"):
        bridge.TorchPolicy(policy, bridge.to_torchrl(env))
    bridge.TorchPolicy(policy, bridge.to_torchrl(envs.for_evaluation(env, policy)))


def pendulum_under(transform):
    return torch_envs.GymEnv("Pendulum-v1").append_transform(transform)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: pendulum_under(torch_envs.RewardScaling(0, x)),
        lambda x: pendulum_under(torch_envs.StepCounter(x)),
        lambda x: pendulum_under(torch_envs.RewardScaling(0, 2, standard_normal=x == 2)),
        lambda x: pendulum_under(torch_envs.RewardSum() if x == 2 else torch_envs.InitTracker()),
        lambda x: torch_envs.GymWrapper(FrozenLakeEnv(is_slippery=x == 2)),
        lambda x: torch_envs.GymWrapper(gymnasium.make("Pendulum-v1"), frame_skip=x),
        lambda x: torch_envs.SerialEnv(2, lambda: torch_envs.GymEnv("Pendulum-v1", g=x)),
    ],
)
def test_a_checksum_notices_the_settings_of_transforms_and_batches(make):
    used = make(2)
    used.rollout(2)
    first, again, other = (checksum_of(bridge.from_torchrl(x)) for x in (make(2), used, make(4)))
    assert first == again != other
