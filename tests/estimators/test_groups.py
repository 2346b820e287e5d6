import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jrl.estimators import group_advantage


@pytest.mark.parametrize("axis", [0, -1])
def test_standardises_along_one_axis(axis):
    reward = np.random.default_rng(0).normal(1000, 1, (3, 4, 5)).astype("f")
    exact = reward.astype(float)
    expected = (exact - exact.mean(axis, keepdims=True)) / exact.std(axis, ddof=1, keepdims=True)
    assert_allclose(group_advantage(reward, group_axis=axis), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
def test_equal_rewards_have_no_advantage(dtype):
    reward = np.tile([[0.0], [0.1], [-1 / 3], [123456.7]], 7).astype(jnp.dtype(dtype))
    advantage = group_advantage(reward, group_axis=1)
    assert advantage.dtype == jnp.float32
    assert not advantage.any()


def test_is_a_constant():
    assert not jax.jit(jax.grad(lambda x: group_advantage(x, group_axis=0)[0]))(np.ones(3)).any()


@pytest.mark.parametrize("axis", [1, 2])
def test_a_group_needs_two_answers(axis):
    with pytest.raises(ValueError, match=rf"'group_axis' is {axis}, .* shape \(4, 1\)"):
        group_advantage(np.ones((4, 1)), group_axis=axis)


@pytest.mark.parametrize("scale", [1e-3, 1e20, 3.4e38])
def test_the_size_of_the_rewards_does_not_matter(scale):
    reward = np.array([-1, 0, 1], np.float32) * np.float32(scale)
    assert_allclose(group_advantage(reward, group_axis=0), [-1, 0, 1], atol=1e-6)
