"""State in Python behaves as in eager torch, or is refused by its name or its line."""

import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import itertools
import math
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import bridge
from tests.bridge.updates.twins import assert_same, compare

SCALE = 1.0


def regression():
    """A network, and a function that trains it on a loss."""
    net = nn.Linear(3, 1)
    sgd = torch.optim.SGD(net.parameters(), 0.05)

    def descend(loss):
        loss.backward()
        sgd.step()
        sgd.zero_grad()
        return loss.detach()

    return net, descend


class Settings:
    scale = 1.0


class Slotted:
    __slots__ = ("scale",)


@dataclasses.dataclass
class Config:
    scale: float = 1.0


def in_closure():
    scale = 1.0

    def write(value):
        nonlocal scale
        scale = value

    return lambda: scale, write


def in_item(holder, key):
    return lambda: holder[key], lambda value: holder.__setitem__(key, value)


def in_attribute(holder):
    return lambda: holder.scale, lambda value: setattr(holder, "scale", value)


def in_class():
    holder = Settings()
    return lambda: holder.scale, lambda value: setattr(Settings, "scale", value)


def in_computed_name():
    holder, start = types.SimpleNamespace(), "sca"
    return lambda: getattr(holder, f"{start}le"), lambda value: vars(holder).update(scale=value)


def in_import():
    def read():
        from tests.bridge.updates.test_python_state import SCALE

        return SCALE

    return read, lambda value: globals().update(SCALE=value)


PLACES = {
    "closure": in_closure,
    "global": lambda: (lambda: SCALE, lambda value: globals().update(SCALE=value)),
    "dict": lambda: in_item({}, "scale"),
    "list": lambda: in_item([0], 0),
    "object": lambda: in_attribute(Settings()),
    "class": in_class,
    "import": in_import,
    "slots": lambda: in_attribute(Slotted()),
    "dataclass": lambda: in_attribute(Config()),
    "torch module": lambda: in_attribute(nn.Identity()),
    "Python module": lambda: in_attribute(types.ModuleType("settings")),
    "computed name": in_computed_name,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [float, np.float64, torch.tensor])
def test_a_value_that_the_script_changes_is_followed(place, kind):
    def script(jit):
        (net, descend), (read, write) = regression(), PLACES[place]()
        update = jit(lambda x: descend(read() * net(x).square().mean()))
        losses = []
        for step in range(14):
            if step == 0 or step > 3:
                write(kind(1 / (1 + step)))
            losses.append(update(torch.randn(4, 3)))
        return losses, net.state_dict()

    compare(script, replays=9, programs=1 if kind is torch.tensor else 2)


def test_state_in_unusual_places():
    def script(jit):
        class Child(Settings):
            pass

        Settings.scale, variable = 1.0, contextvars.ContextVar("scale", default=1)
        order, packed, identity = {"a": 1, "b": 2}, array.array("f", [1]), nn.Identity()

        @jit
        def function(x, extra=1):
            ranked = sum(rank * value for rank, value in enumerate(order.values()))
            return identity(x) * Child().scale * variable.get() * packed[0] * extra * ranked

        results = []
        with contextlib.ExitStack() as stack:
            changes = [
                list,
                lambda: setattr(Child, "scale", 2.0),
                lambda: variable.set(3),
                lambda: order.update(a=order.pop("a")),
                lambda: packed.__setitem__(0, 5),
                lambda: setattr(getattr(function, "__wrapped__", function), "__defaults__", (7,)),
                lambda: stack.enter_context(register_module_forward_hook(lambda _, x, y: -y)),
            ]
            for change in changes:
                change()
                results += [function(torch.ones(1)) for _ in range(4)]
        return results

    assert len({float(x) for x in compare(script, replays=14)}) == 7


def test_numbers_act_as_python_s_own():
    def script(jit):
        @jit
        def function(x, step):
            try:
                ratio = 1 / x.sum().item() + 1 / (step - 6)
            except ZeroDivisionError:
                ratio = 7.0
            scale = np.interp(step, [0, 8], [1, 0]) + np.sqrt(x.square().sum().item())
            return x * scale * (2 if type(step) is int else 3), ratio

        return [function(torch.ones(2) * (step != 9), step) for step in range(12)]

    compare(script, replays=7)


def test_a_deep_copy_trains_the_copy():
    class Trainer:
        def __init__(self):
            self.total, self.add = torch.zeros(()), bridge.jit(self._add)

        def _add(self, x):
            self.total += x

    first = Trainer()
    for _ in range(4):
        first.add(1)
    second = copy.deepcopy(first)
    for _ in range(4):
        second.add(2)
    assert (first.total, second.total) == (4, 12)


def test_counters_and_averages_that_the_function_keeps():
    def script(jit):
        (net, descend), steps, stats = regression(), 0, {"mean": 0.0, "last": None}

        @jit
        def update(x):
            nonlocal steps
            steps += 1
            weight = max(0.5, 1 - steps / 8) * np.exp(-steps / 50)
            loss = descend(weight * net(x).square().mean())
            stats["mean"], stats["last"] = 0.9 * stats["mean"] + 0.1 * loss.item(), loss
            if steps % 3 == 0:
                net.bias.data.mul_(0.5)
            return steps, stats["mean"]

        results = [(update(torch.randn(4, 3)), steps, dict(stats)) for _ in range(20)]
        return results, net.state_dict()

    compare(script, replays=12)


