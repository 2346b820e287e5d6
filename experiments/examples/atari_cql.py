"""Discrete CQL on the Atari DQN Replay dataset."""

from pathlib import Path

import tyro

import jrl
from experiments.examples import atari
from experiments.examples.common import DEFAULTS, Options


def main(
    path: Path,
    game: str,
    /,
    checkpoints: tuple[int, ...] = (),
    steps: int = 500_000,
    min_q_weight: float = 1.0,
    max_episode_steps: int = 27_000,
    run: Options = DEFAULTS,
) -> None:
    """Train on logged frames, which stay on disk, and evaluate in the emulator.

    Args:
        path: The folder of a game, or of one of its runs.
        game: Its name, such as Breakout.
        checkpoints: The numbers of the files to read. By default, all.
        steps: Updates.
        min_q_weight: The weight of the conservative term.
        max_episode_steps: Where an evaluation episode is cut short.
    """
    env = atari.make(game, max_episode_steps)
    dataset = jrl.datasets.load(path, checkpoints=checkpoints or None, action_spec=env.action_spec)
    agent = jrl.agents.CQL(hidden=(), batch_size=32, learning_rate=5e-5, min_q_weight=min_q_weight)
    run.evaluate(run.train(agent, dataset, steps), env)


if __name__ == "__main__":
    tyro.cli(main)
