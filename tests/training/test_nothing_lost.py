"""A run's directory under odd paths, damage, signals, bad data and other runs."""

import contextlib
import functools
import gc
import json
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jrl
from jrl.agents import A2C, DQN, IQL
from jrl.training import load_policy
from tests.agents import tiny
from tests.training import child, kills, tasks
from tests.training.tasks import bits, stop_at

train = functools.partial(jrl.train, progress=False)
HERE = Path(__file__).parent


def checkpoints(directory):
    return sorted(int(p.name) for p in directory.glob("checkpoints/*") if p.name.isdecimal())


def test_a_path_is_no_pattern(tmp_path):
    directory = tmp_path / "hidden=[64, 64] *?"
    with pytest.raises(KeyboardInterrupt):
        child.dqn(directory, callback=stop_at(320))
    assert bits(child.dqn(directory).state) == bits(child.dqn().state)


def test_a_run_of_format_1_keeps_its_networks_and_its_actions(tmp_path):
    """The sample was written under a path with brackets, and so Orbax never merged its files."""
    directory = shutil.copytree(HERE / "frames_v1", tmp_path / "hidden=[4]")
    with np.load(directory / "acted.npz") as acted:
        frames, actions, weights = acted["frames"], acted["actions"], acted["weights"]
    assert_allclose(load_policy(directory)(frames), actions, rtol=1e-5)
    assert_array_equal(child.frames(directory).state.agent.nets.actor.mlp.layers[0].kernel, weights)

    longer = child.frames(directory, steps=24)
    assert longer.state.agent.updates == 24
    assert longer.state.agent.nets.actor.mlp.layers[0].kernel.shape == weights.shape
    assert bits(load_policy(directory)) == bits(longer.policy)
    started = child.frames(tmp_path / "next", start=directory)
    assert bits(load_policy(tmp_path / "next")) == bits(started.policy)
    assert child.frames().state.agent.nets.actor.mlp.layers[0].kernel.shape != weights.shape


