"""PPO on Pong from pixels, small enough for a CPU. Needs the `envpool` extra."""

from typing import Any

import jax
import jax.numpy as jnp
import tyro
from flax import nnx

import jrl
from experiments.examples.common import DEFAULTS, Options
from jrl.networks import CategoricalActor, Conv, SharedEncoder, Value

SIDE, FEATURES = 42, 256


class SmallCNN(nnx.Module):
    """A sixth of the Nature CNN's arithmetic, on frames of half the side."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = Conv(4, 16, (4, 4), 2, padding="VALID", rngs=rngs)
        self.second = Conv(16, 32, (4, 4), 2, padding="VALID", rngs=rngs)
        self.dense = nnx.Linear(9 * 9 * 32, FEATURES, rngs=rngs)

    def __call__(self, frames: jax.Array) -> jax.Array:
        x = jax.nn.standardize(frames.astype(jnp.float32), axis=(-3, -2, -1))
        x = jax.nn.relu(self.second(jax.nn.relu(self.first(jnp.moveaxis(x, -3, -1)))))
        return jax.nn.relu(self.dense(x.reshape(*frames.shape[:-3], -1)))


def networks(observation_spec: Any, action_spec: Any, key: jax.Array) -> SharedEncoder:
    rngs = nnx.Rngs(key)
    actor = CategoricalActor(FEATURES, action_spec.n, hidden=(), output_scale=0.01, rngs=rngs)
    return SharedEncoder(SmallCNN(rngs), actor=actor, value=Value(FEATURES, hidden=(), rngs=rngs))


def main(steps: int = 2_000_000, stop_at: float = 15.0, run: Options = DEFAULTS) -> None:
    """Train, and evaluate on new games.

    Args:
        steps: Env transitions, of four frames each.
        stop_at: End early, at a report whose games reach this mean return.
    """

    def stop(row: dict[str, float], _: Any) -> Any:
        return jrl.training.STOP if row["episode_return"] >= stop_at else None

    env = jrl.envs.from_envpool("Pong-v5", num_envs=16, img_height=SIDE, img_width=SIDE)
    agent = jrl.agents.PPO(
        networks=networks, learning_rate=6e-4, epochs=3, minibatches=8, entropy_coeff=0.01
    )
    run.evaluate(run.train(agent, env, steps, on_report=stop), env)


if __name__ == "__main__":
    tyro.cli(main)
