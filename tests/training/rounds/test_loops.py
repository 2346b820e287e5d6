import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jrl
from jrl.agents import DQN, policies
from jrl.replay import Prioritized, Slices
from jrl.training import _plan, fit
from tests.agents import tiny
from tests.training import tasks

train = functools.partial(jrl.train, progress=False)
SMALL = {"hidden": (4,), "batch_size": 4, "rollout_steps": 1, "n_step": 1}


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


def assert_same(first, second, **tolerance):
    jax.tree.map(functools.partial(assert_allclose, **tolerance), first, second)


def test_an_accelerators_separate_warm_up_gives_the_same_run(monkeypatch):
    agent, env = DQN(hidden=(8,), warmup_steps=100, batch_size=8), tiny.make(True)
    together = train(agent, env, steps=192, report_every=64)
    monkeypatch.setattr(_plan, "_is_cpu", lambda mesh: False)
    for run in (
        train(agent, env, steps=192, report_every=64),
        fit(agent, env, jax.random.key(0), steps=192, reports=3),
    ):
        assert run.state.agent.updates == 3 * 8
        assert_same(run.state.agent, together.state.agent, atol=1e-6)
        assert_allclose(run.metrics["loss"], together.metrics["loss"], rtol=1e-5)


def test_one_action_trains_alike_in_every_form_that_it_is_stored_in():
    batch, spec = tiny.dataset(False)[:16], jrl.specs.Box((1,), low=0, high=2)
    whole = np.arange(16) % 3
    agent = jrl.agents.TD3BC(hidden=(4,), batch_size=16)
    losses = [
        jrl.train(agent, [batch | {"action": action}], steps=1, action_spec=spec, progress=False)
        .metrics["loss_actor"]
        .item()
        for action in (whole[:, None].astype("f"), whole[:, None], whole.astype("f"))
    ]
    assert losses == pytest.approx([losses[0]] * 3)


@pytest.mark.parametrize(("ratio", "updates"), [(0.05, 8), (0.3, 48)])
def test_a_ratio_that_no_round_can_meet_holds_over_rounds(ratio, updates):
    agent = DQN(**SMALL, warmup_steps=32, updates_per_step=ratio)
    assert train(agent, tiny.make(True), steps=24 + 160).state.agent.updates == updates


def test_updates_wait_for_a_whole_slice(monkeypatch):
    agent = DQN(**SMALL, warmup_steps=2, updates_per_round=1, sampler=Slices(8))
    run = train(agent, tasks.sensor(1.0, at=0), steps=24, report_every=2)
    assert np.isfinite(run.metrics["loss"]).tolist() == [False] * 7 + [True] * 5
    with pytest.raises(ValueError, match=r"no episode was long enough for Slices\(length=8\)"):
        train(agent, tiny.make(True), steps=80)
    monkeypatch.setattr(_plan, "_is_cpu", lambda mesh: False)
    fixed = train(agent, tasks.sensor(1.0, at=0), steps=24, report_every=2)
    assert_same(fixed.state.agent, run.state.agent, atol=1e-6)
    assert_allclose(fixed.metrics["loss"], run.metrics["loss"], rtol=1e-5)


class OnSlices(DQN):
    """Reports how much of its batches is from the data, whose rewards count its steps from 20."""

    def loss(self, state, batch, key):
        total, info = super().loss(state, batch, key)
        reward = batch["next"]["reward"]
        assert reward.shape == (4, 3)
        return total, info | {"from_data": (reward[:, 1:] - reward[:, :-1] == 1).mean()}


def test_data_and_prior_data_come_in_slices():
    columns = {"observations": np.ones((12, 1), "f"), "actions": np.arange(12) % 2}
    columns |= {"rewards": 20 + np.arange(12.0) % 4, "terminals": np.arange(12) % 4 == 3}
    data = jrl.datasets.load(columns | {"timeouts": np.zeros(12)})
    agent = OnSlices(hidden=(4,), batch_size=4, n_step=1, sampler=Slices(3))
    assert train(agent, data, steps=8).metrics["from_data"].tolist() == [1] * 8
    env, online = tasks.sensor(1.0, at=0), agent.replace(warmup_steps=8)
    run = train(online, env, steps=16, prior_data=data, prior_fraction=0.25)
    assert run.metrics["from_data"][-1] == 0.25
    with pytest.raises(ValueError, match=r"a batch of 'prior_data' has shape \(1,\)"):
        train(online, env, steps=16, prior_data=data.to_device())
    with pytest.raises(ValueError, match="slices of the data need an 'n_step' of 1"):
        train(agent.replace(n_step=2), data, steps=8)


def test_each_seed_has_a_run_of_its_own():
    def key_of(seed):
        agent = DQN(**SMALL, warmup_steps=0)
        return jax.random.key_data(train(agent, tiny.make(True), steps=8, seed=seed).state.key)

    seeds = [1, 2**31, 2**32 - 1, -1, 2**32, np.int64(2**32 + 1), 2**100]
    assert len({key_of(seed).tobytes() for seed in seeds}) == len(seeds)
    with pytest.raises(ValueError, match=r"'seed' is 0\.5"):
        key_of(0.5)
