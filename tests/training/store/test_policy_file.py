"""`policy.npz` is checked before it is believed, and older runs keep their meaning."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jrl
from jrl import envs, specs
from jrl.specs import Box, Discrete
from jrl.training import load_policy
from tests.training import older_runs

SAMPLE = Path(__file__).parents[1] / "run_v2" / "policy.npz"
LAYOUTS = Path(__file__).parents[1] / "layouts_v2"


def test_a_flipped_bit_in_an_arrays_header_length_is_noticed(tmp_path):
    data = bytearray(SAMPLE.read_bytes())
    data[data.index(b"\x93NUMPY", data.index(b"kernel")) + 8] ^= 2
    (tmp_path / "policy.npz").write_bytes(data)
    with pytest.raises(ValueError, match=r"policy.npz is damaged.*checksum"):
        load_policy(tmp_path)


def test_a_file_that_unpacks_to_more_than_its_size_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "policy.npz", **np.load(SAMPLE), extra=np.zeros(10**6, bool))
    with pytest.raises(ValueError, match="would unpack to"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["observation_spec"].update(shape=[10**6, 10**6]), "has over"),
        (lambda s: s["options"].update(hidden=[1] * 10**5), "100000 layers"),
        (lambda s: s["options"].update(hidden=[10**9]), "where the agent has"),
        (lambda s: s.update(agent="trainable"), "pass that 'agent'"),
        (lambda s: s.pop("action_spec"), "is damaged"),
    ],
)
def test_an_edited_header_is_refused(edit, message, tmp_path):
    arrays = dict(np.load(SAMPLE))
    header = json.loads(arrays.pop("header").item())
    edit(header["settings"])
    np.savez(tmp_path / "policy.npz", header=json.dumps(header), **arrays)
    with pytest.raises(ValueError, match=message):
        load_policy(tmp_path)


def test_keys_that_are_numbers_stay_numbers(tmp_path):
    spec = {2: Box(), 10: Box()}

    def reset(key):
        return (), specs.sample(spec, key)

    env = envs.from_functions(
        reset, lambda s, a, k: (*reset(k), 0.0, True, False), spec, Discrete(9)
    )
    agent = jrl.agents.A2C(hidden=(), rollout_steps=2)
    run = jrl.train(agent, env, steps=2, directory=tmp_path, progress=False)
    observation = specs.sample(spec, jax.random.key(0), (50,))
    np.testing.assert_array_equal(load_policy(tmp_path)(observation), run.policy(observation))


def test_an_older_run_goes_on_with_its_memory_and_its_open_episodes(tmp_path):
    resumed = older_runs.with_memory(shutil.copytree(LAYOUTS / "memory", tmp_path / "run"), 40)
    whole = older_runs.with_memory(None, 40)
    for name in ("collector", "episodes"):
        ours, theirs = (jax.tree.leaves(getattr(run.state, name)) for run in (resumed, whole))
        for a, b in zip(ours, theirs, strict=True):
            if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
                np.testing.assert_allclose(a, b, atol=1e-4)


def test_an_older_run_goes_on_with_the_statistics_in_its_wrapper(tmp_path):
    directory = shutil.copytree(LAYOUTS / "wrapper", tmp_path / "run")
    for steps in (36, 40):
        assert older_runs.in_wrapper(directory, steps).metrics["step"][-1] == steps
    env = older_runs.wrapped_env()
    for policy in (load_policy(LAYOUTS / "wrapper"), load_policy(directory)):
        assert not policy.normalizers
        assert envs.for_evaluation(env, policy) is env


def test_an_older_run_goes_on_with_transforms_around_that_wrapper(tmp_path):
    directory = shutil.copytree(LAYOUTS / "transforms", tmp_path / "run")
    for steps in (36, 40):
        run = older_runs.with_transforms(directory, steps)
        assert run.metrics["step"][-1] == steps
        assert not run.policy.normalizers
