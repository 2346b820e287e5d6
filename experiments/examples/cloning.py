"""Behaviour cloning on trajectory windows, as an agent of one's own."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import tyro
from flax import nnx

import jrl
from experiments.examples.common import DEFAULTS, Options


class Cloning(jrl.agents.OfflineAgent):
    """Predicts a chunk of actions from the last few observations."""

    horizon: int = jrl.agents.static(8)

    def make_networks(self, observation_spec: Any, action_spec: Any, rngs: nnx.Rngs) -> Any:
        encoder = jrl.networks.Encoder(observation_spec, rngs=rngs)
        size = self.horizon * action_spec.shape[0]
        head = jrl.networks.MLP(encoder.out_features, size, hidden=self.hidden, rngs=rngs)
        return jrl.Networks(actor=nnx.Sequential(encoder, head))

    def observe(self, state: jrl.agents.AgentState, batch: Any) -> jrl.agents.AgentState:
        """Show the normaliser whole windows, without their masks of padding."""
        return super().observe(state, {"observation": batch["observation"]})

    def loss(self, state: jrl.agents.AgentState, batch: Any, key: jax.Array) -> Any:
        chunk, real = (
            batch["action"][:, -self.horizon :],
            batch["mask"]["action"][:, -self.horizon :],
        )
        predicted = state.nets.actor(batch["observation"]).reshape(chunk.shape)
        loss = jrl.losses.batch_mean(jnp.mean((predicted - chunk) ** 2, -1), {"mask": real})
        return loss, {"loss": loss}


def main(
    path: Path, /, history: int = 4, horizon: int = 8, steps: int = 10_000, run: Options = DEFAULTS
) -> None:
    """Train on nine tenths of the episodes, and print the error on the rest.

    Args:
        path: A dataset with continuous actions.
        history: How many observations the network sees.
        horizon: How many actions it predicts.
        steps: Updates.
    """
    dataset, key = jrl.datasets.load(path), jax.random.key(run.seed)
    training, held_out = dataset.split(key)
    seen, unseen = (part.windows(history, horizon).to_device() for part in (training, held_out))
    agent = Cloning(horizon=horizon, normalize_observations=True)
    state = jrl.train(
        agent,
        seen,
        steps=steps,
        seed=run.seed,
        directory=run.directory,
        action_spec=dataset.action_spec,
    ).state.agent
    for name, windows in (("training", seen), ("held-out", unseen)):
        error = agent.validate(state, windows.sample(key, 4096), key)
        print(f"Squared error on {name} windows: {error:.4f}")


if __name__ == "__main__":
    tyro.cli(main)
