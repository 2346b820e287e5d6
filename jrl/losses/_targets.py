"""Moving target networks towards the online ones."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jrl._common.pytrees import jit
from jrl.batch import Scalar, key_name
from jrl.losses._checks import checked
from jrl.losses._pieces import Nets


@checked()
@jit()
def soft_update(nets: Nets, targets: Nets, *, tau: Scalar = 0.005) -> Nets:
    """target += tau · (online − target), for the roles that `targets` has. TorchRL: `SoftUpdate`.

    Leaves that are not floats, such as counters, are copied. Targets of 16 bits come back in
    float32, since so small a step would be rounded away. A compiled loop must start with them in
    float32 too, as `soft_update(nets, targets, tau=1.0)` gives them.

    Examples:
        >>> targets = soft_update({"q": 1.0, "actor": 1.0}, {"q": 0.0}, tau=0.25)
        >>> jax.tree.map(float, targets)
        {'q': 0.25}
    """

    def move(online: jax.Array, target: jax.Array) -> jax.Array:
        if not jnp.issubdtype(target.dtype, jnp.inexact):
            return online
        dtype = jnp.promote_types(target.dtype, jnp.float32)
        moved = optax.incremental_update(online.astype(dtype), target.astype(dtype), tau)
        return moved.astype(dtype)

    return jax.tree.map(move, _counterparts(nets, targets), targets)


@checked()
@jit()
def periodic_update(
    nets: Nets, targets: Nets, step: ArrayLike, *, period: ArrayLike = 1000
) -> Nets:
    """Copy the online networks when `step` is a multiple of `period`. TorchRL: `HardUpdate`.

    `step` counts the updates made so far, this one included.
    """

    def copy(online: jax.Array, target: jax.Array) -> jax.Array:
        return online if online.dtype == target.dtype else online.astype(target.dtype)

    copies = jax.tree.map(copy, _counterparts(nets, targets), targets)
    return optax.periodic_update(copies, targets, step, period)


def _counterparts(nets: Nets, targets: Nets) -> Nets:
    """The leaves of `nets` that `targets` has too, in the structure of `targets`."""
    online = {key_name(path): leaf for path, leaf in jax.tree.leaves_with_path(nets)}

    def find(path: jax.tree_util.KeyPath, target: jax.Array) -> jax.Array:
        name = key_name(path)
        if name not in online or online[name].shape != target.shape:
            found = f"shape {online[name].shape}" if name in online else "nothing"
            raise ValueError(f"'targets.{name}' has shape {target.shape}; 'nets' has {found} there")
        return online[name]

    return jax.tree.map_with_path(find, targets)