@pytest.mark.parametrize("damage", ["flip", "cut", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    whole = child.dqn(tmp_path)
    file = tmp_path / "checkpoints/640/state/0.npz"
    data = bytearray(file.read_bytes())
    data[data.index(np.asarray(whole.state.agent.nets.q.mlp.layers[0].kernel).tobytes())] ^= 1
    file.write_bytes({"flip": data, "cut": data[:-100], "empty": b""}[damage])
    with pytest.warns(UserWarning, match=r"640 is damaged.*Going on from step 480"):
        assert bits(child.dqn(tmp_path).state) == bits(whole.state)
    assert (tmp_path / "checkpoints/640.damaged").exists()
    assert bits(child.dqn(tmp_path, callback=pytest.fail).state) == bits(whole.state)


@pytest.mark.parametrize(
    ("agent", "bad"),
    [(A2C(hidden=(4,), rollout_steps=4), np.inf), (DQN(hidden=(4,), warmup_steps=80), np.nan)],
)
def test_a_bad_observation_is_named_and_the_good_files_stay(tmp_path, agent, bad):
    options = {"directory": tmp_path, "report_every": 8, "checkpoint_seconds": 0}
    with pytest.raises(FloatingPointError, match=r"'observation' is NaN .* at step 24\."):
        train(agent, tasks.sensor(bad, at=10), steps=96, **options)
    assert checkpoints(tmp_path) == [8, 16]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(load_policy(tmp_path)))


def own_dqn(first_layer):
    q = nnx.Sequential(first_layer, nnx.Linear(1, 2, rngs=nnx.Rngs(0)))
    return DQN(networks=jrl.Networks(q=q), warmup_steps=80, batch_size=4)


def test_a_bad_observation_that_the_users_networks_cannot_take_is_never_saved(tmp_path):
    options = {"directory": tmp_path, "report_every": 8, "checkpoint_seconds": 0}
    with pytest.raises(FloatingPointError, match=r"^'next.observation' is NaN .* no action for"):
        train(own_dqn(nnx.relu), tasks.sensor(np.nan, at=10), steps=96, **options)
    assert checkpoints(tmp_path) == [8, 16]


def test_the_users_networks_may_be_made_for_nan():
    with pytest.warns(UserWarning, match="observation' is NaN or infinite at step 2"):
        run = train(own_dqn(jnp.nan_to_num), tasks.sensor(np.nan, at=10), steps=96)
    assert np.isfinite(run.metrics["loss"][-1])


def test_offline_a_bad_observation_is_named_unless_nothing_reads_it():
    batches = [tiny.dataset(True)[:16] for _ in range(4)]
    after = batches[1]["next"]
    after["terminated"][0] = after["done"][0] = True
    after["observation"][0] = np.nan
    batches[2]["observation"][5] = np.inf
    with pytest.raises(FloatingPointError, match=r"^'observation' is NaN or infinite at step 3\."):
        train(IQL(hidden=(8,), batch_size=16), batches, steps=4, action_spec=jrl.specs.Discrete(2))


def test_weights_that_the_last_step_ruins_are_never_returned():
    agent = IQL(hidden=(8,), batch_size=16, optimizer=optax.scale(np.inf))
    with pytest.raises(FloatingPointError, match=r"'actor\.mlp.*' became NaN .* by step 1\."):
        train(agent, tiny.dataset(True), steps=1)


def test_other_networks_optimisers_data_and_keywords_are_refused_by_name(tmp_path):
    def networks(activation, seed=0):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 8, rngs=rngs), activation, nnx.Linear(8, 2, rngs=rngs)
        return jrl.Networks(q=nnx.Sequential(*layers))

    def schedule(steps):
        return optax.adam(optax.linear_schedule(1e-3, 0, steps, transition_begin=500))

    data = tiny.dataset(True)
    agent = DQN(networks=networks(nnx.relu), optimizer=schedule(1_000))
    run = functools.partial(train, steps=2, directory=tmp_path / "data")
    first = run(agent, data)
    equal = DQN(networks=networks(nnx.relu, seed=1), optimizer=schedule(1_000))
    assert bits(run(equal, data).state) == bits(first.state)
    with pytest.raises(ValueError, match="'networks' computes something else for 'q'"):
        run(agent.replace(networks=networks(nnx.tanh)), data)
    with pytest.raises(ValueError, match="is from other networks"):
        load_policy(tmp_path / "data", agent.replace(networks=networks(nnx.tanh)))
    with pytest.raises(ValueError, match="'optimizer' computes something else for 'q'"):
        run(agent.replace(optimizer=schedule(2_000)), data)
    rows = jrl.collectors.rollout(tiny.make(True), None, jax.random.key(0), 256)
    rows["next"]["reward"] = rows["next"]["reward"].at[5, 0].add(1)
    with pytest.raises(ValueError, match="'dataset' holds other rows"):
        run(agent, jrl.datasets.from_rollout(rows, action_spec=data.action_spec))

    run = functools.partial(train, A2C(hidden=(4,)), steps=8, directory=tmp_path / "env")
    run(jrl.envs.from_gymnasium("Pendulum-v1", g=9.0))
    with pytest.raises(ValueError, match=r"'env_keywords\.g' was 9\.0 and is 3\.7"):
        run(jrl.envs.from_gymnasium("Pendulum-v1", g=3.7))


def test_a_second_run_in_the_same_directory_is_refused(tmp_path):
    def intrude(row):
        with pytest.raises(RuntimeError, match="in use by a run that is still going"):
            child.dqn(tmp_path)

    child.dqn(tmp_path, callback=intrude)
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


def test_resuming_holds_one_buffer(tmp_path):
    def live_bytes():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays() if not x.is_deleted())

    def stop(row, run):
        sizes.append(live_bytes() / run.state.buffer.nbytes)
        return jrl.training.STOP

    sizes = []
    for _ in range(2):
        child.dqn(tmp_path, steps=10**7, on_report=stop)
    assert sizes[1] - sizes[0] < 0.1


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
