"""Behaviour cloning: by likelihood or distance, by flow matching, and by diffusion."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jrl._common.counts import check_count
from jrl._common.pytrees import jit
from jrl._common.ranges import Range
from jrl.batch import Batch, Scalar, get
from jrl.distributions import Categorical
from jrl.losses._checks import checked
from jrl.losses._pieces import Distance, Loss, Nets, Reduction, clear_padding, distance, summarize
from jrl.losses._roles import masked_policy, stored_action, stored_log_prob, trainable

# (observation, action `[..., A]`, time `[...]`) -> `[..., A]`
Field: TypeAlias = Callable[[Any, jax.Array, jax.Array], jax.Array]

_VARIANCE: Range = (0, 1, "()")


@checked("actor")
@jit(static_argnames=("loss_function", "reduction"))
def bc(
    nets: Nets,
    batch: Batch,
    *,
    loss_function: Distance | None = None,
    reduction: Reduction = "mean",
) -> Loss:
    """Behaviour cloning (Pomerleau, 1988). TorchRL: `BCLoss`.

        loss_bc = −log π(a | s),  or the mean of d(μ(s) − a) over the action's entries

    Args:
        nets: `actor`, which returns a distribution or the action itself.
        batch: `observation` and `action`. For chunks of actions `[B, H, ...]`, `mask` is a dict as
            `Dataset.windows` gives it, whose `action` is `[B, H]`.
        loss_function: The distance d from the actor's action, or from its distribution's mode. By
            default a distribution is scored by its likelihood, and an action by `"l2"`.
        reduction: `"sum"` adds up the action's entries too.

    Examples:
        >>> import jrl
        >>> nets = jrl.Networks(actor=jax.tree_util.Partial(jnp.negative))
        >>> float(bc(nets, {"observation": jnp.ones((4, 2)), "action": jnp.ones((4, 2))})[0])
        4.0
    """
    if isinstance(masks := batch.get("mask"), Mapping):
        # A padded observation is an input like any other, which a policy meets as it starts.
        batch = clear_padding(batch | {"mask": {"action": get(masks, "action")}})
        batch = batch | {"mask": masks["action"]}
    else:
        batch = clear_padding(batch)
    output = trainable(nets, "actor")(get(batch, "observation"))
    if hasattr(output, "log_prob"):
        policy = masked_policy(output, batch)
        if loss_function is None:
            loss = -stored_log_prob(policy, batch)
            return summarize({"loss_bc": loss}, {}, batch, weighted=False, reduction=reduction)
        if isinstance(policy, Categorical):
            raise ValueError("'loss_function' is a distance, and 'actor' returned a Categorical")
        output = policy.mode()
    errors = distance(output - stored_action(batch, output), loss_function or "l2")
    return _reduced("loss_bc", errors, batch, reduction)


@checked()
@jit(static_argnames="reduction")
def flow_matching(
    nets: Nets, batch: Batch, key: jax.Array, *, reduction: Reduction = "mean"
) -> Loss:
    """Cloning by flow matching (Lipman et al., 2023). TorchRL: `FQLLoss.flow_loss`.

        loss_flow = mean (v(s, (1 − t) z + t a, t) − (a − z))²,   z ~ N(0, I),  t ~ U(0, 1)

    Args:
        nets: `flow`, the velocity v, called as `(observation, action [..., A], time [...])`.
        batch: `observation` and `action`. Flatten a chunk of actions into one vector.
        key: Draws z and t.
    """
    batch = clear_padding(batch)
    loss = flow_error(trainable(nets, "flow"), batch, key)
    return summarize({"loss_flow": loss}, {}, batch, reduction=reduction)


def flow_error(flow: Field, batch: Batch, key: jax.Array) -> jax.Array:
    """The flow-matching loss of each sample."""
    action, (noise_key, time_key) = _vector(batch), jax.random.split(key)
    noise = jax.random.normal(noise_key, action.shape, action.dtype)
    time = jax.random.uniform(time_key, action.shape[:-1], action.dtype)
    between = noise + time[..., None] * (action - noise)
    velocity = flow(get(batch, "observation"), between, time)
    return jnp.square(velocity - (stored_action(batch, velocity) - noise)).mean(-1)


def sample_flow(
    flow: Field, observation: Any, noise: jax.Array, *, num_steps: int = 10
) -> jax.Array:
    """Carry Gaussian `noise` along a flow to an action, by Euler's method.

    Examples:
        >>> sample_flow(lambda s, a, t: s, jnp.ones(2), jnp.zeros(2), num_steps=4).tolist()
        [1.0, 1.0]
    """

    def step(action: jax.Array, time: jax.Array) -> tuple[jax.Array, None]:
        velocity = flow(observation, action, jnp.full(action.shape[:-1], time))
        return action + velocity / num_steps, None

    times = jnp.arange(check_count(num_steps, "num_steps"), dtype=noise.dtype) / num_steps
    # Unrolled, so that XLA encodes the observation once and not at every step.
    return jax.lax.scan(step, noise, times, unroll=True)[0]


@checked(beta_start=_VARIANCE, beta_end=_VARIANCE)
@jit(static_argnames=("num_steps", "reduction"))
def diffusion_bc(
    nets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    num_steps: int = 100,
    beta_start: Scalar = 1e-4,
    beta_end: Scalar = 0.02,
    reduction: Reduction = "mean",
) -> Loss:
    """Cloning by denoising diffusion (Ho et al., 2020). TorchRL: `DiffusionBCLoss`.

        loss_diffusion_bc = mean (ε(s, √ᾱₜ a + √(1 − ᾱₜ) z, t) − z)²,   ᾱₜ = Πₖ≤ₜ (1 − βₖ)

    Args:
        nets: `denoiser`, the estimate ε of the noise, called as `(observation, action [..., A],
            time [...])`. The time is the step's number t, as a float.
        batch: `observation` and `action`. Flatten a chunk of actions into one vector.
        key: Draws t and z ~ N(0, I).
        num_steps: How many steps of noise there are.
        beta_start: The variance β of the first. It grows linearly.
        beta_end: That of the last.
        reduction: `"sum"` adds up the action's entries too.
    """
    batch = clear_padding(batch)
    action, (time_key, noise_key) = _vector(batch), jax.random.split(key)
    signal = _schedule(num_steps, beta_start, beta_end, action.dtype)[1]
    time = jax.random.randint(time_key, action.shape[:-1], 0, num_steps)
    noise = jax.random.normal(noise_key, action.shape, action.dtype)
    noisy = jnp.sqrt(signal)[time, None] * action + jnp.sqrt(1 - signal)[time, None] * noise
    denoiser = trainable(nets, "denoiser")
    estimate = denoiser(get(batch, "observation"), noisy, time.astype(action.dtype))
    stored_action(batch, estimate)
    return _reduced("loss_diffusion_bc", jnp.square(estimate - noise), batch, reduction)


def sample_diffusion(
    denoiser: Field,
    observation: Any,
    noise: jax.Array,
    key: jax.Array | None,
    *,
    num_steps: int = 100,
    beta_start: Scalar = 1e-4,
    beta_end: Scalar = 0.02,
) -> jax.Array:
    """Denoise Gaussian `noise` into an action. TorchRL: `DiffusionActor`.

    `key` draws the noise that each step but the last adds. With None, they add none. Give the
    schedule that `diffusion_bc` had.
    """
    betas, signal = _schedule(num_steps, beta_start, beta_end, noise.dtype)

    def step(action: jax.Array, t: jax.Array) -> tuple[jax.Array, None]:
        estimate = denoiser(observation, action, jnp.full(action.shape[:-1], t, action.dtype))
        action = (action - betas[t] / jnp.sqrt(1 - signal[t]) * estimate) / jnp.sqrt(1 - betas[t])
        if key is None:
            return action, None
        fresh = jax.random.normal(jax.random.fold_in(key, t), action.shape, action.dtype)
        return action + jnp.where(t > 0, jnp.sqrt(betas[t]), 0) * fresh, None

    return jax.lax.scan(step, noise, jnp.arange(num_steps), reverse=True)[0]


def _schedule(count: int, start: Scalar, end: Scalar, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """β and ᾱ of each step."""
    dtype = jnp.promote_types(dtype, jnp.float32)
    betas = jnp.linspace(start, end, check_count(count, "num_steps"), dtype=dtype)
    return betas, jnp.cumprod(1 - betas)


def _vector(batch: Batch) -> jax.Array:
    action = get(batch, "action")
    if not isinstance(action, jax.Array) or not jnp.issubdtype(action.dtype, jnp.floating):
        found = getattr(action, "dtype", type(action).__name__)
        raise TypeError(f"'action' is of {found}; this loss needs a vector of floats")
    return action


def _reduced(name: str, errors: jax.Array, batch: Batch, reduction: Reduction) -> Loss:
    loss = errors.sum(-1) if reduction == "sum" else errors.mean(-1)
    return summarize({name: loss}, {}, batch, weighted=False, reduction=reduction)
