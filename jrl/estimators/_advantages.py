"""Advantages, each with the value target that goes with it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jrl.estimators._inputs import prepare, resolve_axis
from jrl.estimators._recurrence import Method, accumulate, is_last
from jrl.estimators._returns import STATIC, td0


@jax.jit(static_argnames=STATIC)
def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    done: ArrayLike,
    terminated: ArrayLike,
    *,
    gamma: ArrayLike,
    lmbda: ArrayLike,
    time_axis: int | None = None,
    method: Method = "auto",
    differentiable: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Generalised advantage estimation (Schulman et al., 2016). TorchRL: `GAE`.

        Aₜ = δₜ + γ λ (1 − dₜ) Aₜ₊₁,  δₜ = rₜ + γ (1 − τₜ) V'ₜ − Vₜ

    Returns:
        The advantage A and the value target A + V.

    Examples:
        A time-out keeps the bootstrap, and a termination does not:

        >>> reward, value, next_value = jnp.ones(2), jnp.full(2, 2.0), jnp.full(2, 10.0)
        >>> done, terminated = jnp.array([True, True]), jnp.array([False, True])
        >>> advantage, target = gae(reward, value, next_value, done, terminated, gamma=0.9, lmbda=1)
        >>> advantage.tolist(), target.tolist()
        ([8.0, -1.0], [10.0, 1.0])
    """
    reward, value, next_value, done, terminated, gamma, lmbda = prepare(
        differentiable,
        reward=reward,
        value=value,
        next_value=next_value,
        done=done,
        terminated=terminated,
        gamma=gamma,
        lmbda=lmbda,
    )
    delta = td0(reward, next_value, terminated, gamma=gamma, differentiable=True) - value
    advantage = accumulate(delta, gamma * lmbda, done, resolve_axis(time_axis, delta.shape), method)
    return advantage, advantage + value


@jax.jit(static_argnames=STATIC)
def vtrace(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    done: ArrayLike,
    terminated: ArrayLike,
    log_prob: ArrayLike,
    behavior_log_prob: ArrayLike,
    *,
    gamma: ArrayLike,
    rho_thresh: ArrayLike = 1.0,
    c_thresh: ArrayLike = 1.0,
    time_axis: int | None = None,
    method: Method = "auto",
    differentiable: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """V-trace, for off-policy data (Espeholt et al., 2018). TorchRL: `vtrace_advantage_estimate`.

    ρₜ and cₜ are π/μ at the stored action, capped at their thresholds, and δₜ is as in `gae`.

        Δₜ = ρₜ δₜ + γ (1 − dₜ) cₜ Δₜ₊₁,  vₜ = Vₜ + Δₜ,
        Aₜ = ρₜ (rₜ + γ (1 − τₜ) vₜ₊₁ − Vₜ),  with V'ₜ for vₜ₊₁ where dₜ and at the last step

    Returns:
        The advantage A and the value target v.

    Examples:
        >>> ones, zeros = jnp.ones(2), jnp.zeros(2)
        >>> vtrace(ones, zeros, zeros, zeros, zeros, zeros, zeros, gamma=0.5)[1].tolist()
        [1.5, 1.0]
    """
    reward, value, next_value, done, terminated, log_pi, log_mu, gamma, rho_max, c_max = prepare(
        differentiable,
        reward=reward,
        value=value,
        next_value=next_value,
        done=done,
        terminated=terminated,
        log_prob=log_prob,
        behavior_log_prob=behavior_log_prob,
        gamma=gamma,
        rho_thresh=rho_thresh,
        c_thresh=c_thresh,
    )
    axis = resolve_axis(time_axis, reward.shape)
    ratio = jnp.exp(log_pi - log_mu)
    rho, c = (jnp.where(ratio > cap, cap, ratio) for cap in (rho_max, c_max))

    def weighted_error(successor: jax.Array) -> jax.Array:
        return rho * (td0(reward, successor, terminated, gamma=gamma, differentiable=True) - value)

    target = value + accumulate(weighted_error(next_value), gamma * c, done, axis, method)
    ends = done | is_last(done.shape, axis)
    return weighted_error(jnp.where(ends, next_value, jnp.roll(target, -1, axis))), target
