"""Evaluating, stopping, extending, and going on from data to an env."""

import functools
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl.agents import CQL, DQN, IQL, PPO, policies
from jrl.replay import Prioritized
from jrl.training import STOP, Evaluation, load_policy
from jrl.training._rounds import driver
from tests.agents import tiny
from tests.training import child, tasks
from tests.training.tasks import bits, stop_at

train = functools.partial(jrl.train, progress=False)
SMALL = IQL(
    hidden=(8,), batch_size=16, gamma=0.5, tau=0.1, temperature=30.0, normalize_observations=True
)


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


def test_more_steps_go_on_in_the_same_directory_with_a_larger_buffer(tmp_path):
    short = child.dqn(tmp_path, steps=320)
    rows = short.state.buffer.read(short.state.buffer.indices())
    long = child.dqn(tmp_path)
    assert long.metrics["step"].tolist() == [160, 320, 480, 640]
    assert (long.state.buffer.size, long.state.agent.updates) == (640, 19 * 8)
    assert bits(long.state.buffer.read(long.state.buffer.indices()[:40])) == bits(rows)
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["steps"] == 640


@pytest.mark.parametrize("by_directory", [False, True])
def test_start_takes_over_a_whole_run_and_leaves_it_as_it_was(tmp_path, by_directory):
    earlier = child.dqn(tmp_path)
    before, buffer = bits(earlier.state), earlier.state.buffer
    env = jrl.envs.NormalizeObservation(jrl.envs.from_gymnasium("CartPole-v1", num_envs=4))
    agent = DQN(hidden=(16,), warmup_steps=10_000, sampler=Prioritized())
    with pytest.warns(UserWarning, match="a run of 16 steps makes no update"):
        run = train(agent, env, steps=16, start=tmp_path if by_directory else earlier)
    assert bits(earlier.state) == before
    assert bits(run.state.agent) == bits(earlier.state.agent)
    counts = [float(r.state.collector.env.own[0].count) for r in (earlier, run)]
    assert round(counts[1] - counts[0]) == 4 + 16

    # Eight envs' steps are dealt out to four, each env's in one piece that ends as an episode does.
    old, new = buffer.indices().T, run.state.buffer.indices()[:160].T.reshape(8, 80)
    assert_array_equal(run.state.buffer.read(new)["observation"], buffer.read(old)["observation"])
    assert run.state.buffer.read(new[:, -1])["next"]["done"].all()
    assert_allclose(run.state.buffer.priorities(new), buffer.priorities(old), rtol=1e-4)


def test_start_refuses_what_would_mean_something_else(tmp_path):
    earlier, env = child.dqn(tmp_path), child.cartpole()
    for start in (earlier, tmp_path):
        with pytest.raises(ValueError, match=r"other networks: .* something else for 'q'"):
            train(DQN(hidden=(16,), activation="tanh"), env, steps=2_000, start=start)
    with pytest.raises(ValueError, match=r"'start' has \(16,\) for '.*bias.*'; expected \(8,\)"):
        train(DQN(hidden=(8,)), env, steps=2_000, start=earlier)
    with pytest.raises(ValueError, match="must have the NormalizeObservation"):
        train(DQN(hidden=(16,)), env.env, steps=2_000, start=earlier)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        train(DQN(), env, steps=2_000, start=tmp_path / "nothing")


@pytest.mark.parametrize("agent", [SMALL, CQL(hidden=(8,), batch_size=16)], ids=["IQL", "CQL"])
def test_offline_to_online_is_two_calls(agent, tmp_path):
    data, env = tiny.dataset(True), tiny.make(True)
    offline = train(agent.replace(learning_rate=0.03), data, steps=300)
    options = {"start": offline, "prior_data": data, "steps": 64, "directory": tmp_path}
    online = train(agent.replace(warmup_steps=64), env, **options)
    assert online.state.agent.updates == 300 + 8
    # The policy, and not chance, acted while the buffer filled.
    assert online.state.buffer.read(np.arange(64))["next"]["reward"].mean() > 0.85
    assert_array_equal(load_policy(tmp_path)(tiny.STATES), tiny.BEST_CHOICES)
    with pytest.raises(ValueError, match="'start' is not the run that it started from"):
        train(agent.replace(warmup_steps=64), env, **options | {"start": online})


