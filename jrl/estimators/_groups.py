"""Advantages that need no critic: each answer against the other answers to its prompt."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jrl.estimators._inputs import prepare

_MIN_STD = 1e-6


@jax.jit(static_argnames="group_axis")
def group_advantage(reward: ArrayLike, *, group_axis: int) -> jax.Array:
    """Rewards standardised within each group (Shao et al., 2024). TorchRL: `MCAdvantage`.

        Aᵢ = (rᵢ − mean(r)) / max(std(r), 10⁻⁶),  where std divides by the group's size less 1

    A group of equal rewards has an advantage of exactly 0. The result carries no gradient.

    Args:
        reward: One number for each answer, such as `[prompts, answers]`.
        group_axis: The axis along which the answers share a prompt.

    Examples:
        >>> group_advantage(jnp.array([[0.0, 2.0, 4.0], [0.1, 0.1, 0.1]]), group_axis=1).tolist()
        [[-1.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    (reward,) = prepare(False, reward=reward)
    if not -reward.ndim <= group_axis < reward.ndim or reward.shape[group_axis] < 2:
        raise ValueError(
            f"'group_axis' is {group_axis}, and 'reward' has shape {reward.shape}; "
            "expected an axis with at least 2 answers to compare"
        )
    # The mean of equal numbers may be off by a rounding error, which the division would magnify.
    # So the least becomes 0. A range above 1 becomes 1, by way of 16ths, so that nothing overflows.
    reward = reward / 16 - reward.min(group_axis, keepdims=True) / 16
    reward /= jnp.maximum(reward.max(group_axis, keepdims=True), 1 / 16)
    std = reward.std(group_axis, ddof=1, keepdims=True)
    return (reward - reward.mean(group_axis, keepdims=True)) / jnp.maximum(std, _MIN_STD)
