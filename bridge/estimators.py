"""TorchRL's value estimator modules on jrl's kernels.

The classes inherit from TorchRL's and run its own code for keys, masks and the value network, so
every option keeps its meaning. Only the recursion is swapped, and only inside these classes.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from tensordict.nn import dispatch
from torchrl.objectives.value import advantages

from bridge.data._memory import as_numpy
from bridge.functions import torch_function
from jrl import estimators

__all__ = ["GAE", "TDLambdaEstimator"]

_PLAIN = (torch.float32, torch.bool)
_SMALL = 1 << 15


def _gae(
    gamma: jax.Array,
    lmbda: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    reward: jax.Array,
    done: jax.Array,
    terminated: jax.Array,
    time_dim: int,
) -> Any:
    options = _options(gamma, lmbda, reward, time_dim)
    results = estimators.gae(reward, value, next_value, done, terminated, **options)
    return tuple(result.astype(next_value.dtype) for result in results)


def _td_lambda(
    gamma: jax.Array,
    lmbda: jax.Array,
    next_value: jax.Array,
    reward: jax.Array,
    done: jax.Array,
    terminated: jax.Array,
    time_dim: int,
) -> jax.Array:
    options = _options(gamma, lmbda, reward, time_dim)
    result = estimators.td_lambda(reward, next_value, done, terminated, **options)
    return result.astype(next_value.dtype)


def _options(gamma: jax.Array, lmbda: jax.Array, reward: jax.Array, time_dim: int) -> Any:
    """TorchRL broadcasts its coefficients, and leaves gradients to torch's grad mode."""
    gamma, lmbda = (jnp.broadcast_to(x, reward.shape) if x.ndim else x for x in (gamma, lmbda))
    return {"gamma": gamma, "lmbda": lmbda, "time_axis": time_dim, "differentiable": True}


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch_function`, with a short cut for the small calls in which its generality would show."""
    general, jitted = torch_function(function), jax.jit(function, static_argnames="time_dim")

    def call(*values: torch.Tensor, done: Any, terminated: Any, time_dim: int) -> Any:
        tensors = (*values, done, terminated)
        is_plain = all(tensor.is_cpu and tensor.dtype in _PLAIN for tensor in tensors)
        if torch.is_grad_enabled() or not is_plain or done.numel() > _SMALL:
            return general(*tensors, time_dim)
        results = jitted(*map(as_numpy, tensors), time_dim)
        # Reading a result blocks, so JAX is done with the tensors when this returns.
        return jax.tree.map(lambda result: torch.from_numpy(np.array(result)), results)

    return torch.compiler.disable(call)


_KERNELS = {
    f"{form}{name}": kernel
    for name, kernel in (
        ("generalized_advantage_estimate", _kernel(_gae)),
        ("td_lambda_return_estimate", _kernel(_td_lambda)),
    )
    for form in ("", "vec_")
}


def _on_jrl_kernels(method: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of TorchRL's method, without its decorators, in which those names mean our kernels."""
    method = inspect.unwrap(method)
    if _KERNELS.keys().isdisjoint(method.__code__.co_names):
        raise ImportError(
            f"this TorchRL's {method.__qualname__} calls no function that bridge can replace. "
            "Install TorchRL 0.15."
        )
    copy = types.FunctionType(
        method.__code__, method.__globals__ | _KERNELS, None, method.__defaults__
    )
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy


class GAE(advantages.GAE):
    """`torchrl.objectives.value.GAE`, computed by `jrl.estimators.gae`. `vectorized` is ignored.

    Examples:
        >>> from tensordict import TensorDict
        >>> zeros, ones, never = torch.zeros(2, 1), torch.ones(2, 1), torch.zeros(2, 1).bool()
        >>> after = {"state_value": zeros, "reward": ones, "done": never, "terminated": never}
        >>> td = TensorDict(state_value=zeros, next=after, batch_size=[2])
        >>> GAE(gamma=0.5, lmbda=1.0, value_network=None)(td)["advantage"].tolist()
        [[1.5], [1.0]]
    """

    forward = advantages._self_set_skip_existing(
        advantages._self_set_grad_enabled(dispatch(_on_jrl_kernels(advantages.GAE.forward)))
    )
    value_estimate = _on_jrl_kernels(advantages.GAE.value_estimate)


class TDLambdaEstimator(advantages.TDLambdaEstimator):
    """TorchRL's class of that name, computed by `jrl.estimators.td_lambda`."""

    value_estimate = _on_jrl_kernels(advantages.TDLambdaEstimator.value_estimate)
