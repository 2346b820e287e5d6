import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl import specs
from jrl.specs import Box, Discrete

KEY = jax.random.key(0)
SPEC = {
    "agents": ({"eye": Box((2, 2), np.uint8)}, {"arm": Box((2,), low=[-1, 0], high=[1, 5])}),
    "gear": Discrete([2, 5]),
}


def test_zeros_and_samples_fit_a_nested_spec():
    specs.check(SPEC, specs.zeros(SPEC, (3,)), (3,))
    drawn = jax.jit(lambda key: specs.sample(SPEC, key, (4000,)))(KEY)
    specs.check(SPEC, drawn, (4000,))
    eye = np.asarray(drawn["agents"][0]["eye"])
    assert (eye.min(), eye.max()) == (0, 255)
    np.testing.assert_array_equal(np.max(drawn["gear"], 0), [1, 4])
    np.testing.assert_allclose(np.mean(drawn["agents"][1]["arm"], 0), [0, 2.5], atol=0.1)


def test_samples_of_open_and_huge_bounds_are_finite():
    huge = np.finfo(np.float32).max
    spec = Box((4,), low=[-np.inf, 1, -np.inf, -huge], high=[np.inf, np.inf, -1, huge])
    drawn = np.asarray(specs.sample(spec, KEY, (4000,)))
    specs.check(spec, drawn, (4000,))
    assert np.isfinite(drawn).all()
    np.testing.assert_allclose(drawn[:, :3].mean(0), [0, 2, -2], atol=0.1)
    np.testing.assert_allclose(drawn[:, :3].std(0), 1, atol=0.1)


@pytest.mark.parametrize("spec", [Box((), bool), Box((), np.int32), Discrete(2, (), bool)])
def test_samples_of_whole_ranges_vary(spec):
    drawn = specs.sample(spec, KEY, (4000,))
    specs.check(spec, drawn, (4000,))
    assert 0.4 < np.mean(np.asarray(drawn) > 0) < 0.6


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        (np.zeros(2), r"'x.agents.1.arm' has dtype float64; expected float32"),
        (np.zeros(3, "f"), r"'x.agents.1.arm' has shape \(3,\); expected \(2,\)"),
        (np.array([0, 6], "f"), r"'x.agents.1.arm' holds 6.0 at \[1\]; expected 0.0 to 5.0"),
        (np.array([np.nan, 0], "f"), r"'x.agents.1.arm' holds nan at \[0\]"),
        ({"inner": 0}, r"'x.agents.1.arm' is a dict"),
    ],
)
def test_check_names_the_key_and_both_sides(arm, message):
    value = specs.zeros(SPEC)
    value["agents"][1]["arm"] = arm
    with pytest.raises(ValueError, match=message):
        specs.check(SPEC, value, name="x")


def test_check_names_structural_differences():
    value = specs.zeros(SPEC)
    for changed, message in [
        ({"agents": value["agents"]}, "'value.gear' is missing"),
        (value | {"horn": 1}, "'value.horn' is not in the spec"),
        (value | {"agents": value["agents"][:1]}, "is a tuple of 1; expected a tuple of 2"),
        (value | {"gear": jnp.array([2, 0])}, r"'value.gear' holds 2 at \[0\]; expected 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            specs.check(SPEC, changed)


def test_check_sees_shapes_under_jit():
    with pytest.raises(ValueError, match="has shape"):
        jax.jit(lambda x: specs.check(Box((2,)), x))(jnp.zeros(3))


def test_specs_are_values():
    assert pickle.loads(pickle.dumps(SPEC)) == SPEC
    assert len({Box((2,), low=0), Box((2,), low=[0, 0]), Box((2,), low=1), Box((3,), low=0)}) == 3
    assert Discrete([3, 3]) == Discrete(3, (2,)) != Box((2,), np.int32, 0, 2)
    assert Discrete([3, 3]).n == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: Box((2,), low=1, high=0),
        lambda: Box((2,), low=[0, 0, 0]),
        lambda: Box(low=np.nan),
        lambda: Discrete(0),
        lambda: Discrete(2.5),
        lambda: Discrete(300, (), np.uint8),
        lambda: Discrete(2, (), np.float32),
    ],
)
def test_impossible_specs_are_refused(build):
    with pytest.raises(ValueError, match=r"needs|does not fit"):
        build()
