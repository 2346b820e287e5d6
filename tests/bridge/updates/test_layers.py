"""Layers in training mode, and views, forward and backward."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional

from jrl._aten import strided
from tests.bridge.updates.twins import compare


class Applied(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def through_views(x, linear):
    y = linear(x).clone()
    y[:, 1::2].mul_(2)
    y.T[0] += y[:, -1]
    y.diagonal().zero_()
    y[1:] = y[1:] - y[:-1]
    y[y[:, 0] > 0] = 1.0
    return y.unfold(1, 3, 1).sum(-1) + y.flip(0).roll(1, 1)[:, :3].cumsum(1)


def penalty(x, linear):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(linear(x).tanh().sum(), x, create_graph=True)
    return slope.norm(dim=-1) - 1


def densities(x, linear):
    y = linear(x)
    positive, unit = functional.softplus(y) + 1, torch.full((4, 5), 0.3)
    scale = torch.diag_embed(positive)
    return (
        distributions.Beta(positive, 2 * positive).log_prob(unit).sum()
        + distributions.MultivariateNormal(y, scale @ scale.mT).log_prob(unit).sum()
        + distributions.Categorical(logits=y).entropy().sum()
        + distributions.Normal(y, positive).rsample().sum()
    ) / 20


def criteria(x, linear):
    y, labels = linear(x), (x[:, 0] > 0).long()
    return (
        functional.cross_entropy(y, labels, label_smoothing=0.1)
        + functional.smooth_l1_loss(y, y.detach().flip(0))
        + functional.binary_cross_entropy(y.sigmoid(), torch.ones_like(y))
        + functional.binary_cross_entropy_with_logits(y, torch.zeros_like(y))
        + y.sort(-1).values[:, 1].mean()
        + y.topk(2).values.std()
        + y.logsumexp(0).max()
    )


def embedded(x, embedding):
    return embedding((x > 0).sum(-1))


LAYERS = {
    "norms": (
        lambda: nn.Sequential(
            nn.Linear(3, 6),
            nn.LayerNorm(6),
            nn.Mish(),
            nn.GroupNorm(2, 6),
            nn.GELU(),
            nn.RMSNorm(6),
            nn.ELU(inplace=True),
        ),
        (4, 3),
    ),
    "batch norm": (
        lambda: nn.Sequential(
            nn.Linear(3, 4),
            nn.BatchNorm1d(4),
            nn.SiLU(),
            nn.Dropout(0.2),
            nn.BatchNorm1d(4, affine=False),
        ),
        (8, 3),
    ),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
            nn.AvgPool2d(2),
            nn.Conv2d(2, 2, 1, groups=2),
            nn.AdaptiveAvgPool2d(2),
        ),
        (3, 2, 11, 11),
    ),
    "one-dimensional": (
        lambda: nn.Sequential(nn.Conv1d(2, 3, 3, dilation=2), nn.LeakyReLU(), nn.MaxPool1d(2)),
        (2, 2, 9),
    ),
    "LSTM": (lambda: Applied(lambda x, rnn: rnn(x)[0], nn.LSTM(3, 4, batch_first=True)), (2, 3, 3)),
    "GRU": (lambda: Applied(lambda x, rnn: rnn(x)[0], nn.GRU(3, 4, bidirectional=True)), (2, 2, 3)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.1, batch_first=True), (2, 3, 4)),
    "causal": (
        lambda: Applied(
            lambda x, f: functional.scaled_dot_product_attention(f(x), x, x, is_causal=True),
            nn.Linear(4, 4),
        ),
        (2, 1, 3, 4),
    ),
    "embedding": (lambda: Applied(embedded, nn.Embedding(4, 2, padding_idx=0)), (6, 3)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), (4, 3)),
    **{
        f.__name__: (lambda f=f: Applied(f, nn.Linear(3, 5)), (4, 3))
        for f in (through_views, penalty, densities, criteria)
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape = LAYERS[name]

    def script(jit):
        net = make()
        sgd = torch.optim.SGD(net.parameters(), 0.05)

        @jit
        def update(x):
            loss = (net(x) - 0.5).square().mean()
            loss.backward()
            sgd.step()
            sgd.zero_grad()
            return loss.detach()

        return [update(torch.randn(shape)) for _ in range(5)], dict(net.state_dict())

    compare(script, replays=2)


def test_dtypes_follow_torch():
    def script(jit):
        @jit
        def function(x, count):
            wide = torch.tensor(0.1, dtype=torch.float64)
            return x * wide, x.sum() * wide, count / 3, count * 2**40, count.exp(), (x > 0) + count

        return [function(torch.randn(3), torch.randint(9, (3,))) for _ in range(5)]

    compare(script, tolerance=1e-6)


@given(st.data())
def test_any_view_reads_and_writes_as_in_torch(data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    memory = torch.arange(float(math.prod(shape)))
    view = memory.view(shape).permute(data.draw(st.permutations(range(len(shape)))))
    spans = (
        slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2)))
        for n in view.shape
    )
    view = view[tuple(spans)]
    place, start = (view.stride(), view.storage_offset()), jnp.asarray(memory.numpy().copy())
    wide = view.expand(2, *view.shape)
    np.testing.assert_array_equal(
        strided.read_view(start, wide.shape, wide.stride(), place[1]), wide
    )
    view.neg_()
    np.testing.assert_array_equal(
        strided.write_view(start, jnp.asarray(view.numpy()), *place), memory
    )
