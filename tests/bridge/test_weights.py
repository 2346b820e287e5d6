import jax
import numpy as np
import pytest
import torch
from flax import nnx
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl import modules

from bridge import from_module, weights_to_jax, weights_to_torch
from jrl import networks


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
    example = x if x.ndim > 2 else None
    net = weights_to_jax(source, like=like, example=example)
    assert_equal_outputs(source, net)
    weights_to_torch(net, into=target, example=example)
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
        (
            [nn.Linear(3, 4), nn.Linear(4, 2)],
            r"\(4, 4\), \(4,\)\): \[\] in torch, \['layers.1'\] in JAX",
        ),
        (
            [nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 5)],
            r"\(4, 5\), \(5,\)\): \['2'\] in torch, \[\] in JAX",
        ),
        ([nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2, False)], r"\(4, 2\), None"),
        (
            [nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2)],
            r"parameter .*: \['1.weight', '1.bias'\]",
        ),
    ],
)
def test_other_architectures_are_refused_and_left_untouched(layers, message):
    module = nn.Sequential(*layers)
    before = layers[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        weights_to_torch(mlp(), into=module)
    assert torch.equal(layers[0].weight, before)


DIFFERENT = "compute different functions"


def test_settings_that_shapes_do_not_show_are_compared():
    conv, x = nnx.Conv(1, 1, (3, 3), padding="VALID", rngs=nnx.Rngs(0)), torch.randn(2, 1, 6, 6)
    for options in ({"stride": 2}, {"padding": 1}, {"dilation": 2}):
        with pytest.raises(ValueError, match=DIFFERENT):
            weights_to_jax(nn.Conv2d(1, 1, 3, **options), like=conv, example=x)
    with pytest.raises(ValueError, match=r"the shape of its input.*`example`"):
        weights_to_jax(nn.Conv2d(1, 1, 3), like=conv)
    with pytest.raises(ValueError, match=DIFFERENT):
        weights_to_jax(nn.LayerNorm(2, eps=0.1), like=nnx.LayerNorm(2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="call it once"):
        weights_to_jax(modules.MLP(out_features=2, num_cells=[4, 4]), like=mlp())


class Functional(nn.Module):
    """Its layers are registered in another order than they run, and its last one is 0."""

    def __init__(self, activation):
        super().__init__()
        self.first, self.third, self.second = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.out, self.activation = nn.Linear(4, 2), activation
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        for layer in (self.first, self.second, self.third):
            x = self.activation(layer(x))
        return self.out(x)


@pytest.mark.parametrize(("before", "after"), [(10, 1e9), (1e9, 500)])
def test_a_clip_that_ordinary_values_do_not_reach_is_found(before, after):
    def make():
        return nn.Sequential(
            nn.Hardtanh(-before, before), nn.Linear(3, 2), nn.Hardtanh(-after, after)
        )

    module, like = make(), mlp(hidden=())
    nn.init.constant_(module[1].bias, 600)
    with pytest.raises(ValueError, match=DIFFERENT):
        weights_to_jax(module, like=like)
    with pytest.raises(ValueError, match=DIFFERENT):
        weights_to_torch(weights_to_jax(module[1], like=like), into=make())


def test_layers_are_paired_by_what_they_compute():
    like = mlp(hidden=(4, 4, 4), activation="tanh")
    assert_both_ways(lambda: Functional(torch.tanh), like, torch.randn(5, 3))
    module = Functional(torch.relu)
    before = module.first.weight.clone()
    for copy in (
        lambda: weights_to_jax(module, like=like),
        lambda: weights_to_torch(like, into=module),
    ):
        with pytest.raises(ValueError, match=DIFFERENT):
            copy()
    assert torch.equal(module.first.weight, before)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: modules.ValueOperator(x, ["observation", "action"])]
)
def test_a_critic_needs_no_example(wrap):
    net, (seen, action) = modules.MLP(5, 1, num_cells=[4]), torch.randn(7, 5).split([3, 2], 1)
    like = networks.Critic(3, 2, hidden=(4,), activation="tanh", rngs=nnx.Rngs(0))
    ours = weights_to_jax(wrap(net), like=like)(seen.numpy(), action.numpy())
    np.testing.assert_allclose(ours, net(seen, action)[:, 0].detach(), atol=1e-5)


class TorchHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.Flatten())
        self.fc_mean, self.fc_logstd = nn.Linear(12, 2), nn.Linear(12, 2)

    def forward(self, x):
        return self.fc_mean(self.trunk(x)), self.fc_logstd(self.trunk(x))


class Heads(nnx.Module):
    def __init__(self, *names):
        rngs = nnx.Rngs(0)
        self.conv, self.names = nnx.Conv(2, 3, (3,), rngs=rngs), names
        for name in names:
            setattr(self, name, nnx.Linear(12, 2, rngs=rngs))

    def __call__(self, x):
        return [getattr(self, name)(self.conv(x).reshape(len(x), -1)) for name in self.names]


