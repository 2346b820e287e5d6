import importlib
import os

import pytest

import bridge


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.4"}, None),
    ],
)
def test_importing_leaves_a_gpus_memory_to_torch_unless_the_user_has_chosen(
    chosen, expected, monkeypatch
):
    monkeypatch.setattr(os, "environ", dict(chosen))
    importlib.reload(bridge)
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected
