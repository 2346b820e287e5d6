"""TD-MPC2: a latent world model, learned together with its values and a policy prior."""

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jrl._common.pytrees import jit
from jrl._common.ranges import FINITE, FRACTION, NON_NEGATIVE, POSITIVE
from jrl.batch import Batch, Scalar, Shape, get, padding_mask, per_sample
from jrl.distributions import Normal, TanhNormal
from jrl.losses._checks import checked
from jrl.losses._pieces import (
    Loss,
    Nets,
    Reduction,
    clear_padding,
    on_valid,
    one_array,
    read,
    summarize,
    td_target,
    valid_mean,
)
from jrl.losses._roles import delayed, frozen_critic, stored_action, trainable


@checked(
    rho=FRACTION,
    consistency_coef=NON_NEGATIVE,
    reward_coef=NON_NEGATIVE,
    value_coef=NON_NEGATIVE,
    termination_coef=NON_NEGATIVE,
    entropy_coef=FINITE,
    scale=POSITIVE,
    scale_tau=FRACTION,
    vmax=POSITIVE,
)
@jit(static_argnames="reduction")
def tdmpc2(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    rho: Scalar = 0.5,
    consistency_coef: Scalar = 20.0,
    reward_coef: Scalar = 0.1,
    value_coef: Scalar = 0.1,
    termination_coef: Scalar = 1.0,
    entropy_coef: Scalar = 1e-4,
    scale: Scalar = 1.0,
    scale_tau: Scalar = 0.01,
    vmax: Scalar = 10.0,
    reduction: Reduction = "mean",
) -> Loss:
    """A latent world model with its values and prior (Hansen et al., 2024). TorchRL: `TdMpc2Loss`.

        z₀ = encoder(s₀),   zₜ₊₁ = dynamics(zₜ, aₜ),   z' = encoder(s'ₜ),   a' ~ π(z'),   ã ~ π(zₜ)
        loss_consistency = ρᵗ mean((zₜ₊₁ − z')²)
        loss_reward = ρᵗ CE(reward(zₜ, aₜ), r)
        loss_value = ρᵗ meanᵢ CE(Qᵢ(zₜ, aₜ), y(the lesser of two Q̄(z', a')))
        loss_termination = CE(termination(zₜ₊₁), terminated)
        loss_actor = −ρᵗ (the mean of two Q(zₜ, ã) / S + entropy_coef · entropy), for t from 0 to T

    Each of the first four has its `_coef` as a factor. Rewards and values are logits, as
    `two_hot_mean` reads them. The entropy is the Gaussian's before tanh, times the action's size.

    Args:
        nets: `encoder`, `dynamics`, `reward` (`[..., bins]`), `critic` (`[E, ..., bins]`), `actor`
            (a `TanhNormal`) and optionally `termination`. See `jrl.networks.make_world_model`.
        targets: `critic`.
        batch: Slices `[B, T]`. Whatever follows an episode's end or padding counts as padding.
        key: Split in four, to draw a', its two critics, ã and its two critics.
        rho: The weight of each step, relative to the one before.
        scale: The last call's `info["pi_scale"]`, which is S.
        scale_tau: How far S moves from there to the spread of Q(z₀, ã), from its 5th percentile to
            its 95th, or to 1 if that is more.
        vmax: See `two_hot_mean`.

    Examples:
        >>> from flax import nnx
        >>> import jrl
        >>> nets = jrl.networks.make_world_model(jrl.specs.Box((3,)), 1, rngs=nnx.Rngs(0))
        >>> seen, zeros = jnp.ones((8, 4, 3)), jnp.zeros((8, 4))
        >>> after = {"observation": seen, "reward": zeros, "terminated": zeros}
        >>> batch = {"observation": seen, "action": zeros[..., None], "next": after}
        >>> tdmpc2.eval_shape(nets, nets, batch, jax.random.key(0))[1]["td_error"].shape
        (8, 4)
    """
    actor, encoder = trainable(nets, "actor"), trainable(nets, "encoder")
    batch, keys = clear_padding(batch), jax.random.split(key, 4)
    successor = stop_gradient(encoder(get(batch, "next.observation")))
    shape = successor.shape[:-1]
    batch = batch | {"mask": _within_episode(batch, shape)}
    terminated = read(batch, "next.terminated", shape).astype(bool)

    next_action = _squashed(actor(successor)).sample(seed=keys[0])
    next_q = _logits(delayed(targets, "critic")(successor, next_action), "critic", shape)
    next_value = jax.random.permutation(keys[1], two_hot_mean(next_q, vmax))[:2].min(0)
    target = td_target(batch, next_value, gamma=gamma)

    action, time_axis = stored_action(batch, next_action), len(shape) - 1
    first = jax.tree.map(lambda x: jnp.take(x, 0, time_axis), get(batch, "observation"))
    latents = _imagine(nets, encoder(first), action)
    before, after = latents[..., :-1, :], latents[..., 1:, :]
    miss = jnp.where(terminated[..., None] & jnp.isnan(successor), 0, after - successor)
    reward = _logits(trainable(nets, "reward")(before, action), "reward", shape)
    reward_error = _cross_entropy(reward, read(batch, "next.reward", shape), vmax)
    q = _logits(trainable(nets, "critic")(before, action), "critic", shape)
    value_error = _cross_entropy(q, target, vmax)

    latents = stop_gradient(latents)
    policy = actor(latents)
    entropy = -Normal(policy.loc, policy.scale).sample_and_log_prob(seed=keys[2])[1]
    drawn, log_prob = policy.sample_and_log_prob(seed=keys[2])
    values = two_hot_mean(frozen_critic(nets)(latents, drawn), vmax)
    value = jax.random.permutation(keys[3], values)[:2].mean(0)
    first_values = jnp.where(batch["mask"][..., 0], stop_gradient(value[..., 0]), jnp.nan)
    low, high = jnp.nanpercentile(first_values, jnp.array([5.0, 95.0]))
    scale += scale_tau * (jnp.fmax(high - low, 1) - scale)
    gain = value / scale + entropy_coef * action.shape[-1] * entropy

    steps = jnp.arange(shape[-1])
    counts = batch["mask"].reshape(-1, shape[-1]).sum(0)
    share = counts.mean() / jnp.maximum(counts, 1)  # Padding takes no weight from a late step.
    weight = share * rho**steps
    # There is one latent more than there are steps, so the first step has the gains of two.
    gain = rho * gain[..., 1:] + jnp.where(steps == 0, gain[..., :1], 0)
    gain *= len(steps) / (len(steps) + 1)
    terms = {
        "loss_consistency": consistency_coef * weight * jnp.square(miss).mean(-1),
        "loss_reward": reward_coef * weight * reward_error,
        "loss_value": value_coef * weight * value_error.mean(0),
        "loss_actor": -weight * gain,
    }
    if hasattr(nets, "termination"):
        logit = per_sample(nets.termination(after), shape, "termination")
        error = optax.sigmoid_binary_cross_entropy(logit, terminated)
        terms["loss_termination"] = termination_coef * share * error
    diagnostics = {
        "td_error": on_valid(value_error.max(0), batch),
        "pi_scale": scale,
        "pi_entropy": valid_mean(-log_prob[..., :-1], batch),
        "termination_rate": valid_mean(terminated.astype(value.dtype), batch),
    }
    return summarize(terms, diagnostics, batch, reduction=reduction)


