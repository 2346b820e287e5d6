"""Discounted returns."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jrl.estimators._inputs import prepare, resolve_axis
from jrl.estimators._recurrence import Method, accumulate, is_last

STATIC = ("time_axis", "method", "differentiable")


@jax.jit(static_argnames="differentiable")
def td0(
    reward: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    *,
    gamma: ArrayLike,
    differentiable: bool = False,
) -> jax.Array:
    """The one-step return. TorchRL: `td0_return_estimate`.

        Gₜ = rₜ + γ (1 − τₜ) V'ₜ

    Examples:
        >>> td0(jnp.ones(2), jnp.full(2, 10.0), jnp.array([False, True]), gamma=0.9).tolist()
        [10.0, 1.0]
    """
    reward, next_value, terminated, gamma = prepare(
        differentiable, reward=reward, next_value=next_value, terminated=terminated, gamma=gamma
    )
    return reward + gamma * jnp.where(terminated, 0, next_value)


@jax.jit(static_argnames=STATIC)
def td1(
    reward: ArrayLike,
    next_value: ArrayLike,
    done: ArrayLike,
    terminated: ArrayLike,
    *,
    gamma: ArrayLike,
    time_axis: int | None = None,
    method: Method = "auto",
    differentiable: bool = False,
) -> jax.Array:
    """The return to the end of the episode or window, then V'. TorchRL: `td1_return_estimate`.

        Gₜ = rₜ + γ Gₜ₊₁,  with (1 − τₜ) V'ₜ for Gₜ₊₁ where dₜ and at the last step

    Examples:
        >>> never = jnp.zeros(2, bool)
        >>> td1(jnp.ones(2), jnp.full(2, 10.0), never, never, gamma=0.5).tolist()
        [4.0, 6.0]
    """
    reward, next_value, done, terminated, gamma = prepare(
        differentiable,
        reward=reward,
        next_value=next_value,
        done=done,
        terminated=terminated,
        gamma=gamma,
    )
    axis = resolve_axis(time_axis, reward.shape)
    bootstraps = (done | is_last(done.shape, axis)) & ~terminated
    term = reward + gamma * jnp.where(bootstraps, next_value, 0)
    return accumulate(term, gamma, done, axis, method)


@jax.jit(static_argnames=STATIC)
def td_lambda(
    reward: ArrayLike,
    next_value: ArrayLike,
    done: ArrayLike,
    terminated: ArrayLike,
    *,
    gamma: ArrayLike,
    lmbda: ArrayLike,
    time_axis: int | None = None,
    method: Method = "auto",
    differentiable: bool = False,
) -> jax.Array:
    """The λ-return (Sutton, 1988). TorchRL: `td_lambda_return_estimate`.

        Gₜ = rₜ + γ [(1 − λ) Wₜ + λ Gₜ₊₁],  Wₜ = (1 − τₜ) V'ₜ,
        with Wₜ for Gₜ₊₁ where dₜ and at the last step

    Examples:
        >>> never = jnp.zeros(2, bool)
        >>> td_lambda(jnp.ones(2), jnp.full(2, 10.0), never, never, gamma=0.5, lmbda=0.5).tolist()
        [5.0, 6.0]
    """
    reward, next_value, done, terminated, gamma, lmbda = prepare(
        differentiable,
        reward=reward,
        next_value=next_value,
        done=done,
        terminated=terminated,
        gamma=gamma,
        lmbda=lmbda,
    )
    axis = resolve_axis(time_axis, reward.shape)
    share = jnp.where(done | is_last(done.shape, axis), 1, 1 - lmbda)
    term = reward + gamma * share * jnp.where(terminated, 0, next_value)
    return accumulate(term, gamma * lmbda, done, axis, method)


@jax.jit(static_argnames=STATIC)
def reward_to_go(
    reward: ArrayLike,
    done: ArrayLike,
    *,
    gamma: ArrayLike,
    time_axis: int | None = None,
    method: Method = "auto",
    differentiable: bool = False,
) -> jax.Array:
    """The discounted sum of an episode's later rewards, with no bootstrap. TorchRL: `reward2go`.

        Rₜ = rₜ + γ (1 − dₜ) Rₜ₊₁

    Examples:
        >>> reward_to_go(jnp.ones(3), jnp.array([False, True, False]), gamma=0.5).tolist()
        [1.5, 1.0, 1.0]
    """
    reward, done, gamma = prepare(differentiable, reward=reward, done=done, gamma=gamma)
    return accumulate(reward, gamma, done, resolve_axis(time_axis, reward.shape), method)