@pytest.mark.parametrize("names", [("fc_mean", "fc_logstd"), ("fc_logstd", "fc_mean"), ("b", "a")])
def test_heads_of_one_shape_keep_their_places_in_the_result(names):
    like, x = Heads(*names), torch.randn(5, 2, 4)
    assert_both_ways(TorchHeads, like, x, to_jax_input=lambda x: x.mT.numpy())


def test_names_fix_a_pair():
    module, like, x = TorchHeads(), Heads("mu", "log_sigma"), torch.randn(5, 2, 4)
    net = weights_to_jax(module, like=like, example=x, names={"fc_mean": "mu"})
    np.testing.assert_allclose(net(x.mT.numpy()), torch.stack(module(x)).detach(), atol=1e-5)
    with pytest.raises(ValueError, match=DIFFERENT):
        weights_to_jax(module, like=like, example=x, names={"fc_mean": "log_sigma"})
    with pytest.raises(ValueError, match="'names' has 'mean', which is not a layer of torch"):
        weights_to_torch(net, into=module, example=x, names={"mean": "mu"})


def test_a_collection_is_refused():
    module = nn.ModuleDict({"value": modules.MLP(3, 2, num_cells=[4, 4])})
    with pytest.raises(ValueError, match="Copy each network by itself"):
        weights_to_jax(module, like=networks.Networks(value=mlp()))


class TorchCameras(nn.Module):
    def __init__(self, channels, features):
        super().__init__()
        self.left, self.right = nn.Conv1d(channels, features, 2), nn.Conv1d(channels, features, 2)
        self.out = nn.Linear(2 * 3 * features, 2)

    def forward(self, x):
        return self.out(torch.cat([self.left(x).flatten(1), self.right(x).flatten(1)], 1))


class Cameras(nnx.Module):
    def __init__(self, rngs):
        self.left, self.right = (nnx.Conv(2, 3, (2,), padding="VALID", rngs=rngs) for _ in "lr")
        self.out = nnx.Linear(18, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(
            jax.numpy.hstack([f(x).reshape(len(x), -1) for f in (self.left, self.right)])
        )


def test_joined_cnn_branches_are_refused_with_advice_that_works():
    module, x = TorchCameras(2, 3), torch.randn(5, 2, 4)
    with pytest.raises(ValueError, match=f"{DIFFERENT}.*from_module"):
        weights_to_jax(module, like=Cameras(nnx.Rngs(0)), example=x)
    np.testing.assert_allclose(from_module(module, x)(x.numpy()), module(x).detach(), atol=1e-5)


def torchrl_actor(head, distribution, **options):
    outputs = 4 if isinstance(head, NormalParamExtractor) else 2
    net = nn.Sequential(modules.MLP(3, outputs, num_cells=[4], activation_class=nn.ReLU), head)
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=distribution,
        distribution_kwargs=options,
    )


def test_an_actor_with_the_same_distribution_acts_alike():
    actor = torchrl_actor(NormalParamExtractor(), modules.TanhNormal, low=0.0, high=2.0)
    like = networks.TanhGaussianActor(3, 2, low=0, high=2, hidden=(4,), rngs=nnx.Rngs(0))
    td = TensorDict(observation=torch.randn(5, 3), batch_size=[5])
    ours = weights_to_jax(actor, like=like)(td["observation"].numpy()).mode()
    np.testing.assert_allclose(ours, actor.get_dist(td).deterministic_sample.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("head", "distribution", "options", "like"),
    [
        (AddStateIndependentNormalScale(2), "TanhNormal", {}, "GaussianActor"),
        (AddStateIndependentNormalScale(2), "TanhNormal", {}, "TanhGaussianActor"),
        (NormalParamExtractor(), "IndependentNormal", {}, "TanhGaussianActor"),
        (NormalParamExtractor("exp"), "TanhNormal", {}, "TanhGaussianActor"),
        (NormalParamExtractor(), "TanhNormal", {"high": 2.0}, "TanhGaussianActor"),
        (NormalParamExtractor(), "TanhNormal", {"tanh_loc": True}, "TanhGaussianActor"),
    ],
)
def test_an_actor_with_another_distribution_is_refused(head, distribution, options, like):
    actor = torchrl_actor(head, getattr(modules, distribution), **options)
    net = getattr(networks, like)(3, 2, hidden=(4,), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=f"{DIFFERENT}|the layers differ"):
        weights_to_jax(actor, like=net)


def test_a_deterministic_actors_bounds_are_compared():
    net = TensorDictModule(modules.MLP(3, 2, num_cells=[]), ["observation"], ["action"])
    actor = TensorDictSequential(net, modules.TanhModule(["action"], low=-2.0, high=2.0))
    options, x = {"hidden": (), "rngs": nnx.Rngs(0)}, torch.randn(5, 3)
    ours = weights_to_jax(actor, like=networks.DeterministicActor(3, 2, low=-2, high=2, **options))
    np.testing.assert_allclose(ours(x.numpy()), actor(x).detach(), atol=1e-5)
    with pytest.raises(ValueError, match=DIFFERENT):
        weights_to_torch(networks.DeterministicActor(3, 2, **options), into=actor)
