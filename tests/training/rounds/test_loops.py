import functools

import jax
import numpy as np
import pytest

import jrl
from jrl.agents import DQN
from jrl.replay import Slices
from tests.agents import tiny
from tests.training import tasks

train = functools.partial(jrl.train, progress=False)
SMALL = {"hidden": (4,), "batch_size": 4, "rollout_steps": 1, "n_step": 1}


@pytest.mark.parametrize(("ratio", "updates"), [(0.05, 8), (0.3, 48)])
def test_a_ratio_that_no_round_can_meet_holds_over_rounds(ratio, updates):
    agent = DQN(**SMALL, warmup_steps=32, updates_per_step=ratio)
    assert train(agent, tiny.make(True), steps=24 + 160).state.agent.updates == updates


def test_updates_wait_for_a_whole_slice():
    agent = DQN(**SMALL, warmup_steps=2, updates_per_round=1, sampler=Slices(8))
    run = train(agent, tasks.sensor(1.0, at=0), steps=24, report_every=2)
    assert np.isfinite(run.metrics["loss"]).tolist() == [False] * 7 + [True] * 5
    with pytest.raises(ValueError, match=r"no episode was long enough for Slices\(length=8\)"):
        train(agent, tiny.make(True), steps=80)


def test_each_seed_has_a_run_of_its_own():
    def key_of(seed):
        agent = DQN(**SMALL, warmup_steps=0)
        return jax.random.key_data(train(agent, tiny.make(True), steps=8, seed=seed).state.key)

    seeds = [1, 2**31, 2**32 - 1, -1, 2**32, np.int64(2**32 + 1), 2**100]
    assert len({key_of(seed).tobytes() for seed in seeds}) == len(seeds)
    with pytest.raises(ValueError, match=r"'seed' is 0\.5"):
        key_of(0.5)
