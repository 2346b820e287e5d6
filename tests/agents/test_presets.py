"""Every preset trains on what the manual gives it for, and has what its authors' code has."""

import functools
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jrl
from jrl.agents import CQL, DQN, FQL, IQL, PQN, SAC, TQC, CrossQ, OnPolicyAgent
from jrl.losses import PerDimension
from jrl.networks import MLP, BoundedGaussianActor
from jrl.specs import Box
from tests.agents import tiny
from tests.agents.test_baselines import weights_of
from tests.agents.test_guide import AGENTS, PRESETS

KEY = jax.random.key(0)
ROBOTS = {
    "mujoco": "Hopper-v5",
    "rlpd": "Hopper-v5",
    "hopper": "Hopper-v5",
    "half_cheetah": "HalfCheetah-v5",
    "walker": "Walker2d-v5",
    "ant": "Ant-v5",
    "humanoid": "Humanoid-v5",
}


@functools.cache
def locomotion_data():
    with jrl.envs.from_gymnasium(ROBOTS["mujoco"]) as env:
        rollout = jrl.collectors.rollout(env, None, KEY, 300)
        return jrl.datasets.from_rollout(rollout, action_spec=env.action_spec)


def env_for(kind, preset):
    """A preset with a new name fails here, until it is given its env."""
    if preset == "classic_control":
        return jrl.envs.from_gymnasium(
            "CartPole-v1" if issubclass(kind, DQN | PQN) else "Pendulum-v1"
        )
    if preset == "atari":
        return jrl.envs.from_envpool("Pong-v5", num_envs=2, reward_clip=True)
    if preset == "minatar":
        return jrl.envs.from_gymnax("Breakout-MinAtar", num_envs=2)
    return jrl.envs.from_gymnasium(ROBOTS[preset])


