"""Every way out of a run that leaves Python alive saves it first, unless its state is bad."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jrl
from jrl.training import Evaluation, load_policy
from tests.agents import tiny
from tests.training import child, kills
from tests.training.tasks import bits, checkpoints

OBSERVATIONS = np.random.default_rng(0).normal(size=(64, 4)).astype("f")
dqn = functools.partial(child.dqn, checkpoint_seconds=1e9)


def test_a_run_killed_during_a_save_ends_with_the_same_bits(tmp_path):
    command = [sys.executable, "-m", "tests.training.child", "killed_while_saving", tmp_path]
    assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 3
    assert load_policy(tmp_path)(OBSERVATIONS).shape == (64,)

    rows, unbroken = [], dqn()
    resumed = child.dqn(tmp_path, callback=rows.append)
    assert [row["step"] for row in rows] == [480, 640]
    assert bits(resumed.state) == bits(unbroken.state)
    assert_array_equal(resumed.metrics["loss"], unbroken.metrics["loss"])
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [160, 320, 480, 640]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_saves_do_not_wait_for_reports_and_a_signal_saves_too(tmp_path, number):
    command = [sys.executable, "-m", "tests.training.child", "endless", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not (seen := checkpoints(tmp_path)):
                assert process.poll() is None
                time.sleep(0.05)
            time.sleep(0.2)
            process.send_signal(number)
            assert process.wait(120) == -number
        finally:
            process.kill()
    assert checkpoints(tmp_path)[-1] > seen[-1]
    assert (tmp_path / "metrics.jsonl").read_text() == ""


def test_a_run_killed_at_random_moments_ends_with_the_same_bits(tmp_path):
    assert kills.main(tmp_path, kills=2) >= 1


@pytest.mark.parametrize("step", [320, 640])
def test_after_a_hook_raises_the_run_goes_on_with_that_report(tmp_path, step):
    with pytest.raises(ZeroDivisionError):
        dqn(tmp_path, on_report=lambda row, run: {"x": 1 / (row["step"] - step)})
    assert checkpoints(tmp_path) == [step]
    rows, unbroken = [], dqn()
    resumed = dqn(tmp_path, callback=rows.append)
    assert rows[0]["step"] == step
    assert bits(resumed.state) == bits(unbroken.state)
    assert_array_equal(resumed.metrics["loss"], unbroken.metrics["loss"])
    assert dqn(tmp_path, callback=pytest.fail).metrics["step"].tolist() == [160, 320, 480, 640]


def test_the_advice_about_an_endless_evaluation_works(tmp_path):
    with pytest.raises(RuntimeError, match="raise 'max_steps'"):
        dqn(tmp_path, evaluation=Evaluation(child.endless_env(), 160, 1, max_steps=10))
    assert checkpoints(tmp_path) == [160]
    run = dqn(tmp_path, evaluation=Evaluation(child.endless_env(), 160, 1, max_steps=1e3))
    assert run.metrics["evaluation_length"].tolist() == [100] * 4


def test_a_source_that_fails_between_reports_loses_no_update(tmp_path):
    agent, batch = jrl.agents.IQL(hidden=(8,), batch_size=16), tiny.dataset(True)[:16]
    options = {"steps": 10, "report_every": 10, "action_spec": jrl.specs.Discrete(2)}
    train = functools.partial(jrl.train, agent, progress=False, **options)
    with pytest.raises(ValueError, match="ran out"):
        train(iter([batch] * 7), directory=tmp_path)
    assert checkpoints(tmp_path) == [7]
    resumed, unbroken = train([batch], directory=tmp_path), train([batch])
    assert bits(resumed.state) == bits(unbroken.state)
    assert resumed.metrics["loss_qvalue"] == unbroken.metrics["loss_qvalue"]


def test_a_programs_own_signal_handler_runs_after_the_save(tmp_path):
    def hook(row, run):
        if row["step"] == 320:
            signal.raise_signal(signal.SIGTERM)

    saved = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved.extend(checkpoints(tmp_path)))
    try:
        run = dqn(tmp_path, on_report=hook)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(saved) == 1
    assert 320 <= saved[0] < run.metrics["step"][-1] == 640


def test_a_sigterm_that_ends_the_workers_too_leaves_a_checkpoint(tmp_path):
    command = [sys.executable, "-m", "tests.training.child", "with_workers", tmp_path]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            first_report = json.loads(process.stdout.readline())
            os.killpg(process.pid, signal.SIGTERM)
            assert process.wait(300) == -signal.SIGTERM
        finally:
            process.kill()
    assert checkpoints(tmp_path)[-1] >= first_report["step"]
