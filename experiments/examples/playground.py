"""PPO on a task of MuJoCo Playground, beside Brax's PPO with the same settings.

Brax needs an older JAX, and so an environment of its own:

    python -m venv .venv-brax
    .venv-brax/bin/pip install -r experiments/peers/requirements-brax.txt
"""

import dataclasses
import json
import subprocess
from pathlib import Path
from typing import Any

import tyro

import jrl

# Brax has no linear decay of the learning rate, so neither side anneals.
AGENT = jrl.agents.PPO(rollout_steps=64, anneal=False, normalize_observations=True)
TASK, NUM_ENVS = "CartpoleBalance", 64
_ROOT = Path(__file__).parents[2]


def brax_command(**job: Any) -> list[str]:
    """The command line that runs Brax's PPO with the settings of `AGENT`."""
    python = _ROOT / ".venv-brax/bin/python"
    if not python.exists():
        raise FileNotFoundError(
            f"{python} is missing. See the top of experiments/examples/playground.py."
        )
    script = _ROOT / "experiments/peers/brax_ppo.py"
    return [str(python), str(script), json.dumps(dataclasses.asdict(AGENT) | job)]


def main(
    task: str = TASK,
    steps: int = 409_600,
    num_envs: int = NUM_ENVS,
    seeds: int = 3,
    episodes: int = 32,
    brax: bool = False,
) -> None:
    """Train on seeds 0, 1, ..., and print each final policy's mean return without exploration.

    Args:
        task: Playground's name for it.
        steps: The budget of each run.
        num_envs: How many copies step together.
        seeds: How many to run.
        episodes: How many to score a policy on.
        brax: Run Brax instead of jrl.
    """
    if brax:
        job = {"task": task, "steps": steps, "num_envs": num_envs, "episodes": episodes}
        for seed in range(seeds):
            score = float(subprocess.check_output(brax_command(**job, seed=seed)))
            print(f"Brax, seed {seed}: {score:.1f}", flush=True)
        return
    env, judge = (jrl.envs.from_playground(task, count) for count in (num_envs, episodes))
    for seed in range(seeds):
        policy = jrl.train(AGENT, env, steps=steps, seed=seed, progress=False).policy
        returns = jrl.evaluate(policy, judge, episodes=episodes, seed=1000)
        print(f"jrl, seed {seed}: {returns.mean():.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