def assert_trains(kind, preset, env, **options):
    """Only the warm-up, or the length of a rollout and the passes over it, are cut short."""
    if issubclass(kind, OnPolicyAgent):
        agent = kind.preset(preset, rollout_steps=64 // env.num_envs, epochs=1)
        steps, updates = 64, agent.minibatches
    else:
        agent = kind.preset(preset, warmup_steps=16)
        size = agent.rollout_steps * env.num_envs
        in_a_round = size * agent.updates_per_step
        rounds = math.ceil(max(2, getattr(agent, "policy_delay", 1)) / in_a_round)
        steps, updates = 16 + (rounds - 1) * size, rounds * in_a_round
    with env:
        run = jrl.train(agent, env, steps=steps, progress=False, **options)
    assert_learned(run, updates)
    return run


def assert_learned(run, updates):
    assert run.state.agent.updates == updates
    losses = [values[-1] for name, values in run.metrics.items() if name.startswith("loss")]
    assert losses
    assert np.isfinite(losses).all()


@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_every_preset_trains(name, preset):
    kind = AGENTS[name]
    if preset == "d4rl":
        assert_learned(
            jrl.train(kind.preset(preset), locomotion_data(), steps=4, progress=False), 4
        )
    else:
        options = {"prior_data": locomotion_data()} if preset == "rlpd" else {}
        assert_trains(kind, preset, env_for(kind, preset), **options)


@pytest.mark.parametrize("name", ["DQN", "Rainbow"])
def test_the_presets_that_share_frames_train_on_ales_own_vector_env(name):
    env = jrl.envs.from_gymnasium(gymnasium.make_vec("ale_py:ALE/Pong-v5", num_envs=2))
    run = assert_trains(AGENTS[name], "atari", env)
    assert run.state.buffer.size == 16
    assert run.state.buffer.frames == (jrl.replay.FrameStack(4, axis=0),)


@pytest.mark.parametrize("final", [False, True])
def test_crossqs_renorm_is_on_the_input_and_after_each_activation(final):
    options = {"batch_norm": "crossq", "activate_final": final}
    net = MLP(3, 2, hidden=(5, 4), rngs=nnx.Rngs(0), **options)
    x = np.random.default_rng(0).normal(3, 0.1, (16, 3)).astype("f")

    def standardized(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3)

    expected = standardized(x)
    for layer in net.layers:
        expected = expected @ np.asarray(layer.kernel[...])
        if final or layer is not net.layers[-1]:
            expected = standardized(np.maximum(expected, 0))
    assert_allclose(net.call_and_update(x)[0], expected, atol=1e-4)


def test_crossq_has_the_authors_renorm_in_its_actor_and_its_critics():
    specs = Box((11,)), Box((3,), low=-1, high=1)
    nets = jax.eval_shape(lambda: CrossQ.preset("mujoco").init(KEY, *specs)).nets
    actor, critic = nets.actor.mlp.norms, nets.critic.members.mlp.norms
    assert [norm.features for norm in (*actor, *critic)] == [11, 256, 256, 14, 2048, 2048]
    found = {(x.momentum, x.epsilon, x.warmup_steps, x.max_r, x.max_d) for x in (*actor, *critic)}
    assert found == {(0.99, 1e-3, 100_000, 3, 5)}


@pytest.mark.parametrize("kind", [SAC, TQC, CrossQ, functools.partial(SAC, sub_sample_len=2)])
def test_a_target_entropy_for_each_dimension_is_multiplied_by_the_actions_size(kind):
    flags = dict.fromkeys(("done", "terminated"), np.zeros(4, bool))
    observation = np.eye(4, 2, dtype="f")
    after = {"observation": observation, "reward": np.ones(4, "f")} | flags
    batch = {"observation": observation, "action": np.zeros((4, 3), "f"), "next": after}
    agent = kind(hidden=(4,), alpha_init=2.0)
    state = agent.init(KEY, Box((2,)), Box((3,), low=-1, high=1))
    half, same, usual = (
        agent.replace(target_entropy=entropy).loss(state, batch, KEY)[1]["loss_alpha"]
        for entropy in (SAC.preset("rlpd").target_entropy, -1.5, None)
    )
    assert half == same != usual


def test_iqls_actor_is_a_gaussian_around_a_bounded_mean():
    actor = BoundedGaussianActor(2, 2, low=[0, -1], high=[4, 1], hidden=(), rngs=nnx.Rngs(0))
    actor.log_scale[...] = jnp.array([-1.0, -9.0])
    x = np.array([[0.3, -0.2], [50, 50]], "f")
    policy = actor(x)
    mean = np.array([2, 0]) + np.array([2, 1]) * np.tanh(x @ actor.mlp.layers[0].kernel[...])
    assert_allclose(policy.mode(), mean, atol=1e-6)
    peak = -np.log(2 * np.exp(-1) * np.exp(-5) * 2 * np.pi)
    assert_allclose(policy.log_prob(policy.mode()), [peak, peak], rtol=1e-6)


def test_iqls_preset_learns_with_that_actor_and_explores_within_the_bounds():
    agent = IQL.preset("d4rl", hidden=(16,), batch_size=64, learning_rate=3e-3, temperature=10.0)
    run = jrl.train(agent, tiny.dataset(False), steps=1_000, progress=False)
    assert isinstance(run.state.agent.nets.actor, BoundedGaussianActor)
    assert_allclose(run.policy(tiny.STATES), tiny.BEST_ACTIONS, atol=0.15)
    actions = agent.policy(run.state.agent, explore=True)(np.tile(tiny.STATES, (500, 1)), KEY)
    assert (actions.min(), actions.max()) == (0, 2)


def test_fql_has_layer_norm_in_its_critics_alone():
    weights = weights_of(FQL(hidden=(4,)))
    assert [role for role in weights if any(".norms." in x for x in weights[role])] == ["critic"]


def own_networks(observation_spec, action_spec, key):
    pytest.fail("the run is refused before it builds them")


@pytest.mark.parametrize(
    ("agent", "discrete", "message"),
    [
        (IQL.preset("d4rl"), True, "'squashed' would be ignored.*Leave it at True"),
        (CQL.preset("d4rl"), True, "'bc_warmup_steps' would be ignored.*Leave it at 0"),
        (IQL(squashed=False, networks=own_networks), False, "'squashed' would be ignored"),
        (FQL(critic_layer_norm=False, networks=own_networks), False, "'critic_layer_norm' would"),
        (CrossQ(batch_norm="batch", networks=own_networks), False, "'batch_norm' would be"),
        (CrossQ(batch_norm="after"), False, "'batch_norm' is 'after'"),
        (SAC(target_entropy=PerDimension(-0.5)), True, "a discrete action has no dimensions"),
        (SAC(target_entropy=PerDimension(np.nan)), False, "'target_entropy' is nan"),
    ],
)
def test_what_does_not_apply_is_refused(agent, discrete, message):
    with pytest.raises(ValueError, match=message):
        jrl.train(agent, tiny.dataset(discrete), steps=1, progress=False)
