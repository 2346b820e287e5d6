"""Proximal policy optimisation, with a clipped objective or a KL penalty."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar, get, key_name
from jrl.distributions import Categorical, Joint, Normal, TanhNormal
from jrl.losses._checks import checked
from jrl.losses._on_policy import ON_POLICY_STATIC, advantage_of, with_entropy_and_critic
from jrl.losses._pieces import (
    Distance,
    Info,
    Loss,
    Nets,
    Reduction,
    clear_padding,
    on_valid,
    read,
    valid_mean,
)
from jrl.losses._roles import policy_at, stored_log_prob, trainable


@checked("actor")
@jit(static_argnames=ON_POLICY_STATIC)
def ppo(
    nets: Nets,
    batch: Batch,
    key: jax.Array | None = None,
    *,
    clip_epsilon: Scalar | tuple[Scalar, Scalar] = 0.2,
    entropy_bonus: bool = True,
    entropy_coeff: Scalar = 0.01,
    samples_mc_entropy: int = 1,
    critic_coeff: Scalar | None = 1.0,
    clip_value: Scalar | bool | None = None,
    normalize_advantage: bool = False,
    loss_function: Distance = "smooth_l1",
    reduction: Reduction = "mean",
) -> Loss:
    """The clipped surrogate objective (Schulman et al., 2017). TorchRL: `ClipPPOLoss`.

    With ρ = π(a|s) / exp(action_log_prob):

        loss_objective = −min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)
        loss_entropy = −entropy_coeff · H(π(·|s))
        loss_critic = critic_coeff · d(V(s) − value_target)

    Args:
        nets: `actor` and `value`.
        batch: `observation`, `action`, `action_log_prob`, `advantage` and `value_target`,
            and optionally `action_mask`.
        key: Needed only where the entropy has no closed form, to draw `samples_mc_entropy` actions.
        clip_epsilon: ε, or a pair for the lower and the upper side.
        critic_coeff: None leaves the term out, and `value` is not needed.
        clip_value: How far V may move from the batch's `state_value`. True means ε.
        normalize_advantage: Whether to standardise A over this batch.

    Examples:
        >>> import jrl
        >>> nets = jrl.Networks(actor=jax.tree_util.Partial(Categorical))
        >>> batch = {
        ...     "observation": jnp.log(jnp.array([[0.9, 0.1]])),
        ...     "action": jnp.array([0]),
        ...     "action_log_prob": jnp.log(jnp.array([0.5])),
        ...     "advantage": jnp.ones(1),
        ... }
        >>> total, info = ppo(nets, batch, critic_coeff=None)
        >>> round(float(info["loss_objective"]), 4), float(info["clip_fraction"])
        (-1.2, 1.0)
    """
    batch = clear_padding(batch)
    policy = policy_at(trainable(nets, "actor"), batch)
    log_ratio = log_ratio_of(policy, batch)
    advantage = advantage_of(batch, log_ratio.shape, normalize_advantage)
    return clipped_loss(
        nets,
        policy,
        log_ratio,
        advantage,
        batch,
        key,
        clip_epsilon=clip_epsilon,
        entropy_coeff=entropy_coeff if entropy_bonus else None,
        samples_mc_entropy=samples_mc_entropy,
        critic_coeff=critic_coeff,
        clip_value=value_clip(clip_value, clip_epsilon),
        loss_function=loss_function,
        reduction=reduction,
    )


def value_clip(clip_value: Any, clip_epsilon: Any) -> Scalar | None:
    """How far V may move. A flag stands for ε, or for no limit."""
    if clip_value is None or jnp.result_type(clip_value) != jnp.bool_:
        return clip_value
    if isinstance(clip_epsilon, tuple | list):
        raise ValueError("'clip_value' must be a number where 'clip_epsilon' is a pair")
    return clip_value * clip_epsilon


def clipped_loss(
    nets: Nets,
    policy: Any,
    log_ratio: jax.Array,
    advantage: jax.Array,
    batch: Batch,
    key: jax.Array | None,
    *,
    clip_epsilon: Scalar | tuple[Scalar, Scalar],
    **options: Any,
) -> Loss:
    """`ppo` from its ratios on. The options are those of `with_entropy_and_critic`."""
    objective, diagnostics = clipped_surrogate(log_ratio, advantage, batch, clip_epsilon)
    return with_entropy_and_critic(objective, diagnostics, nets, policy, batch, key, **options)


def log_clip_range(clip_epsilon: Scalar | tuple[Scalar, Scalar]) -> tuple[jax.Array, jax.Array]:
    """log(1 − ε) and log(1 + ε)."""
    below, above = clip_epsilon if isinstance(clip_epsilon, tuple | list) else (clip_epsilon,) * 2
    return jnp.log(jnp.maximum(1 - below, 0)), jnp.log1p(above)


def clipped_surrogate(
    log_ratio: jax.Array,
    advantage: jax.Array,
    batch: Batch,
    clip_epsilon: Scalar | tuple[Scalar, Scalar],
) -> tuple[jax.Array, Info]:
    """−min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) for each sample, and the diagnostics of ρ."""
    low, high = log_clip_range(clip_epsilon)
    # The minimum binds on one side only. Clipping before `exp` keeps a huge ratio from overflowing.
    held = jnp.where(advantage >= 0, jnp.minimum(log_ratio, high), jnp.maximum(log_ratio, low))

    ratio, outside = jnp.exp(log_ratio), (log_ratio < low) | (log_ratio > high)
    scaled = jnp.exp(log_ratio - on_valid(log_ratio, batch, -jnp.inf).max())
    second_moment = valid_mean(scaled**2, batch)
    diagnostics = {
        "clip_fraction": valid_mean(outside.astype(ratio.dtype), batch),
        "kl_approx": -valid_mean(log_ratio, batch),
        "ESS": valid_mean(scaled, batch) ** 2 / jnp.where(second_moment == 0, 1, second_moment),
        "max_ratio": on_valid(ratio, batch).max(),
        "mean_ratio": valid_mean(ratio, batch),
    }
    return -jnp.exp(held) * advantage, diagnostics


@checked("actor")
@jit(static_argnames=ON_POLICY_STATIC)
def ppo_kl(
    nets: Nets,
    batch: Batch,
    key: jax.Array | None = None,
    *,
    beta: Scalar = 1.0,
    dtarg: Scalar = 0.01,
    increment: Scalar = 2.0,
    decrement: Scalar = 0.5,
    entropy_bonus: bool = True,
    entropy_coeff: Scalar = 0.01,
    samples_mc_entropy: int = 1,
    critic_coeff: Scalar | None = 1.0,
    clip_value: Scalar | None = None,
    normalize_advantage: bool = False,
    loss_function: Distance = "smooth_l1",
    reduction: Reduction = "mean",
) -> Loss:
    """PPO with an adaptive KL penalty (Schulman et al., 2017). TorchRL: `KLPENPPOLoss`.

        loss_objective = −ρ A + β KL(π_old ‖ π),  and the other terms as in `ppo`

    `info["beta"]` is the β to go on with: times `increment` if the mean KL exceeds 1.5 `dtarg`,
    times `decrement` if it is below `dtarg` / 1.5. The paper takes it once per policy update.

    Args:
        nets: `actor`, categorical, Gaussian (squashed or not) or a `Joint`, and `value`.
        batch: As for `ppo`, with π_old's parameters: `logits`, or `loc` and `scale`. For a `Joint`
            they are those of its `parts`, nested as the action is.
    """
    batch = clear_padding(batch)
    policy = policy_at(trainable(nets, "actor"), batch)
    log_ratio = log_ratio_of(policy, batch)
    advantage = advantage_of(batch, log_ratio.shape, normalize_advantage)
    kl = _kl_from_old(policy, batch)
    mean_kl = valid_mean(kl, batch)
    factor = jnp.select([mean_kl > 1.5 * dtarg, mean_kl < dtarg / 1.5], [increment, decrement], 1)
    return with_entropy_and_critic(
        -jnp.exp(log_ratio) * advantage + beta * kl,
        {"kl": mean_kl, "kl_approx": -valid_mean(log_ratio, batch), "beta": beta * factor},
        nets,
        policy,
        batch,
        key,
        entropy_coeff=entropy_coeff if entropy_bonus else None,
        samples_mc_entropy=samples_mc_entropy,
        critic_coeff=critic_coeff,
        clip_value=clip_value,
        loss_function=loss_function,
        reduction=reduction,
    )


def log_ratio_of(policy: Any, batch: Batch) -> jax.Array:
    log_prob = stored_log_prob(policy, batch)
    return on_valid(log_prob - stop_gradient(read(batch, "action_log_prob", log_prob.shape)), batch)


def _kl_from_old(policy: Any, batch: Batch, path: jax.tree_util.KeyPath = ()) -> jax.Array:
    """KL(π_old ‖ π), for the whole policy or the part of a `Joint` at `path`."""

    def old(key: str, new: jax.Array) -> jax.Array:
        name = key_name((jax.tree_util.DictKey(key), *path))
        leaves = jax.tree.leaves_with_path({key: get(batch, key)})
        found = next((leaf for at, leaf in leaves if key_name(at) == name), None)
        if found is None or found.shape != new.shape:
            state = "is not an array of the batch" if found is None else f"has shape {found.shape}"
            raise ValueError(f"'{name}' {state}; the actor's has {new.shape}")
        return stop_gradient(found)

    if isinstance(policy, Joint):
        leaves = jax.tree.leaves_with_path(policy.structure.unflatten(policy.specs))
        pairs = zip(policy.parts, leaves, strict=True)
        return policy.total([_kl_from_old(part, batch, at) for part, (at, _) in pairs])
    if isinstance(policy, Categorical):
        logits = old("logits", policy.logits)
        legal = policy.logits != -jnp.inf if path or "action_mask" in batch else None
        return Categorical(logits, legal).kl_divergence(policy)
    if isinstance(policy, Normal | TanhNormal):  # Squashing both sides leaves the KL as it is.
        new = Normal(policy.loc, policy.scale)
    elif hasattr(policy, "scale_diag"):  # distrax's MultivariateNormalDiag
        new = Normal(policy.loc, policy.scale_diag)
    else:
        raise TypeError(
            f"'actor' returned {type(policy).__name__}; the KL penalty needs a categorical "
            "or a diagonal Gaussian"
        )
    scale = old("scale", new.scale)
    if "mask" in batch:  # Cleared padding has a scale of 0, and so an infinite KL.
        scale = jnp.where(read(batch, "mask", scale.shape[:-1])[..., None], scale, 1)
    return Normal(old("loc", new.loc), scale).kl_divergence(new)
