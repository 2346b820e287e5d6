"""What an agent learns."""

import dataclasses
from typing import Any, Self

import jax
import optax

from jrl._common.pytrees import pytree
from jrl.losses import Nets
from jrl.networks import Networks


@pytree
@dataclasses.dataclass(frozen=True)
class AgentState:
    """All that an agent has learned, as a pytree.

    Attributes:
        nets: The networks.
        targets: Their delayed copies, or None.
        optimizer: The optimiser's state for each role.
        updates: How many gradient steps have been taken. After 2³¹ - 1 it goes on from 2³⁰.
        bounds: `(low, high)` of an action that is one `Box`, or None.
        normalizer: With `normalize_observations`, the running moments of each leaf of an
            observation.
        extra: State that no gradient trains. See `Agent.make_extra`.
        progress: Inside `Agent.loss`, how far the run is, from 0 to 1. Elsewhere it is None.
        reward_unit: With `scale_small_rewards`, what rewards are divided by, and so the unit of the
            networks' values. It is 0 until a reward has been met.
    """

    nets: Nets
    targets: Nets
    optimizer: dict[str, optax.OptState]
    updates: jax.Array
    bounds: Any
    normalizer: Any = None
    extra: Any = None
    progress: Any = None
    reward_unit: Any = None
    # The leaves and the structure of the specs, if `make_networks` built the networks from them.
    _specs: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})

    @property
    def continuous(self) -> bool:
        """Whether the action is one `Box`."""
        return self.bounds is not None

    def replace(self, **parts: Any) -> Self:
        """Return a copy with other parts."""
        return dataclasses.replace(self, **parts)


def select_roles(nets: Nets, *roles: str) -> Nets:
    """Those of the roles that `nets` has. One module with a method for each role stays whole."""
    if not isinstance(nets, Networks):
        return nets
    return Networks(**{role: net for role, net in vars(nets).items() if role in roles})
