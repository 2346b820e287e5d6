"""A TorchRL SAC script with its updates in JAX, PPO on TorchRL's CartPole, and GAE in both."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from torchrl.envs import GymEnv, SerialEnv
from torchrl.objectives.value import functional

import bridge
import jrl
from experiments.benchmarks.harness import Contender, fastest, time_in_turn, with_torch_threads
from experiments.examples import torchrl_sac


def main(
    steps: int = 65_536,
    sac_steps: int = 5_000,
    seed: int = 0,
    episodes: int = 32,
    output: Path = Path("runs/demo.png"),
) -> None:
    """Time SAC both ways. Then train PPO, evaluate, save the learning curve, and compare GAE.

    Args:
        steps: PPO's env transitions.
        sac_steps: SAC's.
        seed: Decides the weights and the episodes.
        episodes: How many episodes to evaluate on.
        output: Where the learning curve goes.
    """
    torchrl_sac.main(steps=sac_steps, seed=seed)
    with bridge.from_torchrl(SerialEnv(8, lambda: GymEnv("CartPole-v1"))) as env:
        run = jrl.train(jrl.agents.PPO(), env, steps=steps, seed=seed)
        returns = jrl.evaluate(run.policy, env, episodes=episodes, seed=seed + 1)
        # Random actions: the trained policy never falls, so its advantages would all be 0.
        batch = jrl.collectors.rollout(env, None, jax.random.key(seed), 512)
    print(
        f"Evaluation return: {returns.mean():.1f} ± {returns.std():.1f} ({len(returns)} episodes)"
    )
    jrl.results.load({"PPO on TorchRL's CartPole-v1": run}).plot(path=output)
    print(f"Learning curve: {output}")
    compare_gae(run.state.agent.nets.value, batch)


def compare_gae(value: Any, batch: dict[str, Any]) -> None:
    """Each library gets the batch in its own layout: `[T, N]` and `[N, T, 1]`."""
    after = batch["next"]
    v, next_v = value(batch["observation"]), value(after["observation"])
    arrays = jax.device_put([after["reward"], v, next_v, after["done"], after["terminated"]])
    ours = functools.partial(jrl.estimators.gae, *arrays, gamma=0.99, lmbda=0.95, time_axis=0)
    reward, v, next_v, done, terminated = bridge.to_torch([x.T[..., None] for x in arrays])
    loop, vectorised = (
        functools.partial(form, 0.99, 0.95, v, next_v, reward, done, terminated)
        for form in (
            functional.generalized_advantage_estimate,
            functional.vec_generalized_advantage_estimate,
        )
    )
    contenders = [
        Contender("jrl", ours),
        *with_torch_threads("TorchRL", loop, "loop"),
        *with_torch_threads("TorchRL", vectorised, "vectorised"),
    ]
    mine, theirs = fastest(time_in_turn(contenders)).values()
    advantage = np.asarray(ours()[0])
    difference = np.abs(advantage - loop()[0][..., 0].T.cpu().numpy()).max()
    print(
        f"GAE on a {list(advantage.shape)} batch: largest difference from TorchRL "
        f"{difference:.1e}, among advantages of up to {np.abs(advantage).max():.1f}\n"
        f"jrl {mine.median * 1e6:.0f} µs, TorchRL at its best ({theirs.variant}) "
        f"{theirs.median * 1e6:.0f} µs: {theirs.median / mine.median:.0f} times faster"
    )


if __name__ == "__main__":
    tyro.cli(main)
