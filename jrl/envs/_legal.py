"""The legal actions of the observation that an env last returned."""

from typing import Any

from jrl._common.masks import MASK, locate, mask_in
from jrl.envs._env import Adapter, Env
from jrl.envs._host import HostEnv
from jrl.envs._transforms.base import layers


def action_mask(env: Env, observation: Any) -> Any:
    """Return the mask of legal actions for the observation that the env last gave to act on.

    Where an episode has just ended, that is the new episode's mask; `next["action_mask"]` holds
    that of the final observation. For a JAX env this works under `jit`.

    Returns:
        Flags `[num_envs, *shape, max n]` for each discrete part of the action, and None for each
        Box, nested as the action is. Every row has a legal action. None if the env has no masks.

    Examples:
        >>> import jax
        >>> from jrl.envs import from_gymnasium
        >>> env = from_gymnasium("Taxi-v4", num_envs=2)
        >>> state, observation = env.reset(jax.random.key(0))
        >>> action_mask(env, observation).shape
        (2, 6)
    """
    if MASK not in env.extras_spec:
        return None
    *_, innermost = layers(env)
    if isinstance(innermost, HostEnv):
        return innermost._mask
    mask = mask_in(observation, env.action_spec, env.observation_spec)
    if mask is None:
        raise ValueError(f"the env's extras_spec has '{MASK}', so its observation must have it too")
    return mask


def check_masks_declared(env: Env) -> None:
    """Raise if an env of the user's own has masks in its observation that jrl would not follow."""
    *_, innermost = layers(env)
    if isinstance(innermost, Adapter) or MASK in env.extras_spec:
        return
    if locate(env.observation_spec, env.action_spec) is not None:
        raise ValueError(
            f"the observation has an '{MASK}', so the env must give 'next.{MASK}' too, and its "
            "spec in `extras_spec`. See jrl.envs.adapters.mask_in and mask_spec."
        )
