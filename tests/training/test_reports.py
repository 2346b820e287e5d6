"""Evaluations and hooks."""

import functools
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jrl
from jrl.agents import PPO
from jrl.training import STOP, Evaluation, load_policy
from tests.training import child, tasks
from tests.training.tasks import bits, stop_at

train = functools.partial(jrl.train, progress=False)


def test_evaluation_fills_the_metrics_keeps_the_best_and_leaves_the_run_alone(tmp_path):
    evaluation, runs = Evaluation(child.cartpole(), every=250, episodes=4), []
    options = {"evaluation": evaluation, "on_report": lambda row, run: runs.append(run)}
    with pytest.raises(KeyboardInterrupt):
        child.dqn(tmp_path, callback=stop_at(320), **options)
    run = child.dqn(tmp_path, **options)
    assert bits(run.state) == bits(child.dqn().state)
    returns = run.metrics["evaluation_return"]
    assert run.metrics["step"].tolist() == [160, 256, 320, 480, 512, 640]
    assert np.isfinite(returns).tolist() == [False, True, False, False, True, True]
    best = len(returns) - 1 - np.nanargmax(returns[::-1])
    assert bits(run.best_policy) == bits(runs[best].policy)
    assert bits(load_policy(tmp_path, best=True)) == bits(run.best_policy)
    again = jrl.evaluate(run.best_policy, child.cartpole(), episodes=4, seed=1)
    assert again.mean() == returns[best]


def test_a_run_stops_at_its_target_and_stays_stopped(tmp_path):
    evaluation = Evaluation(child.cartpole(), every=320, episodes=4, stop_at=5)
    run = child.dqn(tmp_path, evaluation=evaluation, checkpoint_seconds=1e9)
    assert run.metrics["step"].tolist() == [160, 320]
    assert bits(child.dqn(tmp_path, evaluation=evaluation, callback=pytest.fail).state) == bits(
        run.state
    )


def test_a_hook_adds_metrics_and_stops_the_run_with_everything_saved(tmp_path):
    def hook(row, run):
        assert run.metrics["step"][-1] == row["step"] == run.state.buffer.size
        return STOP if row["step"] == 320 else {"updates": run.state.agent.updates}

    stopped = child.dqn(tmp_path, on_report=hook, checkpoint_seconds=1e9)
    assert_array_equal(stopped.metrics["updates"], [32, np.nan])
    assert bits(load_policy(tmp_path)) == bits(stopped.policy)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["updates"] == 32
    assert bits(child.dqn(tmp_path, on_report=hook).state) == bits(child.dqn().state)
    with pytest.raises(ValueError, match="'step', which is a metric of the run already"):
        child.dqn(on_report=lambda row, run: {"step": 0})
    with pytest.raises(TypeError, match="expected None, a dict of numbers or STOP"):
        child.dqn(on_report=lambda row, run: True)


def test_info_keys_become_metrics_and_evaluate_gives_details_and_a_video():
    def make():
        return jrl.envs.from_gymnasium(tasks.Menu, num_envs=4, info_keys=("success",))

    agent = PPO(hidden=(16,), learning_rate=0.01, rollout_steps=16, epochs=4)
    evaluation = Evaluation(make(), every=2_048, episodes=20)
    run = train(agent, make(), steps=2_048, evaluation=evaluation, policy_device="cpu")
    assert run.metrics["success"][:3].mean() < 0.7 < 0.9 < run.metrics["evaluation_success"][-1]

    seen = jrl.evaluate(run.policy, make(), episodes=20, seed=1, video=True)
    assert_array_equal(seen.returns, jrl.evaluate(run.policy, make(), episodes=20, seed=1))
    assert seen.info["success"].mean() == run.metrics["evaluation_success"][-1]
    assert (seen.lengths.tolist(), seen.video[:, 0, 0, 0].tolist()) == ([4] * 20, [0, 1, 2, 3])
