"""Bit flipping (Andrychowicz et al., 2017): DQN with and without relabelled goals."""

from typing import Any

import jax
import jax.numpy as jnp
import tyro

import jrl
from experiments.examples.common import Options
from jrl.specs import Box, Discrete

MANY_EPISODES = Options(episodes=1_000)


def make_env(bits: int, num_envs: int = 16) -> jrl.envs.Env:
    """An action flips one bit. A step costs 1 unless it makes the goal, within `bits` steps."""

    def reset(key: jax.Array) -> Any:
        start, goal = jax.random.bernoulli(key, shape=(2, bits)).astype(jnp.float32)
        return ({"achieved_goal": start, "desired_goal": goal},) * 2

    def step(state: Any, action: jax.Array, key: jax.Array) -> Any:
        flipped = abs(state["achieved_goal"] - jax.nn.one_hot(action, bits))
        state, reached = (
            state | {"achieved_goal": flipped},
            (flipped == state["desired_goal"]).all(),
        )
        return state, state, reached - 1.0, reached, False

    spec = dict.fromkeys(("achieved_goal", "desired_goal"), Box((bits,), low=0, high=1))
    env = jrl.envs.from_functions(reset, step, spec, Discrete(bits), num_envs)
    return jrl.envs.StepLimit(env, bits)


def main(
    bits: int = 15, steps: int = 200_000, relabel: bool = True, run: Options = MANY_EPISODES
) -> None:
    """Train, and print the share of episodes that reach their goal.

    Args:
        bits: The length of the string.
        steps: Env steps.
        relabel: Whether four samples in five get a goal from later in their episode.
    """
    env = make_env(bits)
    goals = jrl.replay.Goals(future=0.8, horizon=bits) if relabel else None
    agent = jrl.agents.DQN(hidden=(256,), n_step=1, gamma=0.9, goals=goals)
    policy = run.train(agent, env, steps)
    returns = jrl.evaluate(policy, env, episodes=run.episodes, seed=run.seed + 1)
    print(f"Success: {(returns > -bits).mean():.3f} over {len(returns)} episodes")


if __name__ == "__main__":
    tyro.cli(main)
