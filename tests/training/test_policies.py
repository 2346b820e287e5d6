"""A run's policy is complete: it scales its input, keeps to masks and bounds, and can be saved."""

import functools
import random

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl import envs, specs
from jrl.agents import A2C, CQL, DQN, IQL, PPO, SAC
from jrl.specs import Box, Discrete
from jrl.training import load_policy
from tests.agents import tiny
from tests.envs import toys
from tests.training import tasks

train = functools.partial(jrl.train, progress=False)
KEY = jax.random.key(0)
QUICK = {"hidden": (16,), "learning_rate": 0.01}


def test_the_policy_keeps_to_its_bounds(tmp_path):
    def step(state, action, key):
        return state, jnp.ones(1), action[0], True, False

    spaces = Box((1,)), Box((1,), low=0, high=0.5)
    env = envs.from_functions(lambda key: (jnp.int32(0), jnp.ones(1)), step, *spaces, 8)
    run = train(PPO(**QUICK, rollout_steps=16), env, steps=2_000, directory=tmp_path)
    assert run.state.agent.nets.actor(jnp.ones((1, 1))).mode() > 0.6
    assert run.policy(np.ones((1, 1), "f")) == load_policy(tmp_path)(np.ones((1, 1), "f")) == 0.5


def test_the_policy_keeps_inside_a_bound_that_float32_cannot_hold(tmp_path):
    env = envs.from_gymnasium(toys.Echo, space=gymnasium.spaces.Box(-0.1, 0.1, (1,), np.float64))
    agent = A2C(hidden=(), rollout_steps=2)
    run = train(agent, env, steps=2, directory=tmp_path)
    far = np.float32([[1e9], [-1e9]])
    for policy in (run.policy, load_policy(tmp_path)):
        assert_array_equal(np.abs(policy(far)), np.full((2, 1), 0.099999994, "f"))


def test_an_offline_policy_carries_its_scaler(tmp_path):
    rows = jrl.collectors.rollout(tiny.make(True), None, KEY, 256)
    for step in (rows, rows["next"]):
        step["observation"] = 500 + step["observation"] / 10
    data, states = jrl.datasets.from_rollout(rows), 500 + tiny.STATES / 10
    agent = IQL(**QUICK, batch_size=64, gamma=0.5, temperature=30.0)
    run = train(agent.replace(normalize_observations=True), data, steps=500, directory=tmp_path)
    assert_array_equal(run.policy(states), tiny.BEST_CHOICES)
    assert_array_equal(load_policy(tmp_path)(states), tiny.BEST_CHOICES)

    with pytest.raises(ValueError, match="normalize_observations=True"):
        train(agent, data.normalize_observations(), steps=500)
    on_device = data.normalize_observations().select([0]).to_device()
    with pytest.raises(ValueError, match="normalize_observations=True"):
        train(agent, on_device, steps=500, action_spec=data.action_spec)


class Watching(DQN):
    def loss(self, state, batch, key):
        total, info = super().loss(state, batch, key)
        early = batch["next"]["raw_reward"] == 1
        for name, x in (("seen", batch["observation"][:, 0]), ("paid", batch["next"]["reward"])):
            info[f"{name}_low"] = jnp.min(x, where=early, initial=np.inf)
            info[f"{name}_high"] = jnp.max(x, where=early, initial=-np.inf)
        return total, info


def test_replay_stores_raw_data_and_scales_it_when_sampling():
    def reading(t):
        return jnp.where(t < 500, 1.0, 50.0 * (t % 2))

    def step(t, action, key):
        return t + 1, reading(t + 1)[None], reading(t), False, False

    plain = envs.from_functions(
        lambda key: (jnp.int32(0), jnp.ones(1)), step, Box((1,)), Discrete(2), 1
    )
    env = envs.NormalizeReward(envs.NormalizeObservation(plain), gamma=0)
    run = train(Watching(hidden=(4,), n_step=1, warmup_steps=996), env, steps=1_000, report_every=4)
    assert set(run.state.buffer.read(np.arange(1_000))["observation"][:, 0].tolist()) == {0, 1, 50}
    raw = np.array([reading(t) for t in range(1_001)])
    last = {name: values[-1] for name, values in run.metrics.items()}
    assert_allclose([last["seen_low"], last["seen_high"]], (1 - raw.mean()) / raw.std(), rtol=1e-4)
    assert_allclose([last["paid_low"], last["paid_high"]], 1 / raw[:-1].std(), rtol=1e-4)


