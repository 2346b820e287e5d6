"""Dataclasses that are pytrees, and the programs that `jit` finds for them."""

import dataclasses
import itertools

import jax
import pytest

import jrl
from jrl._common.pytrees import pytree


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
