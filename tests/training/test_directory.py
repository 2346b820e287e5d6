"""Nothing is lost: checkpoints, resuming and saved policies."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jrl
from jrl.specs import Discrete
from jrl.training import load_policy
from tests.agents import tiny
from tests.training import child
from tests.training.tasks import bits, stop_at

OBSERVATIONS = np.random.default_rng(0).normal(size=(64, 4)).astype("f")
VERSION_1 = Path(__file__).with_name("run_v1")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, child.dqn(directory, tensorboard=True)


def test_a_run_killed_during_a_save_ends_with_the_same_bits(finished, tmp_path):
    command = [sys.executable, "-m", "tests.training.child", "killed_while_saving", tmp_path]
    assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 3
    assert load_policy(tmp_path)(OBSERVATIONS).shape == (64,)

    rows, unbroken = [], finished[1]
    resumed = child.dqn(tmp_path, callback=rows.append)
    assert [row["step"] for row in rows] == [480, 640]
    assert bits(resumed.state) == bits(unbroken.state)
    assert_array_equal(resumed.metrics["loss"], unbroken.metrics["loss"])
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [160, 320, 480, 640]


def test_a_finished_run_is_returned_as_it_was(finished):
    directory, run = finished
    assert bits(child.dqn(directory, callback=pytest.fail).state) == bits(run.state)
    assert (
        json.loads((directory / "settings.json").read_text())["versions"]["jax"] == jax.__version__
    )
    assert b"episode_return" in next((directory / "tensorboard").iterdir()).read_bytes()


def test_a_saved_policy_has_its_normaliser(finished):
    directory, run = finished
    policy = load_policy(directory)
    assert bits(policy) == bits(run.policy)
    assert_array_equal(policy(OBSERVATIONS), run.policy(OBSERVATIONS))
    with pytest.raises(
        ValueError, match=r"policy\.npz has \(16,\) for '.*bias.*', where .* \(8,\)"
    ):
        load_policy(directory, jrl.agents.DQN(hidden=(8,)))


def test_other_settings_are_refused_by_name(finished):
    with pytest.raises(ValueError, match="'seed' was 0 and is 1; 'steps' was 640 and is 320"):
        child.dqn(finished[0], seed=1, steps=320)
    with pytest.raises(ValueError, match=r"'options\.gamma' was 0\.99 and is 0\.9;.*'transforms'"):
        jrl.train(jrl.agents.DQN(gamma=0.9), child.cartpole().env, steps=640, directory=finished[0])


def test_another_env_with_the_same_specs_is_refused(finished):
    env = jrl.envs.from_gymnasium("CartPole-v0")
    with pytest.raises(ValueError, match="'env' was CartPole-v1 and is CartPole-v0"):
        jrl.train(jrl.agents.DQN(), env, steps=640, directory=finished[0])


def test_damaged_and_newer_files_are_refused_by_name(finished, tmp_path):
    directory = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(directory / "checkpoints/640/state")
    shutil.rmtree(directory / "checkpoints/480/state")
    with pytest.raises(ValueError, match="640 is damaged"):
        child.dqn(directory)
    policy = directory / "policy.npz"
    policy.write_bytes(policy.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"policy\.npz is damaged"):
        load_policy(directory)
    np.savez(policy, header=json.dumps({"format_version": 3}))
    with pytest.raises(ValueError, match=r"policy\.npz has format 3"):
        load_policy(policy)
    (directory / "settings.json").write_text(json.dumps({"format_version": 3, "settings": {}}))
    with pytest.raises(ValueError, match=r"settings\.json has format 3"):
        child.dqn(directory)
    (directory / "settings.json").unlink()
    with pytest.raises(FileExistsError, match="not a run"):
        child.dqn(directory)


def test_a_run_of_format_1_resumes_and_its_policy_acts(tmp_path):
    """The sample is `child.dqn`, stopped after its first report."""
    directory = shutil.copytree(VERSION_1, tmp_path / "run")
    assert set(np.unique(load_policy(directory)(OBSERVATIONS))) == {0, 1}
    rows = []
    run = child.dqn(directory, callback=rows.append)
    assert ([row["step"] for row in rows], run.state.buffer.size) == ([320, 480, 640], 640)


def test_a_run_of_format_2_resumes_and_its_policies_act(tmp_path):
    """The sample is `child.dqn` with an evaluation, stopped after its first report."""
    directory = shutil.copytree(VERSION_1.with_name("run_v2"), tmp_path / "run")
    assert bits(load_policy(directory)) == bits(load_policy(directory, best=True))
    assert set(np.unique(load_policy(directory)(OBSERVATIONS))) == {0, 1}
    run = child.dqn(directory)
    assert (run.metrics["step"].tolist(), run.state.buffer.size) == ([160, 320, 480, 640], 640)
    assert bits(run.best_policy) == bits(load_policy(VERSION_1.with_name("run_v2"), best=True))


def test_a_run_on_a_dataset_resumes_exactly_and_only_on_that_data(tmp_path):
    def run(data=tiny.dataset(True), **options):  # noqa: B008
        agent = jrl.agents.IQL(hidden=(8,), batch_size=16)
        options |= {"steps": 10, "report_every": 5, "checkpoint_seconds": 0, "progress": False}
        return jrl.train(agent, data, **options)

    with pytest.raises(KeyboardInterrupt):
        run(directory=tmp_path, callback=stop_at(5))
    with pytest.raises(ValueError, match=r"'dataset\.digest'"):
        run(tiny.dataset(True).rescale_rewards(2), directory=tmp_path)
    assert bits(run(directory=tmp_path).state) == bits(run().state)


def test_a_host_env_resumes_with_its_statistics_and_new_episodes(tmp_path):
    def run(**options):
        env = jrl.envs.NormalizeObservation(jrl.envs.from_gymnasium("CartPole-v1"))
        agent = jrl.agents.DQN(hidden=(8,), warmup_steps=4, n_step=1)
        options |= {"steps": 8, "report_every": 4, "checkpoint_seconds": 0, "progress": False}
        return jrl.train(agent, env, directory=tmp_path, **options)

    with pytest.raises(KeyboardInterrupt):
        run(callback=stop_at(4))
    resumed = run()
    assert resumed.state.buffer.read(np.arange(8))["next"]["truncated"].tolist().index(True) == 3
    assert (
        round(float(resumed.policy.normalizers[0].moments[0].count)) == 10
    )  # Eight steps and two resets.
    assert bits(run().policy) == bits(resumed.policy)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    batches = [tiny.dataset(True)[:16] for _ in range(4)]
    batches[3]["next"]["reward"] = np.full(16, np.nan, "f")
    options = {"report_every": 2, "checkpoint_seconds": 0, "action_spec": Discrete(2)}
    agent = jrl.agents.IQL(hidden=(8,), batch_size=16)
    with pytest.raises(FloatingPointError, match="'loss_qvalue' became NaN or infinite at step 4"):
        jrl.train(agent, batches, steps=10, directory=tmp_path, progress=False, **options)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]
