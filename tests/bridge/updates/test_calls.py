"""Arguments, results, noise, errors, and the check against torch."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from tensordict import TensorClass, TensorDict
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

import bridge
from jrl._aten.operations import OPERATIONS
from tests.bridge.updates.test_python_state import regression
from tests.bridge.updates.twins import assert_same, compare

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


def test_flags_and_shapes_get_programs_of_their_own_and_numbers_do_not():
    def script(jit):
        net, descend = regression()

        @jit
        def update(x, is_absolute, *, weight):
            error = net(x)
            return descend(weight * (error.abs() if is_absolute else error.square()).mean())

        sizes = [8, 8, 8, 5] * 4
        return [
            update(torch.randn(n, 3), i % 2 == 1, weight=1 / (1 + i)) for i, n in enumerate(sizes)
        ]

    compare(script, replays=11, programs=3)


def test_containers_come_in_and_go_out():
    def script(jit):
        @jit
        def update(td, pair, sample, items):
            total = td["next", "reward"].sum() + pair.x * pair.y + sample.x + items["list"][1]
            new = TensorDict({"a": td["x"] * 2, "b": {"c": td["x"].long()}}, [2], names=["time"])
            return new, Pair(total, "text"), {"same": td, "size": td.shape, "none": None}, 2.5

        results = []
        for step in range(6):
            td = TensorDict(
                x=torch.randn(2, 3), next={"reward": torch.randn(2)}, task="a", batch_size=2
            )
            x = torch.randn(())
            new, pair, others, _ = update(td.lock_(), Pair(x, step), Sample(x), {"list": [0, x]})
            assert others.pop("same") is td
            assert (new.names, new["b"].batch_size) == (["time"], (2,))
            results.append((new.to_dict(), pair, others))
        return results

    compare(script, programs=1)


def test_what_it_writes_into_its_batch_is_there_afterwards():
    def script(jit):
        @jit
        def update(batch):
            batch["next", "td_error"] = batch["x"].square()
            batch["reward"][1:].mul_(2)
            batch["x"] = batch["x"] + 1
            del batch["spent"]

        results = []
        for _ in range(5):
            whole = TensorDict(
                x=torch.randn(8), reward=torch.randn(8), spent=torch.ones(8), batch_size=8
            )
            batch = whole[::2].set("next", TensorDict(batch_size=4))
            update(batch)
            results.append((whole.to_dict(), batch.to_dict()))
        return results

    compare(script)


def test_views_and_identities_are_as_in_torch():
    def script(jit):
        known, results = torch.ones(2, 3), []

        @jit
        def function(x, y):
            x.reshape(-1).sub_(1)  # A view only if `x` is contiguous.
            new = y * (1 + (x is y) + 2 * (y is known))
            return x[0], new, new[1]

        for step in range(16):
            x = torch.randn(3, 2).T if step % 4 == 1 else torch.randn(2, 3)
            y = [torch.randn(3).expand(2, 3), known, x, torch.randn(2, 6)[:, ::2]][step % 4]
            row, new, last = function(x, y)
            row.zero_()
            last.neg_()
            results.append((x, new))
        return results

    compare(script, replays=10)


def test_a_tensorclass_comes_in_and_goes_out():
    class Batch(TensorClass):
        x: torch.Tensor

    def script(jit):
        double = jit(lambda batch: Batch(x=2 * batch.x, batch_size=batch.batch_size))
        results = [double(Batch(x=torch.randn(3), batch_size=[3])) for _ in range(6)]
        assert all(type(x) is Batch and x.batch_size == (3,) for x in results)
        return [batch.x for batch in results]

    compare(script)


def test_nan_that_comes_later_spreads_as_in_torch():
    def script(jit):
        @jit
        def function(x, mask):
            return x * mask, x.sign(), mask.float().clamp(min=x), x.long(), x.median()

        mask = torch.tensor([True, False])
        return [function(torch.tensor([1.0, x]), mask) for x in [2, 3, 4, 5, torch.nan]]

    compare(script)


def test_results_stay_as_they_are_and_hold_no_more_memory_than_they_need():
    net, descend = regression()
    update = bridge.jit(lambda x: descend(net(x).square().mean()))
    losses = [(loss := update(torch.randn(4, 3)), loss.clone()) for _ in range(6)]
    assert all(loss == then and loss.untyped_storage().nbytes() == 4 for loss, then in losses)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_and_reach_an_optimiser_outside(set_to_none):
    def script(jit):
        net = nn.Linear(3, 2)
        adam, norms = torch.optim.Adam(net.parameters()), []
        backward = jit(lambda x: net(x).square().mean().backward())
        for step in range(18):
            backward(torch.randn(4, 3))
            norms.append(net.weight.grad.norm())
            if step % 3 == 2:
                adam.step()
                adam.zero_grad(set_to_none)
        return norms, net.state_dict()

    compare(script, replays=10)


def test_modules_as_arguments_methods_and_nesting():
    def script(jit):
        class Learner:
            def __init__(self):
                self.net, self.descend = regression()
                self.inner = jit(lambda net, x: net(x).square().mean())

            @jit
            def update(self, x):
                return self.descend(self.inner(self.net, x))

        learners = [Learner(), Learner()]
        return [learners[step % 2].update(torch.randn(4, 3)) for step in range(12)]

    compare(script, replays=6, programs=1)


def test_global_modes_get_programs_of_their_own():
    def script(jit):
        @jit
        def act(x):
            is_random = exploration_type() == ExplorationType.RANDOM
            return x + torch.randn(3) * is_random, torch.is_grad_enabled()

        results = []
        for step in range(16):
            kind = ExplorationType.RANDOM if step % 2 else ExplorationType.MEAN
            with set_exploration_type(kind), torch.set_grad_enabled(step % 4 < 2):
                results.append(act(torch.ones(3)))
        return results

    compare(script, replays=8)


DRAWS = {
    "randn": lambda x: x + torch.randn(x.shape),
    "randn_like": lambda x: torch.randn_like(x.T),
    "uniform": lambda x: torch.empty_like(x).uniform_(-1, 2),
    "randint": lambda x: x[torch.randint(len(x), (4,))],
    "randperm": lambda x: x[torch.randperm(len(x))],
    "normal": lambda x: torch.normal(x, x + 1) + torch.normal(x, 0.5) + torch.normal(1.0, x),
    "bernoulli": torch.bernoulli,
    "categorical": lambda x: torch.distributions.Categorical(logits=x).sample(),
    "several categories": lambda x: torch.distributions.Categorical(logits=x).sample((3,)),
    "without replacement": lambda x: torch.multinomial(x, 2),
    "dropout": lambda x: nn.functional.dropout(x, 0.3),
    "gumbel": lambda x: nn.functional.gumbel_softmax(x, hard=True),
    "own generator": lambda x, generator=torch.Generator(): torch.rand(3, generator=generator) * 0,  # noqa: B008
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_eager_torch_with_the_same_seed(name):
    def script(jit):
        draw = jit(DRAWS[name])
        results = [draw(torch.rand(6, 5)) for _ in range(4)]
        torch.manual_seed(1)
        return results, draw(torch.rand(6, 5))

    compare(script)


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda i: torch.ones(3).gather(0, i), 3, RuntimeError),
        (lambda i: torch.ones(3)[i], -4, IndexError),
        (lambda i: nn.functional.embedding(i, torch.ones(3, 2)), -1, IndexError),
        (lambda i: nn.functional.one_hot(i, 3), 3, RuntimeError),
        (lambda i: torch.distributions.Normal(0.0, i.float(), True).mean * 1, -1, ValueError),
        (lambda i: torch.zeros(3).index_add(0, i, torch.ones(1)), -1, (IndexError, RuntimeError)),
        (lambda i: 5 // i, 0, RuntimeError),
        (lambda i: nn.functional.binary_cross_entropy(i / 2, torch.ones(1)), 3, RuntimeError),
        (lambda i: torch.multinomial(i.float(), 1), -1, RuntimeError),
    ],
)
def test_bad_data_raises_as_in_torch(function, bad, error):
    jitted = bridge.jit(function)
    for _ in range(3):
        jitted(torch.tensor([1]))
    with pytest.raises(error):
        jitted(torch.tensor([bad]))
    assert_same(jitted(torch.tensor([2])), function(torch.tensor([2])))


def test_a_gap_raises_and_leaves_one_update_for_each_call(monkeypatch):
    def script(jit):
        torch.manual_seed(0)
        net, descend = regression()
        update = jit(lambda x: descend(net(x).tanh().mean()))
        update(torch.ones(4, 3))
        return net, update

    (net, update), (twin, eager) = script(bridge.jit), script(lambda function: function)
    tanh = OPERATIONS["tanh"]
    monkeypatch.setitem(OPERATIONS, "tanh", lambda x: 1.01 * tanh(x))
    with pytest.raises(ValueError, match=r"not what torch computed: `net\.\w+` differs by"):
        update(torch.ones(4, 3))
    eager(torch.ones(4, 3))
    assert_same(net.state_dict(), twin.state_dict(), tolerance=0)


def test_steps_that_are_only_rounding_error_are_no_gap():
    """Batch norm cancels the bias before it, and Adam makes a full step of that gradient."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    adam = torch.optim.Adam(net.parameters(), eps=1e-12)

    @bridge.jit
    def update(x):
        (loss := net(x).square().mean()).backward()
        adam.step()
        adam.zero_grad()
        return loss.item()

    x = torch.randn(32, 3)
    losses = [update(x) for _ in range(8)]
    assert losses == sorted(losses, reverse=True)


