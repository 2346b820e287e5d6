"""One quick run through all of `train`. The rest of its tests are in `tests/training`."""

from numpy.testing import assert_array_equal

import jrl
from tests.agents import tiny


def test_a_run_learns_saves_and_goes_on(tmp_path):
    agent = jrl.agents.PPO(hidden=(16,), learning_rate=0.01, rollout_steps=16, epochs=4)
    options = {"directory": tmp_path, "report_every": 1024, "progress": False}
    jrl.train(agent, tiny.make(True), steps=2048, **options)
    run = jrl.train(agent, tiny.make(True), steps=6e3, **options)
    assert run.metrics["step"].tolist() == [1024, 2048, 3072, 4096, 5120, 5888]
    assert_array_equal(jrl.training.load_policy(tmp_path)(tiny.STATES), tiny.BEST_CHOICES)
