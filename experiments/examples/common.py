"""The options and the ending that the experiment scripts share."""

import dataclasses
from pathlib import Path
from typing import Any

import jrl


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run.

    Attributes:
        seed: Decides the weights, the episodes and the batches.
        directory: Where settings, metrics, checkpoints and the policy go. A run there is resumed.
        tensorboard: Write the metrics for TensorBoard too.
        episodes: How many episodes to evaluate on.
    """

    seed: int = 0
    directory: Path | None = None
    tensorboard: bool = False
    episodes: int = 20

    def train(self, agent: jrl.agents.Agent, source: Any, steps: int, **more: Any) -> Any:
        """Train, and return the policy."""
        more |= {"seed": self.seed, "directory": self.directory, "tensorboard": self.tensorboard}
        return jrl.train(agent, source, steps=steps, **more).policy

    def evaluate(self, policy: Any, env: jrl.envs.Env) -> None:
        """Print the policy's mean return, and close the env."""
        with env:
            returns = jrl.evaluate(policy, env, episodes=self.episodes, seed=self.seed + 1)
        print(f"Return: {returns.mean():.1f} ± {returns.std():.1f} over {len(returns)} episodes")


DEFAULTS = Options()
