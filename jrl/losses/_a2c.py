"""Advantage actor-critic."""

import jax

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar
from jrl.losses._checks import checked
from jrl.losses._on_policy import ON_POLICY_STATIC, advantage_of, with_entropy_and_critic
from jrl.losses._pieces import Distance, Loss, Nets, Reduction, clear_padding
from jrl.losses._roles import policy_at, stored_log_prob, trainable


@checked("actor")
@jit(static_argnames=ON_POLICY_STATIC)
def a2c(
    nets: Nets,
    batch: Batch,
    key: jax.Array | None = None,
    *,
    entropy_bonus: bool = True,
    entropy_coeff: Scalar = 0.01,
    samples_mc_entropy: int = 1,
    critic_coeff: Scalar | None = 1.0,
    clip_value: Scalar | None = None,
    normalize_advantage: bool = False,
    loss_function: Distance = "smooth_l1",
    reduction: Reduction = "mean",
) -> Loss:
    """Policy gradient with a critic and entropy bonus (Mnih et al., 2016). TorchRL: `A2CLoss`.

        loss_objective = −A log π(a|s),  and the other terms and options as in `ppo`

    Args:
        nets: `actor` and `value`.
        batch: `observation`, `action`, `advantage`, `value_target`, and optionally `action_mask`.
    """
    batch = clear_padding(batch)
    policy = policy_at(trainable(nets, "actor"), batch)
    log_prob = stored_log_prob(policy, batch)
    return with_entropy_and_critic(
        -advantage_of(batch, log_prob.shape, normalize_advantage) * log_prob,
        {},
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
