"""The settings of a TorchRL env, by which a run's directory tells it from another."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from torchrl import envs
from torchrl.envs.batched_envs import BatchedEnvBase

from bridge.envs._transforms import NORMALIZERS, SCALERS, own_transforms
from jrl.envs import adapters


def settings_of(env: Any) -> Callable[[], list[dict[str, Any]]]:
    """Those of the transforms, and of each env beneath them."""
    stack: list[Any] = []
    while isinstance(env, envs.TransformedEnv):
        stack, env = own_transforms(env) + stack, env.base_env
    if isinstance(env, BatchedEnvBase):
        pairs = zip(env.create_env_fn, env.create_env_kwargs, strict=True)
        makers = {(id(f), repr(options)): functools.partial(f, **options) for f, options in pairs}
        inner = adapters.settings_later(makers.values(), lambda twin: settings_of(twin)())
    elif isinstance(vars(env).get("_env"), gymnasium.vector.VectorEnv):
        inner = adapters.settings_of_vector(env._env)
    else:
        inner = list
    own = adapters.settings_in(*stack, *[env] * (not isinstance(env, BatchedEnvBase)))
    for place, t in enumerate(stack):
        # A normaliser's statistics are no settings: a resumed run has its own.
        if isinstance(t, SCALERS) and not isinstance(t, NORMALIZERS):
            buffers = t.named_buffers(recurse=False)
            own |= {f"{type(t).__name__} {place}.{key}": x.tolist() for key, x in buffers}
    return lambda: [own, *inner()]
