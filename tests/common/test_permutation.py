import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jrl._common.permutation import ROUNDS, permutation, permute, permute_on_host


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_minibatch_order_is_a_permutation_that_favours_no_row(size):
    keys = jax.random.split(jax.random.key(0), 4000)
    orders = np.asarray(jax.jit(jax.vmap(lambda key: permutation(key, size)))(keys))
    assert (np.sort(orders) == np.arange(size)).all()
    if size > 1:
        assert stats.chisquare(np.bincount(orders[:, 0] * 7 // size, minlength=7)).pvalue > 1e-3
    seed = np.asarray(jax.random.bits(keys[0], (ROUNDS,), np.uint32))
    np.testing.assert_array_equal(orders[0], permute_on_host(seed, size, np.arange(size)))


@pytest.mark.parametrize("form", ["cpu", "default"])
def test_every_platforms_form_ends_every_walk(form, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cells, **forms: forms[form](cells))
    largest, sizes = 300, np.repeat(np.arange(1, 301), 5)
    seeds = np.random.default_rng(0).integers(0, 2**32, (len(sizes), ROUNDS), np.uint32)

    def order(seed, size):
        return permute(seed, size, jnp.arange(largest) % size, largest)

    orders = np.asarray(jax.jit(jax.vmap(order))(seeds, sizes))
    for seed, size, found in zip(seeds, sizes, orders, strict=True):
        np.testing.assert_array_equal(found[:size], permute_on_host(seed, size, np.arange(size)))
