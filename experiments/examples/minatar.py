"""DQN with a CNN on a MinAtar game, beside rejax. Needs the `gymnax` extra."""

import tyro

import jrl
from experiments.examples.common import DEFAULTS, Options
from experiments.peers.remote import job_for, remote

NUM_ENVS = 16


def main(
    game: str = "Breakout", steps: int = 300_000, rejax: bool = False, run: Options = DEFAULTS
) -> None:
    """Train, and print the final policy's mean return.

    Args:
        game: Asterix, Breakout, Freeway or SpaceInvaders.
        steps: Env transitions.
        rejax: Train rejax's DQN instead, with the same CNN and settings. Needs `make peers`.
    """
    name = f"{game}-MinAtar"
    agent = jrl.agents.DQN(
        hidden=(),  # The CNN ends in a dense layer.
        learning_rate=1e-3,
        anneal=False,
        n_step=1,
        buffer_size=100_000,
        warmup_steps=5_000,
        rollout_steps=1,
        updates_per_step=1 / NUM_ENVS,
    )
    if not rejax:
        env = jrl.envs.from_gymnax(name, NUM_ENVS)
        run.evaluate(run.train(agent, env, steps), env)
        return
    job = job_for(agent, name, steps, num_envs=NUM_ENVS, gymnax=True, seed=run.seed)
    with remote("rejax", job, threads=1) as call:
        call("train")
        print(f"Return: {call('score', run.episodes):.1f} over {run.episodes} episodes")


if __name__ == "__main__":
    tyro.cli(main)
