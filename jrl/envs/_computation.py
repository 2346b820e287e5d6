"""Whether two functions compute the same, judged by what JAX traces from them.

Comparing the functions themselves would not do. Each `gymnax.make` builds new ones that act alike,
and one function acts differently after a variable that it reads has changed.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core


def computation_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """A value that is equal for two functions only if their operations and constants are.

    It errs towards a difference. A callback or a custom derivative equals only itself.
    """
    described: dict[int, Any] = {}

    def of_jaxpr(jaxpr: Any) -> Any:
        numbers: dict[Any, int] = {}

        def of_variables(variables: Any) -> list[Any]:
            return [
                (x.aval, _of_array(x.val))
                if isinstance(x, core.Literal)
                else (x.aval, numbers.setdefault(x, len(numbers)))
                for x in variables
            ]

        inputs = of_variables([*jaxpr.constvars, *jaxpr.invars])
        equations = [
            (x.primitive, of_variables([*x.invars, *x.outvars]), describe([*x.params.items()]))
            for x in jaxpr.eqns
        ]
        return inputs, equations, of_variables(jaxpr.outvars)

    def describe(value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if id(value) not in described:
                constants = [*map(_of_array, getattr(value, "consts", ()))]
                described[id(value)] = constants, of_jaxpr(getattr(value, "jaxpr", value))
            return described[id(value)]
        if isinstance(value, tuple | list):
            return [*map(describe, value)]
        return _of_array(value) if isinstance(value, np.ndarray | jax.Array) else value

    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return jax.tree.structure(shapes), describe(jaxpr)


def _of_array(array: Any) -> Any:
    """A checksum. An array whose values cannot be read now is unlike any other."""
    if isinstance(array, jax.core.Tracer | jax.Ref) or not getattr(
        array, "is_fully_addressable", True
    ):
        return object()
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
