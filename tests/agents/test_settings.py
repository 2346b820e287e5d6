"""Every setting changes the run or is refused, and every number has a range."""

import dataclasses
import functools
import inspect
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jrl
from jrl import networks, replay
from jrl.agents import (
    A2C,
    CQL,
    DDPG,
    DQN,
    IQL,
    PPO,
    PQN,
    REDQ,
    SAC,
    TD3,
    TD3BC,
    TQC,
    CrossQ,
    Rainbow,
    static,
    trainable,
)
from jrl.specs import Box, Discrete
from jrl.training import fit
from tests.agents import tiny
from tests.agents.helpers import AGENTS, KEY, moved, train
from tests.training.tasks import bits

TEAMS = [jrl.agents.IPPO, jrl.agents.MAPPO, jrl.agents.QMIX]
# Another valid value, where neither halving nor negating gives one that matters in a tiny run.
OTHER = {
    "hidden": (5,),
    "activation": "gelu",
    "memory": 4,
    "cell": "lstm",
    "compute_dtype": "bfloat16",
    "optimizer": optax.sgd(0.1),
    "max_grad_norm": 1e-6,
    "entropy_coeff": 0.1,
    "critic_coeff": 1e-6,
    "clip_value": 1e-4,
    "clip_epsilon": 1e-4,
    "noise_clip": 1e-3,
    "buffer_size": 16,
    "sampler": replay.Prioritized(),
    "frames": replay.FrameStack(2),
    "support": (0.0, 2.0, 5),
    "loss_function": "l1",
    "target_period": 2,
    "target_entropy": 9.0,
    "lagrange_thresh": 1.0,
    "epsilon": 0.9,
    "exploration_fraction": 0.9,
    "updates_per_step": 0.5,
    "updates_per_round": 3,
    "mixer": "vdn",
    "warmup_steps": 48,
    "n_quantiles": 3,
    "n_step": 2,
    "sub_sample_len": 1,
    "critic_hidden": (5,),
    "critic_dropout": 0.5,
    "goals": replay.Goals(future=1.0, horizon=4),
}


def other_value(name, value):
    if name in OTHER:
        return OTHER[name]
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else value / 2


@functools.cache
def source_of(discrete, online):
    """Episodes of several steps, so that settings about time matter."""

    def step(t, action, key):
        reward = jnp.sum(action) + jax.random.normal(key)
        return t + 1, jax.random.normal(key, (2,)), reward, t == 4, False

    spec = Discrete(3) if discrete else Box((1,), low=-1, high=1)
    env = jrl.envs.from_functions(lambda key: (jnp.int32(0), jnp.ones(2)), step, Box((2,)), spec, 4)
    rows = jrl.collectors.rollout(env, None, KEY, 10)
    return env if online else jrl.datasets.from_rollout(rows, action_spec=spec)


@functools.cache
def team_source():
    names = ("a", "b")

    def step(t, action, key):
        seen = dict(zip(names, jax.random.normal(key, (2, 2)), strict=True))
        return t + 1, seen, {n: action[n] + seen[n][0] for n in names}, t == 4, False

    first = jnp.int32(0), dict.fromkeys(names, jnp.ones(2))
    seen, acts = dict.fromkeys(names, Box((2,))), dict.fromkeys(names, Discrete(3))
    return jrl.envs.from_functions(lambda key: first, step, seen, acts, 4, team=True)


