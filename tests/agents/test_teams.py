"""IPPO, MAPPO and QMIX on tiny teams whose true values are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from experiments.learning.teams import EXPLORING, two_step_game
from jrl import networks, specs
from jrl.agents import DDPG, IPPO, MAPPO, PPO, QMIX, trainable
from jrl.batch import History
from jrl.replay import Prioritized
from jrl.specs import Box, Discrete
from jrl.training import agent_policy, load_policy
from tests.envs import toys
from tests.training.tasks import bits

KEY = jax.random.key(0)
train = functools.partial(jrl.train, progress=False)
SMALL = {"hidden": (16,), "learning_rate": 1e-2, "gamma": 0.5}
ROLLOUTS = SMALL | {"rollout_steps": 16, "epochs": 4}
SEEN = {"a": Box((3,)), "b": Box((3,)), "c": {"eye": Box((10, 10, 3), "uint8")}, "state": Box((2,))}
ACTS = {"a": Discrete(2), "b": Discrete(2), "c": {"gear": Discrete(3), "push": Box((2,))}}


apply = jax.jit(lambda net, *inputs: net(*inputs))


def noise(spec, count, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.uniform(1, 9, (count, *x.shape)).astype(x.dtype), spec)


def traced(agent, env, steps=1):
    """The shapes of a run, which cost no compiling."""
    return jax.eval_shape(lambda: jrl.training.fit(agent, env, KEY, steps=steps, reports=1))


@functools.cache
def relay():
    """`early` leaves after one step, and `late` is cut short after two.

    Each earns 1 for naming its own cue, and would earn 5 for the action that is masked. Only the
    state shows the step. With γ = 0.5, `early` is worth 1 and `late` 2.
    """
    names = ("early", "late")

    def draw(t, key):
        cues = dict(zip(names, jax.random.randint(key, (2,), 0, 2), strict=True))
        legal = jnp.array([True, True, False])
        seen = {n: {"cue": jnp.eye(2)[cues[n]], "action_mask": legal} for n in names}
        return (t, cues), seen | {"state": jnp.float32(t % 2)[None]}

    def step(state, action, key):
        t, cues = state
        reward = {n: (action[n] == cues[n]) + 5.0 * (action[n] == 2) for n in names}
        reward["early"] *= t == 0
        return *draw(t + 1, key), reward, {"early": True, "late": False}, t == 1

    own = {"cue": Box((2,)), "action_mask": Box((3,), bool)}
    seen, acts = dict.fromkeys(names, own) | {"state": Box((1,))}, dict.fromkeys(names, Discrete(3))
    return jrl.envs.from_functions(
        lambda key: draw(jnp.int32(0), key), step, seen, acts, 8, team=True
    )


@functools.cache
def recall():
    """Each agent sees a cue of its own, and must name it one step later."""
    names = ("a", "b")

    def reset(key):
        cues = jax.random.randint(key, (2,), 0, 2)
        return (jnp.int32(0), cues), {n: jnp.eye(2)[cues[i]] for i, n in enumerate(names)}

    def step(state, action, key):
        t, cues = state
        reward = {n: (t == 1) & (action[n] == cues[i]) for i, n in enumerate(names)}
        return (t + 1, cues), dict.fromkeys(names, jnp.zeros(2)), reward, t == 1, False

    seen, acts = dict.fromkeys(names, Box((2,))), dict.fromkeys(names, Discrete(2))
    return jrl.envs.from_functions(reset, step, seen, acts, 8, team=True)


@pytest.mark.parametrize(
    ("agent", "values"),
    [
        (IPPO(**ROLLOUTS, share_weights=False), [1, 2]),
        # The team earns 2, then 1, and goes on: V = 2 + 0.5 (1 + 0.5 V).
        (MAPPO(**ROLLOUTS, team_reward=True), [10 / 3, 10 / 3]),
    ],
    ids=["own", "team"],
)
def test_values_follow_each_agents_rewards_and_endings(agent, values):
    run = train(agent, relay(), steps=8_000)
    batch = jrl.collectors.rollout(relay(), run.policy, KEY, 2)
    assert_array_equal(batch["next"]["reward"].T, [[2, 1]] * 8)
    first = jax.tree.map(lambda x: x[0], batch["observation"])
    assert_allclose(run.state.agent.nets.value(first), [values] * 8, atol=0.1)
    assert np.nanmax(run.metrics["episode_return"]) <= 3  # No masked action was ever taken.


def test_qmix_keeps_to_masks_through_an_agents_absence_and_resumes(tmp_path):
    agent = QMIX(**SMALL, tau=0.1, n_step=2, warmup_steps=64, sampler=Prioritized())
    run = train(agent, relay(), steps=4_000, directory=tmp_path)
    batch = jrl.collectors.rollout(relay(), load_policy(tmp_path), KEY, 2)
    assert_array_equal(batch["next"]["reward"].T, [[2, 1]] * 8)
    stored = run.state.buffer.read(run.state.buffer.indices())
    assert all(x.max() == 1 for x in stored["action"].values())
    assert stored["next"]["agents"]["early"]["active"].mean() == 0.5
    assert bits(train(agent, relay(), steps=4_000, directory=tmp_path).state) == bits(run.state)


@pytest.mark.parametrize(("mixer", "best"), [("qmix", 8), ("vdn", 7)])
def test_only_a_mixer_that_is_not_a_sum_solves_the_two_step_game(mixer, best):
    run = train(EXPLORING.replace(mixer=mixer), two_step_game(4), steps=10_000)
    assert_array_equal(jrl.evaluate(run.policy, two_step_game(4), episodes=4), [best] * 4)


@pytest.mark.parametrize(
    "agent",
    [
        MAPPO(**ROLLOUTS, memory=8, sequence_length=6, normalize_observations=True),
        QMIX(**SMALL, memory=8, cell="lstm", sequence_length=4, burn_in=1, batch_size=8),
    ],
    ids=["MAPPO", "QMIX"],
)
def test_agents_that_share_weights_remember_apart_and_act_alone(agent, tmp_path):
    train(agent, recall(), steps=4_000, directory=tmp_path)
    policy = load_policy(tmp_path)
    assert_array_equal(jrl.evaluate(policy, recall(), episodes=16), [2] * 16)
    alone = jax.jit(lambda policy, seen, carry: policy(seen, carry=carry))
    first = alone(agent_policy(policy, "b"), np.eye(2, dtype="f"), None)
    second = alone(agent_policy(policy, "b"), np.zeros((2, 2), "f"), first["next"]["carry"])
    assert_array_equal(second["action"], [0, 1])


def test_heterogeneous_agents_of_a_host_env_train_and_act_alone():
    env = jrl.envs.from_pettingzoo(toys.Trio, 2)
    run = train(MAPPO(hidden=(4,), rollout_steps=4, epochs=1, minibatches=1), env, steps=16)
    assert_allclose(run.metrics["mean_ratio"], 1, atol=1e-5)
    seen = noise(env.observation_spec, 3)
    for name, action in apply(run.policy, seen).items():
        assert_array_equal(apply(agent_policy(run.policy, name), seen[name]), action)
    with pytest.raises(ValueError, match=r"no agent 'd'; its agents are \['a', 'b', 'c'\]"):
        agent_policy(run.policy, "d")
    with pytest.raises(ValueError, match=r"'action.b' is Box.*needs one Discrete"):
        train(QMIX(), env, steps=2_000)


@pytest.mark.parametrize("memory", [None, 3])
def test_who_reads_what(memory):
    def build():
        kinds = networks.TeamActor, networks.TeamValue, networks.CentralValue
        return [kind(SEEN, ACTS, hidden=(4,), memory=memory, rngs=nnx.Rngs(0)) for kind in kinds]

    rng = np.random.default_rng(0)
    nets = jax.tree.map(lambda x: rng.uniform(0, 0.05, x.shape).astype("f"), jax.eval_shape(build))
    seen, other = noise(SEEN, 2), noise(SEEN, 2, seed=1)

    @jax.jit
    def outputs(nets, seen):
        seen = seen if memory is None else History(seen, None, successor=seen)
        scores = nets[0](seen).log_prob(specs.zeros(ACTS, (2,)))
        return jnp.stack([scores, nets[1](seen), nets[2](seen)])

    for i, name in enumerate(SEEN):
        changed = (outputs(nets, seen) != outputs(nets, seen | {name: other[name]})).any(1)
        assert_array_equal(changed, [np.arange(3) == i] * 2 + [[name == "state"] * 3])


def test_sharing_decides_the_weights():
    def first_layers(**settings):
        state = jax.eval_shape(lambda: IPPO(hidden=(4,), **settings).init(KEY, SEEN, ACTS))
        weights = trainable(state.nets)["actor"]
        return [x.shape[0] for name, x in weights.items() if name.endswith("layers.0.kernel")]

    assert first_layers() == [5, 128]
    assert first_layers(agent_ids=False) == [3, 128]
    assert first_layers(share_weights=False) == [3, 3, 128]


def test_a_team_samples_and_scores_in_the_order_of_its_names():
    seen = {"a": Box((3,)), "b": Box((2,)), "c": Box((3,))}
    acts = {"a": Discrete(2), "b": Discrete(5), "c": Discrete(2)}

    @jax.jit
    def draw():
        actor = networks.TeamActor(seen, acts, hidden=(), output_scale=0.0, rngs=nnx.Rngs(0))
        return actor(specs.zeros(seen, (4,))).sample_and_log_prob(seed=KEY, sample_shape=6)

    action, log_prob = draw()
    specs.check(acts, action, (6, 4))
    assert_allclose(np.exp(-log_prob), np.broadcast_to([2, 5, 2], (6, 4, 3)), rtol=1e-6)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (IPPO(share_weights=False, agent_ids=False), "'agent_ids' would be ignored"),
        (QMIX(mixer="vdn", mixer_size=4), "'mixer_size' would be ignored"),
        (QMIX(mixer="sum"), "'mixer' is 'sum'"),
        (QMIX(support=(0, 1, 5)), "'support' would be ignored"),
        (QMIX(updates_per_round=2, updates_per_step=2), "'updates_per_step' would be ignored"),
    ],
)
def test_a_setting_without_effect_is_refused(agent, message):
    with pytest.raises(ValueError, match=message):
        train(agent, recall(), steps=2_000)


def test_envs_that_would_mislead_are_refused():
    with pytest.raises(ValueError, match="scales the team's reward, which would be ignored"):
        traced(IPPO(), jrl.envs.ClipReward(recall()))
    with pytest.raises(ValueError, match="dicts with an entry for each agent"):
        MAPPO().init(KEY, Box((2,)), Discrete(2))
    central = traced(PPO(hidden=(), rollout_steps=1), recall()).policy
    with pytest.raises(ValueError, match="may depend on what the others observe"):
        agent_policy(central, "a")


def test_vdn_takes_bfloat16():
    env, agent = recall(), QMIX(mixer="vdn", compute_dtype="bfloat16", dueling=True)
    state = jax.eval_shape(lambda: agent.init(KEY, env.observation_spec, env.action_spec))
    assert list(trainable(state.nets)) == ["q"]


def hinted(num_envs):
    spec = {"state": Box((2,)), "critic_only": Box((3,))}
    seen = {key: x[0] for key, x in noise(spec, 1).items()}

    def step(state, action, key):
        return state, seen, action.sum(), False, False

    action_spec = Box((1,), low=-1, high=1)
    return jrl.envs.from_functions(lambda key: (0, seen), step, spec, action_spec, num_envs)


def test_only_the_critic_reads_what_is_for_it_and_many_envs_make_few_updates():
    env, agent = hinted(256), DDPG(hidden=(), warmup_steps=0, normalize_observations=True)
    run = train(agent.replace(updates_per_round=3), env, steps=512)
    assert run.state.agent.updates == 6
    seen = noise(env.observation_spec, 4)
    action, critic = apply(run.policy, seen), run.state.agent.nets.critic
    assert_array_equal(apply(run.policy, {"state": seen["state"]}), action)
    other = seen | {"critic_only": -seen["critic_only"]}
    assert (apply(critic, seen, action) != apply(critic, other, action)).all()
    with pytest.warns(UserWarning, match="makes 256 updates in each round"):
        traced(agent, env, 256)
