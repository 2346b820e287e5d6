"""`from_module` against torch: values and gradients, roles, refusals, and the way back."""

import inspect
import pickle
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn import functional
from torchrl import modules
from torchrl.data import OneHot

import bridge
import jrl
from jrl._aten.operations import OPERATIONS
from jrl.networks import Ensemble


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def close(ours, theirs, what=""):
    theirs = theirs.detach().numpy()
    assert np.shape(ours) == theirs.shape, what
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=what)


def assert_same(module, *inputs):
    """Convert on one sample, then compare on all: results, and gradients of weights and inputs."""
    net = bridge.from_module(module, *(x[:1] for x in inputs))
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    theirs = jax.tree.leaves(module(*inputs))
    mixture = [torch.randn(y.shape) / y.numel() ** 0.5 for y in theirs]
    sum((y * m).sum() for y, m in zip(theirs, mixture, strict=True)).backward()

    def mixed(net, inputs):
        ours = jax.tree.leaves(net(*inputs))
        return sum((y * m.numpy()).sum() for y, m in zip(ours, mixture, strict=True)), ours

    gradient = jax.jit(jax.grad(mixed, (0, 1), has_aux=True, allow_int=True))
    (of_net, of_inputs), ours = gradient(net, bridge.to_jax(inputs))
    for i, pair in enumerate(zip(ours, theirs, strict=True)):
        close(*pair, f"result {i}")
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            close(of_net.weights[name][...], parameter.grad, name)
    for slope, x in zip(of_inputs, inputs, strict=True):
        if x.grad is not None:
            close(slope, x.grad, "an input")
    return net


