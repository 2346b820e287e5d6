"""A TorchRL SAC script, with and without the one line that runs its update in JAX."""

import time
from typing import Any, Literal, NamedTuple

import torch
import tyro
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import bridge

ROUND, BATCH, LEARNING_RATE, TAU = 200, 256, 1e-3, 0.005


class Result(NamedTuple):
    """The time from building the networks to the last update, and the policy's mean return."""

    seconds: float
    episode_return: float


def train(in_jax: bool, steps: int, width: int, seed: int) -> Result:
    start, env = time.perf_counter(), GymEnv("Pendulum-v1")
    torch.manual_seed(seed)
    env.set_seed(seed)
    layers = {"num_cells": [width, width], "activation_class": torch.nn.ReLU}
    net = torch.nn.Sequential(MLP(3, 2, **layers), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )
    critics = [ValueOperator(MLP(4, 1, **layers), ["observation", "action"]) for _ in range(2)]
    loss_module = SACLoss(actor, critics, loss_function="l2")
    buffer = ReplayBuffer(storage=LazyTensorStorage(steps))
    adam = torch.optim.Adam(loss_module.parameters(), LEARNING_RATE, fused=True)
    updater = SoftUpdate(loss_module, tau=TAU)

    def update(batch: Any) -> None:
        terms = loss_module(batch)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        adam.step()
        adam.zero_grad()
        updater.step()

    if in_jax:
        update = bridge.jit(update)

    size = min(ROUND, steps)
    sizes = {"frames_per_batch": size, "total_frames": steps}
    for data in Collector(env, actor, **sizes, auto_register_policy_transforms=False):
        buffer.extend(data)
        for batch in buffer.sample(size * BATCH).reshape(size, BATCH):
            update(batch)
    seconds = time.perf_counter() - start

    env.set_seed(seed + 1)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        returns = [env.rollout(200, actor)["next", "reward"].sum() for _ in range(5)]
    return Result(seconds, float(torch.stack(returns).mean()))


def main(
    updates: Literal["jax", "torch", "both"] = "both",
    steps: int = 8_000,
    width: int = 128,
    seed: int = 0,
) -> None:
    """Train on Pendulum, with one update for each step. The times include recording and compiling.

    Args:
        updates: Where the loss, the optimiser and the targets run.
        steps: Env transitions.
        width: That of the networks' two hidden layers.
        seed: Decides the weights and the episodes.
    """
    seconds = []
    for name in ("jax", "torch"):
        if updates in (name, "both"):
            result = train(name == "jax", steps, width, seed)
            seconds.append(result.seconds)
            print(
                f"TorchRL's SAC on Pendulum, updates in {name}: {result.seconds:.1f} s for "
                f"{steps:,} steps, return {result.episode_return:.0f}",
                flush=True,
            )
    if updates == "both":
        print(
            f"With `update = bridge.jit(update)` it is {seconds[1] / seconds[0]:.1f} times as fast"
        )


if __name__ == "__main__":
    tyro.cli(main)
