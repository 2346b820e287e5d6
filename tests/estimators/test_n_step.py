import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jrl import losses
from jrl.estimators import n_step
from tests.estimators.reference import random_inputs


def rollout(shape, seed=0):
    inputs = random_inputs(shape, seed)
    after = {key: inputs[key] for key in ("reward", "done", "terminated")}
    position = np.arange(np.prod(shape) * 2).reshape(*shape, 2)
    return {"action": inputs["value"], "next": after | {"observation": {"position": position}}}


@given(n=st.sampled_from([1, 3, 20]), gamma=st.floats(0, 1), seed=st.integers(0, 2**16))
def test_equals_a_naive_loop(n, gamma, seed):
    batch = rollout((9, 2), seed)
    result, before = jax.device_get(n_step(batch, n=n, gamma=gamma, time_axis=0)), batch["next"]
    assert_array_equal(result["action"], batch["action"])
    for t, env in np.ndindex(9, 2):
        last = t
        while last - t + 1 < n and last < 8 and not before["done"][last, env]:
            last += 1
        total = sum(gamma ** (k - t) * float(before["reward"][k, env]) for k in range(t, last + 1))
        assert_allclose(result["next"]["reward"][t, env], total, atol=1e-5)
        assert result["steps_to_next_obs"][t, env] == last - t + 1
        for key in ("done", "terminated"):
            assert result["next"][key][t, env] == before[key][last, env]
        position = result["next"]["observation"]["position"]
        assert_array_equal(position[t, env], before["observation"]["position"][last, env])


def test_a_window_cut_by_a_time_out_is_discounted_by_its_own_length():
    after = {"reward": jnp.ones(3), "done": jnp.array([1, 0, 0]), "terminated": jnp.zeros(3)}
    batch = n_step({"next": after}, n=3, gamma=0.5)
    assert losses.td_target(batch, jnp.full(3, 10.0), gamma=0.5).tolist() == [6, 4, 6]


def test_windows_stop_before_padding():
    after = {"reward": jnp.array([1, 1, np.nan]), "done": jnp.zeros(3)}
    batch = n_step({"next": after, "mask": jnp.array([1, 1, 0])}, n=3, gamma=0.5)
    assert batch["next"]["reward"][:2].tolist() == [1.5, 1]


def test_transforms():
    batch = rollout((9, 2))

    def reward(gamma, **options):
        return n_step(batch, n=3, gamma=gamma, time_axis=0, **options)["next"]["reward"]

    first, compiled = reward(0.5), n_step._cache_size()
    second = reward(0.9)
    assert n_step._cache_size() == compiled
    assert_allclose(jax.vmap(reward)(jnp.array([0.5, 0.9])), [first, second], atol=1e-6)
    assert not jax.jacrev(reward)(0.5).any()
    slope = jax.jacrev(lambda gamma: reward(gamma, differentiable=True))(0.7)
    assert_allclose(slope, (second - first) / 0.4, atol=1e-5)  # Exact for a quadratic.
    exported = jax.export.export(n_step, platforms=["cuda", "tpu"])
    assert exported(batch, n=3, gamma=0.5, time_axis=0).platforms == ("cuda", "tpu")


def test_bad_input_is_named():
    batch = rollout((9, 2))
    with pytest.raises(ValueError, match="'n' is 0"):
        n_step(batch, n=0, gamma=0.9, time_axis=0)
    with pytest.raises(ValueError, match="already spans"):
        n_step(batch | {"steps_to_next_obs": np.ones((9, 2))}, n=2, gamma=0.9, time_axis=0)
    with pytest.raises(ValueError, match=r"'next.extra' has shape \(2, 9\)"):
        n_step({"next": batch["next"] | {"extra": np.ones((2, 9))}}, n=2, gamma=0.9, time_axis=0)
    with pytest.raises(KeyError, match=r"next\.done"):
        n_step({"next": {"reward": np.ones(3)}}, n=2, gamma=0.9)
