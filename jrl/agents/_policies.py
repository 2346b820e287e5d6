"""Ways to act. With their leading arguments bound by `Partial`, these are policies."""

from typing import Any

import jax
import jax.numpy as jnp

from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Nets


def mode(nets: Nets, observation: Any, key: jax.Array | None = None) -> Any:
    """The actor's deterministic action."""
    result = nets.actor(observation)
    return result if isinstance(result, jax.Array) else result.mode()


def sample(nets: Nets, observation: Any, key: jax.Array) -> Any:
    return nets.actor(observation).sample(seed=key)


def sample_and_score(nets: Nets, observation: Any, key: jax.Array) -> Batch:
    policy = nets.actor(observation)
    action = policy.sample(seed=key)
    # Scored as the loss will score it, so that the first ratio is 1 even where tanh saturates.
    return {"action": action, "action_log_prob": policy.log_prob(action)}


def noisy(nets: Nets, scale: Scalar, bounds: Any, observation: Any, key: jax.Array) -> jax.Array:
    """Add Gaussian noise, in units of half the action's range."""
    action, (low, high) = nets.actor(observation), bounds
    noise = scale * (high - low) / 2 * jax.random.normal(key, action.shape, action.dtype)
    return jnp.clip(action + noise, low, high)


def greedy(
    nets: Nets, support: Any, epsilon: Scalar | None, observation: Any, key: Any = None
) -> jax.Array:
    """The best action by Q, or with probability `epsilon` any. A `support` marks categorical Q."""
    q = nets.q(observation)
    if support is not None:
        q = jnp.sum(jax.nn.softmax(q, -2) * support[:, None], -2)
    best = jnp.argmax(q, -1).astype(jnp.int32)
    if epsilon is None:
        return best
    coin, choice = jax.random.uniform(key, (2, *best.shape))
    return jnp.where(coin < epsilon, (choice * q.shape[-1]).astype(jnp.int32), best)
