"""Agents with memory, on a task that cannot be solved without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl import agents, networks
from jrl.replay import Prioritized
from jrl.specs import Box, Discrete
from jrl.training import load_policy
from tests.training.tasks import bits, stop_at

KEY = jax.random.key(0)
SMALL = {"memory": 8, "hidden": (16,), "learning_rate": 1e-2}
QUIET = {"progress": False}


@functools.cache
def cue(discrete=True):
    """A sign shows at the first step only, and the third action earns 1 if it has that sign."""

    def reset(key):
        sign = jax.random.rademacher(key, (), jnp.float32)
        return (jnp.int32(0), sign), jnp.array([sign, 0])

    def step(state, action, key):
        t, sign = state
        right = (action > 0 if discrete else action[0] > 0) == (sign > 0)
        seen = jnp.array([0, t + 1], jnp.float32)
        return (t + 1, sign), seen, jnp.float32(right & (t == 2)), t == 2, False

    action_spec = Discrete(2) if discrete else Box((1,), low=-1, high=1)
    return jrl.envs.from_functions(reset, step, Box((2,)), action_spec, 8)


@functools.cache
def dataset():
    batch = jrl.collectors.rollout(cue(), None, KEY, 60)
    return jrl.datasets.from_rollout(batch, action_spec=cue().action_spec)


def score(policy):
    return jrl.evaluate(policy, cue(), episodes=64).mean()


def test_ppo_learns_and_resumes_in_the_middle_of_an_episode(tmp_path):
    agent = agents.PPO(rollout_steps=8, epochs=2, normalize_observations=True, **SMALL)
    train = functools.partial(jrl.train, agent, cue(), steps=2560, report_every=640, **QUIET)
    whole = train()
    with pytest.raises(KeyboardInterrupt):
        train(directory=tmp_path, callback=stop_at(1280), checkpoint_seconds=0)
    assert bits(train(directory=tmp_path).state) == bits(whole.state)
    assert score(load_policy(tmp_path)) == 1


def test_dqn_learns_with_priorities_several_steps_and_prior_data():
    sizes = {"batch_size": 16, "sequence_length": 4, "burn_in": 2, "warmup_steps": 64}
    agent = agents.DQN(sampler=Prioritized(), cell="lstm", n_step=2, **sizes, **SMALL)
    run = jrl.train(agent, cue(), steps=1600, prior_data=dataset(), prior_fraction=0.25, **QUIET)
    assert score(run.policy) == 1
    rows = run.state.buffer.read(run.state.buffer.indices())
    assert_array_equal(np.any(rows["carry"]["q"], -1), rows["observation"][..., 1] > 0)


def test_an_offline_agent_learns_from_episodes_with_networks_of_ones_own():
    def build(observation_spec, action_spec, key):
        rngs = nnx.Rngs(key)
        memory = networks.Recurrent(2, 8, name="past", cell=nnx.SimpleCell, rngs=rngs)
        return jrl.Networks(q=networks.Q(memory, 2, hidden=(16,), rngs=rngs))

    agent = agents.DQN(networks=build, learning_rate=1e-2, sequence_length=3, burn_in=2)
    assert score(jrl.train(agent, dataset(), steps=200, **QUIET).policy) == 1


def test_the_first_ratio_is_1_and_a_time_out_is_bootstrapped_from_its_own_episode():
    env = jrl.envs.StepLimit(cue(), 2)
    agent = agents.PPO(sequence_length=3, gamma=0.5, lmbda=0.0, **SMALL)

    @jax.jit
    def prepared():
        state = agent.init(KEY, env.observation_spec, env.action_spec)
        # Larger weights, so that a wrong memory would show.
        state = state.replace(nets=jax.tree.map(lambda x: 4 * x, state.nets))
        rollout = jrl.collectors.rollout(env, agent.policy(state, explore=True), KEY, 7)
        samples = agent.prepare_rollout(state, rollout)
        episode = jnp.stack([*rollout["observation"][:2], rollout["next"]["observation"][1]], 1)
        values = state.nets.value(jrl.batch.History(episode, None, jnp.zeros((8, 3), bool)))
        return samples, agent.loss(state, samples, KEY)[1], values

    samples, info, values = prepared()
    assert_array_equal(samples["mask"].reshape(8, 9), [np.arange(9) < 7] * 8)
    assert_allclose([info["max_ratio"], info["mean_ratio"]], 1, atol=1e-6)
    assert_allclose(samples["value_target"][::3, :2], 0.5 * values[:, 1:], atol=1e-5)


def test_a_run_on_a_host_env_goes_on_with_new_episodes_and_no_memory(tmp_path):
    sizes = {"batch_size": 2, "sequence_length": 2, "burn_in": 0, "warmup_steps": 4, "n_step": 1}
    env = jrl.envs.from_gymnasium("CartPole-v1")
    for steps in (4, 8):
        run = jrl.train(agents.DQN(**sizes, **SMALL), env, steps=steps, directory=tmp_path, **QUIET)
    rows = run.state.buffer.read(run.state.buffer.indices())
    assert_array_equal(np.any(rows["carry"]["q"], -1), [0, 1, 1, 1] * 2)
    assert rows["next"]["truncated"][3]


@pytest.mark.parametrize("kind", [agents.SAC, agents.TD3BC, agents.CQL])
def test_continuous_agents_take_sequences_under_vmap(kind):
    agent = kind(batch_size=3, sequence_length=4, burn_in=2, **SMALL)
    env = cue(discrete=False)

    def update(key):
        state = agent.init(key, env.observation_spec, env.action_spec)
        rollout = jrl.collectors.rollout(env, agent.policy(state, explore=True), key, 6)
        sequences = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), rollout)
        return rollout["carry"], agent.update(state, sequences, key)[1]["td_error"]

    carry, td_error = jax.eval_shape(jax.vmap(update), jax.random.split(KEY, 2))
    assert sorted(carry) == ["actor", "critic"]
    assert td_error.shape == (2, 8, 4)


@pytest.mark.parametrize(
    ("agent", "source", "message"),
    [
        (agents.PPO(cell="lstm"), cue, "'cell' would be ignored"),
        (agents.DQN(burn_in=2), cue, "'burn_in' would be ignored"),
        (agents.DQN(memory=0), cue, "'memory'"),
        (agents.DQN(memory=4), lambda: [dataset()[:8]], "learn from a dataset's episodes"),
    ],
)
def test_settings_that_memory_would_not_reach_are_refused(agent, source, message):
    spec = {} if source is cue else {"action_spec": Discrete(2)}
    with pytest.raises(ValueError, match=message):
        jrl.train(agent, source(), steps=2048, **spec, **QUIET)
