"""Where a TorchRL loss is wrong, these pin both its answer and jrl's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torchrl import modules

import bridge
from jrl.distributions import TanhNormal
from tests.parity.twins import ACT, build

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEY = jax.random.key(1)


def run(twins, td=None):
    td = twins.td if td is None else td
    _, info = twins.call(twins.nets(), twins.targets(), bridge.to_jax(td), KEY)
    return info, twins.run_theirs(td.clone(), KEY).detach()


def test_discrete_cql_bootstraps_from_the_target_network():
    ours, theirs = run(build("discrete_cql"))
    dqn = run(build("dqn"))[1]["loss"]  # The same weights and batch.
    assert_allclose(ours["loss_qvalue"], dqn / 2, rtol=1e-5)
    assert abs(theirs["loss_qvalue"] - dqn / 2) > 0.01


def test_the_kl_penalty_has_one_beta_in_value_and_gradient():
    still, moving = build("ppo_kl", increment=1.0, decrement=1.0), build("ppo_kl")
    batch = bridge.to_jax(still.td)
    ours, theirs = [], []
    for twins in (still, moving):
        grads, info = jax.grad(twins.call, has_aux=True)(twins.nets(), None, batch, KEY)
        ours.append(jax.tree.leaves(grads.actor)[0])
        loss = twins.run_theirs(twins.td.clone(), KEY)["loss_objective"]
        theirs.append(torch.autograd.grad(loss, twins.weights()["actor"][0])[0])
    assert_allclose(*ours)
    assert not torch.allclose(*theirs, atol=1e-3)
    assert info["beta"] == moving.theirs.beta.item() == 2


@pytest.mark.parametrize("name", ["iql", "discrete_iql", "redq"])
def test_n_step_data_is_discounted_by_its_steps(name):
    twins = build(name, gamma=0.5)
    twins.td["steps_to_next_obs"] = torch.full((len(twins.td), 1), 2)
    ours, theirs = run(twins)
    squared = run(build(name, gamma=0.25))[1]["loss_qvalue"]
    assert_allclose(ours["loss_qvalue"], squared, rtol=1e-5)
    assert abs(theirs["loss_qvalue"] - squared) > 1e-4


def test_redq_tunes_alpha_on_the_current_state_alone():
    twins = build("redq", max_alpha=0.25)
    ours, theirs = run(twins)
    entropy = -float(theirs["action_log_prob_actor"].mean())
    assert_allclose(ours["entropy"], entropy, rtol=1e-5)
    assert abs(theirs["entropy"] - entropy) > 0.01
    grads, info = jax.grad(twins.call, has_aux=True)(
        twins.nets(), twins.targets(), bridge.to_jax(twins.td), KEY
    )
    # The gradient passes through the limit, which log α = -0.7 is beyond.
    assert_allclose([info["loss_alpha"], grads.log_alpha], 0.25 * (entropy + ACT), rtol=1e-5)


@pytest.mark.parametrize("name", ["dqn", "sac", "iql", "td3"])
def test_a_terminal_successor_may_hold_nan(name):
    twins = build(name)
    td = twins.td.clone()
    td["next", "observation"][0] = torch.nan
    ours, theirs = run(twins, td)
    term = "loss" if name == "dqn" else "loss_qvalue"
    assert_allclose(ours[term], run(twins)[1][term], rtol=1e-5)
    assert theirs[term].isnan()


def test_cql_draws_its_uniform_candidates_within_the_bounds():
    twins = build("cql", low=2.0, high=6.0)

    def spiked(observation, action):
        return jnp.stack([jnp.where((action < 2) | (action > 6), 1e6, 0).sum(-1)] * 2)

    nets = twins.nets().replace(critic=jax.tree_util.Partial(spiked))
    assert twins.call(nets, nets, bridge.to_jax(twins.td), KEY)[1]["loss_cql"] < 100


def test_tanh_normal_is_centred_between_uneven_bounds():
    assert TanhNormal(jnp.zeros(1), 1.0, 0.0, 4.0).mode() == 2
    theirs = modules.TanhNormal(torch.zeros(1), torch.ones(1), low=0.0, high=4.0, tanh_loc=True)
    assert np.abs(theirs.deterministic_sample.item() - 2) > 1
