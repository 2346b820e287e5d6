"""The estimators against TorchRL running live, and jrl's answers where TorchRL's are wrong."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tensordict import TensorDict
from torchrl.data.postprocs import MultiStep
from torchrl.objectives.value import functional as F

import bridge
from jrl import estimators
from tests.estimators.reference import call, naive, random_inputs

SHAPE = (3, 20, 1)
FLOATS = ("reward", "value", "next_value", "log_prob", "behavior_log_prob")


def torchrl(name, x, gamma, lmbda):
    flags = x["done"], x["terminated"]
    r, v, next_v = x["reward"], x["value"], x["next_value"]
    result = {
        "td0": lambda: F.td0_return_estimate(gamma, next_v, r, x["terminated"]),
        "td1": lambda: F.td1_return_estimate(gamma, next_v, r, *flags),
        "td_lambda": lambda: F.td_lambda_return_estimate(gamma, lmbda, next_v, r, *flags),
        "gae": lambda: F.generalized_advantage_estimate(gamma, lmbda, v, next_v, r, *flags),
        "reward_to_go": lambda: F.reward2go(r, x["done"], gamma),
        "vtrace": lambda: F.vtrace_advantage_estimate(
            gamma, x["log_prob"], x["behavior_log_prob"], v, next_v, r, *flags, 1.5, 0.75
        ),
    }[name]()
    return result if isinstance(result, tuple) else (result,)


def as_torch(inputs):
    return {key: torch.tensor(x, requires_grad=key in FLOATS) for key, x in inputs.items()}


@pytest.mark.parametrize("method", ["sequential", "parallel"])
@pytest.mark.parametrize(
    ("name", "per_step"),
    [(name, False) for name in ("td0", "td1", "td_lambda", "gae", "vtrace", "reward_to_go")]
    + [(name, True) for name in ("td1", "td_lambda", "gae")],
)
def test_values_and_gradients(name, per_step, method):
    inputs, rng = random_inputs(SHAPE), np.random.default_rng(1)
    gamma, lmbda = rng.uniform(0.5, 1, (2, *SHAPE)).astype("f") if per_step else (0.9, 0.8)
    tensors = as_torch(inputs)
    theirs = torchrl(name, tensors, *(torch.tensor(c) if per_step else c for c in (gamma, lmbda)))
    cotangents = tuple(rng.normal(size=SHAPE).astype("f") for _ in theirs)
    torch.autograd.backward(theirs, list(map(torch.tensor, cotangents)))

    options = {"gamma": gamma, "lmbda": lmbda, "rho_thresh": 1.5, "c_thresh": 0.75}
    options |= {"time_axis": -2, "method": method, "differentiable": True}
    floats = {key: inputs[key] for key in FLOATS}
    ours, pull_back = jax.vjp(lambda floats: call(name, inputs | floats, **options), floats)
    assert_allclose(ours, torch.stack(theirs).detach(), rtol=1e-5, atol=1e-5)
    for key, grad in pull_back(cotangents)[0].items():
        expected = 0 if tensors[key].grad is None else tensors[key].grad
        assert_allclose(grad, expected, rtol=1e-5, atol=1e-5, err_msg=key)


def test_n_step_matches_multi_step_and_also_moves_the_flags():
    inputs = random_inputs(SHAPE)
    after = {key: torch.tensor(inputs[key]) for key in ("reward", "done", "terminated")}
    td = TensorDict({"next": after | {"observation": torch.randn(3, 20, 4)}}, [3, 20])
    ours = estimators.n_step(bridge.to_jax(td), n=3, gamma=0.9, time_axis=-2)
    theirs = MultiStep(0.9, 3)(td.clone())
    assert_allclose(ours["next"]["reward"], theirs["next", "reward"], atol=1e-6)
    assert_array_equal(ours["next"]["observation"], theirs["next", "observation"])
    assert_array_equal(ours["steps_to_next_obs"][..., 0], theirs["steps_to_next_obs"])

    # TorchRL leaves a row's own flags, so a window that reaches a termination still bootstraps.
    before_the_end = inputs["terminated"][:, 1:] & ~inputs["done"][:, :-1]
    assert before_the_end.any()
    assert ours["next"]["terminated"][:, :-1][before_the_end].all()
    assert not theirs["next", "terminated"][:, :-1].numpy()[before_the_end].any()


def right_answer(name, inputs, gamma, lmbda):
    """Check jrl against the naive loop, and return the result."""
    front = jax.tree.map(lambda x: x.swapaxes(0, 1) if np.ndim(x) else x, (inputs, gamma, lmbda))
    ours = call(name, inputs, gamma=gamma, lmbda=lmbda, time_axis=-2)[0]
    assert_allclose(ours.swapaxes(0, 1), naive(name, *front)[0], rtol=1e-5, atol=1e-5)
    return ours


def vec_td_lambda(inputs, gamma, lmbda):
    x = {key: torch.tensor(value) for key, value in inputs.items()}
    arguments = (x[key] for key in ("next_value", "reward", "done", "terminated"))
    return F.vec_td_lambda_return_estimate(gamma, lmbda, *arguments)


def test_a_lambda_of_zero_works():
    inputs = random_inputs(SHAPE)
    right_answer("td_lambda", inputs, 0.9, 0.0)
    with pytest.raises(IndexError):
        vec_td_lambda(inputs, 0.9, 0.0)


def test_a_per_step_lambda_is_indexed_by_time():
    inputs, lmbda = random_inputs(SHAPE), np.linspace(0, 1, 20, dtype="f")[:, None]
    ours = right_answer("td_lambda", inputs, 0.9, np.broadcast_to(lmbda, SHAPE))
    theirs = vec_td_lambda(inputs, torch.full(SHAPE, 0.9), torch.tensor(lmbda))
    assert np.abs(ours - theirs.numpy()).max() > 0.1


def test_td1_bootstraps_at_the_end_of_the_window():
    inputs = random_inputs(SHAPE) | dict.fromkeys(("done", "terminated"), np.zeros(SHAPE, bool))
    ours, x = right_answer("td1", inputs, 0.9, 1.0), as_torch(inputs)
    arguments = (x[key] for key in ("next_value", "reward", "done", "terminated"))
    theirs = F.td1_return_estimate(torch.full(SHAPE, 0.9), *arguments, rolling_gamma=False)
    assert np.abs(ours - theirs.detach().numpy()).max() > 0.1


@pytest.mark.parametrize("name", ["td0", "td1", "td_lambda", "gae"])
def test_nan_behind_a_termination_is_never_read(name):
    inputs = random_inputs(SHAPE)
    inputs["next_value"][inputs["terminated"]] = np.nan
    assert np.isfinite(right_answer(name, inputs, 0.9, 0.8)).all()
    assert torchrl(name, as_torch(inputs), 0.9, 0.8)[0].isnan().any()
