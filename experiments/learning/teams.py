"""Teams of agents on three tasks, as a Markdown table. Finished runs are not repeated."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from mpe2 import simple_spread_v4

import jrl
from experiments.learning import records
from jrl.agents import IPPO, MAPPO, QMIX, Agent
from jrl.envs import Env
from jrl.specs import Box, Discrete

EPISODES = 100
KEPT = records.STORED / "teams.jsonl"
SETTINGS: dict[str, Any] = {"gamma": 0.9, "entropy_coeff": 0.01}
TALKING = MAPPO(gamma=0.9, entropy_coeff=0.003, learning_rate=3e-3, normalize_observations=True)
# The paper explores at random throughout, so that the mixer alone decides what is learned.
EXPLORING = QMIX(hidden=(64,), epsilon=1.0, batch_size=32, updates_per_step=0.25)


@functools.cache
def two_step_game(num_envs: int) -> Env:
    """Rashid et al. (2018): one agent picks a sure 7, or a game where agreeing on 1 pays 8."""
    payoffs = jnp.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]], jnp.float32)

    def observe(stage: Any) -> dict[str, jax.Array]:
        return dict.fromkeys(("first", "second", "state"), jax.nn.one_hot(stage, 3))

    def reset(key: jax.Array) -> Any:
        return jnp.int32(0), observe(0)

    def step(stage: jax.Array, action: Any, key: jax.Array) -> Any:
        reward, after = payoffs[stage, action["first"], action["second"]], 1 + action["first"]
        return after, observe(after), reward, stage > 0, False

    seen = dict.fromkeys(("first", "second", "state"), Box((3,)))
    acts = dict.fromkeys(("first", "second"), Discrete(2))
    return jrl.envs.from_functions(reset, step, seen, acts, num_envs)


def spread(num_envs: int) -> Env:
    return jrl.envs.from_pettingzoo(simple_spread_v4.parallel_env, num_envs)


@functools.cache
def speaker_and_listener(num_envs: int, muted: bool = False) -> Env:
    """JaxMARL's. A muted speaker always says the same word, whichever it chose."""
    from jaxmarl.environments import SimpleSpeakerListenerMPE

    class Muted(SimpleSpeakerListenerMPE):
        def step_env(self, key: jax.Array, state: Any, actions: Any) -> Any:
            return super().step_env(key, state, actions | {"speaker_0": jnp.int32(0)})

    return jrl.envs.from_jaxmarl(Muted() if muted else SimpleSpeakerListenerMPE(), num_envs)


@dataclasses.dataclass(frozen=True)
class Row:
    task: str
    learner: str
    agent: Agent
    make: Callable[[int], Env]
    num_envs: int
    steps: int


MUTED = functools.partial(speaker_and_listener, muted=True)
ROWS = (
    Row("two-step game", "QMIX", EXPLORING, two_step_game, 4, 10_000),
    Row("two-step game", "VDN", EXPLORING.replace(mixer="vdn"), two_step_game, 4, 10_000),
    Row("speaker and listener", "MAPPO", TALKING, speaker_and_listener, 16, 300_000),
    Row("speaker and listener", "MAPPO, muted", TALKING, MUTED, 16, 300_000),
    Row("simple_spread", "MAPPO", MAPPO(**SETTINGS), spread, 8, 40_960),
    Row("simple_spread", "IPPO", IPPO(**SETTINGS), spread, 8, 40_960),
    Row("simple_spread", "TorchRL's MAPPO", MAPPO(**SETTINGS), spread, 8, 40_960),
)


def torchrl_policy(row: Row, seed: int) -> jrl.collectors.Policy:
    """Train TorchRL's MAPPO, and wrap its actor so that jrl scores it on the same episodes."""
    import torch

    from experiments.peers.torchrl_mappo import TorchRLMAPPO

    torch.set_num_threads(1)
    agent: Any = row.agent
    peer = TorchRLMAPPO(agent, simple_spread_v4.parallel_env, row.num_envs, seed)
    peer.train(max(1, row.steps // (agent.rollout_steps * row.num_envs)))
    peer.close()

    def policy(observation: dict[str, jax.Array], key: jax.Array) -> dict[str, jax.Array]:
        seen = jnp.stack(list(observation.values()), -2)
        shape = jax.ShapeDtypeStruct(seen.shape[:-1], jnp.int32)
        chosen = jax.pure_callback(lambda x: peer.act(np.array(x)).astype("i"), shape, seen)
        return {name: chosen[:, i] for i, name in enumerate(observation)}

    return policy


def train_and_score(row: Row, seed: int, episodes: int) -> float:
    """The final policy's mean return, summed over the agents, without exploration."""
    if row.learner.startswith("TorchRL"):
        policy = torchrl_policy(row, seed)
    else:
        env = row.make(row.num_envs)
        policy = jrl.train(row.agent, env, steps=row.steps, seed=seed, progress=False).policy
    return float(jrl.evaluate(policy, row.make(10), episodes=episodes, seed=1000).mean())


def main(
    only: str = "",
    seeds: int = 3,
    steps: int | None = None,
    episodes: int = EPISODES,
    output: Path = KEPT,
) -> None:
    """Train on seeds 0, 1, ..., and score each final policy.

    Args:
        only: A regular expression that selects rows, such as "two-step".
        seeds: How many to run.
        steps: A budget in place of each row's own.
        episodes: How many to score a policy on.
        output: The file that keeps each run's result.
    """

    def result(row: Row, seed: int) -> float:
        name = records.name_of(row.task, row.learner, seed)
        record: dict[str, Any] = {"agent": repr(row.agent), "steps": row.steps, "of": episodes}
        if not records.read(output).get(name, {}).items() >= record.items():
            records.write(output, name, record | {"return": train_and_score(row, seed, episodes)})
        return records.read(output)[name]["return"]

    print("| task | learner | steps | returns |\n|---|---|--:|---|")
    for row in (row for row in ROWS if re.search(only, f"{row.task} {row.learner}")):
        row = dataclasses.replace(row, steps=steps or row.steps)
        returns = ", ".join(f"{result(row, seed):.4g}" for seed in range(seeds))
        print(f"| {row.task} | {row.learner} | {row.steps:,} | {returns} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
