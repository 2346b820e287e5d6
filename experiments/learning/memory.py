"""Agents with and without memory, on tasks that hide part of the state, as a Markdown table."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnax
import numpy as np
import tyro

import jrl
from experiments.learning import records
from experiments.peers.remote import job_for, remote
from jrl.agents import DQN, PPO, SAC, Agent
from jrl.specs import Box

EPISODES = 100
PEER_ENV = "experiments.peers.hidden_velocity:CartPolePositions-v1"


@functools.cache
def showing(name: str, entries: tuple[int, ...], num_envs: int) -> jrl.envs.Env:
    """A gymnax env that shows only some entries of its observation."""
    env, params = gymnax.make(name)
    shown = np.array(entries)

    def reset(key: Any) -> Any:
        observation, state = env.reset_env(key, params)
        return state, observation[shown]

    def step(state: Any, action: Any, key: Any) -> Any:
        observation, state, reward, done, _ = env.step_env(key, state, action, params)
        timed_out = state.time >= params.max_steps_in_episode
        return state, observation[shown], reward, done & ~timed_out, timed_out

    action_spec = jrl.envs.from_gymnax(name).action_spec
    return jrl.envs.from_functions(reset, step, Box(shown.shape), action_spec, num_envs)


@functools.cache
def memory_chain(num_envs: int) -> jrl.envs.Env:
    env, params = gymnax.make("MemoryChain-bsuite")
    return jrl.envs.from_gymnax(env, num_envs, params=params.replace(memory_length=10))


ENVS: dict[str, Callable[[int], jrl.envs.Env]] = {
    "CartPole, velocities hidden": functools.partial(showing, "CartPole-v1", (0, 2)),
    "MemoryChain, length 10": memory_chain,
    "Pendulum, velocity hidden": functools.partial(showing, "Pendulum-v1", (0, 1)),
}


@dataclasses.dataclass(frozen=True)
class Task:
    """`forgetful` becomes the agent with memory by the settings in `memory`."""

    env: str
    forgetful: Agent
    memory: dict[str, Any]
    steps: int
    num_envs: int = 8
    has_peer: bool = False

    @property
    def name(self) -> str:
        return f"{type(self.forgetful).__name__} | {self.env}"

    def agent(self, contender: str) -> Agent:
        return self.forgetful.replace(**{} if contender == "none" else self.memory)


CARTPOLE, CHAIN, PENDULUM = ENVS
SHORT = {"memory": 32, "sequence_length": 8, "burn_in": 4}
SMALL_SAC = SAC(
    hidden=(64, 64), batch_size=16, learning_rate=2e-3, anneal=True, updates_per_step=0.5
)
TASKS = (
    Task(CARTPOLE, PPO(normalize_observations=True), {"memory": 32}, 250_000, has_peer=True),
    Task(CHAIN, PPO(), {"memory": 32}, 30_000),
    Task(CHAIN, DQN(hidden=(64,), batch_size=16), {"memory": 32}, 10_000),
    Task(PENDULUM, SMALL_SAC, SHORT, 32_000, num_envs=4),
)


def train_and_score(task: Task, contender: str, seed: int) -> float:
    """The final policy's mean return, without exploration."""
    agent, make = task.agent(contender), ENVS[task.env]
    if contender == "SB3":
        agent = agent.replace(cell="lstm")
        job = job_for(agent, PEER_ENV, task.steps, num_envs=task.num_envs, seed=seed)
        with remote("SB3", job, threads=1) as call:
            call("train")
            return call("score", EPISODES)
    run = jrl.train(agent, make(task.num_envs), steps=task.steps, seed=seed, progress=False)
    return float(jrl.evaluate(run.policy, make(EPISODES), episodes=EPISODES, seed=1000).mean())


def main(
    only: str = "", seeds: int = 3, peer: bool = False, output: Path = Path("runs/memory.jsonl")
) -> None:
    """Train on seeds 0, 1, ..., and score each final policy. Finished runs are not repeated.

    Args:
        only: A regular expression that selects rows, such as "DQN".
        seeds: How many to run.
        peer: Also train SB3-contrib's RecurrentPPO on CartPole. It needs `make peers`.
        output: The file that keeps each run's result.
    """

    def result(task: Task, contender: str, seed: int) -> float:
        name = records.name_of(task.name, contender, seed)
        record: dict[str, Any] = {"agent": repr(task.agent(contender)), "steps": task.steps}
        if not records.read(output).get(name, {}).items() >= record.items():
            records.write(output, name, record | {"return": train_and_score(task, contender, seed)})
        return records.read(output)[name]["return"]

    print("| agent | task | steps | with memory | without | RecurrentPPO |")
    print("|---|---|--:|---|---|---|")
    for task in (task for task in TASKS if re.search(only, task.name)):
        contenders = ["memory", "none", *["SB3"] * (peer and task.has_peer)]
        cells = [
            ", ".join(f"{result(task, contender, seed):.4g}" for seed in range(seeds))
            for contender in contenders
        ]
        print(f"| {task.name} | {task.steps:,} | {' | '.join([*cells, ''][:3])} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
