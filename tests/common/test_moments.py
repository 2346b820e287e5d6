"""Running sums stay right past float32's 2²⁴."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jrl
from jrl._common import moments as _moments
from jrl.specs import Box, Discrete
from jrl.training._rounds.metrics import Readings, Totals


def test_the_normaliser_of_one_env_keeps_its_variance_for_34_million_steps():
    def step(t, action, key):
        return t + 1, jnp.where(t % 2, 4.0, 2.0)[None], 0.0, False, False

    def reset(key):
        return jnp.int32(0), jnp.full(1, 3.0)

    env = jrl.envs.NormalizeObservation(
        jrl.envs.from_functions(reset, step, Box((1,)), Discrete(1), 1)
    )
    (first,) = env.reset(jax.random.key(0))[0].own

    def include(moments, t):  # What the env does at each step, without its random keys.
        return _moments.include(moments, jnp.where(t % 2, 4.0, 2.0).reshape(1, 1))

    last = jax.jit(lambda m: jax.lax.fori_loop(0, 34_000_000, lambda t, m: include(m, t), m))(first)
    assert_allclose([last.mean[0], last.variance[0], last.count], [3, 1, 34e6], rtol=1e-4)


@pytest.mark.parametrize("xp", [np, jnp])
def test_old_moments_still_move(xp):
    moments = _moments.prior((), xp)._replace(count=xp.asarray(2.0**25, "f"), mean=xp.ones((), "f"))
    for _ in range(256):
        moments = _moments.include(moments, xp.full(1, 2.0, "f"))
    assert moments.count == 2**25 + 256
    assert_allclose(moments.mean - 1, 256 / 2**25, rtol=0.02)


def test_moments_equal_numpys_and_skip_padding():
    samples = np.random.default_rng(0).normal(5, 3, (8, 16, 2)).astype("f")
    real = np.arange(16)[:, None] < 12
    moments = _moments.prior((2,), jnp)
    for chunk in samples:
        moments = _moments.include(moments, jnp.where(real, chunk, np.nan), jnp.asarray(real))
    kept = samples[:, :12].reshape(-1, 2)
    assert_allclose([moments.mean, moments.variance], [kept.mean(0), kept.var(0)], rtol=1e-4)


def test_a_metrics_mean_survives_a_long_report():
    readings = Readings({"loss": (jnp.float32(0.1), 1)}, {})
    empty = Totals.of(["loss"], [])
    totals = jax.lax.fori_loop(0, 20_000_000, lambda i, totals: totals.add(readings, i), empty)
    assert_allclose(totals.means()["loss"], 0.1, rtol=1e-6)


@pytest.mark.parametrize("xp", [np, jnp])
def test_samples_far_from_zero_keep_their_deviation(xp):
    samples = (1e6 + np.arange(768) % 3).astype("f").reshape(4, -1)
    moments = _moments.prior((), xp)
    for chunk in samples:
        moments = _moments.include(moments, xp.asarray(chunk))
    assert_allclose(np.sqrt(moments.variance), np.sqrt(2 / 3), rtol=0.01)
