"""What is particular to CrossQ, DroQ, PQN, Rainbow, Cal-QL and RLPD, beside their tiny envs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jrl
from jrl.agents import CQL, DQN, PQN, SAC, TQC, CrossQ, DroQ, Rainbow, trainable
from jrl.specs import Box, Discrete
from tests.agents import tiny
from tests.agents.test_agents import KEY, moved, one_update
from tests.training.tasks import bits

train = functools.partial(jrl.train, progress=False)
TINY = {"hidden": (4,), "batch_size": 8}
ONLINE = TINY | {"warmup_steps": 8, "updates_per_step": 0.125}


def weights_of(agent, observation_spec=None, action_spec=None):
    specs = observation_spec or Box((2,)), action_spec or Box((1,), low=-1, high=1)
    return trainable(jax.eval_shape(lambda: agent.init(KEY, *specs)).nets)


def test_droq_moves_its_targets_at_each_update_and_its_actor_after_the_delay():
    agent = DroQ(hidden=(4,), policy_delay=2)
    first, second = one_update(agent, False)
    _, third = one_update(agent, False, second)
    assert moved(first.targets, second.targets)
    assert not moved(*((state.nets.actor, state.nets.log_alpha) for state in (first, second)))
    assert moved(second.nets.actor, third.nets.actor)
    assert moved(second.nets.log_alpha, third.nets.log_alpha)


def test_rlpd_has_layer_norm_in_its_ten_critics_only():
    weights = weights_of(SAC.preset("rlpd", hidden=(4,), critic_hidden=[6]))
    assert weights["critic"]["critic.members.mlp.norms.0.scale"].shape == (10, 6)
    assert not any(".norms." in name for name in weights["actor"])


def test_crossq_keeps_its_statistics_in_its_checkpoints_and_its_policy(tmp_path):
    agent, env = CrossQ(**ONLINE), tiny.make(False)
    run = train(agent, env, steps=64, directory=tmp_path)
    nets = run.state.agent.nets
    assert run.state.agent.targets is None
    assert nets.critic.members.mlp.norms[0].updates[...].tolist() == [8, 8]
    assert nets.actor.mlp.norms[0].mean[...].any()
    assert bits(jrl.training.load_policy(tmp_path)) == bits(run.policy)
    assert bits(train(agent, env, steps=64, directory=tmp_path).state) == bits(run.state)


def test_pqn_bootstraps_a_time_out_from_the_best_legal_action_and_an_ending_not_at_all():
    nets = jrl.Networks(q=Partial(jnp.asarray))  # The observation is the Q-values.
    state = jrl.agents.AgentState(nets, None, {}, 0, None)
    legal = np.array([[[1, 1]], [[1, 0]], [[1, 1]], [[1, 1]]], bool)
    after = {
        "observation": np.array([[[2.0, 4]], [[8, 100]], [[np.nan] * 2], [[6, 0]]], "f"),
        "reward": np.ones((4, 1), "f"),
        "done": np.array([[0], [1], [1], [0]], bool),
        "terminated": np.array([[0], [0], [1], [0]], bool),
        "action_mask": legal,
    }
    rollout = {"observation": np.zeros((4, 1, 2), "f"), "action_mask": legal, "next": after}
    samples = jax.jit(PQN(gamma=0.5, lmbda=0.5).prepare_rollout)(state, rollout)
    assert_allclose(samples["value_target"], [1 + 0.5 * (0.5 * 4 + 0.5 * 5), 5, 1, 4])


@pytest.mark.parametrize(
    ("shape", "dtype", "count"), [((10, 10, 4), bool, 2), ((36, 36, 4), "B", 4)]
)
def test_layer_norm_reaches_each_layer_of_a_cnn(shape, dtype, count):
    weights = weights_of(PQN.preset("minatar"), Box(shape, dtype), Discrete(3))["q"]
    assert sum(name.endswith(".scale") for name in weights) == count


@pytest.mark.parametrize(
    "agent",
    [
        PQN(hidden=(4,), memory=4, rollout_steps=4, minibatches=2),
        TQC(**ONLINE, memory=4, sequence_length=2, burn_in=1, n_quantiles=3),
        Rainbow(**ONLINE, memory=4, sequence_length=2, burn_in=1, support=None, n_quantiles=3),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_a_run_with_memory_traces(agent):
    env = tiny.make(not isinstance(agent, TQC))
    metrics = jax.eval_shape(lambda: jrl.training.fit(agent, env, KEY, steps=64, reports=2).metrics)
    assert metrics["loss_qvalue" if isinstance(agent, TQC) else "loss"].shape == (2,)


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


@pytest.mark.parametrize(
    ("agent", "discrete", "message"),
    [
        (CrossQ(), True, "CrossQ needs a vector of floats"),
        (TQC(), True, "TQC needs a vector of floats"),
        (SAC(sub_sample_len=2), True, "SAC with 'sub_sample_len' needs a vector of floats"),
        (PQN(), False, "a Q network needs one Discrete action"),
        (CrossQ(memory=4), False, "'memory' would be ignored"),
        (CrossQ(layer_norm=True), False, "'layer_norm' would be ignored"),
        (DQN(support=(0, 1, 3), n_quantiles=3), True, "unless 'support' is set to None"),
        (SAC(critic_hidden=8), False, "'critic_hidden' is 8"),
    ],
)
def test_what_an_agent_cannot_do_is_named(agent, discrete, message):
    with pytest.raises(ValueError, match=message):
        train(agent, tiny.make(discrete), steps=10_000)
