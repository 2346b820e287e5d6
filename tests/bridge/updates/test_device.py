"""A whole update on JAX's default device, which the GPU check runs on the card."""

import pytest
import torch
from torchrl.objectives import SoftUpdate

from experiments.benchmarks import torch_peers
from experiments.benchmarks.loss_problems import Problem, in_torchrl
from tests.bridge.updates.test_torchrl import shuffled, train
from tests.bridge.updates.twins import compare


@pytest.mark.parametrize("fused", [False, True])  # Unless it is fused, Adam counts on the CPU.
def test_sac(fused):
    def script(jit):
        loss, batch = in_torchrl(Problem("sac", (8,), (4,)), torch_peers.device())
        adam = torch.optim.Adam(loss.parameters(), 0.01, fused=fused)
        results = train(jit, loss, shuffled(batch), SoftUpdate(loss, tau=0.1), adam)
        return results, adam.state_dict()

    compare(script, programs=1)
