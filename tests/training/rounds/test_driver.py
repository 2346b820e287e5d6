import contextlib
import functools
import gc
import weakref

import gymnasium
import jax
import jax.extend
import pytest
from numpy.testing import assert_array_equal

import jrl
from jrl.agents import DQN
from jrl.training import STOP
from jrl.training._rounds import caches, driver
from tests.agents import tiny
from tests.training import child, tasks
from tests.training.tasks import bits, stop_at

train = functools.partial(jrl.train, progress=False)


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


def test_runs_of_other_lengths_on_new_and_equal_host_envs_compile_nothing_and_keep_nothing():
    def run(steps):
        env = jrl.envs.from_gymnasium(lambda: gymnasium.make("CartPole-v1"), num_envs=2)
        agent = DQN(hidden=(8,), warmup_steps=16, buffer_size=32)
        train(agent, jrl.envs.NormalizeObservation(env), steps=steps)
        return weakref.ref(env)

    run(32)
    with contextlib.ExitStack() as stack:
        events = []

        def listen(event, seconds, **details):
            events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        stack.callback(jax.monitoring.unregister_event_duration_listener, listen)
        env = run(48)
    gc.collect()
    assert env() is None
    assert not [event for event in events if "compile" in event and "trace" not in event]


def test_runs_of_ever_new_shapes_keep_a_bounded_number_of_programs_and_the_users_own(monkeypatch):
    monkeypatch.setattr(caches, "_MOST_COMPILED_RUNS", 1)
    counts, traces = [], []
    own = jax.jit(lambda x: traces.append(x) or x + 1)
    for width in (1, 2, 3, 3):
        own(1)
        agent = jrl.agents.A2C(hidden=(width,), rollout_steps=1)
        jrl.train(agent, tiny.make(True), steps=8, progress=False)
        jrl.evaluate(None, tasks.sensor(1.0, at=0, num_envs=width), episodes=1)
        counts.append(len(jax.extend.backend.get_backend().live_executables()))
    assert counts[1] == counts[2] == counts[3]
    assert len(traces) == 1


@pytest.mark.parametrize("kind", [jrl.agents.A2C, jrl.agents.DQN])
def test_the_rounds_that_are_compiled_beside_the_first_state_are_those_that_run(kind, request):
    compiled = []

    def listen(event, seconds, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    request.addfinalizer(lambda: jax.monitoring.unregister_event_duration_listener(listen))
    jrl.train(kind(hidden=(7,)), tiny.make(True), steps=1024, progress=False)
    assert compiled.count("jit(seeded_state)") == compiled.count("jit(rounds)") == 1