@pytest.mark.parametrize(
    ("kind", "discrete", "online"),
    [
        *[(kind, True, True) for kind in (jrl.agents.IPPO, jrl.agents.QMIX)],
        *[(kind, False, True) for kind in (PPO, SAC, TD3)],
        *[(kind, True, True) for kind in (A2C, DQN, CQL, PQN)],
        *[(kind, False, False) for kind in (REDQ, DDPG, TD3BC, CQL, TQC)],
        *[(kind, True, False) for kind in (DQN, IQL)],
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_each_setting_changes_the_run_or_is_refused(kind, discrete, online):
    """All numbers are run. For settings that are compiled in, the programs are compared: all of a
    class's own, and a seeded few of those that it inherits."""
    agent = kind(hidden=(4,))
    if not online:
        agent = agent.replace(batch_size=8)
    elif "replay" in kind.learns_from:
        agent = agent.replace(batch_size=8, warmup_steps=16, rollout_steps=4, updates_per_step=0.25)
    else:
        agent = agent.replace(rollout_steps=4, minibatches=min(agent.minibatches, 4))
    source = team_source() if kind in TEAMS else source_of(discrete, online)
    steps = 96 if online else 4

    def program(agent):
        return str(jax.make_jaxpr(lambda key: fit(agent, source, key, steps=steps, reports=1))(KEY))

    def outcome(agent):
        return bits(train(agent, source, steps=steps).state.agent.nets)

    changes = {
        field.name: other_value(field.name, getattr(agent, field.name))
        for field in dataclasses.fields(agent)
        if field.name != "networks"
    }
    structure = jax.tree.structure(agent)
    numbers = [
        k for k in changes if jax.tree.structure(agent.replace(**{k: changes[k]})) == structure
    ]
    own = [name for name in changes if name in inspect.get_annotations(kind)]
    rest = sorted(changes.keys() - {*numbers, *own})
    names = {*numbers, *own, *random.Random(f"{kind}{online}").sample(rest, 3)}
    before = {outcome: outcome(agent), program: program(agent)}
    without_effect = []
    for name in sorted(names):
        observe = outcome if name in numbers else program
        try:
            after = observe(agent.replace(**{name: changes[name]}))
        except ValueError as error:
            after = None if f"'{name}' would be ignored" in str(error) else error
        if isinstance(after, Exception) or after == before[observe]:
            without_effect.append((name, after if isinstance(after, Exception) else "no effect"))
    assert without_effect == []


@pytest.mark.parametrize("kind", AGENTS.values())
def test_every_number_has_a_range(kind):
    for field in dataclasses.fields(kind):
        if isinstance(field.default, bool) or field.name in ("networks", "optimizer", "sampler"):
            continue
        is_number = field.name not in ("support", "loss_function")
        if isinstance(field.default, int | float | None) and is_number:
            with pytest.raises(ValueError, match=f"'{field.name}' is nan"):
                kind(**{field.name: float("nan")}).check_settings()
    with pytest.raises(ValueError, match="'gamma' is 99"):
        train(kind(gamma=99), tiny.make(True), steps=10)


def test_what_data_cannot_honour_is_refused():
    data, spec = tiny.dataset(True), Discrete(2)
    with pytest.raises(ValueError, match="'sampler' would be ignored"):
        train(DQN(sampler=replay.Prioritized()), data, steps=1)
    with pytest.raises(ValueError, match="'n_step' would be ignored"):
        train(DQN(n_step=3), [data[:8]], steps=1, action_spec=spec)
    with pytest.raises(ValueError, match="'learning_rate' would be ignored"):
        train(DQN(optimizer=optax.sgd(0.1), learning_rate=0.5), data, steps=1)
    with pytest.raises(ValueError, match="'optimizer' has one for 'actor'"):
        train(DQN(optimizer=dict.fromkeys(("q", "actor"), optax.sgd(0.1))), data, steps=1)
    with pytest.raises(ValueError, match="'action' holds 4294967296"):
        train(DQN(), [data[:8] | {"action": np.full(8, 2**32)}], steps=1, action_spec=spec)


class Spans(DQN):
    def loss(self, state, batch, key):
        total, info = super().loss(state, batch, key)
        steps = batch.get("steps_to_next_obs", jnp.ones(1))
        span = batch["next"]["observation"] - batch["observation"]
        return total, info | {"longest": steps.max(), "miss": jnp.abs(span[:, 0] - steps).max()}


def test_n_step_takes_effect_on_a_dataset_where_it_is_given():
    steps = np.arange(40)
    columns = {"observations": steps[:, None] * 1.0, "next_observations": steps[:, None] + 1.0}
    columns |= {"actions": steps % 2, "rewards": steps * 1.0, "terminals": steps % 5 == 4}
    data = jrl.datasets.load(columns)
    for options, longest in [({}, 1), ({"n_step": 3}, 3)]:
        metrics = train(Spans(hidden=(4,), **options), data, steps=1).metrics
        assert (metrics["longest"], metrics["miss"]) == (longest, 0)


def test_one_compiled_fit_tells_the_default_n_step_from_one_that_is_given():
    data = source_of(True, False)
    loss = jax.jit(lambda agent: fit(agent, data, KEY, steps=1, reports=1).metrics["loss"][0])
    default, three, one = (loss(DQN(hidden=(4,), n_step=n)) for n in (None, 3, 1))
    assert one == default != three


def test_a_schedule_replaces_annealing():
    env = tiny.make(True)
    agent = PPO(hidden=(4,), learning_rate=lambda count: jnp.where(count < 40, 0.01, 0))
    plain = PPO(hidden=(4,), learning_rate=0.01, anneal=False)
    first = agent.init(KEY, env.observation_spec, env.action_spec)
    batch = jrl.collectors.rollout(env, agent.policy(first, explore=True), KEY, 4)
    second = agent.update(first, batch, KEY, 0.9)[0]
    wanted = plain.update(plain.init(KEY, env.observation_spec, env.action_spec), batch, KEY)[0]
    jax.tree.map(functools.partial(assert_allclose, atol=1e-6), second.nets, wanted.nets)
    assert not moved(second.nets, agent.update(second, batch, KEY)[0].nets)


def test_a_mask_on_names_freezes_a_layer():
    def labels(weights):
        return {name: "frozen" if ".layers.0." in name else "free" for name in weights}

    optimizer = optax.partition({"frozen": optax.set_to_zero(), "free": optax.adam(0.1)}, labels)
    agent = DQN(hidden=(4,), optimizer=optimizer)
    before = agent.init(KEY, Box((2,)), Discrete(2))
    after = agent.update(before, tiny.dataset(True)[:16], KEY)[0]
    old, new = (trainable(state.nets)["q"] for state in (before, after))
    changed = [name for name in old if moved(old[name], new[name])]
    assert changed == ["q.mlp.layers.1.bias", "q.mlp.layers.1.kernel"]


def test_a_function_for_networks_gives_each_seed_its_own(tmp_path):
    def make(observation_spec, action_spec, key):
        q = networks.make_q(observation_spec, action_spec, hidden=(4,), rngs=nnx.Rngs(key))
        return jrl.Networks(q=q)

    agent, data = DQN(networks=make, learning_rate=0.0), tiny.dataset(True)
    first = train(agent, data, steps=1, directory=tmp_path)
    assert moved(first.policy, train(agent, data, steps=1, seed=1).policy)
    assert bits(jrl.training.load_policy(tmp_path, agent)) == bits(first.policy)
    with pytest.raises(ValueError, match="'layer_norm' is True, but the networks have no"):
        train(agent.replace(layer_norm=True), data, steps=1)


@pytest.mark.parametrize("kind", [x for x in AGENTS.values() if x not in (CrossQ, *TEAMS)])
def test_layer_norm_reaches_every_network(kind):
    spec = Discrete(2) if kind in (DQN, Rainbow, PQN) else Box((1,), low=-1, high=1)
    state = jax.eval_shape(lambda: kind(layer_norm=True).init(KEY, Box((2,)), spec))
    for role, weights in trainable(state.nets).items():
        assert role == "log_alpha" or any(".norms." in name for name in weights)


def test_networks_in_bfloat16_have_targets_that_move_and_resume(tmp_path):
    q = networks.Q(2, 2, hidden=(4,), rngs=nnx.Rngs(0))
    nets = jax.tree.map(lambda x: x.astype(jnp.bfloat16), jrl.Networks(q=q))
    agent, data = DQN(networks=nets, tau=1e-3, learning_rate=0.05), tiny.dataset(True)
    run = train(agent, data, steps=4, directory=tmp_path)
    assert moved(nets.q.mlp.layers[0].kernel, run.state.agent.targets.q.mlp.layers[0].kernel)
    assert bits(train(agent, data, steps=4, directory=tmp_path).state) == bits(run.state)


class Hooked(PPO):
    """Uses the hooks for the rollout, and for state that no gradient trains."""

    burn_in: int = static(0)

    def make_extra(self, nets):
        return {"steps": 0, "largest": 0.0}

    def prepare_rollout(self, state, batch):
        samples = super().prepare_rollout(state, batch)
        return samples | {"advantage": 0 * samples["advantage"]}

    def update_extra(self, state, info):
        largest = jnp.maximum(state.extra["largest"], jnp.abs(info["loss_objective"]))
        return {"steps": state.extra["steps"] + 1, "largest": largest}


def test_hooks_shape_the_rollout_and_keep_untrained_state():
    with warnings.catch_warnings(action="error"):
        run = train(Hooked(hidden=(4,), rollout_steps=4), tiny.make(True), steps=64)
    assert run.state.agent.extra == {"steps": 80, "largest": 0}