class Inspecting(DQN):
    """Records an extra while it acts, and reports what its batches hold."""

    def make_policy(self, state, explore, progress):
        def act(nets, observation, key):
            action = policies.greedy(nets, None, 0.5, observation, key)
            return {"action": action, "action_log_prob": -np.ones(8, "f"), "mark": 7 + 0 * action}

        return jax.tree_util.Partial(act, state.nets)

    def loss(self, state, batch, key):
        total, info = super().loss(state, batch, key)
        seen = {"from_data": batch["next"]["reward"] > 10, "marked": batch["mark"] == 7}
        seen |= {"step": batch["next"]["episode_length"], "weight": batch["priority_weight"][-1]}
        return total, info | {name: x.mean() for name, x in seen.items()}


def test_replay_holds_all_that_was_recorded_and_mixes_in_prior_data():
    agent = Inspecting(hidden=(8,), warmup_steps=64, sampler=Prioritized())
    env, data = jrl.envs.EpisodeStatistics(tiny.make(True)), tiny.dataset(True)
    run = train(agent, env, steps=128, prior_data=data.rescale_rewards(1, 20), prior_fraction=0.25)
    last = {name: values[-1] for name, values in run.metrics.items()}
    assert (last["from_data"], last["marked"], last["weight"]) == (0.25, 0.75, 1)
    assert (last["step"], last["info_step"]) == (128, 0.75)
    log_prob = run.state.buffer.read(np.arange(128))["action_log_prob"]
    assert_allclose(log_prob, [np.log(0.5)] * 64 + [-1] * 64)


def test_arguments_that_cannot_take_effect_are_refused():
    env, data, dqn = tiny.make(True), tiny.dataset(True), DQN(hidden=(8,), warmup_steps=0)
    host = jrl.envs.from_gymnasium("CartPole-v1")
    for agent, source, options, message in [
        (PPO(), env, {"prior_data": data}, "mixed into replay"),
        (dqn, env, {"prior_fraction": 0.1}, "no 'prior_data'"),
        (dqn, env, {"prior_data": data, "prior_fraction": 0.001}, "0 of the 64 rows"),
        (dqn, host, {"prior_data": data}, r"has shape \(2,\) for '.*observation'"),
        (dqn, env, {"policy_device": "cpu"}, "'policy_device' would be ignored"),
        (dqn, env, {"checkpoint_seconds": -1}, "'checkpoint_seconds' is -1"),
        (dqn, host, {"evaluation": Evaluation(host)}, "make a second env"),
        (dqn, env, {"evaluation": Evaluation(host)}, "env's 'observation_spec'"),
        (PPO(normalize_observations=True), child.cartpole(), {}, "Keep one of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(agent, source, steps=32, **options)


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


def test_steps_are_counted_beyond_32_bits():
    def hook(row, run):
        return STOP

    run = child.dqn(steps=2**40, on_report=hook)
    assert (run.metrics["step"].tolist(), run.state.buffer.capacity) == ([160], 1_000_000)


def test_rounds_start_again_from_0_without_repeating_themselves(monkeypatch, tmp_path):
    def run(**options):
        return child.dqn(report_every=32, **options)

    plain = run()
    monkeypatch.setattr(driver, "COUNTER_LIMIT", 8)
    wrapped = run()
    assert wrapped.state.rounds == 20 % 8
    assert wrapped.state.agent.updates == plain.state.agent.updates
    assert_array_equal(wrapped.metrics["step"], plain.metrics["step"])
    assert_array_equal(wrapped.metrics["loss"][:8], plain.metrics["loss"][:8])
    assert bits(wrapped.state.key) != bits(plain.state.key)
    with pytest.raises(KeyboardInterrupt):
        run(directory=tmp_path, callback=stop_at(320))
    assert bits(run(directory=tmp_path).state) == bits(wrapped.state)
