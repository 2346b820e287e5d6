"""PPO on a TorchRL env."""

import tyro
from torchrl.envs import GymEnv, SerialEnv

import bridge
import jrl
from experiments.examples.common import DEFAULTS, Options


def main(
    task: str = "CartPole-v1",
    steps: int = 100_000,
    num_envs: int = 8,
    learning_rate: float = 1e-3,
    normalize: bool = False,
    run: Options = DEFAULTS,
) -> None:
    """Train PPO through the bridge.

    Args:
        task: A Gymnasium id.
        steps: Env transitions.
        num_envs: How many envs step together.
        learning_rate: Adam's, at the start. It falls to 0.
        normalize: Standardise observations and scale rewards, as MuJoCo tasks need.
    """
    env = bridge.from_torchrl(SerialEnv(num_envs, lambda: GymEnv(task)))
    if normalize:
        env = jrl.envs.NormalizeReward(jrl.envs.NormalizeObservation(env))
    run.evaluate(run.train(jrl.agents.PPO(learning_rate=learning_rate), env, steps), env)


if __name__ == "__main__":
    tyro.cli(main)
