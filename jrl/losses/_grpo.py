"""Policy gradients over the tokens of a language model: GRPO, DAPO and CISPO."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier, stop_gradient

from jrl._common.pytrees import jit
from jrl._common.ranges import check_choice
from jrl.batch import Batch, Scalar, Shape, get
from jrl.losses._checks import checked
from jrl.losses._pieces import Loss, Nets, clear_padding, on_valid, read, valid_mean
from jrl.losses._ppo import clipped_surrogate, log_clip_range
from jrl.losses._roles import action_index, categorical_at, trainable

Aggregation: TypeAlias = Literal["token_mean", "prompt_mean", "none"]


@checked("actor")
@jit(static_argnames=("aggregation", "cispo"))
def grpo(
    nets: Nets,
    batch: Batch,
    *,
    clip_epsilon: Scalar | tuple[Scalar, Scalar] = 0.2,
    aggregation: Aggregation = "token_mean",
    cispo: bool = False,
    kl_to_ref_coeff: Scalar | None = None,
    kl_to_inference_coeff: Scalar | None = None,
    entropy_coeff: Scalar | None = None,
) -> Loss:
    """Group relative policy optimisation (Shao et al., 2024). TorchRL: `GRPOLoss` and its kin.

    For each token, with ρ = π / exp(action_log_prob), ρ̂ = clip(ρ, 1 − ε, 1 + ε) and
    k(μ) = μ/π − log(μ/π) − 1, which estimates KL(π ‖ μ):

        loss_objective = −min(ρ A, ρ̂ A),  or with `cispo`  −stop_gradient(ρ̂) A log π
        loss_kl_to_ref = kl_to_ref_coeff · k(exp(ref_log_prob))
        loss_kl_to_inference = kl_to_inference_coeff · k(exp(action_log_prob))
        loss_entropy = −entropy_coeff · H(π)

    A coefficient of None leaves its term out, and 0 only reports its diagnostic.

    Args:
        nets: `actor`, from tokens `[B, T]` to a `Categorical` over the token that follows each.
        batch: `observation`, which is the actor's input, and for each position the `action` that
            followed it, its `action_log_prob`, and optionally `ref_log_prob`. `advantage` is
            `[B]`, or `[B, T]`. `mask` is true where the action is the model's own, and false on
            prompts and padding, whose tokens the actor still reads.
        clip_epsilon: ε, or a pair for the lower and the upper side, as in DAPO (Yu et al., 2025).
        aggregation: `"token_mean"` weighs all tokens alike, as DAPO and CISPO do. `"prompt_mean"`
            weighs all sequences alike, as GRPO's paper does. `"none"` keeps `[B, T]`.
        cispo: Whether clipped tokens keep a gradient (MiniMax, 2025).

    Examples:
        The first position is the prompt's, and the second has a ratio of 1.8:

        >>> import jrl
        >>> from jrl.distributions import Categorical
        >>> table = jnp.log(jnp.array([[0.5, 0.5], [0.9, 0.1]]))
        >>> actor = jax.tree_util.Partial(lambda table, tokens: Categorical(table[tokens]), table)
        >>> batch = {
        ...     "observation": jnp.array([[0, 1]]),
        ...     "action": jnp.array([[1, 0]]),
        ...     "action_log_prob": jnp.log(jnp.array([[jnp.nan, 0.5]])),
        ...     "advantage": jnp.ones(1),
        ...     "mask": jnp.array([[False, True]]),
        ... }
        >>> total, info = grpo(jrl.Networks(actor=actor), batch, clip_epsilon=(0.2, 0.28))
        >>> round(float(total), 4), float(info["clip_fraction"])
        (-1.28, 1.0)
    """
    check_choice(aggregation, "aggregation", Aggregation)
    batch = _clear_all_but_the_prompt(batch)
    logits = categorical_at(trainable(nets, "actor"), batch).raw_logits
    shape = logits.shape[:-1]
    counted = on_valid(jnp.ones(shape, bool), batch, False)
    log_prob, entropy = _log_prob_and_entropy(logits, action_index(batch, logits.shape), counted)

    def log_ratio_to(key: str) -> jax.Array:
        return on_valid(log_prob - stop_gradient(read(batch, key, shape)), batch)

    log_ratio, advantage = log_ratio_to("action_log_prob"), _token_advantage(batch, shape)
    objective, diagnostics = clipped_surrogate(log_ratio, advantage, batch, clip_epsilon)
    if cispo:
        weight = jnp.exp(jnp.clip(log_ratio, *log_clip_range(clip_epsilon)))
        objective = -stop_gradient(weight) * advantage * log_prob
    terms = {"loss_objective": objective}
    for name, key, coeff in (
        ("kl_to_ref", "ref_log_prob", kl_to_ref_coeff),
        ("kl_to_inference", "action_log_prob", kl_to_inference_coeff),
    ):
        if coeff is not None:
            gap = -log_ratio_to(key)
            # A coefficient of 0 must leave the loss alone, also where the estimate is infinite.
            terms[f"loss_{name}"] = coeff * _kl(jnp.where(coeff == 0, 0, gap))
            diagnostics[name] = valid_mean(_kl(stop_gradient(gap)), batch)
    if entropy_coeff is not None:
        terms["loss_entropy"] = -entropy_coeff * entropy
        diagnostics["entropy"] = valid_mean(entropy, batch)
    terms = {name: _aggregate(term, counted, aggregation) for name, term in terms.items()}
    return jnp.asarray(sum(terms.values())), terms | stop_gradient(diagnostics)


def _kl(log_ratio: jax.Array) -> jax.Array:
    return jnp.expm1(log_ratio) - log_ratio


@jax.custom_jvp
def _log_prob_and_entropy(
    logits: jax.Array, token: jax.Array, counted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As `Categorical` gives them, and 0 where not `counted`, whatever the logits hold there.

    Autodiff would keep several arrays as large as the logits. With the derivatives written out, the
    backward pass is one loop from the logits to their gradient.
    """
    normalise = _normaliser(logits)
    known = (token >= 0) & (token < logits.shape[-1]) & (token % 1 == 0)
    chosen = jnp.take_along_axis(logits, token.astype(int)[..., None], -1, mode="clip")
    log_prob = jnp.where(known, normalise(chosen)[..., 0], jnp.nan)
    entropy = -_times_probs(log_probs := normalise(logits), log_probs).sum(-1)
    return jnp.where(counted, log_prob, 0), jnp.where(counted, entropy, 0)