def test_state_in_memory_that_xla_cannot_share():
    def script(jit):
        total = torch.from_numpy(np.zeros(9, np.float32)[1:])
        add = jit(lambda x: total.add_(x).sum())
        return [(add(torch.randn(8)), total.neg_().clone()) for _ in range(6)]

    compare(script)


def test_autograd_learns_that_the_weights_have_changed():
    net, descend = regression()
    update = bridge.jit(lambda x: descend(net(x).square().mean()))
    for _ in range(4):
        earlier = net.weight.square().sum()
        update(torch.ones(4, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def repeat(function, make):
    jitted = bridge.jit(function)
    return [jitted(*make(step)) for step in range(15)]


def test_refusals():
    with pytest.raises(ValueError, match=r"aten.poisson.* at .*test_calls.py:\d+, which has no"):
        repeat(lambda x: torch.poisson(x), lambda _: [torch.ones(3)])
    with pytest.raises(ValueError, match=r"`args\[0\]` keeps changing its shape"):
        repeat(lambda x: None, lambda step: [torch.ones(step + 1)])
    with pytest.raises(ValueError, match="memory that an argument shares"):
        repeat(lambda x, y: x.add_(1) + y, lambda _: [x := torch.ones(3), x[:]])
    net = nn.Linear(3, 1)
    with pytest.raises(ValueError, match="gradient into a tensor that was computed outside"):
        repeat(lambda y: y.sum().backward(), lambda _: [net(torch.ones(3))])
    with pytest.raises(RuntimeError, match="Call backward inside the function"):
        (repeat(net, lambda _: [torch.ones(3)])[-1] + net.bias).backward()
    noisy = nn.Sequential(nn.Dropout(), net)
    with pytest.raises(ValueError, match="sets a generator's state around a draw"):
        repeat(
            lambda x: checkpoint(noisy, x, use_reentrant=False).sum().backward(),
            lambda _: [torch.ones(8, 3)],
        )
    with pytest.raises(TypeError, match="takes a function; got a int"):
        bridge.jit(3)
