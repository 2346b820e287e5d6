"""IQL on a Pendulum dataset, then in the env. Kill it at any time: the same command goes on."""

from pathlib import Path

import tyro

import jrl
from jrl.training import Evaluation


def main(path: Path, /, runs: Path = Path("runs/fine_tune"), steps: int = 20_000) -> None:
    """Learn from the data at `path`, fine-tune until the return is -170, and plot three seeds."""
    env = jrl.envs.from_gymnax("Pendulum-v1")
    data = jrl.datasets.load(path, action_spec=env.action_spec)
    agent = jrl.agents.IQL(hidden=(64, 64), expectile=0.9, normalize_observations=True)
    trial = jrl.envs.from_gymnax("Pendulum-v1", num_envs=50)
    for seed in range(3):
        offline = jrl.train(
            agent, data, steps=steps // 4, seed=seed, directory=runs / f"offline/{seed}"
        )
        jrl.train(
            agent,
            env,
            steps=steps,
            seed=seed,
            directory=runs / f"online/{seed}",
            start=offline,
            prior_data=data,
            evaluation=Evaluation(trial, every=steps // 20, episodes=50, stop_at=-170),
        )
    results = jrl.results.load(runs / "online")
    print(results.table())
    results.plot(path=runs / "returns.png", hold=True)


if __name__ == "__main__":
    tyro.cli(main)
