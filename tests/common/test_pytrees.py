"""Dataclasses that are pytrees, and the programs that `jit` finds for them."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jrl
from jrl._common.pytrees import pytree
from jrl.specs import Box


@pytree
@dataclasses.dataclass(frozen=True)
class Line:
    slope: float
    name: str = dataclasses.field(metadata={"static": True})
    offset: float = 0.0


def test_static_fields_are_structure_and_the_others_are_leaves_by_name():
    line = Line(2.0, "a", 3.0)
    paths = [(jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(line)]
    assert paths == [(".slope", 2.0), (".offset", 3.0)]
    assert jax.tree.map(lambda x: -x, line) == Line(-2.0, "a", -3.0)
    assert jax.tree.structure(line) == jax.tree.structure(Line(0.0, "a"))
    assert jax.tree.structure(line) != jax.tree.structure(Line(2.0, "b", 3.0))


def test_each_subclass_of_an_agent_runs_its_own_code_under_jit():
    # Equal structures share a program only where their hashes meet, so it takes many classes.
    @jax.jit
    def number_of(agent):
        return agent.number

    agents = [type("Mine", (jrl.agents.DQN,), {"number": number})() for number in range(150)]
    assert [int(number_of(agent)) for agent in agents] == list(range(150))


def scaling_by(factor):
    """A network of a class of its own, which JAX's `==` cannot tell from the others."""

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scaling:
        weight: float

        def __call__(self, observation):
            return factor * self.weight * observation

    return jrl.Networks(actor=Scaling(np.float32(1)))


def test_each_class_of_network_runs_its_own_code_in_a_loss_and_in_an_update():
    batch = {"observation": np.ones((1, 1), "f"), "action": np.zeros((1, 1), "f")}
    key, agent = jax.random.key(0), jrl.agents.BC()
    for factor in range(60):
        nets = scaling_by(factor)
        assert jrl.losses.bc(nets, batch)[0] == factor**2
        assert type(jrl.losses.soft_update(nets, nets).actor) is type(nets.actor)
        state = agent.replace(networks=nets).init(key, Box((1,)), Box((1,)))
        learned, _ = jax.eval_shape(agent.update, state, batch, key)
        assert type(learned.nets.actor) is type(nets.actor)


def test_objects_of_two_classes_never_have_one_structure():
    class Mine(jrl.agents.SAC): ...

    replay = jrl.replay
    objects = jrl.agents.SAC(), Mine(), replay.Uniform(), replay.WithoutReplacement()
    for one, other in itertools.combinations(objects, 2):
        assert jax.tree.structure(one) != jax.tree.structure(other)


def test_a_field_that_the_constructor_does_not_take_is_refused():
    with pytest.raises(ValueError, match="'width' of Wide has init=False"):

        class Wide(jrl.agents.DQN):
            width: int = dataclasses.field(default=1, init=False)
