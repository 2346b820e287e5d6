"""A real rollout, compared with the env's specs."""

import jax
import numpy as np

from jrl import specs
from jrl._common.counts import check_count
from jrl._common.masks import MASK
from jrl.envs._env import FLAG, Adapter, Env, reward_spec
from jrl.envs._legal import action_mask, check_masks_declared
from jrl.envs._transforms.base import layers


def check(env: Env, *, steps: int = 100, seed: int = 0) -> None:
    """Reset the env, step it at random, and compare all that it returns with its specs.

    The simulator's own output is checked before any cast, and so is the result of the transforms.
    An env with masks is given legal actions only.

    Raises:
        ValueError: Names the key, what was expected and what came. From a worker process it
            arrives inside a `RuntimeError`.

    Examples:
        >>> from jrl.envs import from_gymnasium
        >>> check(from_gymnasium("CartPole-v1", num_envs=2))
    """
    check_masks_declared(env)
    unchecked = [layer for layer in layers(env) if isinstance(layer, Adapter) and not layer.check]
    for adapter in unchecked:
        adapter.check = True
    try:
        _check_rollout(env, check_count(steps, "steps"), seed)
    finally:
        for adapter in unchecked:
            adapter.check = False


def _check_rollout(env: Env, steps: int, seed: int) -> None:
    batch_shape = (env.num_envs,)
    flags = dict.fromkeys(("terminated", "truncated", "done"), FLAG)
    next_spec = {"observation": env.observation_spec, "reward": reward_spec(), **flags}
    reset_key, action_key = jax.random.split(jax.random.key(seed))
    actions = jax.device_get(specs.sample(env.action_spec, action_key, (steps, env.num_envs)))
    state, observation = env.reset(reset_key)
    next_spec |= env.extras_spec
    specs.check(env.observation_spec, observation, batch_shape, name="observation")
    for t in range(steps):
        action = jax.tree.map(lambda x, t=t: x[t], actions)
        if (mask := action_mask(env, observation)) is not None:
            specs.check(env.extras_spec[MASK], mask, batch_shape, name=MASK)
            key = jax.random.fold_in(action_key, t)
            action = jax.device_get(specs.sample(env.action_spec, key, batch_shape, mask))
        state, next_, observation = env.step(state, action)
        next_, observation = jax.device_get((next_, observation))
        # NaN stands for an entry that the step's `info` lacks.
        next_ |= {key: np.nan_to_num(next_[key]) for key in env.info_keys if key in next_}
        specs.check(next_spec, next_, batch_shape, name="next")
        specs.check(env.observation_spec, observation, batch_shape, name="observation")
        done, ended = next_["done"], next_["terminated"] | next_["truncated"]
        if (done != ended).any():
            raise ValueError(f"'next.done' is {done}; expected terminated | truncated, {ended}")
        finals = specs.entries(env.observation_spec, next_["observation"], "next.observation")
        for (name, _, final), current in zip(finals, jax.tree.leaves(observation), strict=True):
            if not np.array_equal(final[~done], current[~done]):
                raise ValueError(
                    f"'{name}' is {final[~done]} within an episode; "
                    f"expected the observation to act on, {current[~done]}"
                )
