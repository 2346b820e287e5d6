"""Seeds and learning rates, trained together as one compiled program."""

from pathlib import Path

import jax
import jax.numpy as jnp
import tyro

import jrl


def main(
    task: str = "CartPole-v1",
    steps: int = 100_000,
    seeds: int = 4,
    learning_rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3),
    output: Path = Path("runs/sweep.png"),
) -> None:
    """Sweep PPO under `vmap`.

    Args:
        task: A gymnax id.
        steps: Env transitions in each run.
        seeds: Runs for each rate.
        learning_rates: Adam's, at the start.
        output: Where the learning curves go.
    """
    env = jrl.envs.from_gymnax(task, num_envs=8)

    def metrics(rate: jax.Array, seed: jax.Array) -> dict[str, jax.Array]:
        agent = jrl.agents.PPO(learning_rate=rate)
        return jrl.training.fit(agent, env, jax.random.key(seed), steps=steps).metrics

    sweep = jax.jit(jax.vmap(jax.vmap(metrics, (None, 0)), (0, None)))
    swept = sweep(jnp.array(learning_rates), jnp.arange(seeds))
    results = jrl.results.load(swept, axes={"learning_rate": learning_rates})
    print(results.table())
    results.plot(path=output)
    print(f"Learning curves: {output}")


if __name__ == "__main__":
    tyro.cli(main)
