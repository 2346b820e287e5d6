"""The plain policy gradient."""

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar
from jrl.losses._checks import checked
from jrl.losses._on_policy import advantage_of, value_term
from jrl.losses._pieces import Distance, Loss, Nets, Reduction, clear_padding, summarize
from jrl.losses._roles import policy_at, stored_log_prob, trainable


@checked("actor")
@jit(static_argnames=("loss_function", "reduction"))
def reinforce(
    nets: Nets,
    batch: Batch,
    *,
    clip_value: Scalar | None = None,
    loss_function: Distance = "smooth_l1",
    reduction: Reduction = "mean",
) -> Loss:
    """The policy gradient with a learned baseline (Williams, 1992). TorchRL: `ReinforceLoss`.

        loss_actor = −A log π(a|s)
        loss_value = d(V(s) − value_target)

    Args:
        nets: `actor` and `value`.
        batch: `observation`, `action`, `advantage`, `value_target`, and optionally `action_mask`.
        clip_value: How far V may move from the batch's `state_value`.
    """
    batch = clear_padding(batch)
    log_prob = stored_log_prob(policy_at(trainable(nets, "actor"), batch), batch)
    loss_actor = -advantage_of(batch, log_prob.shape, normalize=False) * log_prob
    loss_value, fit = value_term(nets, batch, log_prob.shape, clip_value, loss_function)
    return summarize(
        {"loss_actor": loss_actor, "loss_value": loss_value},
        fit,
        batch,
        weighted=False,
        reduction=reduction,
    )
