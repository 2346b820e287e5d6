import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl._common.ranges import check_range


@pytest.mark.parametrize(
    ("value", "limits", "message"),
    [
        (99, (0, 1), "'x' is 99; expected a number of at least 0 and at most 1"),
        (0.0, (0, 1, "(]"), "'x' is 0.0; expected a number above 0 and at most 1"),
        (np.nan, (), "'x' is nan; expected a number"),
        (np.inf, (0, np.inf, "[)"), "'x' is inf; expected a finite number of at least 0"),
        (np.array([0.5, 1.5]), (0, 1), "'x' holds 1.5"),
        (jnp.bfloat16(-1), (0, 1), "'x' is -1"),
        ("0.5", (0, 1), "'x' is '0.5'"),
        (True, (0, 1), "'x' is True"),
    ],
)
def test_a_number_outside_its_range_is_named(value, limits, message):
    with pytest.raises(ValueError, match=message):
        check_range(value, "x", *limits)


def test_ends_none_and_traced_values_pass():
    def checked(value):
        check_range(value, "x", 0, 1)
        return value

    assert [checked(x) for x in (0, 1.0, None)] == [0, 1, None]
    assert jax.jit(checked)(99.0) == 99
