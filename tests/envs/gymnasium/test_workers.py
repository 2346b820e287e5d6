import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from jrl import collectors, envs
from tests.envs import toys
from tests.envs.adapted import stopping
from tests.trees import assert_same

KEY = jax.random.key(0)
ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_the_same_seed_gives_the_same_batches_serial_parallel_or_ahead():
    def policy(observation, key):
        return jax.random.bernoulli(key, jax.nn.sigmoid(observation[:, 2])).astype(int)

    def batches(workers, max_lag):
        env = envs.from_gymnasium("CartPole-v1", 5, workers=workers)
        with collectors.Collector(env, policy, KEY, 32, max_lag=max_lag) as collector:
            return [next(collector) for _ in range(3)]

    serial = batches(0, 0)
    assert serial[0]["next"]["done"].any()
    assert_same(batches(2, 1), serial)


def test_workers_are_spawned_and_never_start_jax():
    platforms = os.environ.get("JAX_PLATFORMS")
    with envs.from_gymnasium(toys.Introspect, workers=1, check=True) as env:
        batch = collectors.rollout(env, None, KEY, 2)
    np.testing.assert_array_equal(batch["next"]["observation"], [[[1, 0]]] * 2)
    assert os.environ.get("JAX_PLATFORMS") == platforms


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)worker 1 \(envs \[1\]\) raised.*toys.py.*in step.*the simulator blew up"),
        ("exit", r"worker 1 \(envs \[1\]\) died with exit code 7"),
    ],
)
def test_a_failing_worker_is_reported_and_all_are_stopped(how, message):
    env = envs.from_gymnasium(toys.Faulty, 2, workers=2, how=how)
    with pytest.raises(RuntimeError, match=message):
        collectors.rollout(env, stopping(0, 2), KEY, 4)
    with pytest.raises(RuntimeError, match="stopped after an error"):
        env.reset(KEY)


def test_a_worker_that_cannot_build_its_env_is_reported():
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*no licence"):
        envs.from_gymnasium(toys.Faulty, workers=1, how="build", parent=os.getpid())


def test_closing_survives_a_worker_that_was_killed():
    before = set(multiprocessing.active_children())
    env = envs.from_gymnasium(toys.Counter, 2, workers=2)
    worker, other = set(multiprocessing.active_children()) - before
    worker.kill()
    worker.join()
    env.close()
    assert not other.is_alive()


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(text)
    return subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


STUCK = """
import signal
import jax
from jrl import collectors, envs
from tests.envs import toys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    env = envs.from_gymnasium(toys.Faulty, workers=1, how="hang")
    for batch in collectors.Collector(env, None, jax.random.key(0), 100, max_lag={}):
        pass
"""


@pytest.mark.parametrize("max_lag", [0, 1])
def test_ctrl_c_during_a_stuck_step_leaves_no_process(tmp_path, max_lag):
    script = run_script(tmp_path, STUCK.format(max_lag))
    children = []
    try:
        assert script.stdout.readline() == "stepping\n"
        children = psutil.Process(script.pid).children(recursive=True)
        assert children
        os.killpg(script.pid, signal.SIGINT)  # A terminal signals the script's whole group.
        assert "KeyboardInterrupt" in script.communicate(timeout=60)[1]
        deadline = time.monotonic() + 30
        while any(map(alive, children)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(map(alive, children))
    finally:
        for process in (script, *filter(alive, children)):
            process.kill()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    text = "import jrl\njrl.envs.from_gymnasium('CartPole-v1', workers=1)"
    script = run_script(tmp_path, text)
    try:
        assert "guard" in script.communicate(timeout=100)[1].splitlines()[-1]
    finally:
        script.kill()
