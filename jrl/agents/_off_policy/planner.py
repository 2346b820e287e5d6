"""The policy of TD-MPC2, which searches its world model for actions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jrl._common.pytrees import jit, pytree
from jrl.batch import Batch
from jrl.losses import Nets, two_hot_mean
from jrl.networks import rekey


@pytree
@dataclasses.dataclass(frozen=True)
class Planner:
    """Model-predictive path integral control in latent space. TorchRL: `TdMpc2Planner`.

    Each iteration draws plans from a Gaussian, and fits it to the best of them. The action is the
    first of one of those. The carry holds the Gaussian's mean, from which the next search starts.
    `TDMPC2` describes the settings.

    Attributes:
        bounds: The action's. The networks' actions lie in ±1.
        explore: Whether the action gets noise, of the Gaussian's deviation.
    """

    nets: Nets
    bounds: tuple[jax.Array, jax.Array]
    gamma: jax.Array
    vmax: jax.Array
    temperature: jax.Array
    min_std: jax.Array
    max_std: jax.Array
    horizon: int = dataclasses.field(metadata={"static": True})
    iterations: int = dataclasses.field(metadata={"static": True})
    num_samples: int = dataclasses.field(metadata={"static": True})
    num_elites: int = dataclasses.field(metadata={"static": True})
    num_pi_trajs: int = dataclasses.field(metadata={"static": True})
    explore: bool = dataclasses.field(metadata={"static": True})

    @jit()
    def __call__(self, observation: Any, key: jax.Array, carry: Any = None) -> Batch:
        planner = rekey(self, None)  # Dropout is for learning, and not for exploring.
        latent, (low, high) = planner.nets.encoder(observation), self.bounds
        shape, plan = latent.shape[:-1], (self.horizon, len(low))
        mean = jnp.zeros(shape + plan, latent.dtype) if carry is None else carry["plan"]
        search = planner._search
        for _ in shape:
            search = jax.vmap(search)
        action, mean = search(latent, mean, jax.random.split(key, shape))
        action = (high + low) / 2 + (high - low) / 2 * action
        return {"action": action, "next": {"carry": {"plan": mean}}}

    def _search(
        self, latent: jax.Array, last_mean: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """One env's action and mean. Plans are `[horizon, count, action_size]`."""
        prior_key, key, choice_key, noise_key = jax.random.split(key, 4)
        proposed = self._follow_prior(latent, prior_key)
        size = (self.horizon, self.num_samples - self.num_pi_trajs, last_mean.shape[-1])

        def refit(gaussian: Any, key: jax.Array) -> Any:
            (mean, std), (draw_key, key) = gaussian, jax.random.split(key)
            drawn = mean[:, None] + std[:, None] * jax.random.normal(draw_key, size, mean.dtype)
            plans = jnp.concatenate([proposed, jnp.clip(drawn, -1, 1)], 1)
            returns, best = jax.lax.top_k(self._returns(latent, plans, key), self.num_elites)
            elites, weights = plans[:, best], jax.nn.softmax(self.temperature * returns)
            mean = jnp.sum(weights[:, None] * elites, 1)
            std = jnp.sqrt(jnp.sum(weights[:, None] * jnp.square(elites - mean[:, None]), 1))
            return (mean, jnp.clip(std, self.min_std, self.max_std)), (elites[0], weights)

        mean = jnp.concatenate([last_mean[1:], jnp.zeros_like(last_mean[:1])])
        first = mean, jnp.full_like(mean, self.max_std)
        keys = jax.random.split(key, self.iterations)
        (mean, std), (actions, weights) = jax.lax.scan(refit, first, keys)
        action = actions[-1, jax.random.categorical(choice_key, jnp.log(weights[-1]))]
        if self.explore:
            action += std[0] * jax.random.normal(noise_key, action.shape, action.dtype)
        return jnp.clip(action, -1, 1), mean

    def _follow_prior(self, latent: jax.Array, key: jax.Array) -> jax.Array:
        """The plans that the actor proposes."""

        def step(latents: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            action = self.nets.actor(latents).sample(seed=key)
            return self.nets.dynamics(latents, action), action

        latents = jnp.tile(latent, (self.num_pi_trajs, 1))
        return jax.lax.scan(step, latents, jax.random.split(key, self.horizon))[1]

    def _returns(self, latent: jax.Array, plans: jax.Array, key: jax.Array) -> jax.Array:
        """Each plan's discounted rewards, and then the mean of two critics' values."""
        nets, (action_key, critics_key) = self.nets, jax.random.split(key)

        def step(carry: Any, action: jax.Array) -> tuple[Any, jax.Array]:
            latents, discount = carry
            reward = discount * two_hot_mean(nets.reward(latents, action), self.vmax)
            latents = nets.dynamics(latents, action)
            if hasattr(nets, "termination"):
                discount = jnp.where(nets.termination(latents) > 0, 0, discount)
            return (latents, self.gamma * discount), reward

        first = jnp.tile(latent, (self.num_samples, 1)), jnp.ones(self.num_samples, latent.dtype)
        (latents, discount), rewards = jax.lax.scan(step, first, plans)
        q = nets.critic(latents, nets.actor(latents).sample(seed=action_key))
        value = jax.random.permutation(critics_key, two_hot_mean(q, self.vmax))[:2].mean(0)
        return rewards.sum(0) + discount * value
