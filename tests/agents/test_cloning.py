"""`BC`, `FlowBC` and `FQL`, with validation and data that has no rewards."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl.agents import BC, FQL, IQL, FlowBC
from jrl.specs import Box, Discrete
from tests.agents import tiny
from tests.training.tasks import bits

KEY = jax.random.key(0)
train = functools.partial(jrl.train, progress=False)
SMALL = {"hidden": (32, 32), "batch_size": 64, "learning_rate": 1e-2}
LENGTH = 6


def episodes(observations, actions, **more):
    """A dataset without rewards, of `[episodes, steps, ...]`."""
    padded = {"observations": observations, "actions": actions} | more
    return jrl.datasets.load(padded | {"mask": np.ones(actions.shape[:2])})


@functools.cache
def drifting():
    """A point drifts left or right, far from 0, and the action is where it will be next."""
    rng = np.random.default_rng(0)
    places = rng.uniform(495, 505, (64, 1)) + rng.choice([-2, 2], (64, 1)) * np.arange(LENGTH + 2)
    return episodes(places[:, :-1, None], places[:, 1:, None])


def test_a_policy_keeps_its_history_and_follows_its_chunk(tmp_path):
    seen, unseen = drifting().split(KEY, 0.75)
    agent = BC(**SMALL, history=2, horizon=3, execute=2)
    run = train(agent, seen, steps=1_500, validation=unseen, directory=tmp_path, report_every=30)
    assert run.metrics["validation_loss"][-1] < run.metrics["validation_loss"][0]
    assert_allclose(run.metrics["validation_loss"][-1], run.metrics["loss_bc"][-1], rtol=0.5)

    policy, carry, actions = jax.jit(lambda p, x, carry: p(x, KEY, carry=carry)), None, []
    saved = jrl.training.load_policy(tmp_path)
    for places in [(500, 500), (502, 498), (504, 496), (0, 0)]:
        output = policy(saved, np.array(places, "f")[:, None], carry)
        carry = output["next"]["carry"]
        actions.append(output["action"][:, 0])
    # The first observation does not tell the direction, and the last comes in mid-chunk.
    assert 498 < actions[0][0] == actions[0][1] < 502
    assert_allclose(actions[2:], [(506, 494), (508, 492)], atol=0.5)
    assert bits(saved) == bits(run.policy)


def test_each_env_plans_from_its_own_episode():
    def plan(observations, key):
        return observations[:, :1] * 100 + observations[:, 1:] * 10 + jnp.arange(3.0)[:, None]

    def step(state, action, key):
        t, length = state[0] + 1, state[1]
        return (t, length), t[None] + 1.0, 0.0, t == length, False

    def reset(key):
        return (jnp.int32(0), jax.random.randint(key, (), 1, 6)), jnp.ones(1)

    actor = jax.tree_util.Partial(functools.partial(plan, key=None))
    plain = {"normalize_observations": False, "normalize_actions": False}
    agent = BC(networks=jrl.Networks(actor=actor), history=2, horizon=3, execute=2, **plain)
    env = jrl.envs.from_functions(reset, step, Box((1,)), Box((1,)), 4)
    policy = agent.policy(agent.init(KEY, env.observation_spec, env.action_spec))
    batch = jrl.collectors.rollout(env, policy, KEY, 12)
    by_step = np.array([110, 111, 230, 231, 450])
    assert_array_equal(batch["action"], by_step[batch["observation"].astype(int) - 1])


def test_a_flow_draws_either_of_two_chunks_and_never_their_mean():
    side = np.random.default_rng(0).choice([-1.0, 1.0], (256, 1, 1)) * np.ones((3, 1))
    agent = FlowBC(**SMALL, horizon=2)
    policy = train(agent, episodes(np.zeros_like(side), 100 + 20 * side), steps=1_500).policy
    first = policy(np.zeros((500, 1), "f"), KEY)
    second = policy(np.zeros((500, 1), "f"), jax.random.key(1), carry=first["next"]["carry"])
    assert np.mean(abs(abs(first["action"] - 100) - 20) < 4) > 0.9
    assert np.mean(abs(first["action"] - second["action"]) < 4) > 0.9
    assert 0.35 < np.mean(first["action"] > 100) < 0.65


@pytest.mark.parametrize("options", [{}, {"history": 2, "horizon": 2}], ids=["plain", "windows"])
def test_choices_are_cloned_from_pixels_and_follow_masks(options):
    choice = np.arange(12)[:, None] % 3 + np.zeros(4, int)
    frames = (np.arange(3) == choice[..., None, None, None]) * np.full((8, 8, 3), 255, np.uint8)
    policy = train(BC(**SMALL, **options), episodes(frames, choice), steps=40).policy

    @jax.jit
    def act(policy, mask):
        return jrl.collectors.act(policy, frames[:3, 0], KEY, mask)["action"]

    assert_array_equal(act(policy, np.ones((3, 3), bool)), [0, 1, 2])
    assert_array_equal(act(policy, np.eye(3, dtype=bool)[[1, 2, 0]]), [1, 2, 0])


def test_windows_on_the_host_on_a_device_and_in_batches_are_alike(monkeypatch):
    agent, data = BC(hidden=(4,), batch_size=8, history=2, horizon=2), drifting()
    first = train(agent, data, steps=3).state.agent
    windows, spec = data.windows(2, 2), data.action_spec
    moved = train(agent, windows.to_device(), steps=3, action_spec=spec).state.agent
    monkeypatch.setattr("jrl.training._rounds.loaders._MOST_BYTES_ON_CPU", 0)
    for other in (moved, train(agent, data, steps=3).state.agent):
        jax.tree.map(functools.partial(assert_allclose, atol=1e-6), other.nets, first.nets)
    with pytest.raises(ValueError, match=r"'action' has .*expected \[B, 3\].*windows\(2, 2\)"):
        train(agent, [data.windows(2, 5)[:8]], steps=1, action_spec=spec)


@pytest.mark.parametrize("kind", [BC, FlowBC, FQL])
def test_memory_works_too(kind):
    agent = kind(hidden=(4,), memory=4, batch_size=4, sequence_length=3, burn_in=1)
    env, data = tiny.make(False), tiny.dataset(False)

    def act(key):
        run = jrl.training.fit(agent, data, key, steps=1)
        return jrl.collectors.rollout(env, run.policy, key, 2)

    batch = jax.eval_shape(act, KEY)
    assert batch["action"].shape == (2, 8, 1)
    assert [x.shape for x in jax.tree.leaves(batch["carry"])] == [(2, 8, 4)]


def test_fql_finds_the_best_actions_offline_and_goes_on_online():
    options = {"gamma": 0.5, "tau": 0.1, "alpha": 0.003, "flow_steps": 2, "anneal": True}
    agent, data = FQL(**SMALL, **options), tiny.dataset(False)
    offline = train(agent, data, steps=1_500)
    agent = agent.replace(warmup_steps=0, updates_per_step=0.125, learning_rate=1e-3)
    online = train(agent, tiny.make(False), steps=800, start=offline, prior_data=data)
    for run in (offline, online):
        action = run.policy(tiny.STATES, KEY)
        assert_allclose(action, tiny.BEST_ACTIONS, atol=0.2)
        value = run.state.agent.nets.critic(tiny.STATES, action - 1)[0]
        assert_allclose(value, tiny.BEST_VALUES, atol=0.15)
    assert online.state.agent.updates == 1_600


@pytest.mark.parametrize(
    ("agent", "changes"),
    [
        (
            BC(hidden=(4,), horizon=2),
            {"history": 2, "horizon": 3, "execute": 1, "loss_function": "l1"},
        ),
        (FlowBC(hidden=(4,)), {"flow_steps": 2, "normalize_actions": False}),
        (
            FQL(hidden=(4,), flow_steps=1),
            {"flow_steps": 2, "q_aggregation": "min", "normalize_q_loss": False, "num_critics": 3},
        ),
    ],
    ids=["BC", "FlowBC", "FQL"],
)
def test_each_static_setting_changes_the_program(agent, changes):
    data = tiny.dataset(False)

    def program(agent):
        def step(key):
            state = agent.init(key, data.observation_spec, data.action_spec)
            state, _ = agent.update(state, agent.make_samples(data)[:4], key)
            return agent.policy(state)(tiny.STATES, key)

        return str(jax.make_jaxpr(step)(KEY))

    before = program(agent)
    assert [
        name for name in changes if program(agent.replace(**{name: changes[name]})) == before
    ] == []


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (IQL(hidden=(4,)), {}, "IQL learns from rewards, and the data has none"),
        (BC(gamma=0.5), {}, "'gamma' would be ignored"),
        (BC(tau=0.5), {}, "'tau' would be ignored"),
        (BC(history=2, memory=8), {}, "'memory' would be ignored"),
        (BC(horizon=2, execute=3), {}, "'execute' is 3, more than 'horizon'"),
        (BC(loss_function="l1"), {"action_spec": Discrete(2)}, "'loss_function' would be ignored"),
        (FlowBC(), {"action_spec": Discrete(2)}, "FlowBC needs an action that is a vector"),
        (FQL(), {"action_spec": Box((1,))}, "FQL needs a vector of floats with finite bounds"),
        (BC(), {"validation": False}, r"'validation' has \(2,\) for 'observation'"),
    ],
)
def test_what_cannot_work_is_named(agent, options, message):
    options = {"validation": tiny.dataset(False)} if "validation" in options else options
    with warnings.catch_warnings(action="error"), pytest.raises(Exception, match=message):
        train(agent, drifting(), steps=1, **options)
