"""How well the agents learn: each seed's evaluation return, as a Markdown table."""

import dataclasses
import re
import time

import numpy as np
import tyro

import jrl
from jrl.agents import A2C, DDPG, DQN, PPO, SAC, TD3, Agent


@dataclasses.dataclass(frozen=True)
class Task:
    agent: Agent
    env: str
    steps: int
    num_envs: int = 1
    seeds: int = 5

    @property
    def name(self) -> str:
        return f"{type(self.agent).__name__} | {self.env}"


TASKS = (
    Task(PPO(), "CartPole-v1", 100_000, num_envs=8, seeds=10),
    Task(PPO(), "Acrobot-v1", 500_000, num_envs=8),
    Task(A2C(), "CartPole-v1", 100_000, num_envs=8),
    Task(DQN(), "CartPole-v1", 100_000, num_envs=8),
    Task(SAC(), "Pendulum-v1", 20_000),
    Task(TD3(), "Pendulum-v1", 20_000),
    Task(DDPG(), "Pendulum-v1", 20_000),
)


def main(only: str = "", episodes: int = 100) -> None:
    """Train each agent with its defaults on seeds 0, 1, ..., and evaluate its final policy.

    Args:
        only: A regular expression that selects rows, such as "PPO.*CartPole".
        episodes: Evaluation episodes for each seed.
    """
    print("| agent | env | steps | mean return | each seed | seconds a seed |")
    print("|---|---|--:|--:|---|--:|")
    for task in (task for task in TASKS if re.search(only, task.name)):
        env = jrl.envs.from_gymnasium(task.env, task.num_envs)
        judge = jrl.envs.from_gymnasium(task.env, episodes)
        returns, seconds = [], []
        for seed in range(task.seeds):
            start = time.perf_counter()
            run = jrl.train(task.agent, env, steps=task.steps, seed=seed, progress=False)
            seconds.append(time.perf_counter() - start)
            returns.append(jrl.evaluate(run.policy, judge, episodes=episodes, seed=1000).mean())
        print(
            f"| {task.name} | {task.steps:,} | {np.mean(returns):.0f} ± {np.std(returns):.0f} "
            f"| {', '.join(f'{x:.0f}' for x in returns)} | {np.median(seconds):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
