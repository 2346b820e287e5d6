import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl import networks, specs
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
    DroQ,
    Rainbow,
)
from jrl.replay import Prioritized
from jrl.specs import Box, Discrete
from tests.agents import tiny

KEY = jax.random.key(0)
SMALL = {"gamma": 0.5, "hidden": (32,), "learning_rate": 1e-2, "anneal": True}
STORED = SMALL | {"batch_size": 64, "tau": 0.1}
ONLINE = STORED | {"warmup_steps": 256, "updates_per_step": 0.25}
COLD = {"alpha_init": 0.003, "fixed_alpha": True}


def case(agent, discrete, steps, offline=False, label=""):
    name = f"{type(agent).__name__}-{'discrete' if discrete else 'continuous'}{label}"
    return pytest.param(agent, discrete, steps, offline, id=name)


@pytest.mark.parametrize(
    ("agent", "discrete", "steps", "offline"),
    [
        case(PPO(**SMALL, rollout_steps=16, epochs=4), True, 6_000),
        case(PPO(**SMALL, rollout_steps=16, epochs=4), False, 12_000),
        case(A2C(**SMALL), True, 30_000),
        case(DQN(**ONLINE, dueling=True, sampler=Prioritized(), target_period=20), True, 4_000),
        case(DQN(**ONLINE, support=(0.0, 3.0, 13)), True, 4_000, label="-distributional"),
        case(DQN(**ONLINE, n_quantiles=4), True, 4_000, label="-quantiles"),
        case(Rainbow(**ONLINE, support=(0.0, 3.0, 13)), True, 4_000),
        case(PQN(**SMALL, rollout_steps=16, epsilon=0.5), True, 6_000),
        case(CrossQ(**ONLINE | {"tau": 0.005}, **COLD), False, 12_000),
        case(TQC(**ONLINE, **COLD, num_critics=2, n_quantiles=5), False, 6_000),
        case(DroQ(**ONLINE, **COLD, policy_delay=2), False, 8_000),
        case(SAC(**ONLINE, **COLD), False, 6_000),
        case(SAC(**ONLINE, **COLD), True, 4_000),
        case(REDQ(**ONLINE, **COLD, num_critics=3), False, 6_000),
        case(DDPG(**ONLINE, exploration_noise=0.5), False, 6_000),
        case(TD3(**ONLINE, exploration_noise=0.5, policy_noise=0.05), False, 6_000),
        case(TD3BC(**STORED, alpha=200.0, policy_noise=0.05), False, 1_500, offline=True),
        case(IQL(**STORED, expectile=0.98, temperature=30.0), False, 1_500, offline=True),
        case(IQL(**STORED, expectile=0.98), True, 1_500, offline=True),
        case(CQL(**STORED, min_q_weight=0.01, num_random=2), False, 1_500, offline=True),
        case(CQL(**STORED, min_q_weight=0.01), True, 1_500, offline=True),
    ],
)
def test_finds_the_true_values_and_the_best_actions(agent, discrete, steps, offline):
    source = tiny.dataset(discrete) if offline else tiny.make(discrete)
    run = jrl.train(agent, source, steps=steps, progress=False)

    @jax.jit
    def act_and_judge(policy, nets):
        action = policy(tiny.STATES, KEY)
        if hasattr(nets, "value"):
            return action, nets.value(tiny.STATES)
        if not discrete:
            return action, nets.critic(tiny.STATES, action)[0].reshape(2, -1).mean(-1)
        q = nets.q(tiny.STATES) if hasattr(nets, "q") else nets.critic(tiny.STATES)[0]
        if getattr(agent, "n_quantiles", None):
            q = q.mean(-2)
        elif q.ndim == 3:
            q = jnp.sum(jnp.exp(q) * jnp.linspace(*agent.support)[:, None], -2)
        return action, q.max(-1)

    action, value = act_and_judge(run.policy, run.state.agent.nets)
    assert_allclose(action, tiny.BEST_CHOICES if discrete else tiny.BEST_ACTIONS, atol=0.2)
    assert_allclose(value, tiny.BEST_VALUES, atol=0.15)


def test_ppo_learns_nested_actions():
    spec = {"gears": Discrete([2, 3]), "wheel": (Box((), low=-2, high=2),)}

    def step(state, action, key):
        reward = action["gears"].sum() - (action["wheel"][0] - 1) ** 2
        return state, state, reward, True, False

    env = jrl.envs.from_functions(lambda key: (jnp.int32(0),) * 2, step, Discrete(1), spec, 8)
    run = jrl.train(PPO(**SMALL, rollout_steps=16, epochs=4), env, steps=8_000, progress=False)
    action = run.policy(jnp.zeros(1, int), KEY)
    specs.check(spec, action, (1,))
    assert_array_equal(action["gears"], [[1, 2]])
    assert_allclose(action["wheel"][0], 1, atol=0.2)


def moved(before, after):
    return any(map(np.any, jax.tree.leaves(jax.tree.map(np.not_equal, before, after))))


def one_update(agent, discrete, state=None):
    env = tiny.make(discrete)
    state = state or agent.init(KEY, env.observation_spec, env.action_spec)
    return state, agent.update(state, tiny.dataset(discrete)[:16], KEY)[0]


def test_td3_moves_its_actor_and_targets_every_other_update():
    agent = TD3(hidden=(32,))
    first, second = one_update(agent, False)
    _, third = one_update(agent, False, second)
    assert moved(first.nets.critic, second.nets.critic)
    assert not moved((first.nets.actor, first.targets), (second.nets.actor, second.targets))
    assert moved(second.nets.actor, third.nets.actor)
    assert moved(second.targets, third.targets)


def test_each_role_can_have_its_own_optimiser():
    sgd = optax.sgd(0.1)
    agent = IQL(hidden=(32,), optimizer={"actor": optax.set_to_zero(), "critic": sgd, "value": sgd})
    before, after = one_update(agent, True)
    assert not moved(before.nets.actor, after.nets.actor)
    assert moved(before.nets.value, after.nets.value)
    with pytest.raises(ValueError, match="'optimizer' has none for 'critic'"):
        one_update(agent.replace(optimizer={"actor": sgd}), True)


def test_only_params_of_the_users_networks_are_trained():
    rngs = nnx.Rngs(0)
    q = nnx.Sequential(
        nnx.BatchNorm(2, use_running_average=True, rngs=rngs),
        nnx.Dropout(0.5, deterministic=True, rngs=rngs),
        nnx.Linear(2, 2, rngs=rngs),
    )
    before, after = one_update(DQN(networks=jrl.Networks(q=q)), True)
    norms = [state.nets.q.layers[0] for state in (before, after)]
    assert moved(norms[0].scale, norms[1].scale)
    assert not moved((norms[0].mean, norms[0].var), (norms[1].mean, norms[1].var))


class Both(nnx.Module):
    def __init__(self, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.trunk = nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.Dropout(dropout))
        self.policy_head = networks.CategoricalActor(8, 2, hidden=(), rngs=rngs)
        self.value_head = networks.Value(8, hidden=(), rngs=rngs)

    def actor(self, observation):
        return self.policy_head(self.trunk(observation))

    def value(self, observation):
        return self.value_head(self.trunk(observation))


def test_one_module_can_play_all_roles_and_stays_the_users():
    model = Both()
    agent = PPO(**SMALL, networks=model, rollout_steps=16, epochs=4)
    with pytest.warns(UserWarning, match="'hidden' would be ignored, since 'networks' is given"):
        run = jrl.train(agent, tiny.make(True), steps=6_000, progress=False)
    assert_array_equal(run.policy(tiny.STATES, KEY), tiny.BEST_CHOICES)
    assert not moved(model, Both())
    with pytest.raises(ValueError, match=r"'trunk\.layers\.1' is an active Dropout"):
        jrl.train(PPO(networks=Both(0.5)), tiny.make(True), steps=100)


def test_numbers_are_traced_and_sizes_static():
    structure = jax.tree.structure(PPO())
    assert jax.tree.structure(PPO(gamma=0.9, learning_rate=0.1, hidden=[64, 64])) == structure
    assert jax.tree.structure(PPO(epochs=3)) != structure


@pytest.mark.parametrize(
    ("agent", "action_spec", "message"),
    [
        (DQN(), Box((1,)), "a Q network needs one Discrete action"),
        (TD3(), Discrete(2), "a deterministic actor needs .* a vector of floats"),
        (SAC(), Box((1,)), "finite bounds"),
        (PPO(epochs=0), Discrete(2), "'epochs' is 0"),
        (PPO(activation="swish"), Discrete(2), "'activation' is 'swish'"),
    ],
)
def test_bad_settings_are_named(agent, action_spec, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: agent.init(KEY, Box((2,)), action_spec))