@_log_prob_and_entropy.defjvp
def _derivatives(primals: Any, tangents: Any) -> Any:
    """∂ log π(token) = onehot(token) − π, and ∂H = −π (log π + H)."""
    logits, token, counted = primals
    log_prob, entropy = _log_prob_and_entropy(*primals)
    log_probs = _normaliser(logits)(logits)
    slopes = (
        (token[..., None] == jnp.arange(logits.shape[-1])) - jnp.exp(log_probs),
        -_times_probs(log_probs + entropy[..., None], log_probs),
    )
    tangent = tangents[0].astype(log_probs.dtype)
    changes = (jnp.sum(jnp.where(counted[..., None], x, 0) * tangent, -1) for x in slopes)
    return (log_prob, entropy), tuple(changes)


def _normaliser(logits: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """The function from any of these logits to their log-probabilities, in at least float32."""
    top = logits.max(-1, keepdims=True).astype(jnp.promote_types(logits.dtype, jnp.float32))
    # The barriers make this sum a kernel of its own. Otherwise XLA on a CPU stores steps of it,
    # such as the cast to float32, which are as large as the logits.
    shifted = jnp.subtract(*optimization_barrier((logits, top)))
    log_sum = jnp.log(optimization_barrier(jnp.exp(shifted).sum(-1)))[..., None]
    return lambda some: some - top - log_sum


def _times_probs(values: jax.Array, log_probs: jax.Array) -> jax.Array:
    """π · values, which is 0 for a token that is ruled out."""
    return jnp.exp(log_probs) * jnp.where(log_probs == -jnp.inf, 0, values)


def _clear_all_but_the_prompt(batch: Batch) -> Batch:
    """`mask` is false on the prompt too, which the actor must read. So only NaN is zeroed there."""
    cleared = clear_padding(batch)
    observation = jax.tree.map(
        lambda given, zeroed: jnp.where(jnp.isnan(given), zeroed, given),
        get(batch, "observation"),
        cleared["observation"],
    )
    return {**cleared, "observation": observation}


def _token_advantage(batch: Batch, shape: Shape) -> jax.Array:
    """The advantage of each token, from that or from one for each sequence."""
    advantage, sequences = get(batch, "advantage"), shape[:-1]
    if advantage.shape in (sequences, (*sequences, 1), (*sequences, 1, 1)):
        advantage = jnp.broadcast_to(advantage.reshape(*sequences, 1), shape)
    elif advantage.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"'advantage' has shape {advantage.shape}; expected {sequences}, one for each "
            f"sequence, or {shape}, one for each token"
        )
    return on_valid(stop_gradient(advantage).reshape(shape), batch)


def _aggregate(term: jax.Array, counted: jax.Array, aggregation: Aggregation) -> jax.Array:
    if aggregation == "none":
        return jnp.where(counted, term, 0)
    if aggregation == "prompt_mean":
        term = jnp.where(counted, term, 0).sum(-1) / jnp.maximum(counted.sum(-1), 1)
        counted = counted.any(-1)
    return valid_mean(term, {"mask": counted})
