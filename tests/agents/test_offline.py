"""What is particular to CQL, IQL and FQL. `test_cloning.py` has the rest."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jrl
from jrl.agents import CQL, FQL, IQL
from jrl.networks import BoundedGaussianActor
from tests.agents import tiny
from tests.agents.helpers import KEY, ONLINE, TINY, train, weights_of


class Floors(CQL):
    def loss(self, state, batch, key):
        total, info = super().loss(state, batch, key)
        known = jnp.isfinite(floor := batch["reward_to_go"])
        miss = jnp.where(known, floor - batch["observation"][:, 0], 0)
        return total, info | {"known": known.mean(), "miss": jnp.abs(miss).max()}


def test_cal_ql_is_given_the_returns_of_its_data_offline_and_as_prior_data():
    returns = np.array([1 + 0.5 * (2 + 0.5 * 4), 2 + 0.5 * 4, 4, 8], "f")
    columns = {"observations": np.stack([returns] * 2, 1), "actions": np.ones((4, 1), "f")}
    columns |= {"rewards": [1.0, 2, 4, 8], "terminals": [0, 0, 1, 1], "timeouts": [0] * 4}
    env = tiny.make(False)
    data = jrl.datasets.load(columns, action_spec=env.action_spec)
    options = {"gamma": 0.5, "calibrate": True, "num_random": 1}
    offline = train(Floors(**TINY, **options), data, steps=4, report_every=4)
    assert (offline.metrics["known"], offline.metrics["miss"]) == (1, 0)

    agent = Floors(**ONLINE, **options)
    online = train(agent, env, steps=16, start=offline, prior_data=data, report_every=16)
    assert (online.metrics["known"], online.metrics["miss"]) == (0.5, 0)
    with pytest.raises(ValueError, match="'calibrate' would be ignored"):
        train(agent, env, steps=16)
    with pytest.raises(ValueError, match="NormalizeReward"):
        train(agent, jrl.envs.NormalizeReward(env), steps=16, prior_data=data)


def test_the_reward_to_go_of_a_dataset_follows_its_episodes():
    columns = {"observations": np.zeros((5, 1)), "actions": [0, 1, 0, 1, 1]}
    columns |= {"rewards": [1.0, 2, 4, 8, 16], "terminals": [0, 0, 0, 0, 1]}
    data = jrl.datasets.load(columns | {"timeouts": [0, 0, 1, 0, 0]}).select([1, 0])
    data = data.with_reward_to_go(gamma=0.5)
    assert data[:]["reward_to_go"].tolist() == [16, 16, 3, 4]
    with pytest.raises(ValueError, match="'reward_to_go' would keep the old rewards"):
        data.rescale_rewards(2.0)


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
