"""DQN on CartPole or an Atari game."""

import tyro

import jrl
from experiments.examples import atari
from experiments.examples.common import DEFAULTS, Options


def main(
    game: str | None = None,
    steps: int = 100_000,
    dueling: bool = False,
    prioritized: bool = False,
    distributional: bool = False,
    max_episode_steps: int = 27_000,
    run: Options = DEFAULTS,
) -> None:
    """Train double DQN with three-step returns.

    Args:
        game: An Atari game, such as Pong, which needs millions of steps. By default, CartPole.
        steps: Env transitions.
        dueling: Split Q into a value and advantages.
        prioritized: Replay transitions by their TD error.
        distributional: Learn each return's distribution.
        max_episode_steps: Where an Atari episode is cut short.
    """
    sampler = jrl.replay.Prioritized() if prioritized else None
    support = (-10.0, 10.0, 51) if game else (0.0, 100.0, 51)
    agent = jrl.agents.DQN(
        dueling=dueling, sampler=sampler, support=support if distributional else None
    )
    if game is None:
        env = jrl.envs.from_gymnasium("CartPole-v1", num_envs=8)
    else:
        env = atari.make(game, max_episode_steps, num_envs=4)
        agent = agent.replace(
            hidden=(),  # The CNN ends in a dense layer.
            frames=jrl.replay.FrameStack(4),
            learning_rate=1e-4,
            batch_size=32,
            rollout_steps=1,
            warmup_steps=20_000,
            target_period=2_000,
            epsilon=0.01,
            exploration_fraction=0.1,
            loss_function="smooth_l1",
        )
    run.evaluate(run.train(agent, env, steps), env)


if __name__ == "__main__":
    tyro.cli(main)
