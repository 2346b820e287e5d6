"""Networks for cloning: histories of observations, chunks of actions, and actions from noise."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jrl._common.counts import check_count
from jrl.distributions import Categorical
from jrl.networks._mlp import Features, Head, MLPOptions
from jrl.specs import Box, Discrete


class EachStep(nnx.Module):
    """Encodes each of `history` observations, `[..., history, ...]`, and joins their features.

    Examples:
        >>> from jrl.networks import Encoder
        >>> encoder = EachStep(Encoder(Box((3,)), rngs=nnx.Rngs(0)), 2)
        >>> encoder(jnp.ones((5, 2, 3))).shape
        (5, 6)
    """

    def __init__(self, encoder: Features, history: int) -> None:
        self.encoder, self.history = encoder, check_count(history, "history")
        self.out_features = history * encoder.out_features

    def __call__(self, observations: Any) -> jax.Array:
        features = self.encoder(observations)
        if features.shape[-2:-1] != (self.history,):
            raise ValueError(
                f"the observations have the leading axes {features.shape[:-1]}; "
                f"expected [..., {self.history}]"
            )
        return features.reshape(*features.shape[:-2], self.out_features)


class ChunkActor(Head):
    """observation -> the next `horizon` actions, `[..., horizon, ...]`, without bounds.

    For a `Discrete` action they are a `Categorical`. Without a `horizon` there is no such axis.

    Examples:
        >>> actor = ChunkActor(3, Box((2,)), horizon=8, hidden=(4,), rngs=nnx.Rngs(0))
        >>> actor(jnp.ones((5, 3))).shape
        (5, 8, 2)
    """

    def __init__(
        self,
        inputs: int | Features,
        action_spec: Box | Discrete,
        *,
        horizon: int | None = None,
        **options: Unpack[MLPOptions],
    ) -> None:
        self.discrete = isinstance(action_spec, Discrete) and not action_spec.shape
        if isinstance(action_spec, Discrete) and self.discrete:
            size = int(action_spec.n)
        elif isinstance(action_spec, Box) and len(action_spec.shape) == 1:
            size = action_spec.shape[0]
        else:
            raise ValueError(f"a chunk needs one Discrete action or a vector; got {action_spec}")
        self.shape = (size,) if horizon is None else (check_count(horizon, "horizon"), size)
        super().__init__(inputs, (horizon or 1) * size, **options)

    def __call__(self, observation: Any) -> Any:
        outputs = self._outputs(observation)
        outputs = outputs.reshape(*outputs.shape[:-1], *self.shape)
        return Categorical(outputs) if self.discrete else outputs


class VectorField(Head):
    """(observation, action, time) -> a vector of the action's size: a `flow` or a `denoiser`.

    The MLP's inputs are the three in that order, with the time divided by `time_scale`. For a
    denoiser, make that the number of steps.
    """

    def __init__(
        self,
        inputs: int | Features,
        action_size: int,
        *,
        time_scale: float = 1.0,
        **options: Unpack[MLPOptions],
    ) -> None:
        super().__init__(inputs, action_size, action_size + 1, **options)
        self.time_scale = float(time_scale)

    def __call__(self, observation: Any, action: jax.Array, time: jax.Array) -> jax.Array:
        if action.shape != (expected := (*action.shape[:-1], self.mlp.out_features)):
            raise ValueError(f"'action' has shape {action.shape}; expected {expected}")
        parts = self._encode(observation), action, time[..., None] / self.time_scale
        return self.mlp(jnp.concatenate(parts, -1))


class OneStepActor(Head):
    """(observation, noise) -> an action without bounds: the `actor` of `jrl.losses.fql`."""

    def __init__(
        self, inputs: int | Features, action_size: int, **options: Unpack[MLPOptions]
    ) -> None:
        super().__init__(inputs, action_size, action_size, **options)

    def __call__(self, observation: Any, noise: jax.Array) -> jax.Array:
        return self.mlp(jnp.concatenate([self._encode(observation), noise], -1))
