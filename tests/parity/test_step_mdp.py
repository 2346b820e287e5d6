import itertools

import jax
import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl.envs import step_mdp as torch_step_mdp

from jrl.envs import step_mdp

FLAGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
OPTIONS = [dict(zip(FLAGS, v, strict=True)) for v in itertools.product((False, True), repeat=4)]
NESTED_KEYS = {f"{key}_keys": ("agent", key) for key in ("reward", "done", "action")}


def leaves(first, *keys):
    return {key: torch.tensor(float(i)) for i, key in enumerate(keys, first)}


ROOT = leaves(0, "observation", "action", "done", "other")
NEXT = leaves(4, "observation", "reward", "done", "terminated")


def plain(data):
    if isinstance(data, LazyStackedTensorDict):
        return tuple(plain(member) for member in data.tensordicts)
    if isinstance(data, tuple):
        return tuple(map(plain, data))
    if isinstance(data, torch.Tensor):
        return data.tolist()
    return {key: plain(value) for key, value in data.items()}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("nested", [False, True])
def test_the_32_benchmark_cases(nested, options):
    batch = {"agent": ROOT, "next": {"agent": NEXT}} if nested else ROOT | {"next": NEXT}
    options = options | NESTED_KEYS if nested else options
    before = plain(batch)
    assert plain(step_mdp(batch, **options)) == plain(torch_step_mdp(TensorDict(batch), **options))
    assert plain(batch) == before


@pytest.mark.parametrize("options", OPTIONS)
def test_lists_of_keys_and_groups_left_empty(options):
    batch = ROOT | {"team": leaves(8, "move"), "next": NEXT | {"score": leaves(9, "goals")}}
    options = options | {
        "reward_keys": ["reward", ("score", "goals")],
        "done_keys": ["done", "terminated"],
        "action_keys": ["action", ("team", "move")],
    }
    assert plain(step_mdp(batch, **options)) == plain(torch_step_mdp(TensorDict(batch), **options))


def unlike(entries):
    """Three agents with observations of size 3, 2 and 2, and a sensor that two have."""
    value = entries["observation"]
    return tuple(
        entries | {"observation": value.expand(size)} | ({"sensor": value + 10} if i < 2 else {})
        for i, size in enumerate((3, 2, 2))
    )


def lazy(members):
    return LazyStackedTensorDict(*map(TensorDict, members))


@pytest.mark.parametrize("options", OPTIONS)
def test_a_stack_of_unlike_transitions(options):
    batch = tuple(a | {"next": b} for a, b in zip(unlike(ROOT), unlike(NEXT), strict=True))
    assert plain(step_mdp(batch, **options)) == plain(torch_step_mdp(lazy(batch), **options))


@pytest.mark.parametrize("options", OPTIONS)
def test_unlike_agents_under_a_key_are_each_stepped_as_torchrl_steps_one(options):
    batch = {"agent": unlike(ROOT), "next": {"agent": unlike(NEXT)}}
    expected = tuple(
        plain(torch_step_mdp(TensorDict(a | {"next": b}), **options))
        for a, b in zip(unlike(ROOT), unlike(NEXT), strict=True)
    )
    result = plain(step_mdp(batch, **options, **NESTED_KEYS))
    assert result == {"agent": expected}
    assert [agent.get("sensor") for agent in result["agent"]] == [14, 14, None]


def test_it_shares_arrays_and_works_under_jit():
    batch = {
        "observation": (np.zeros(2), np.zeros(3)),
        "next": {"observation": (np.ones(2), np.ones(3))},
    }
    assert step_mdp(batch)["observation"][1] is batch["next"]["observation"][1]
    np.testing.assert_array_equal(jax.jit(step_mdp)(batch)["observation"][1], np.ones(3))


def test_a_batch_without_next_is_refused():
    with pytest.raises(KeyError, match="no 'next'"):
        step_mdp({"observation": 0})
