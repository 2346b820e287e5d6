"""SAC on Pendulum or a MuJoCo task."""

import tyro

import jrl
from experiments.examples.common import DEFAULTS, Options


def main(
    task: str = "Pendulum-v1",
    steps: int = 20_000,
    learning_rate: float = 1e-3,
    hidden: tuple[int, ...] = (256, 256),
    run: Options = DEFAULTS,
) -> None:
    """Train SAC on a Gymnasium env.

    Args:
        task: A Gymnasium id. For MuJoCo's, such as HalfCheetah-v5, the paper has a million steps
            at a rate of 3e-4.
        steps: Env transitions.
        learning_rate: Adam's.
        hidden: The widths of the networks.
    """
    env = jrl.envs.from_gymnasium(task)
    agent = jrl.agents.SAC(learning_rate=learning_rate, hidden=hidden)
    run.evaluate(run.train(agent, env, steps), env)


if __name__ == "__main__":
    tyro.cli(main)
