"""TD-MPC2 learns a tiny env's model, plans in it, and is stored as any agent is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jrl
from jrl.agents import TDMPC2
from jrl.losses import two_hot_mean
from jrl.replay import Prioritized
from jrl.specs import Box, Discrete
from tests.agents import tiny
from tests.agents.helpers import KEY, QUICK, train
from tests.training.tasks import bits, stop_at

MODEL = {"encoder_hidden": (), "latent_size": 8, "num_bins": 11, "critic_dropout": 0.0}
SEARCH = {"iterations": 2, "num_samples": 16, "num_pi_trajs": 2, "num_elites": 4}
AGENT = TDMPC2(**QUICK | {"hidden": (16,)}, **MODEL, **SEARCH, vmax=2.0, batch_size=32, tau=0.1)


def test_plans_the_best_actions_in_a_run_that_is_interrupted_and_stored(tmp_path):
    agent = AGENT.replace(horizon=1, warmup_steps=256, updates_per_step=0.25)
    env, options = tiny.make(False), {"steps": 3_200, "directory": tmp_path, "report_every": 1_600}
    with pytest.raises(KeyboardInterrupt):
        train(agent, env, **options, callback=stop_at(1_600))
    run = train(agent, env, **options)
    assert bits(jrl.training.load_policy(tmp_path)) == bits(run.policy)

    @jax.jit
    def act_and_judge(policy, nets):
        latent, best = nets.encoder(tiny.STATES), np.array(tiny.BEST_ACTIONS) - 1
        ends = nets.termination(nets.dynamics(latent, best)) > 0
        return policy(tiny.STATES, KEY)["action"], two_hot_mean(nets.critic(latent, best), 2), ends

    action, values, ends = act_and_judge(run.policy, run.state.agent.nets)
    assert_allclose(action, tiny.BEST_ACTIONS, atol=0.2)
    assert_allclose(values, [tiny.BEST_VALUES] * 2, atol=0.15)
    assert ends.tolist() == [True, False]


def test_learns_from_a_datasets_slices_and_refuses_terminations_that_it_would_not_predict():
    steps = np.arange(30.0)[:, None]
    columns = {"observations": steps, "next_observations": steps + 1, "actions": np.sin(steps)}
    data = jrl.datasets.load(columns | {"rewards": steps[:, 0], "terminals": steps[:, 0] % 5 == 4})
    with pytest.raises(ValueError, match=r"'episodic'.*episodes terminate"):
        train(AGENT.replace(episodic=False, horizon=2), data, steps=2)


def test_a_start_keeps_what_its_actions_mean_or_is_refused(tmp_path):
    agent, data = AGENT.replace(horizon=1), tiny.dataset(False)
    offline = train(agent, data, steps=2, directory=tmp_path)
    wider = data.with_action_spec(Box((1,), low=0, high=10))
    message = r"were \[\[0.0\], \[2.0\]\], and are \[\[0.0\], \[10.0\]\]"
    for start in (offline, tmp_path):
        with pytest.raises(ValueError, match=message):
            train(agent, wider, steps=2, start=start)
    frozen = train(agent.replace(learning_rate=0.0), data, steps=2, start=tmp_path)
    assert bits(frozen.policy(tiny.STATES, KEY)) == bits(offline.policy(tiny.STATES, KEY))


def test_a_plan_earns_nothing_after_a_predicted_termination():
    """A larger action earns more at once, but one above 0 ends an episode that pays for ever."""

    def logits(x):
        share = jnp.log1p(x)[..., None] / 10
        return jnp.log(jnp.concatenate([1 - share, 1 + share], -1))

    def prior(latent):
        return jrl.distributions.TanhNormal(0 * latent, 1 + 0 * latent)

    roles = {
        "encoder": lambda observation: observation,
        "dynamics": lambda latent, action: action,
        "reward": lambda latent, action: logits(1 + action[..., 0]),
        "critic": lambda latent, action: logits(100 + 0 * action[None, ..., 0]),
        "termination": lambda latent: latent[..., 0],
        "actor": prior,
    }
    nets = jrl.Networks(**{name: jax.tree_util.Partial(x) for name, x in roles.items()})
    state = jrl.agents.AgentState(nets, None, {}, 0, (-np.ones(1, "f"), np.ones(1, "f")))
    output = TDMPC2(horizon=1, iterations=4).policy(state)(np.zeros(1, "f"), KEY)
    assert -0.1 < output["action"] <= 0


@pytest.mark.parametrize(
    ("settings", "action_spec", "message"),
    [
        ({}, Discrete(2), "needs a vector of floats"),
        ({}, Box((1,)), "with finite bounds"),
        ({"sampler": Prioritized()}, None, "'sampler' is Prioritized"),
        ({"n_step": 2}, None, "'n_step' and 'goals' would be ignored"),
        ({"num_elites": 17}, None, "'num_elites' is 17, which is above 'num_samples'"),
        ({"latent_size": 9}, None, "'latent_size' is 9; expected a multiple of 8"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, action_spec, message):
    with pytest.raises(ValueError, match=message):
        AGENT.replace(**settings).init(KEY, Box((2,)), action_spec or Box((1,), low=-1, high=1))


def test_fit_fills_a_buffer_of_slices(monkeypatch):
    monkeypatch.setattr(TDMPC2, "update", lambda self, state, batch, *_: (state, {"loss": 0.0}))
    agent, env = AGENT.replace(horizon=2, warmup_steps=8), tiny.make(False)
    run = jax.eval_shape(lambda: jrl.training.fit(agent, env, KEY, steps=32, reports=1))
    assert run.state.buffer.sampler == jrl.replay.Slices(2)
