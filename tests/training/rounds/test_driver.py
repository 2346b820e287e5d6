import jax.extend

import jrl
from jrl.training._rounds import driver
from tests.agents import tiny


def test_runs_of_ever_new_shapes_keep_a_bounded_number_of_programs(monkeypatch):
    monkeypatch.setattr(driver, "_MOST_COMPILED_RUNS", 1)
    counts = []
    for width in (1, 2, 3, 3):
        agent = jrl.agents.A2C(hidden=(width,), rollout_steps=1)
        jrl.train(agent, tiny.make(True), steps=8, progress=False)
        counts.append(len(jax.extend.backend.get_backend().live_executables()))
    assert counts[1] == counts[2] == counts[3]