@pytest.mark.parametrize("discrete", [True, False])
def test_a_dead_sensor_does_not_score(discrete):
    env = tasks.sensor(np.nan, at=60, discrete=discrete)
    for agent in (PPO(hidden=(4,)), DQN(hidden=(4,)))[: 1 + discrete]:
        policy = agent.policy(agent.init(KEY, env.observation_spec, env.action_spec))
        with pytest.raises(FloatingPointError, match=r"step 61 of env 0.*'observation' is not fin"):
            jrl.evaluate(policy, env)


def illegal(rows):
    return int((~np.take_along_axis(rows["action_mask"], rows["action"][..., None], -1)).sum())


REPLAYING = QUICK | {"warmup_steps": 256, "updates_per_step": 0.25, "batch_size": 64, "tau": 0.1}


@pytest.mark.parametrize(
    "agent",
    [
        PPO(**QUICK, rollout_steps=16, epochs=4),
        A2C(**QUICK),
        DQN(**REPLAYING, n_step=1),
        SAC(**REPLAYING, alpha_init=0.01, fixed_alpha=True),
        IQL(**REPLAYING, expectile=0.9),
        CQL(**REPLAYING, min_q_weight=0.01, epsilon=0.5),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_a_masked_task_is_learned_with_no_illegal_action(agent, tmp_path):
    run = train(agent, tasks.menu(), steps=8_000, directory=tmp_path)
    rows = jax.device_get(jrl.collectors.rollout(tasks.menu(), run.policy, KEY, 50))
    best = 4 - np.argmax(rows["action_mask"][..., ::-1], -1)
    assert (illegal(rows), (rows["action"] == best).mean() > 0.9) == (0, True)
    assert_array_equal(load_policy(tmp_path)(rows["observation"]), rows["action"])
    if run.state.buffer is not None:
        assert illegal(jax.device_get(run.state.buffer.read(np.arange(8_000)))) == 0


@pytest.mark.parametrize("where", ["info", "observation"])
def test_ppo_takes_no_illegal_action_in_pettingzoo(where):
    gate = functools.partial(toys.Gate, where)  # It asserts that each action is legal.
    env = envs.from_pettingzoo(functools.partial(toys.ParallelCounter, gate), 2)
    run = train(PPO(hidden=(), rollout_steps=16), env, steps=64)
    assert (jrl.evaluate(run.policy, env, episodes=6) == toys.LIMIT).all()


def test_dqn_keeps_to_masks_from_info_in_warm_up_and_in_its_targets():
    env = envs.from_gymnasium(tasks.Menu, num_envs=8)
    run = train(DQN(**REPLAYING, n_step=1, gamma=0.5), env, steps=4_000)
    assert jrl.evaluate(run.policy, env, episodes=200).mean() > 11.5  # The best is 12.25.
    # The best dish on offer earns 3.06 on average, and one step in four is the last.
    value = run.state.agent.nets.q(np.ones((1, 5), np.int8))[0, 4]
    assert_allclose(value, 4 + 0.375 * 3.06 / (1 - 0.375), atol=0.25)


def test_a_dataset_with_masks_in_its_observations_gives_a_policy_that_keeps_to_them():
    rows = jrl.collectors.rollout(tasks.menu(), None, KEY, 100)
    del rows["action_mask"], rows["next"]["action_mask"]
    data = jrl.datasets.from_rollout(rows, action_spec=Discrete(5))
    policy = train(DQN(hidden=(8,)), data, steps=2).policy
    observation = data[:]["observation"]
    assert illegal(observation | {"action": np.asarray(policy(observation))}) == 0


def test_a_policy_from_a_dataset_with_masks_beside_its_observations_demands_them():
    rows = jrl.collectors.rollout(envs.from_gymnasium(toys.Gate), None, KEY, 6)
    policy = train(DQN(hidden=()), jrl.datasets.from_rollout(rows), steps=1).policy
    with pytest.raises(ValueError, match="trained with action masks"):
        policy(rows["observation"])


OBSERVATIONS = [
    Box((3,), low=-5, high=90),
    Box((8, 8, 2), np.uint8),
    {"arm": Box((2, 2), low=0, high=9), "gear": Discrete(3)},
    (Box((), low=3, high=4), Box((16, 16), np.uint8)),
]
ACTIONS = [
    Discrete(3),
    Box((2,), low=0.1, high=0.3),
    {"gears": Discrete([2, 3]), "wheel": Box((1,), low=-0.01, high=0.01)},
]
TRANSFORMS = [
    functools.partial(envs.FrameStack, frames=2),
    functools.partial(envs.StepLimit, steps=3),
    envs.NormalizeObservation,
    envs.NormalizeReward,
    envs.ClipReward,
    envs.RescaleAction,
    envs.EpisodeStatistics,
]


@pytest.mark.parametrize("seed", range(8))
def test_the_saved_policy_acts_on_a_fresh_env_as_the_trained_one_did(seed, tmp_path):
    choices = random.Random(seed)
    observation_spec, action_spec = OBSERVATIONS[seed % 4], ACTIONS[seed % 3]
    stack = choices.sample(TRANSFORMS, 5)

    def reset(key):
        return jnp.int32(0), specs.sample(observation_spec, key)

    def step(t, action, key):
        return t + 1, specs.sample(observation_spec, key), jax.random.normal(key), t == 4, False

    def make():
        env = envs.from_functions(reset, step, observation_spec, action_spec, 4)
        for transform in stack:
            try:
                env = transform(env)
            except ValueError:  # It has nothing to do with these specs.
                continue
        return env

    env, floats = make(), seed % 4 != 1
    own_scaler = floats and envs.NormalizeObservation not in stack
    options = {"hidden": (8,), "layer_norm": seed % 2 == 1, "normalize_observations": own_scaler}
    replays = not isinstance(action_spec, dict) and choices.random() < 0.6
    agent = SAC(**options, batch_size=8, warmup_steps=8) if replays else A2C(**options)
    run = train(agent, env, steps=64, directory=tmp_path)

    saved = load_policy(tmp_path)
    rows = jrl.collectors.rollout(envs.for_evaluation(make(), saved), saved, KEY, 6)
    specs.check(env.action_spec, rows["action"], (6, 4))
    # What the networks saw while training, worked out from the statistics in the run's state.
    state, scaled = run.state.collector.env, rows["observation"]
    for layer in envs.adapters.layers(env):
        if isinstance(layer, envs.NormalizeObservation):
            scaled = standardized(scaled, state.own, 2)
        state = getattr(state, "inner", None)
    if own_scaler:
        scaled = standardized(scaled, run.state.agent.normalizer, 2)
    wanted = run.state.agent.nets.actor(scaled).mode()
    wanted = jax.tree.map(lambda s, x: np.clip(x, s.low, s.high), env.action_spec, wanted)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), rows["action"], wanted)