def two_hot_mean(logits: jax.Array, vmax: Scalar = 10.0) -> jax.Array:
    """The number x that logits `[..., bins]` stand for (Hafner et al., 2023).

    The bins lie evenly from −`vmax` to `vmax`, and their mean is sign(x) log(1 + |x|).

    Examples:
        >>> round(float(two_hot_mean(jnp.array([-jnp.inf, 0.0, 0.0]), vmax=2.0)), 4)
        1.7183
    """
    bins = vmax * jnp.linspace(-1, 1, logits.shape[-1])
    mean = jnp.sum(jax.nn.softmax(logits) * bins, -1)
    return jnp.sign(mean) * jnp.expm1(jnp.abs(mean))


def _cross_entropy(logits: jax.Array, x: jax.Array, vmax: Scalar) -> jax.Array:
    """Against the distribution on two neighbouring bins whose `two_hot_mean` is x."""
    bins = jnp.arange(logits.shape[-1])
    place = jnp.clip(jnp.sign(x) * jnp.log1p(jnp.abs(x)) / vmax, -1, 1) / 2 + 0.5
    two_hot = jnp.maximum(1 - jnp.abs(place[..., None] * bins[-1] - bins), 0)
    return -jnp.sum(two_hot * jax.nn.log_softmax(logits), -1)


def _imagine(nets: Nets, first: jax.Array, actions: jax.Array) -> jax.Array:
    """The latents `[..., T + 1, size]` that these actions lead through."""
    latents = [first]
    for action in jnp.unstack(actions, axis=-2):
        latents.append(trainable(nets, "dynamics")(latents[-1], action))
    return jnp.stack(latents, -2)


def _within_episode(batch: Batch, shape: Shape) -> jax.Array:
    """Flags on the steps that follow from a slice's first, with no end or padding between."""
    if not shape:
        raise ValueError("the batch is one transition; expected slices [B, T]")
    names = ("next.done", "next.terminated", "next.truncated")
    done = sum(per_sample(get(batch, x, jnp.zeros(shape)), shape, x) != 0 for x in names)
    breaks = jnp.cumsum(done, -1) - done
    if (mask := padding_mask(batch)) is not None:
        breaks += jnp.cumsum(~per_sample(mask, shape, "mask"), -1)
    return breaks == 0


def _squashed(policy: object) -> TanhNormal:
    if not isinstance(policy, TanhNormal):
        raise TypeError(f"'actor' returned {type(policy).__name__}; this loss needs a TanhNormal")
    return policy


def _logits(result: jax.Array, role: str, shape: Shape) -> jax.Array:
    found, is_ensemble = one_array(result, role).shape, role == "critic"
    if found[is_ensemble:-1] != shape or found[-1] < 2:
        expected = f"{'an ensemble axis, then ' * is_ensemble}{shape}, then at least two bins"
        raise ValueError(f"'{role}' returned shape {found}; expected {expected}")
    return result
