"""A run never uses a program that was compiled before the user's latest edit."""

import types
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import jrl
from jrl.agents import DQN
from jrl.training._rounds.edits import Snapshot
from tests.agents import tiny

SCALE, TABLE = 1.0, np.ones(1)
config = types.ModuleType("config")
config.options = types.SimpleNamespace(bonus=0.0)


@jax.jit
def scaled(x):
    return x * SCALE * TABLE[0] + config.options.bonus


class Mine(jrl.agents.A2C):
    w = 1.0

    def weight(self):
        return scaled(self.w)

    def loss(self, state, batch, key):
        total, info = super().loss(state, batch, key)
        return total, info | {"w": self.weight()}


def test_an_edit_takes_effect_and_an_unchanged_class_compiles_nothing(monkeypatch):
    def run(seed=0):
        agent = Mine(hidden=(), rollout_steps=1)
        found = jrl.train(agent, tiny.make(True), steps=8, seed=seed, progress=False).metrics["w"]
        return found.item(), jax.extend.backend.get_backend().live_executables()

    first, programs = run()
    assert first == 1
    assert {*map(id, run(seed=1)[1])} <= {*map(id, programs)}
    monkeypatch.setattr(Mine, "w", 2.0)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert run()[0] == 6


@pytest.mark.parametrize(
    "edit",
    [
        lambda patch: patch.setattr(Mine, "w", 2.0),
        lambda patch: patch.setattr(Mine, "weight", lambda self: 2.0),
        lambda patch: patch.setattr(Mine.weight, "__code__", (lambda self: 2.0).__code__),
        lambda patch: patch.setattr(jrl.agents.A2C, "loss", None),
        lambda patch: patch.setitem(globals(), "SCALE", 2.0),
        lambda patch: patch.setattr(config.options, "bonus", 1.0),
        lambda patch: np.negative(TABLE, out=TABLE),
    ],
)
def test_each_kind_of_edit_is_seen(monkeypatch, edit):
    monkeypatch.setitem(globals(), "TABLE", np.ones(1))
    before = Snapshot(Mine())
    assert not before.is_outdated_by(Snapshot(Mine(gamma=0.5)))
    edit(monkeypatch)
    assert before.is_outdated_by(Snapshot(Mine()))


def test_what_a_built_in_agents_schedule_reads_counts_too(monkeypatch):
    agent = jrl.agents.A2C(learning_rate=lambda count: SCALE)
    before = Snapshot(agent)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert before.is_outdated_by(Snapshot(agent))


def test_values_that_raise_when_they_are_read_stop_nothing():
    def holding(value):
        return Snapshot(lambda: value)

    assert id(np.ma.masked) in holding(np.ma.masked).places
    dead = weakref.proxy(set())
    assert holding(dead).is_outdated_by(holding(dead))


def test_an_edit_to_a_network_reaches_the_loss():
    scale = [1.0]

    class Scaled(nnx.Linear):
        def __call__(self, x):
            return scale[0] * super().__call__(x)

    def first_loss():
        agent = DQN(networks=jrl.Networks(q=Scaled(2, 2, rngs=nnx.Rngs(0))), gamma=0.0)
        return jrl.train(agent, data, steps=1, progress=False).metrics["loss"][0]

    data = tiny.dataset(True)
    first_loss()
    scale[0] = 0.0
    edited = first_loss()
    jax.clear_caches()
    assert edited == first_loss()
