"""What 0.2 stored opens by the call that made it, although that call now builds something else."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jrl
from jrl.agents import CrossQ
from jrl.networks import BoundedGaussianActor, TanhGaussianActor
from jrl.training import load_policy
from jrl.training._store.changed_defaults import CHANGES
from tests.training.former_calls import AGENTS, OFFLINE_DQN, actions, train
from tests.training.tasks import bits

SAMPLES = Path(__file__).parents[1] / "defaults_v2"


def test_each_change_has_a_sample():
    sampled = {name for agent in AGENTS.values() for name in CHANGES[type(agent).__name__]}
    assert sampled == {name for changes in CHANGES.values() for name in changes}


@pytest.mark.parametrize("name", AGENTS)
def test_a_stored_policy_acts_as_it_did(name):
    expected = np.load(SAMPLES / name / "expected.npz")["actions"]
    for agent in (None, AGENTS[name]):
        assert_allclose(actions(load_policy(SAMPLES / name, agent)), expected, atol=1e-5)


@pytest.mark.parametrize("name", AGENTS)
def test_a_stored_run_goes_on_as_it_would_have(name, tmp_path):
    directory = shutil.copytree(SAMPLES / name, tmp_path / "run")
    run = train(name, directory=directory)
    assert run.kept_settings == tuple(sorted(CHANGES[type(AGENTS[name]).__name__]))
    for metric, value in np.load(directory / "expected.npz").items():
        if metric != "actions":
            assert_allclose(run.metrics[metric][-1], value, rtol=1e-4, err_msg=metric)
    # Its files are now today's, and it still keeps those settings.
    assert bits(train(name, directory=directory).state) == bits(run.state)
    for agent in (None, AGENTS[name]):
        assert bits(load_policy(directory, agent)) == bits(run.policy)
    before, after = (
        jrl.results.load(path).runs[0].settings for path in (SAMPLES / name, directory)
    )
    learned = {"env"} if before.get("env") is None else set()  # 0.2 named only envs with an id.
    learned |= {"output_scale"} - set(run.kept_settings)  # 0.2 had no such setting.
    assert {key for key in after if after[key] != before.get(key)} - learned == {"folder"}


def test_dqn_goes_on_with_single_steps_on_a_dataset(tmp_path):
    directory = shutil.copytree(SAMPLES / "dqn", tmp_path / "run")
    with pytest.raises(ValueError, match="n_step' was 1 and is 3"):
        train("dqn", OFFLINE_DQN.replace(n_step=3), directory=directory)
    run = train("dqn", OFFLINE_DQN, directory=directory)
    assert_allclose(run.metrics["loss"][-1], np.load(directory / "expected.npz")["loss"], rtol=1e-4)


def test_a_class_of_your_own_keeps_the_networks_of_the_one_that_it_extends():
    class Mine(CrossQ):
        pass

    policy = load_policy(SAMPLES / "crossq", Mine(hidden=(4,), critic_hidden=(6,)))
    assert bits(policy) == bits(load_policy(SAMPLES / "crossq"))


def test_runs_that_start_from_a_stored_one_hand_its_networks_on(tmp_path):
    train("iql", start=SAMPLES / "iql", directory=tmp_path)
    second = train("iql", start=tmp_path)
    third = train("iql", start=second)
    assert isinstance(third.state.agent.nets.actor, TanhGaussianActor)
    assert third.state.agent.updates == 16 + 3 * 32
    assert train("cql", start=SAMPLES / "cql").kept_settings == ()  # Only networks are handed on.


def test_a_new_run_keeps_nothing_and_other_changes_are_still_refused(tmp_path):
    assert isinstance(train("iql").state.agent.nets.actor, BoundedGaussianActor)
    train("iql", AGENTS["iql"].replace(squashed=True), directory=tmp_path / "new")
    with pytest.raises(ValueError, match="squashed' was True and is False"):
        train("iql", directory=tmp_path / "new")
    directory = shutil.copytree(SAMPLES / "crossq", tmp_path / "old")
    with pytest.raises(ValueError, match="batch_norm' was renorm and is batch"):
        train("crossq", AGENTS["crossq"].replace(batch_norm="batch"), directory=directory)
