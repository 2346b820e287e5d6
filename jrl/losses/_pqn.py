"""The regression of parallelised Q-learning."""

from jax.lax import stop_gradient

from jrl._common.pytrees import jit
from jrl.batch import Batch
from jrl.losses._checks import checked
from jrl.losses._pieces import (
    Distance,
    Loss,
    Nets,
    Reduction,
    clear_padding,
    distance,
    read,
    summarize,
    valid_mean,
)
from jrl.losses._roles import at_action, q_values


@checked("q")
@jit(static_argnames=("loss_function", "reduction"))
def pqn(
    nets: Nets, batch: Batch, *, loss_function: Distance = "l2", reduction: Reduction = "mean"
) -> Loss:
    """Q-learning on given returns, with no target network (Gallici et al., 2025).

        loss = ½ d(Q(s, a) − value_target)

    Args:
        nets: `q`, observation -> `[..., n_actions]`.
        batch: Needs `value_target`, as `estimators.q_lambda` or `retrace` gives it.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jrl
        >>> nets = jrl.Networks(q=jax.tree_util.Partial(jnp.multiply, jnp.array([5.0, 1.0])))
        >>> batch = {"observation": jnp.ones((1, 2)), "action": jnp.array([0])}
        >>> float(pqn(nets, batch | {"value_target": jnp.ones(1)})[0])
        8.0
    """
    batch = clear_padding(batch)
    q = at_action(q_values(nets, batch), batch)
    loss = 0.5 * distance(q - stop_gradient(read(batch, "value_target", q.shape)), loss_function)
    diagnostics = {"pred_value": valid_mean(q, batch)}
    return summarize({"loss": loss}, diagnostics, batch, weighted=False, reduction=reduction)
