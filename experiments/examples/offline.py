"""An offline agent on a dataset, read directly or from a TorchRL replay buffer."""

from pathlib import Path
from typing import Any, Literal

import tyro

import jrl
from experiments.examples.common import DEFAULTS, Options


def main(
    path: Path,
    /,
    algorithm: Literal["IQL", "CQL", "TD3BC", "FQL", "BC", "FlowBC"] = "IQL",
    task: str | None = None,
    steps: int = 50_000,
    hidden: tuple[int, ...] = (256, 256),
    from_torchrl: bool = False,
    run: Options = DEFAULTS,
) -> None:
    """Train offline.

    Args:
        path: Anything that `jrl.datasets.load` opens.
        algorithm: The agent.
        task: A Gymnasium id to evaluate on. It also gives the action's bounds.
        steps: Updates.
        hidden: The widths of the networks.
        from_torchrl: Put the data in a TorchRL replay buffer, and train from that.
    """
    env = jrl.envs.from_gymnasium(task, num_envs=8) if task else None
    dataset = jrl.datasets.load(path, action_spec=env.action_spec if env else None)
    agent = getattr(jrl.agents, algorithm)(hidden=hidden)
    source = through_torchrl(dataset, agent.batch_size) if from_torchrl else dataset
    policy = run.train(agent, source, steps, action_spec=dataset.action_spec)
    if env:
        run.evaluate(policy, env)


def through_torchrl(dataset: jrl.datasets.Dataset, batch_size: int) -> Any:
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    import bridge

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(len(dataset)), batch_size=batch_size)
    buffer.extend(bridge.to_torch(dataset[:], batch_size=[len(dataset)]))
    return bridge.prefetch(buffer)


if __name__ == "__main__":
    tyro.cli(main)
