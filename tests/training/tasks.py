"""Small envs for the tests of training."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jrl
from jrl.specs import Box, Discrete


def bits(tree):
    def as_bytes(x):
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

    return [as_bytes(leaf) for leaf in jax.tree.leaves(tree)]


def checkpoints(directory):
    return sorted(int(p.name) for p in directory.glob("checkpoints/*") if p.name.isdecimal())


def stop_at(step):
    def callback(row):
        if row["step"] == step:
            raise KeyboardInterrupt

    return callback


@functools.cache
def menu(num_envs=8):
    """Five dishes, of which a random few are on offer. Dish i earns i, on offer or not."""

    def offer(key):
        mask = jax.random.bernoulli(key, 0.5, (5,)).at[0].set(True)
        return {"action_mask": mask, "hunger": jnp.ones(1)}

    def step(t, action, key):
        return t + 1, offer(key), action.astype(float), t == 3, False

    spec = {"action_mask": Box((5,), bool), "hunger": Box((1,))}
    return jrl.envs.from_functions(
        lambda key: (jnp.int32(0), offer(key)), step, spec, Discrete(5), num_envs
    )


class Menu(gymnasium.Env):
    """The same, with its mask in `info`. It raises at a dish that is not on offer."""

    observation_space = gymnasium.spaces.MultiBinary(5)
    action_space = gymnasium.spaces.Discrete(5)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.offer(0)

    def step(self, action):
        assert self.mask[action], "an illegal action"
        self.t += 1
        observation, info = self.offer(action == np.flatnonzero(self.mask)[-1])
        return observation, float(action), self.t == 4, False, info

    def offer(self, success):
        self.mask = np.append(1, self.np_random.random(4) < 0.5).astype(np.int8)
        return self.mask, {"action_mask": self.mask, "success": float(success)}

    def render(self):
        return np.full((2, 3, 3), self.t, np.uint8)


@functools.cache
def sensor(bad, at, discrete=True, num_envs=2):
    """Its one reading is `bad` after step `at`. It pays 1 a step, whatever the action."""

    def step(t, action, key):
        return t + 1, jnp.where(t + 1 == at, bad, 1.0)[None], 1.0, False, t == 99

    action_spec = Discrete(2) if discrete else Box((1,), low=-1, high=1)
    return jrl.envs.from_functions(
        lambda key: (jnp.int32(0), jnp.ones(1)), step, Box((1,)), action_spec, num_envs
    )
