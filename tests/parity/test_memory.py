"""Recurrent networks and losses, and batch norms, beside torch's and TorchRL's."""

import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Categorical
from torchrl.envs import GymEnv, SerialEnv, StepCounter

import bridge
import jrl
from jrl import networks
from jrl.batch import History, as_history
from jrl.networks import Recurrent

B, T, OBS, SIZE, N = 3, 5, 4, 6, 2


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def built(make):
    return jax.jit(lambda: make(nnx.Rngs(0)))()


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-6, rtol=1e-4), ours, theirs)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_weights_cross_both_ways(kind):
    cell, x = kind.__name__.lower(), torch.randn(B, T, OBS)
    like = built(lambda rngs: Recurrent(OBS, SIZE, name="m", cell=cell, layers=2, rngs=rngs))
    run = jax.jit(lambda net: net(History(x.numpy(), None, np.zeros((B, T), bool))))
    module = kind(OBS, SIZE, num_layers=2, batch_first=True)
    assert_same(run(bridge.weights_to_jax(module, like=like)), module(x)[0].detach().numpy())
    bridge.weights_to_torch(like, into=module)
    assert_same(run(like), module(x)[0].detach().numpy())


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.LSTM(OBS, SIZE), "the layers differ"),
        (nn.GRU(OBS, SIZE, bidirectional=True), "bidirectional"),
        (nn.GRU(OBS, SIZE, num_layers=2), "the layers differ"),
        (nn.GRUCell(OBS, SIZE, bias=False), "the layers differ"),
    ],
)
def test_other_recurrent_modules_are_refused(module, message):
    like = built(lambda rngs: Recurrent(OBS, SIZE, name="m", rngs=rngs))
    with pytest.raises(ValueError, match=message):
        bridge.weights_to_jax(module, like=like)


def twins(name, cell, head, outputs, out_key):
    """A memory and a dense layer in TorchRL, and the same with the same weights in jrl."""
    state = [f"{name}_h", f"{name}_c"][: 1 + (cell == "lstm")]
    memory = (modules.LSTMModule if cell == "lstm" else modules.GRUModule)(
        OBS,
        SIZE,
        in_keys=["observation", *state, "is_init"],
        out_keys=[f"{name}_features", *(f"{key}_after" for key in state)],
    )
    dense = TensorDictModule(nn.Linear(SIZE, outputs), [f"{name}_features"], [out_key])
    theirs = TensorDictSequential(memory, dense)

    def make(rngs):
        inputs = Recurrent(OBS, SIZE, name=name, cell=cell, rngs=rngs)
        return head(inputs, *[outputs] * (outputs > 1), hidden=(), rngs=rngs)

    return theirs, bridge.weights_to_jax(theirs, like=built(make))


def gradient_of(module, like):
    holder = copy.deepcopy(module)
    for held, parameter in zip(holder.parameters(), module.parameters(), strict=True):
        held.data = parameter.grad
    return bridge.weights_to_jax(holder, like=like)


def steps(done, **states):
    """Sequences that begin in the middle of episodes. `states` are the keys of each carry."""
    seen = torch.randn(B, T + 1, OBS)
    is_init = torch.cat([torch.zeros(B, 1, 1, dtype=bool), done[:, :-1]], 1)
    after = {"observation": seen[:, 1:], "reward": torch.randn(B, T, 1), "done": done}
    after |= {"terminated": done & (torch.arange(B) == 0)[:, None, None]}
    root = {"observation": seen[:, :-1], "action": torch.randint(N, (B, T)), "is_init": is_init}
    td = TensorDict(root | {"next": after}, (B, T))
    for name, keys in states.items():
        td.update({key: torch.randn(B, T, 1, SIZE) * ~is_init[..., None] for key in keys})
        td["carry", name] = torch.cat([td[key][:, :, 0] for key in keys], -1)
    return td