def standardized(observation, moments, batch_axes):
    def scale(x, m):
        frames = (..., *[None] * (x.ndim - batch_axes - m.mean.ndim))
        return np.clip((x - m.mean[frames]) / np.sqrt(m.variance[frames] + 1e-8), -10, 10)

    leaves, structure = jax.tree.flatten(observation)
    return structure.unflatten(
        scale(x, m) if m else x for x, m in zip(leaves, moments, strict=True)
    )


def echo(action_spec, observation_spec=Box()):  # noqa: B008
    def reset(key):
        return (), specs.sample(observation_spec, key)

    def step(state, action, key):
        return *reset(key), jnp.sum(action), True, False

    return envs.from_functions(reset, step, observation_spec, action_spec, 2)


WIDE = Box((1,), low=-2, high=2)


@pytest.mark.parametrize(
    ("trained", "other"),
    [
        (lambda: envs.RescaleAction(echo(WIDE)), lambda: echo(WIDE)),
        (lambda: echo(Discrete(2)), lambda: echo(Discrete(5))),
        (lambda: echo(WIDE, Discrete(3)), lambda: echo(WIDE, Discrete(4))),
        (lambda: echo(WIDE, Box((4,), np.uint8)), lambda: echo(WIDE, Box((4,)))),
    ],
)
def test_a_policy_refuses_an_env_with_other_specs(trained, other, tmp_path):
    run = train(A2C(hidden=(), rollout_steps=2), trained(), steps=4, directory=tmp_path)
    for policy in (run.policy, load_policy(tmp_path)):
        with pytest.raises(ValueError, match="but the policy was trained with"):
            jrl.evaluate(policy, other())
