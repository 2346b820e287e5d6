import jax
import numpy as np
import pytest
import torch
from flax import nnx
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules

from bridge import weights_to_jax, weights_to_torch
from jrl import networks

pytestmark = pytest.mark.filterwarnings("error:outputs will differ")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(**options):
    return networks.MLP(3, 2, **{"hidden": (4, 4)} | options, rngs=nnx.Rngs(0))


def scrambled(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return module


def assert_both_ways(make_module, like, x, call=lambda net, x: net(x), to_jax_input=np.asarray):
    def assert_equal_outputs(module, net):
        ours, theirs = jax.jit(call)(net, to_jax_input(x)), module(x)
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(a, b.detach(), rtol=1e-4, atol=1e-5)

    before = [np.array(leaf) for leaf in jax.tree.leaves(like)]
    source, target = scrambled(make_module()), make_module()
    net = weights_to_jax(source, like=like)
    assert_equal_outputs(source, net)
    weights_to_torch(net, into=target)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    scrambled(source)
    assert_equal_outputs(target, net)
    for leaf, old in zip(jax.tree.leaves(like), before, strict=True):
        np.testing.assert_array_equal(leaf, old)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("relu", lambda: nn.ReLU(inplace=True)),
        ("tanh", nn.Tanh),
        ("elu", lambda: nn.ELU(inplace=True)),
        ("gelu", lambda: nn.GELU("tanh")),
        ("silu", nn.SiLU),
        ("leaky_relu", nn.LeakyReLU),
        ("mish", nn.Mish),
    ],
)
def test_mlp(name, activation):
    def make():
        return nn.Sequential(
            nn.Linear(3, 4), activation(), nn.Linear(4, 4), activation(), nn.Linear(4, 2)
        )

    assert_both_ways(make, mlp(activation=name), torch.randn(5, 3))


def test_torchrls_mlp_with_layer_norm():
    def make():
        norm = {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 4}}
        return modules.MLP(3, 2, num_cells=[4, 4], **norm)

    assert_both_ways(make, mlp(activation="tanh", layer_norm=True), torch.randn(5, 3))


@pytest.mark.parametrize(
    ("actor", "outputs", "head"),
    [
        (networks.TanhGaussianActor, 4, NormalParamExtractor),
        (networks.GaussianActor, 2, lambda: AddStateIndependentNormalScale(2)),
    ],
)
def test_torchrls_gaussian_heads(actor, outputs, head):
    assert_both_ways(
        lambda: nn.Sequential(modules.MLP(3, outputs, num_cells=[4]), head()),
        actor(3, 2, hidden=(4,), activation="tanh", rngs=nnx.Rngs(0)),
        torch.randn(5, 3),
        lambda net, x: (net(x).loc, net(x).scale),
    )


def test_a_cnn_whose_last_feature_map_is_not_square():
    def make():
        sizes = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
        cnn = modules.ConvNet(2, **sizes, activation_class=nn.ReLU)
        return nn.Sequential(cnn, nn.Linear(64 * 2 * 3, 8), nn.ReLU(), nn.Linear(8, 3))

    rngs = nnx.Rngs(0)
    like = networks.Q(networks.NatureCNN((44, 52, 2), 8, rngs=rngs), 3, hidden=(), rngs=rngs)
    frames = torch.rand(2, 2, 44, 52)
    assert_both_ways(make, like, frames, to_jax_input=lambda x: x.permute(0, 2, 3, 1).numpy())


def test_a_users_own_layers():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(2, 3, (3,), use_bias=False, rngs=rngs)
            self.norm = nnx.LayerNorm(12, epsilon=1e-5, rngs=rngs)
            self.out = nnx.Linear(12, 2, rngs=rngs)

        def __call__(self, x):
            return self.out(self.norm(self.conv(x).reshape(len(x), -1)))

    def make():
        conv = nn.Conv1d(2, 3, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 2))

    assert_both_ways(
        make, Net(nnx.Rngs(0)), torch.randn(5, 2, 4), to_jax_input=lambda x: x.mT.numpy()
    )


def test_an_ensemble_pairs_with_a_list():
    def make():
        return [TensorDictModule(modules.MLP(3, 2, num_cells=[4, 4]), ["x"], ["y"]) for _ in "ab"]

    sources, targets, x = make(), make(), torch.randn(5, 3)
    like = networks.Ensemble([mlp(activation="tanh") for _ in sources])
    net = weights_to_jax(sources, like=like)
    weights_to_torch(net, into=targets)
    for members in (sources, targets):
        expected = torch.stack([member(x) for member in members]).detach()
        np.testing.assert_allclose(net(x.numpy()), expected, atol=1e-5)
    with pytest.raises(ValueError, match="needs a list of 2"):
        weights_to_jax(sources[0], like=like)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Linear(3, 4), nn.Linear(4, 2)], r"cannot pair the dense layers: \['0', '1'\]"),
        (
            [nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 5)],
            r"'2' in torch and 'layers.2' in JAX differ.*\(4, 5\) and \(4, 2\)",
        ),
        ([nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2, False)], r"None and \(2,\)"),
        (
            [nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2)],
            r"other parameters: \['1.weight', '1.bias'\]",
        ),
    ],
)
def test_other_architectures_are_refused_and_left_untouched(layers, message):
    module = nn.Sequential(*layers)
    before = layers[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        weights_to_torch(mlp(), into=module)
    assert torch.equal(layers[0].weight, before)


def test_settings_that_shapes_do_not_show_are_compared():
    conv = nnx.Conv(1, 1, (3, 3), padding="VALID", rngs=nnx.Rngs(0))
    for options in ({"stride": 2}, {"padding": 1}, {"dilation": 2}):
        with pytest.raises(ValueError, match="strides, dilations and paddings"):
            weights_to_jax(nn.Conv2d(1, 1, 3, **options), like=conv)
    with pytest.raises(ValueError, match="epsilons are 1e-05 and 1e-06"):
        weights_to_jax(nn.LayerNorm(2), like=nnx.LayerNorm(2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="call it once"):
        weights_to_jax(modules.MLP(out_features=2, num_cells=[4, 4]), like=mlp())
    with pytest.warns(UserWarning, match=r"uses relu.*has Tanh\(\)"):
        weights_to_jax(modules.MLP(3, 2, num_cells=[4, 4]), like=mlp())
