"""Ways to act, for an agent's `make_policy`. `Partial` makes one a policy, by binding its networks.

All but `noisy` choose only actions that `action_mask` allows. An integer cannot be NaN, so where a
network gives NaN, `mode` and `greedy` choose -1, which `jrl.evaluate` refuses.

`with_memory` goes around such a policy. `Agent.policy` applies it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jrl._common.acting import Wrapper, call, has_extras
from jrl._common.pytrees import pytree
from jrl.batch import Batch, History, Scalar
from jrl.collectors import Policy
from jrl.distributions import Categorical, PerAgent, masked
from jrl.losses import Nets
from jrl.networks import Recurrent, is_stochastic, memories, rekey

__all__ = ["greedy", "mode", "noisy", "sample", "sample_and_score", "with_memory"]


def mode(nets: Nets, observation: Any, key: Any = None, action_mask: Any = None) -> Any:
    """The actor's deterministic action."""
    result = nets.actor(observation)
    if isinstance(result, jax.Array):
        return result
    policy = masked(result, action_mask)
    action = policy.mode()
    if not any(x.dtype.kind == "i" for x in jax.tree.leaves(action)):
        return action
    void = jnp.isnan(policy.log_prob(action))
    if isinstance(policy, PerAgent):
        return {name: _voided(action[name], void[..., i]) for i, name in enumerate(sorted(action))}
    return _voided(action, void)


def _voided(action: Any, void: jax.Array) -> Any:
    def mark(x: jax.Array) -> jax.Array:
        flags = void.reshape(void.shape + (1,) * (x.ndim - void.ndim))
        return jnp.where(flags, -1, x) if x.dtype.kind == "i" else x

    return jax.tree.map(mark, action)


def sample(nets: Nets, observation: Any, key: jax.Array, action_mask: Any = None) -> Any:
    """A draw from the actor's distribution."""
    return masked(nets.actor(observation), action_mask).sample(seed=key)


def sample_and_score(
    nets: Nets, observation: Any, key: jax.Array, action_mask: Any = None
) -> Batch:
    """A draw from the actor's distribution, with its `action_log_prob`."""
    policy = masked(nets.actor(observation), action_mask)
    action = policy.sample(seed=key)
    # Scored as the loss will score it, so that the first ratio is 1 even where tanh saturates.
    return {"action": action, "action_log_prob": policy.log_prob(action)}


def noisy(nets: Nets, scale: Scalar, bounds: Any, observation: Any, key: jax.Array) -> jax.Array:
    """The actor's action with Gaussian noise, in units of half the action's range."""
    action, (low, high) = nets.actor(observation), bounds
    noise = scale * (high - low) / 2 * jax.random.normal(key, action.shape, action.dtype)
    return jnp.clip(action + noise, low, high)


def greedy(
    nets: Nets,
    support: Any,
    epsilon: Scalar | None,
    observation: Any,
    key: Any = None,
    action_mask: Any = None,
) -> Any:
    """The best action by `q`, or with probability `epsilon` any. `support` marks categorical Q.

    Where `q` gives a dict by agent name, each agent chooses and explores by itself.
    """
    q = nets.q(observation)
    if not isinstance(q, dict):
        return _choose(q, support, epsilon, key, action_mask)
    keys = [None] * len(q) if epsilon is None else jax.random.split(key, len(q))
    return {
        name: _choose(q[name], support, epsilon, own_key, action_mask and action_mask[name])
        for name, own_key in zip(sorted(q), keys, strict=True)
    }


def _choose(
    q: jax.Array, support: Any, epsilon: Scalar | None, key: Any, action_mask: Any
) -> jax.Array:
    if support is not None:
        q = jnp.sum(jax.nn.softmax(q, -2) * support[:, None], -2)
    if action_mask is not None:
        q = masked(Categorical(q), action_mask).logits
    best = jnp.argmax(q, -1).astype(jnp.int32)
    if epsilon is None:
        return jnp.where(jnp.isnan(q).any(-1), -1, best)
    coin, choice = jax.random.uniform(key, (2, *best.shape))
    if action_mask is None:
        return jnp.where(coin < epsilon, (choice * q.shape[-1]).astype(jnp.int32), best)
    legal_so_far = jnp.cumsum(q != -jnp.inf, -1)
    any_legal = jnp.argmax(legal_so_far > choice[..., None] * legal_so_far[..., -1:], -1)
    return jnp.where(coin < epsilon, any_legal.astype(jnp.int32), best)


def with_memory(policy: Policy, nets: Nets = None) -> Policy:
    """Let a policy whose networks have memory take `carry`, and return `next.carry`.

    Args:
        policy: A pytree that holds its networks. It is given a `History` as its observation.
        nets: Further networks, such as critics, whose carry a batch should record too.
    """
    own = memories(policy)
    others = {name: memory for name, memory in memories(nets).items() if name not in own}
    return _Remembering(policy, others) if own or others else policy


def with_noise(policy: Policy) -> Policy:
    """Let a policy whose networks have dropout or noisy layers `rekey` them at each step."""
    return _Rekeyed(policy) if is_stochastic(policy) else policy


@pytree
@dataclasses.dataclass(frozen=True)
class _Remembering:
    policy: Policy
    others: dict[str, Recurrent]

    def __call__(
        self, observation: Any, key: Any = None, action_mask: Any = None, carry: Any = None
    ) -> Batch:
        history = History(observation, carry)
        output = call(self.policy, history, key, action_mask=action_mask)
        output = dict(output) if has_extras(output) else {"action": output}
        # The policy has taken some of these steps already, and XLA computes each of them once.
        everyone = memories(self.policy) | self.others
        after = {name: memory.step(history)[0] for name, memory in everyone.items()}
        return output | {"next": {"carry": after}}


@pytree
@dataclasses.dataclass(frozen=True)
class _Rekeyed(Wrapper):
    policy: Policy

    def __call__(
        self, observation: Any, key: jax.Array, action_mask: Any = None, **kwargs: Any
    ) -> Any:
        key, noise_key = jax.random.split(key)
        policy = rekey(self.policy, noise_key)
        return call(policy, observation, key, action_mask=action_mask, **kwargs)
