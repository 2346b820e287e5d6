"""One quick round trip, since `make test` leaves `test_from_module.py` to CI."""

import jax
import numpy as np
import torch
from torch import nn

import bridge


def test_a_step_of_sgd_in_jax_is_torchs():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    module(x).square().sum().backward()
    expected = [(weight - 0.1 * weight.grad).detach() for weight in module.parameters()]

    net = bridge.from_module(module, x[:1])
    grads = jax.grad(lambda net: (net(x.numpy()) ** 2).sum())(net)
    bridge.weights_to_torch(jax.tree.map(lambda w, g: w - 0.1 * g, net, grads), into=module)
    for weight, right in zip(module.parameters(), expected, strict=True):
        np.testing.assert_allclose(weight.detach(), right, atol=1e-6)