def test_a_branch_on_a_tensor_takes_both_ways_and_wastes_no_noise():
    def script(jit):
        net, descend = regression()

        @jit
        def update(x):
            loss = (net(x) + 0.01 * torch.randn(4, 1)).square().mean()
            return descend(loss.sqrt() if loss > 1 else loss), bool(loss > 1)

        sizes = [10, 10, 0.1, 10, 0.1, 0.1, 10, 0.1, 10, 10]
        return [update(size * torch.randn(4, 3)) for size in sizes], net.state_dict()

    results, _ = compare(script, replays=6, programs=2)
    assert {is_large for _, is_large in results} == {True, False}


def test_training_mode_freezing_and_hooks():
    def script(jit):
        (last, descend), results = regression(), []
        net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), last)
        update = jit(lambda x: descend(net(x).square().mean()))
        changes = [
            *(net.eval, net.train, net.eval),
            lambda: last.bias.requires_grad_(False),
            lambda: last.register_forward_hook(lambda module, x, y: 2 * y),
            lambda: last.weight.register_hook(lambda grad: -grad),
            lambda: setattr(last.weight, "data", torch.ones(1, 3)),
            net.share_memory,
            lambda: net.__setitem__(1, nn.Tanh()),
        ]
        for change in [list, *changes]:
            change()
            results += [update(torch.randn(8, 3)) for _ in range(4)]
        return results, net.state_dict()

    compare(script, replays=20)


def test_a_small_numpy_array_that_the_script_writes_into():
    def script(jit):
        weights, results = np.ones(3, np.float32), []
        update = jit(lambda x: x * torch.from_numpy(weights) * float(weights[0]))
        for step in range(12):
            weights[:] = 1 + step // 4
            results.append(update(torch.randn(3)))
        return results

    compare(script, replays=6)


def test_what_the_function_does_not_read_may_change_freely():
    class Trainer:
        def __init__(self):
            self.net, self.descend = regression()
            self.frames, self.history, self.replay = 0, [], np.zeros(10**6)

        def update(self, x):
            return self.descend(self.net(x).square().mean())

    def script(jit):
        trainer = Trainer()
        update = jit(trainer.update)
        for _ in range(20):
            trainer.frames += 4
            trainer.history.append(update(torch.randn(4, 3)))
        return trainer.history

    compare(script, replays=16, programs=1)


def test_a_rare_effect_runs_in_torch(capsys):
    def script(jit):
        net, descend = regression()

        @jit
        def update(x, step):
            loss = descend(net(x).square().mean())
            if step % 60 == 5:
                print(f"step {step}: {loss.item():.3f}")
            return loss

        return [update(torch.randn(4, 3), step) for step in range(200)]

    compare(script, replays=190)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 8
    assert lines[:4] == lines[4:]


def appending():
    losses = []
    return lambda loss, step: losses.append(loss.item())


def queueing():
    recent = collections.deque(maxlen=2)
    return lambda loss, step: recent.append(loss.detach())


def counting():
    counter = itertools.count()
    return lambda loss, step: next(counter)


def drawing():
    rng = np.random.default_rng(0)
    return lambda loss, step: rng.normal()


def rebinding():
    target = torch.zeros(())
    return lambda loss, step: setattr(target, "data", loss.detach().clone())


HERE = r"test_python_state.py:\d+"
REFUSED = {
    "a list": (appending, "changes `losses`. Return the values"),
    "a deque": (queueing, "changes `recent`"),
    "an iterator": (counting, "`counter`, which is an iterator"),
    "a generator of NumPy's": (drawing, "draws from `rng`"),
    "new data": (rebinding, "replaces `target.data`. Write into it"),
    "NumPy's draw": (lambda: lambda *_: np.random.rand(), "NumPy's global generator"),  # noqa: NPY002
    "Python's draw": (lambda: lambda *_: random.random(), f"calls `random` at .*{HERE}"),
    "a seed": (lambda: lambda *_: torch.manual_seed(0) and None, f"at .*{HERE}"),
    "the time": (lambda: lambda *_: time.time(), f"calls `time` at .*{HERE}"),
    "printing": (lambda: lambda *_: print("hello"), f"calls `print` at .*{HERE}"),
    "numpy": (lambda: lambda loss, _: loss.detach().numpy() * 2, f"calls `numpy` at .*{HERE}"),
    "float": (lambda: lambda loss, _: float(loss.detach()), f"at .*{HERE}"),
    "C's maths": (lambda: lambda _, step: math.cos(step), f"needs at .*{HERE} keeps changing"),
    "a new object": (lambda: lambda *_: Settings(), "returns or stores a new Settings"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_program_can_repeat_is_refused_with_every_update_made_once(name):
    make, message = REFUSED[name]

    def script(jit, steps):
        torch.manual_seed(0)
        (net, descend), extra, done = regression(), make(), 0

        @jit
        def update(x, step):
            loss = net(x).square().mean()
            return extra(loss, step), descend(loss)

        try:
            for done in range(1, steps + 1):
                update(torch.ones(4, 3), done)
        except ValueError as error:
            return net.state_dict(), done, str(error)
        return net.state_dict(), done, ""

    weights, steps, error = script(bridge.jit, 15)
    with pytest.raises(ValueError, match=f"`update`.*{message}"):
        raise ValueError(error)
    assert_same(weights, script(lambda function: function, steps)[0])
