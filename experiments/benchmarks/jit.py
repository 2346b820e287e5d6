"""A script's own update function through `bridge.jit`, beside eager torch and `torch.compile`.

Each contender makes one call for each update, and leaves the new weights in torch's tensors.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Categorical

import bridge
from experiments.benchmarks import torch_peers
from experiments.benchmarks.harness import Contender, Report, main
from experiments.benchmarks.loss_problems import ON_POLICY, Problem, in_torchrl

LOSSES = ("sac", "td3", "dqn", "cql", "iql", "ppo")
# `bridge.jit` compiles within these calls, so they are timed together as the first.
_STARTING_CALLS = 4
Wrapper = Callable[[Any], Any]


def on_vectors(name: str) -> tuple[Any, TensorDict]:
    return in_torchrl(Problem(name, (256,), (128, 128)), torch_peers.device())


def on_frames(layout: torch.memory_format) -> tuple[Any, TensorDict]:
    """DQN with the Nature CNN, on a batch of 32."""
    now, after = (torch.rand(32, 4, 84, 84).contiguous(memory_format=layout) for _ in range(2))
    ends = dict.fromkeys(("done", "terminated"), torch.zeros(32, 1, dtype=torch.bool))
    successor = {"observation": after, "reward": torch.randn(32, 1), **ends}
    batch = TensorDict(
        observation=now, action=torch.randint(6, (32,)), next=successor, batch_size=32
    )
    sizes = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
    cnn = modules.ConvNet(4, **sizes, activation_class=nn.ReLU)
    net = nn.Sequential(cnn, nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6))
    net = net.to(torch_peers.device()).to(memory_format=layout)
    loss = objectives.DQNLoss(modules.QValueActor(net, spec=Categorical(6)))
    return loss, batch.to(torch_peers.device())


def script(
    name: str, make: Callable[[], Any], whole: Wrapper | None = None, forward: Wrapper | None = None
) -> Callable[[], Any]:
    """One call of an update, with a wrapper around all of it or around its forward pass."""
    loss, batch = make()
    on_gpu = torch_peers.device().type == "cuda"
    adam = torch.optim.Adam(loss.parameters(), 3e-4, fused=True, capturable=on_gpu)
    updater = None if name in ON_POLICY else objectives.SoftUpdate(loss, tau=0.005)
    loss(batch.copy())  # Fills lazy attributes, which would force a second compile.

    def total_of(batch: TensorDict) -> Any:
        terms = loss(batch).items()
        return sum(x for key, x in terms if key.startswith("loss") and key != "loss_actor_bc")

    total = forward(total_of) if forward else total_of

    def update(batch: TensorDict) -> torch.Tensor:
        (value := total(batch)).backward()
        adam.step()
        adam.zero_grad()
        if updater:
            updater.step()
        return value.detach()

    wrapped, repeats = whole(update) if whole else update, [_STARTING_CALLS]

    def call() -> Any:
        return [wrapped(batch.copy()) for _ in range(repeats.pop() if repeats else 1)]

    return call


def contenders(
    name: str, make: Callable[[], Any], compiler: str, variant: str = ""
) -> list[Contender]:
    compile_ = functools.partial(torch.compile, backend=compiler)
    entries = [
        *torch_peers.eager("bridge.jit", script(name, make, whole=bridge.jit), variant)[-1:],
        *torch_peers.eager("TorchRL eager", script(name, make), variant),
    ]
    # Compiled code is specific to a thread count, so only that of all cores is compiled.
    # On a GPU a CUDA graph takes the whole update, and a rehearsal generates no code.
    is_whole = torch_peers.device().type == "cpu" and compiler == "inductor"
    for part in ("forward", "whole") if is_whole else ("forward",):
        compiled = script(name, make, **{part: compile_})
        entries += torch_peers.eager("TorchRL compiled", compiled, f"{variant} {part}".strip())[-1:]
    return entries + torch_peers.cuda_graph("TorchRL CUDA graphs", compiled)


def compare(report: Report, name: str, compiler: str = "inductor") -> None:
    if report.wants(case := f"jit {name} 2x128"):
        entries = contenders(name, functools.partial(on_vectors, name), compiler)
        report.compare(case, entries, seconds=0.2)


def run(report: Report) -> None:
    warnings.simplefilter("ignore")
    torch_peers.use_full_precision()
    for name in LOSSES:
        torch.compiler.reset()
        compare(report, name)
    if report.wants(case := "jit dqn, 32 Atari frames"):
        torch.compiler.reset()
        layouts = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}
        makers = {label: functools.partial(on_frames, layout) for label, layout in layouts.items()}
        entries = [
            x for label, f in makers.items() for x in contenders("dqn", f, "inductor", label)
        ]
        report.compare(case, entries, seconds=0.3)


if __name__ == "__main__":
    main(run)