def scrambled(module):
    """Norms start as the identity, which would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name or "weight" in name else -0.5, 1.0)
    return module.eval()


def side_by_side(*layers):
    return scrambled(Lambda(lambda m, x: [f(x) for f in m.layers], layers=nn.ModuleList(layers)))


ACTIVATIONS = [
    nn.ReLU(),
    nn.ReLU6(),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.ELU(0.5),
    nn.CELU(2.0),
    nn.SELU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.Mish(),
    nn.LeakyReLU(0.2),
    nn.Softplus(2.0, 3.0),
    nn.Hardtanh(),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    nn.LogSigmoid(),
    nn.Softsign(),
    nn.Softmax(1),
    nn.LogSoftmax(1),
]


def test_activations_also_at_their_kinks():
    x = torch.cat([3 * torch.randn(4, 6), torch.tensor([[0.0, 1, -1, 6, 3, -3]])])
    assert_same(side_by_side(*ACTIVATIONS, nn.PReLU(6), nn.GLU()), x)


def test_convolutions_pooling_and_norms():
    layers = side_by_side(
        nn.Conv2d(4, 3, (3, 2), stride=(2, 1), padding=(1, 0)),
        nn.Conv2d(4, 4, 3, padding="same", groups=2, dilation=2, bias=False),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, 2), nn.MaxPool1d(2), nn.AvgPool1d(2)),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 2, 2)),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 1)),
        nn.AdaptiveMaxPool2d(2),
        nn.ZeroPad2d((1, 0, -1, 2)),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.LayerNorm((7, 6)),
        nn.RMSNorm(6),
        nn.Dropout2d(),
    )
    assert_same(layers, torch.randn(3, 4, 7, 6))


def test_indexing_shapes_and_arithmetic():
    def compute(m, x, index):
        a, b = x.chunk(2, -1)
        return (
            x[:, 1:, ::2] - 2 * x[:, -1, None, :2],
            x[torch.arange(x.shape[0]), index],
            x.gather(1, index.view(-1, 1, 1).expand(-1, 1, 3)).squeeze(),
            x[:, [2, 0]].permute(0, 2, 1).reshape(x.size(0), -1).repeat(1, 2),
            torch.stack(x.unbind(1), -1).flip(1).cumsum(-1),
            torch.cat(x.split([1, 3], -1)[::-1], -1).mT,
            m.table(index) + functional.one_hot(index, 3).float(),
            torch.where(a > b, a.abs().sqrt(), (1 - b).exp()).clamp(0.5, 2),
            torch.einsum("bij,bkj->bik", a, b).tril() @ x / 3,
            x.masked_fill(m.hidden, -1e9).softmax(-1),
            x.max(-1).values + x.amin(-1) + x.logsumexp(-1) + x.std(-1) + x.var(-1, False),
            functional.normalize(x, dim=-1) * x.mean((1, 2), keepdim=True) ** 2,
            torch.zeros_like(x[:, 0]).scatter(1, index[:, None], 1.0) + x.argmax(1),
            torch.div(x, 0.3, rounding_mode="floor") + (x.detach() * x).sum(1, keepdim=True),
        )

    module = Lambda(compute, table=nn.Embedding(3, 3, padding_idx=1))
    module.register_buffer("hidden", torch.tensor([True, False, False, True]))
    assert_same(module, torch.randn(4, 3, 4), torch.tensor([0, 1, 2, 1]))


def test_writes_in_place_blocks_without_gradient_and_operations_made_of_others():
    def compute(m, x):
        with torch.no_grad():
            constant = m.linear(x)
        y = m.linear(x)
        y += constant
        y[:, 0] = x[:, 1]
        y[y > 1] = 0.5
        return m.cell(y, x.new_ones(x.shape[0], 2)), torch.lerp(x, y, 0.3)

    assert_same(Lambda(compute, linear=nn.Linear(3, 3), cell=nn.GRUCell(3, 2)), torch.randn(4, 3))


def test_a_module_that_takes_the_length_of_its_batch():
    module = Lambda(lambda m, x: m.conv(x).view(len(x), -1), conv=nn.Conv2d(1, 2, 2))
    assert_same(module, torch.randn(3, 1, 3, 3))


def test_attention():
    def compute(m, x, padding):
        y = m.block(x, src_key_padding_mask=padding)
        y, weights = m.pool(y[:, :1], y, y)
        return y, weights, functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True)
    module = Lambda(compute, block=block, pool=nn.MultiheadAttention(4, 2, batch_first=True))
    padding = torch.tensor([[False, False, True], [False, False, False]])
    assert_same(scrambled(module), torch.randn(2, 3, 4), padding)


@pytest.mark.parametrize("seed", range(4))
def test_random_stacks(seed):
    draw, layers, x = random.Random(seed), [], torch.randn(3, 2, 12, 10)

    def residual(layer):
        return Lambda(lambda m, x: x + m.layer(x), layer=layer)

    for depth in range(10):
        width = nn.Sequential(*layers).eval()(x).shape[1]
        spatial = [
            nn.Conv2d(width, draw.randint(2, 4), draw.randint(1, 3), draw.randint(1, 2), 1),
            residual(nn.Conv2d(width, width, 3, padding=1)),
            draw.choice([nn.MaxPool2d, nn.AvgPool2d])(3, 2, 1),
            draw.choice([nn.BatchNorm2d(width), nn.GroupNorm(1, width)]),
        ]
        dense = [
            nn.Linear(width, draw.randint(4, 8)),
            residual(nn.Linear(width, width)),
            draw.choice([nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d])(width),
            nn.Dropout(),
        ]
        choices = spatial if depth < 4 else dense if depth > 4 else [nn.Flatten()]
        layers += [draw.choice(choices), *draw.sample(ACTIVATIONS[:-2], depth % 2)]
    assert_same(scrambled(nn.Sequential(*layers)), x)


def test_every_operation_takes_the_arguments_of_a_schema():
    """The table is positional, so a wrong count would show only in the module that meets it."""
    ours = {"astype", "floordiv", "getitem", "mod", "read_view", "truediv", "write_view"}
    storage = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
    for key in OPERATIONS.keys() - ours:
        name, _, overload = key.partition(".")
        packet, signature = getattr(torch.ops.aten, name), inspect.signature(OPERATIONS[key])
        schemas = [
            getattr(packet, x)._schema for x in ([overload] if overload else packet.overloads())
        ]
        counts = [sum(x.name not in storage for x in s.arguments) for s in schemas]
        assert any(_binds(signature, count) for count in counts), key


def _binds(signature, count):
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def test_cleanrls_atari_agent_and_sac_actor():
    def atari(m, frames):
        features = m.network(frames / 255.0)
        return m.actor(features), m.critic(features)

    sizes = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
    stack = [x for size in sizes for x in (nn.Conv2d(*size), nn.ReLU(inplace=True))]
    network = nn.Sequential(*stack, nn.Flatten(), nn.Linear(64 * 7 * 7, 32), nn.ReLU())
    agent = Lambda(atari, network=network, actor=nn.Linear(32, 6), critic=nn.Linear(32, 1))
    assert_same(agent, torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8))

    def sac(m, x):
        x = functional.relu(m.fc2(functional.relu(m.fc1(x))))
        return m.mean(x), -5 + 3.5 * (torch.tanh(m.log_std(x)) + 1)

    heads = {"mean": nn.Linear(8, 2), "log_std": nn.Linear(8, 2)}
    assert_same(Lambda(sac, fc1=nn.Linear(3, 8), fc2=nn.Linear(8, 8), **heads), torch.randn(4, 3))


def test_any_batch_axes_vmap_and_ensembles():
    members = [modules.MLP(5, 1, num_cells=[4]) for _ in range(2)]
    x, action = torch.randn(2, 4, 3), torch.randn(2, 4, 2)
    # One sample does as an example, and so does a batch.
    nets = [
        bridge.from_module(members[0], x[0, 0], action[0, 0]),
        bridge.from_module(members[1], x[0].numpy(), action[0].numpy()),
    ]
    inputs, expected = bridge.to_jax((x, action)), torch.stack([m(x, action) for m in members])
    close(jax.jit(Ensemble.__call__)(Ensemble(nets), *inputs), expected)
    close(jax.vmap(nets[0])(*inputs), expected[0])
    close(nets[0](inputs[0][0, 0], inputs[1][0, 0]), expected[0, 0, 0])
    with pytest.raises(ValueError, match=r"argument 1 has shape \(2, 4, 3\); expected"):
        nets[0](inputs[0], inputs[0])
    with pytest.raises(ValueError, match="differ in their batch axes"):
        nets[0](inputs[0], inputs[1][0])
    with pytest.raises(TypeError, match="argument 0 is uint8, but the example held floats"):
        nets[0](inputs[0].astype(jnp.uint8), inputs[1])

    doubled = jax.tree.map(lambda x: 2 * x, Ensemble(nets))
    bridge.weights_to_torch(doubled, into=members)
    close(doubled(*inputs), torch.stack([m(x, action) for m in members]))
    close(bridge.weights_to_jax(members[1], like=nets[0])(*inputs), members[1](x, action))
    with pytest.raises(ValueError, match=r"'0.weight' has shape \(3, 5\) in torch, and \(4, 5\)"):
        bridge.weights_to_torch(nets[0], into=modules.MLP(5, 1, num_cells=[3]))


def test_an_agent_trains_parameters_alone_and_the_module_takes_them_back():
    module = scrambled(
        nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        )
    )
    module[0].requires_grad_(False)
    module[3].weight = module[2].weight
    actor = bridge.from_module(module, torch.zeros(4), distribution=jrl.distributions.Categorical)
    assert "3.weight" not in actor.weights
    value = bridge.from_module(nn.Linear(4, 1), torch.zeros(4))
    agent = jrl.agents.A2C(networks=jrl.Networks(actor=actor, value=value))
    env = jrl.envs.from_gymnasium("CartPole-v1", num_envs=2)
    trained = jrl.train(agent, env, steps=40, progress=False).state.agent.nets.actor

    before = {name: x.clone() for name, x in module.state_dict().items()}
    bridge.weights_to_torch(trained, into=module)
    changed = {name for name, x in module.state_dict().items() if not x.equal(before[name])}
    assert changed == {f"{i}.{name}" for i in (1, 2, 3, 4) for name in ("weight", "bias")}
    x = torch.randn(3, 4)
    close(trained(x.numpy()).logits, module(x))


def test_it_runs_where_torch_is_not_installed(tmp_path):
    module, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.ones(3)
    (tmp_path / "net").write_bytes(pickle.dumps(bridge.from_module(module, x)))
    script = (
        "import pickle, sys, numpy; sys.modules['torch'] = None; "
        "print(*pickle.load(open(sys.argv[1], 'rb'))(numpy.ones(3)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "net"], text=True)
    close(np.array(printed.split(), np.float32), module(x))


def test_tensordict_modules_become_roles():
    td = TensorDict(
        state={"arm": torch.randn(2, 3, 2), "goal": torch.randn(2, 3, 1)},
        action=torch.rand(2, 3, 2),
        batch_size=[2, 3],
    )
    keys, batch = [("state", "goal"), ("state", "arm")], bridge.to_jax(td)
    head = nn.Sequential(nn.Linear(4, 4), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(head, ["hidden"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": torch.tensor([-1.0, 0.0]), "high": 3.0, "tanh_loc": True},
    )
    operator = modules.ActorCriticOperator(
        TensorDictModule(modules.MLP(3, 4, num_cells=[]), keys, ["hidden"]),
        actor,
        modules.ValueOperator(modules.MLP(6, 1, num_cells=[]), ["hidden", "action"]),
    )
    nets = bridge.from_module(operator, td)
    assert len(jax.tree.leaves(nets)) == len([*operator.parameters()])
    nets = jax.tree.map(lambda x: x + 0.1, nets)
    bridge.weights_to_torch(nets, into=operator)

    theirs, ours = operator.get_policy_operator().get_dist(td), nets.actor(batch)
    close(ours.mode(), theirs.deterministic_sample)
    close(ours.log_prob(batch["action"]), theirs.log_prob(td["action"]))
    q = operator.get_value_head()(td)["state_action_value"]
    close(nets.critic(batch, batch["action"]), q[..., 0])
    with pytest.raises(KeyError, match=r"reads 'state.arm'; got \['arm', 'goal'\]"):
        nets.actor(batch["state"])


def test_q_values_of_an_exploring_actor_and_a_bounded_action():
    td = TensorDict(observation=torch.randn(4, 3), batch_size=[4])
    q = modules.QValueActor(modules.MLP(3, 2, num_cells=[4]), spec=OneHot(2))
    expected = q(td.clone())["action_value"]
    exploring = TensorDictSequential(q, modules.EGreedyModule(OneHot(2)))
    close(bridge.from_module(exploring, td)(td["observation"].numpy()), expected)

    actor = modules.ProbabilisticActor(
        TensorDictModule(nn.Linear(3, 2), ["observation"], ["param"]),
        ["param"],
        distribution_class=modules.TanhDelta,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )
    close(bridge.from_module(actor, td[0])(td["observation"].numpy()), actor(td)["action"])


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def counting():
    module = Lambda(lambda m, x: x + 0 * m.calls.add_(1))
    module.register_buffer("calls", torch.zeros(()))
    return module


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Dropout(), r"'1' \(Dropout\) is in training mode"),
        (nn.BatchNorm1d(3), r"'1' \(BatchNorm1d\) is in training mode"),
        (modules.NoisyLinear(3, 3), r"'1' \(NoisyLinear\) is in training mode"),
        (nn.LazyLinear(3), r"'1' \(LazyLinear\) has no weights yet"),
        (Lambda(lambda m, x: x if x.sum() > 0 else -x), r"'1' \(Lambda\).*control flow"),
        (Lambda(lambda m, x: x.i0()), r"'1' \(Lambda\) calls 'aten.i0"),
        (Lambda(lambda m, x: x + torch.randn_like(x)), r"'1' \(Lambda\) calls .*draws random"),
        (Lambda(lambda m, x: x - x.mean(0)), "mix the samples"),
        (Lambda(lambda m, x: x if x.shape[0] < 99 else -x), "for every batch size"),
        (Lambda(lambda m, x: StraightThrough.apply(x)), "gradient of '0.weight' is not that"),
        (Lambda(lambda m, x: torch.distributions.Laplace(x, 1.0)), "Laplace.*no counterpart"),
        (counting(), r"'1' \(Lambda\) changes its buffer 'calls'"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(layer, message):
    module = nn.Sequential(nn.Linear(3, 3), layer)
    before = [x.clone() for x in module.buffers()], torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        bridge.from_module(module, torch.ones(4, 3))
    torch.testing.assert_close(([*module.buffers()], torch.get_rng_state()), before)


def test_a_wrong_translation_is_caught_on_an_example_of_zeros(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "tanh", jnp.sin)
    with pytest.raises(ValueError, match="other results than its recording"):
        bridge.from_module(nn.Tanh(), torch.zeros(1, 30))