def test_recurrent_ppo_equals_torchrls_across_the_ends_of_episodes():
    actor, our_actor = twins("actor", "gru", networks.CategoricalActor, N, "logits")
    value, our_value = twins("value", "lstm", networks.Value, 1, "state_value")
    done = torch.tensor([[0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 1, 0]], dtype=bool)
    td = steps(done[..., None], actor=["actor_h"], value=["value_h", "value_c"])
    td.update({key: torch.randn(B, T, 1) for key in ("advantage", "value_target")})
    td["action_log_prob"] = -0.7 + 0.3 * torch.randn(B, T)
    nets, batch = jrl.Networks(actor=our_actor, value=our_value), bridge.to_jax(td)
    (_, info), grads = jax.jit(
        jax.value_and_grad(lambda nets: jrl.losses.ppo(nets, as_history(batch)), has_aux=True)
    )(nets)

    policy = modules.ProbabilisticActor(
        actor, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    with modules.set_recurrent_mode(True):
        terms = objectives.ClipPPOLoss(policy, value, functional=False)(td)
    names = ("loss_objective", "loss_critic", "loss_entropy")
    sum(terms[name] for name in names).backward()
    assert_same([info[name] for name in names], [terms[name].item() for name in names])
    assert_same(grads.actor, gradient_of(actor, our_actor))
    assert_same(grads.value, gradient_of(value, our_value))


def test_recurrent_dqn_equals_torchrls():
    q, ours = twins("q", "gru", networks.Q, N, "action_value")
    policy = TensorDictSequential(q, modules.QValueModule(spec=Categorical(N)))
    loss = objectives.DQNLoss(policy, action_space="categorical")
    updater = objectives.SoftUpdate(loss, tau=0.5)  # It keeps TorchRL from warning.
    for weight in loss.target_value_network_params.values(True, True):
        weight.data += 0.1 * torch.randn_like(weight)
    td = steps((torch.arange(T) == T - 1).expand(B, T)[..., None], q=["q_h"])
    batch = bridge.to_jax(td)
    # TorchRL runs the successors as a sequence of their own, from `next.q_h`. Its online pass
    # would overwrite that, were it the module's output key.
    with updater.loss_module.target_value_network_params.to_module(policy):
        targets = jrl.Networks(q=bridge.weights_to_jax(q, like=ours))
        td["next", "q_h"] = q(td.exclude("next").reshape(-1))["q_h_after"].reshape(B, T, 1, SIZE)
    td["next", "is_init"] = td["is_init"]
    (total, _), grads = jax.jit(
        jax.value_and_grad(lambda n: jrl.losses.dqn(n, targets, as_history(batch)), has_aux=True)
    )(jrl.Networks(q=ours))

    with modules.set_recurrent_mode(True):
        expected = loss(td)["loss"]
    expected.backward()
    assert_same(total, expected.item())
    assert_same(grads.q, gradient_of(q, ours))


@pytest.mark.parametrize("renorm", [False, True])
def test_batch_norms_equal_torchs_in_value_gradient_and_statistics(renorm):
    if renorm:
        theirs = modules.BatchRenorm1d(OBS, momentum=0.1, warmup_steps=2)
        ours = networks.BatchRenorm(OBS, momentum=0.9, warmup_steps=2)
    else:
        theirs, ours = nn.BatchNorm1d(OBS), networks.BatchNorm(OBS, momentum=0.9)

    @jax.jit
    def update(layer, x, weights):
        y, backward, layer = jax.vjp(lambda x: networks.call_and_update(layer, x), x, has_aux=True)
        return y, backward(weights)[0], layer

    for _ in range(4):
        x, weights = (4 * torch.randn(8, OBS) + 9).requires_grad_(), torch.randn(8, OBS)
        expected = theirs(x)
        expected.backward(weights)
        y, gradient, ours = update(ours, x.detach().numpy(), weights.numpy())
        assert_same([y, gradient], [expected.detach().numpy(), x.grad.numpy()])
    assert_same(ours(x.detach().numpy()), theirs.eval()(x).detach().numpy())


def test_a_policy_with_memory_acts_in_torchrl():
    def counting(observation, key, carry=None):
        count = np.zeros((len(observation), 1), "f") if carry is None else carry["count"]
        return {"action": np.zeros(len(observation), int), "next": {"carry": {"count": count + 1}}}

    env = SerialEnv(
        2, [lambda n=n: GymEnv("CartPole-v1").append_transform(StepCounter(n)) for n in (2, 3)]
    )
    policy = bridge.TorchPolicy(counting, env)
    with pytest.raises(KeyError, match="needs 'is_init'"):
        env.rollout(1, policy)
    env = env.append_transform(modules.get_env_transforms_from_module(policy))
    for module in (policy, bridge.TorchPolicy(counting, env)):
        rollout = env.rollout(5, module, break_when_any_done=False)
        assert rollout["carry", "count"][..., 0].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
