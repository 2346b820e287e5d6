import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jrl import estimators
from jrl.estimators._recurrence import _in_blocks, _time_major
from tests.estimators.reference import RECURRENT, call, naive, random_inputs

ALL = ("td0", *RECURRENT)
METHODS = ("sequential", "parallel")
USUAL = {"gamma": 0.9, "lmbda": 0.95, "time_axis": 0}
coefficients = st.sampled_from([0.0, 1.0, "per step"]) | st.floats(0, 1)


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=20)
@given(
    layout=st.sampled_from(
        [((1,), 0), ((7,), -1), ((1, 3), 0), ((35, 9, 1), -2), ((2, 3, 6), 2), ((17, 3, 2), 1)]
    ),
    gamma=coefficients,
    lmbda=coefficients,
    method=st.sampled_from(METHODS),
    seed=st.integers(0, 2**16),
)
def test_equals_a_naive_loop(name, layout, gamma, lmbda, method, seed):
    (shape, axis), rng = layout, np.random.default_rng(seed)
    inputs = random_inputs(shape, seed)
    gamma, lmbda = (rng.random(shape, np.float32) if c == "per step" else c for c in (gamma, lmbda))
    caps = {"rho_thresh": 1.5, "c_thresh": 0.8}
    results = call(name, inputs, gamma=gamma, lmbda=lmbda, time_axis=axis, method=method, **caps)
    front = jax.tree.map(
        lambda x: np.moveaxis(x, axis, 0) if np.ndim(x) else x, (inputs, gamma, lmbda)
    )
    for result, expected in zip(results, naive(name, *front, **caps), strict=True):
        assert_allclose(np.moveaxis(result, axis, 0), expected, rtol=1e-5, atol=1e-5, strict=False)
        assert result.shape == shape


@pytest.mark.parametrize("per_step", [False, True])
def test_the_loop_of_an_accelerator_equals_that_of_the_cpu(per_step):
    term, decay, draw = np.random.default_rng(0).random((3, 11, 6, 2), np.float32)
    given = term, decay if per_step else np.float32(0.9), draw < 0.2
    assert_allclose(jax.jit(_time_major)(*given), jax.jit(_in_blocks)(*given), rtol=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", RECURRENT)
def test_nothing_crosses_the_end_of_an_episode(name, method):
    inputs = random_inputs((12,))
    inputs["done"], inputs["terminated"] = np.isin(np.arange(12), (5, 11)), np.arange(12) == 11
    first = {key: x[:6] for key, x in inputs.items()}
    for key in ("reward", "value", "next_value", "log_prob"):
        inputs[key][6:] = np.nan
    for joined, alone in zip(
        call(name, inputs, method=method, **USUAL), naive(name, first, 0.9, 0.95), strict=True
    ):
        assert_allclose(joined[:6], alone, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_nan_at_a_terminal_reaches_neither_value_nor_gradient(method):
    value, next_value, ended = jnp.full(3, 0.5), jnp.array([0.5, np.nan, 0.5]), jnp.array([0, 1, 0])

    def advantage(reward, next_value, gamma):
        options = {"gamma": gamma, "lmbda": 0.95, "method": method, "differentiable": True}
        return estimators.gae(reward, value, next_value, ended, ended, **options)[0]

    assert_allclose(advantage(jnp.ones(3), next_value, 0.9), [1.3775, 0.5, 0.95], rtol=1e-6)
    poisoned = advantage(jnp.array([1, 1, np.nan]), next_value, 0.9)
    assert_allclose(poisoned[:2], [1.3775, 0.5], rtol=1e-6)
    grads = jax.jacrev(advantage, (0, 1, 2))(jnp.ones(3), next_value, 0.9)
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.parametrize("name", ALL)
def test_a_filled_gamma_equals_the_scalar(name):
    inputs = random_inputs((12,), seed=3)
    filled = call(name, inputs, **USUAL | {"gamma": np.full(12, 0.9)})
    assert_allclose(filled, call(name, inputs, **USUAL), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(dtype):
    total = estimators.reward_to_go(jnp.ones(3000, dtype), jnp.zeros(3000, dtype), gamma=1.0)
    assert (total.dtype, total[0]) == (jnp.float32, 3000)


@pytest.mark.parametrize("name", ALL)
def test_dtypes_are_kept_under_x64(name, x64):
    inputs = random_inputs((12,), dtype=np.float64)
    assert_allclose(call(name, inputs, **USUAL), naive(name, inputs, 0.9, 0.95), rtol=1e-13)
    assert call(name, random_inputs((12,)), **USUAL)[0].dtype == jnp.float32


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["td_lambda", "vtrace", "retrace"])
def test_gradients_match_finite_differences(name, method, x64):
    inputs = random_inputs((6, 2), dtype=np.float64)
    flags = {key: inputs.pop(key) for key in ("done", "terminated")}

    @jax.jit
    def estimate(inputs):
        return call(name, inputs | flags, time_axis=0, method=method, differentiable=True)

    check_grads(estimate, (inputs | {"gamma": np.full((6, 2), 0.9), "lmbda": 0.0},), order=1)


@pytest.mark.parametrize("name", ALL)
def test_transforms(name):
    """Each estimator maps, differentiates only when asked, exports, and compiles once."""
    inputs, function = random_inputs((32, 2)), getattr(estimators, name)

    def estimate(reward, gamma, **options):
        return call(name, inputs | {"reward": reward}, **USUAL | {"gamma": gamma} | options)[0]

    reward, gammas = inputs["reward"], (0.5, 0.9, 0.99)
    estimate(reward, 0.1)
    compiled = function._cache_size()
    each = [estimate(reward, gamma) for gamma in gammas]
    assert function._cache_size() == compiled
    assert_allclose(jax.vmap(estimate, (None, 0))(reward, jnp.array(gammas)), each, atol=1e-5)

    assert not jax.grad(lambda r: estimate(r, 0.9).sum())(reward).any()
    assert jax.grad(lambda r: estimate(r, 0.9, differentiable=True).sum())(reward).all()

    for platform in ("cpu", "cuda", "tpu"):
        program = jax.export.export(jax.jit(estimate), platforms=[platform])(reward, 0.9)
        assert ("while" in program.mlir_module()) == (platform == "cpu" and name != "td0")


def test_memory_and_work_grow_linearly_in_time_also_for_gradients():
    def cost(steps):
        def total(reward):
            options = {"gamma": 0.9, "differentiable": True}
            return jnp.sum(estimators.reward_to_go(reward, jnp.zeros(steps), **options) ** 2)

        return jax.jit(jax.grad(total)).lower(jnp.ones(steps)).compile().memory_analysis()

    assert cost(10_000).temp_size_in_bytes <= 11 * cost(1_000).temp_size_in_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": np.zeros((4, 2, 1))}, r"'value' has shape \(4, 2, 1\); expected \(4, 2\)"),
        ({"done": False}, r"'done' has shape \(\)"),
        ({"gamma": np.ones(2)}, r"'gamma' has shape \(2,\); expected \(4, 2\).*scalar"),
        ({"time_axis": None}, "'time_axis' is required"),
        ({"time_axis": 2}, "'time_axis' is 2"),
        ({"method": "fast"}, "'method' is 'fast'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        call("gae", random_inputs((4, 2)), **USUAL | change)
