"""A script that is built twice from one seed, and run with and without `bridge.jit`."""

import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten

import bridge
from bridge.updates._executable import Executable
from bridge.updates._program import Program


def assert_same(ours, theirs, tolerance=1e-4):
    (ours, structure), (theirs, expected) = tree_flatten(ours), tree_flatten(theirs)
    assert structure.num_leaves == expected.num_leaves
    for x, y in zip(ours, theirs, strict=True):
        assert type(x) is type(y)
        if isinstance(y, torch.Tensor | float):
            torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        else:
            assert x == y


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def run(script, jit):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return script(jit), torch.rand(1)  # The draw shows that both used the same noise.


def compare(script, *, replays=3, programs=None, tolerance=1e-4):
    """`script(jit)` returns all that must agree. At least `replays` calls must not run in torch.

    `programs` is the number that XLA must compile.
    """
    with spy(Executable, "__call__") as ran, spy(Program, "_take") as replayed:
        ours = run(script, bridge.jit)
    assert_same(ours, run(script, lambda function: function), tolerance)
    assert replayed.call_count >= replays
    assert programs in (None, len({id(call.args[0]) for call in ran.call_args_list}))
    return ours[0]
