"""Randomised ensembled double Q-learning."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from jrl._common.counts import check_count
from jrl._common.pytrees import jit
from jrl._common.ranges import check_choice
from jrl.batch import Batch, Scalar, get
from jrl.losses._checks import checked
from jrl.losses._pieces import (
    OFF_POLICY_STATIC,
    Distance,
    Loss,
    Nets,
    Reduction,
    clear_padding,
    critic_terms,
    ensemble_q,
    td_target,
)
from jrl.losses._roles import delayed, frozen, policy_at, sample_actions, stored_action, trainable
from jrl.losses._soft_actor import PerDimension, soft_actor

Form: TypeAlias = Literal["torchrl", "paper"]


@checked()
@jit(static_argnames=(*OFF_POLICY_STATIC, "sub_sample_len", "fixed_alpha", "form"))
def redq(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    sub_sample_len: int = 2,
    target_entropy: Scalar | PerDimension | None = None,
    fixed_alpha: bool = False,
    min_alpha: Scalar | None = 0.1,
    max_alpha: Scalar | None = 10.0,
    form: Form = "torchrl",
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """SAC with a random subset of many critics (Chen et al., 2021). TorchRL: `REDQLoss`.

        loss_qvalue = meanᵢ d(Qᵢ(s, a) − y(min over the subset of Q̄(s', a') − α log π(a'|s')))
        loss_actor = α log π(ã|s) − meanᵢ Qᵢ(s, ã)
        loss_alpha = −α (log π(ã|s) + target_entropy)

    Args:
        nets: `actor`, `critic` (`[E, ...]`) and `log_alpha`.
        targets: `critic`.
        batch: Transitions.
        key: Split in three, to draw the subset, ã and a'.
        sub_sample_len: The size of the subset.
        target_entropy: By default, minus the size of the action's last axis.
        form: `"paper"` sums `loss_qvalue` over the critics and has log α for α in `loss_alpha`,
            as the authors' code does. That code also has no `min_alpha` or `max_alpha`.
    """
    check_choice(form, "form", Form)
    batch, (subset_key, key, next_key) = clear_padding(batch), jax.random.split(key, 3)
    tuning = target_entropy, fixed_alpha, min_alpha, max_alpha
    actor = soft_actor(nets, batch, key, *tuning, combine=jnp.mean, in_log_space=form == "paper")

    next_action, next_log_prob = sample_actions(
        policy_at(frozen(nets, "actor"), batch, "next."), next_key
    )
    next_q = ensemble_q(delayed(targets, "critic"), get(batch, "next.observation"), next_action)
    if check_count(sub_sample_len, "sub_sample_len") > len(next_q):
        raise ValueError(f"'sub_sample_len' is {sub_sample_len}, with {len(next_q)} critics")
    subset = jax.random.permutation(subset_key, len(next_q))[:sub_sample_len]
    target = td_target(batch, next_q[subset].min(0) - actor.alpha * next_log_prob, gamma=gamma)
    action = stored_action(batch, actor.action)
    q = ensemble_q(trainable(nets, "critic"), get(batch, "observation"), action)
    loss_qvalue, td_error = critic_terms(q, target, batch, loss_function, priority)
    loss_qvalue = loss_qvalue if form == "paper" else loss_qvalue / len(q)
    diagnostics = {"target_value": target, "td_error": td_error}
    return actor.complete(loss_qvalue, diagnostics, batch, normalize_weights, reduction)
