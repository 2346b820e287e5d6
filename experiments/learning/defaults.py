"""Every agent at its defaults on a small task, with rewards of both signs and of three sizes.

`python -m experiments.learning.defaults` makes the runs that have no result yet, and prints the
table. The task is a row of doors, each of which shows a cue. The right action has the cue's sign,
and the only reward comes after the last door, so the earlier ones are learned by bootstrapping.
"""

import argparse
import functools
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jrl
from experiments.learning import records
from jrl.specs import Box, Discrete

# What passing every door earns, and what failing earns.
REWARDS = [pair for size in (0.01, 100.0, 1.0) for pair in ((size, 0.0), (0.0, -size))]
LEARNED = 0.9
# The agent, its kind of action, what it learns from, and its steps.
ROWS = [
    ("PPO", "discrete", "env", 20_000),
    ("PPO", "continuous", "env", 20_000),
    ("A2C", "discrete", "env", 40_000),
    ("A2C", "continuous", "env", 40_000),
    ("PQN", "discrete", "env", 20_000),
    ("DQN", "discrete", "env", 4_000),
    ("Rainbow", "discrete", "env", 8_000),
    ("IPPO", "discrete", "team", 20_000),
    ("MAPPO", "discrete", "team", 20_000),
    ("QMIX", "discrete", "team", 4_000),
    ("QMIX", "discrete", "team", 16_000),  # Its values take longer to reach -100.
    ("BC", "discrete", "expert", 100),
    ("FlowBC", "continuous", "expert", 200),
    ("IQL", "discrete", "random", 1_200),
    ("IQL", "continuous", "random", 1_200),
    ("CQL", "discrete", "random", 1_200),
    ("TD3BC", "continuous", "random", 2_400),
    ("DDPG", "continuous", "env", 1_600),
    ("TD3", "continuous", "env", 1_800),
    ("SAC", "discrete", "env", 1_600),
    ("SAC", "continuous", "env", 1_600),
    ("CrossQ", "continuous", "env", 1_600),
    ("FQL", "continuous", "random", 1_200),
    ("TQC", "continuous", "env", 1_600),
    ("REDQ", "continuous", "env", 1_300),
    ("DroQ", "continuous", "env", 1_080),
    ("CQL", "continuous", "random", 600),
]


def doors(kind: str, team: bool, rewards: Any = (1.0, 0.0), num_envs: int = 8) -> jrl.envs.Env:
    """Each of a team's two agents has doors of its own, and half of the reward."""
    names = ["a", "b"] if team else ["a"]
    count = 4 if kind == "discrete" else 3  # DQN's returns span three steps.

    def each(values: Any) -> Any:
        return dict(zip(names, values, strict=True)) if team else values[0]

    def arrive(door: Any, right: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        cue = jax.random.rademacher(key, right.shape, float)
        place = jnp.tile(jax.nn.one_hot(door, count), (len(names), 1))
        return (door, right, cue), each(jnp.column_stack([cue, right, place]))

    def step(state: Any, action: Any, key: jax.Array) -> tuple[Any, ...]:
        door, right, cue = state
        right &= (jnp.hstack(jax.tree.leaves(action)) > 0) == (cue > 0)
        last = door == count - 1
        reward = last * jnp.where(right, *rewards) / len(names)
        return *arrive(door + 1, right, key), each(reward), last, False

    reset = functools.partial(arrive, jnp.int32(0), jnp.ones(len(names), bool))
    action = Discrete(2) if kind == "discrete" else Box((1,), low=-1, high=1)
    seen, taken = (each([spec] * len(names)) for spec in (Box((2 + count,)), action))
    return jrl.envs.from_functions(reset, step, seen, taken, num_envs, team=team)


@functools.cache
def dataset(kind: str, source: str, rewards: tuple[float, float]) -> Any:
    """4,800 steps, of random actions or of right ones."""

    def expert(observation: jax.Array, key: jax.Array) -> jax.Array:
        cue = observation[:, :1]
        return (cue[:, 0] > 0).astype(int) if kind == "discrete" else cue / 2

    env, policy = doors(kind, False), expert if source == "expert" else None
    batch = jrl.collectors.rollout(env, policy, jax.random.key(0), 600)
    after = batch["next"]
    after["reward"] = after["done"] * jnp.where(after["reward"] > 0, *rewards)
    return jrl.datasets.from_rollout(batch, action_spec=env.action_spec).to_device()


@jax.jit(static_argnums=(1, 2, 3))
def success(
    agent: Any, kind: str, team: bool, steps: int, rewards: Any, data: Any, key: Any
) -> Any:
    """Train, and give the share of the final policy's episodes that pass every door."""
    test = doors(kind, team, num_envs=256)
    if data is None:
        run = jrl.training.fit(agent, doors(kind, team, rewards), key, steps=steps, reports=1)
    else:
        run = jrl.training.fit(agent, data, key, steps=steps, action_spec=test.action_spec)
    after = jrl.collectors.rollout(test, run.policy, jax.random.key(0), 4)["next"]
    return after["reward"].sum() / after["done"].sum()


def run(agent: Any, row: tuple[str, str, str, int], rewards: Any, seed: int) -> float:
    _, kind, source, steps = row
    data = None if source in ("env", "team") else dataset(kind, source, rewards)
    return float(success(agent, kind, source == "team", steps, rewards, data, jax.random.key(seed)))


def summary(shares: list[list[float]]) -> str:
    """How many seeds learned under each pair of rewards."""
    counts = [f"{sum(share >= LEARNED for share in seeds)}/{len(seeds)}" for seeds in shares]
    return "".join(f"{count:>8}" for count in counts)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the rows to run")
    parser.add_argument("--seeds", type=int, default=10, help="for each pair of rewards")
    parser.add_argument("--output", type=Path, default=records.STORED / "defaults.jsonl")
    options = parser.parse_args(arguments)
    print(" " * 32 + "".join(f"{sum(pair):>8g}" for pair in REWARDS))
    for row in ROWS:
        name, agent = records.name_of(*row), getattr(jrl.agents, row[0])()
        stored = records.read(options.output).get(name, {})
        shares = stored.get("success", [[] for _ in REWARDS])
        for index in range(len(shares[0]), options.seeds if re.search(options.only, name) else 0):
            for case, rewards in enumerate(REWARDS):  # No two runs have the same seed.
                seed = index * len(REWARDS) + case
                shares[case].append(round(run(agent, row, rewards, seed), 3))
            records.write(options.output, name, {"rewards": REWARDS, "success": shares})
        print(f"{name:32}{summary(shares) if shares[0] else ' not run'}", flush=True)


if __name__ == "__main__":
    main()
