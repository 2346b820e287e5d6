"""Directories that jrl wrote in format 1."""

import shutil
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jrl.training import load_policy
from tests.training import child
from tests.training.tasks import bits

OBSERVATIONS = np.random.default_rng(0).normal(size=(64, 4)).astype("f")
SAMPLES = Path(__file__).parents[1]


def test_a_run_of_format_1_resumes_and_its_policy_acts(tmp_path):
    """The sample is `child.dqn`, stopped after its first report."""
    directory = shutil.copytree(SAMPLES / "run_v1", tmp_path / "run")
    assert set(np.unique(load_policy(directory)(OBSERVATIONS))) == {0, 1}
    rows = []
    run = child.dqn(directory, callback=rows.append)
    assert ([row["step"] for row in rows], run.state.buffer.size) == ([320, 480, 640], 640)


def test_a_run_of_format_1_keeps_its_networks_and_its_actions(tmp_path):
    """The sample was written under a path with brackets, and so Orbax never merged its files."""
    directory = shutil.copytree(SAMPLES / "frames_v1", tmp_path / "hidden=[4]")
    with np.load(directory / "acted.npz") as acted:
        frames, actions, weights = acted["frames"], acted["actions"], acted["weights"]
    assert_allclose(load_policy(directory)(frames), actions, rtol=1e-5)
    assert_array_equal(child.frames(directory).state.agent.nets.actor.mlp.layers[0].kernel, weights)

    longer = child.frames(directory, steps=24)
    assert longer.state.agent.updates == 24
    assert longer.state.agent.nets.actor.mlp.layers[0].kernel.shape == weights.shape
    assert bits(load_policy(directory)) == bits(longer.policy)
    started = child.frames(tmp_path / "next", start=directory)
    assert bits(load_policy(tmp_path / "next")) == bits(started.policy)
    assert child.frames().state.agent.nets.actor.mlp.layers[0].kernel.shape != weights.shape
