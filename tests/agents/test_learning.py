"""Each agent finds the true values and the best actions of a tiny env."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jrl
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
from tests.agents import tiny
from tests.agents.helpers import KEY, QUICK

STORED = QUICK | {"batch_size": 64, "tau": 0.1}
ONLINE = STORED | {"warmup_steps": 256, "updates_per_step": 0.25}
PERIODIC = {name: x for name, x in ONLINE.items() if name != "tau"} | {"target_period": 20}
COLD = {"alpha_init": 0.003, "fixed_alpha": True}


def case(agent, discrete, steps, offline=False, label=""):
    name = f"{type(agent).__name__}-{'discrete' if discrete else 'continuous'}{label}"
    return pytest.param(agent, discrete, steps, offline, id=name)


@pytest.mark.parametrize(
    ("agent", "discrete", "steps", "offline"),
    [
        case(PPO(**QUICK, rollout_steps=16, epochs=4), True, 6_000),
        case(PPO(**QUICK, rollout_steps=16, epochs=4), False, 12_000),
        case(A2C(**QUICK), True, 30_000),
        case(DQN(**PERIODIC, dueling=True, sampler=Prioritized()), True, 4_000),
        case(DQN(**ONLINE, support=(0.0, 3.0, 13)), True, 4_000, label="-distributional"),
        case(DQN(**ONLINE, n_quantiles=4), True, 4_000, label="-quantiles"),
        case(Rainbow(**ONLINE), True, 4_000),
        case(PQN(**QUICK, rollout_steps=16, epsilon=0.5), True, 6_000),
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
