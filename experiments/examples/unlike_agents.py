"""PPO on agents that differ in what they see and do. Needs mpe2."""

import importlib

import tyro

import jrl
from experiments.examples.common import DEFAULTS, Options


def main(
    task: str = "simple_speaker_listener_v4", steps: int = 300_000, run: Options = DEFAULTS
) -> None:
    """Train one central policy: it sees every agent's observation and picks each one's action.

    Args:
        task: A cooperative module of mpe2. The team's reward is the sum of the agents'.
        steps: Env transitions.
    """
    make = importlib.import_module(f"mpe2.{task}").parallel_env
    env = jrl.envs.NormalizeReward(jrl.envs.from_pettingzoo(make, num_envs=8))
    run.evaluate(run.train(jrl.agents.PPO(), env, steps), env)


if __name__ == "__main__":
    tyro.cli(main)
