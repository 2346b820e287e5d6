"""The formats of imitation learning: Zarr, robomimic and two kinds of npz."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import h5py
import jax
import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from jrl.datasets import DatasetError, load
from jrl.specs import Discrete
from tests.trees import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY = jax.random.key(0)
LEROBOT = Path(__file__).parents[1] / "lerobot"


def pictures(rows, dtype=np.uint8, side=32):
    """Each is filled with its row's number."""
    return np.broadcast_to(np.reshape(rows, (-1, 1, 1, 1)), (len(rows), side, side, 3)).astype(
        dtype
    )


def write_zarr(path, ends=(4, 7, 12), version=3, side=32, **more):
    group, rows = zarr.open_group(path, mode="w", zarr_format=version), np.arange(ends[-1])
    columns = {"state": np.stack([rows, -rows], 1) * 1.0, "action": rows[:, None] / 1024}
    for name, column in (columns | {"img": pictures(rows, "f", side)} | more).items():
        group.create_array(f"data/{name}", data=column, chunks=(5, *column.shape[1:]))
    group.create_array("meta/episode_ends", data=np.array(ends))
    return path


def write_robomimic(path, lengths=(3,) * 9 + (4, 5), successors=True, side=32):
    """Step t of demo e has the number 10 e + t, and the last two solve the task."""
    with h5py.File(path, "w") as file:
        for number, length in enumerate(lengths):
            demo, rows = file.create_group(f"data/demo_{number}"), 10 * number + np.arange(length)
            demo["actions"], demo["states"] = rows[:, None] / 1024, rows[:, None] + 0.5
            for name, seen in {"obs": rows, "next_obs": rows + 1}.items():
                if successors or name == "obs":
                    demo[f"{name}/eef"] = seen[:, None] * 1.0
                    demo.create_dataset(
                        f"{name}/view", data=pictures(seen, side=side), compression=1
                    )
            if successors:
                demo["dones"] = solved = (np.arange(length) >= length - 2).astype(int)
                demo["rewards"] = solved * 1.0
            else:
                demo["initial_state/articulation/robot/joint_position"] = np.zeros((1, 9))
        file["mask/valid"] = np.array(["demo_10", "demo_9"], "S")
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("form", ["folder", "zip", "zipped folder", "inside", "above"])
def test_zarr(tmp_path, version, form):
    path = write_zarr(tmp_path / "a.zarr", version=version)
    if "zip" in form:
        place = (path, ".") if form == "zip" else (tmp_path, "a.zarr")
        path = shutil.make_archive(tmp_path / "packed", "zip", *place)
    dataset = load({"inside": tmp_path / "a.zarr/data/img", "above": tmp_path}.get(form, path))
    batch, rows = dataset[:], np.array([0, 1, 2, 4, 5, 7, 8, 9, 10])
    assert_array_equal(dataset.episode_lengths, [3, 2, 4])
    assert_same(batch["observation"]["img"], pictures(rows, "f"))
    assert_same(batch["next"]["observation"]["img"], pictures(rows + 1, "f"))
    assert_array_equal(batch["next"]["observation"]["state"][:, 0], rows + 1)
    assert_array_equal(batch["next"]["truncated"], np.isin(rows, (2, 5, 10)))
    assert "reward" not in batch["next"]


def test_zarr_columns_and_faults(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", version=2, score=np.ones(12))
    dataset = load(path, columns={"observation": "state", "reward": "score"})
    assert dataset.observation_spec.shape == (2,)
    assert_array_equal(dataset.episode_returns, [4, 3, 5])
    assert set(load(path, columns={"reward": "score"}).observation_spec) == {"img", "state"}
    assert set(load(path, columns={"action": ["action", "score"]}).observation_spec) == {
        "img",
        "state",
    }
    with pytest.raises(DatasetError, match=r"a.zarr: there is no column 'stat'.*Is it 'state'"):
        load(path, columns={"observation": "stat"})
    with pytest.raises(DatasetError, match="'episode' would be ignored"):
        load(path, columns={"episode": "score"})
    with pytest.raises(DatasetError, match="`split` would be ignored"):
        load(path, split="train")

    dataset = load(path)
    (path / "data/img/1.0.0.0").write_bytes(b"damaged")
    with pytest.raises(DatasetError, match=r"a\.zarr"):
        dataset[5]
    zarr.open_array(path / "meta/episode_ends")[-1] = 13
    with pytest.raises(DatasetError, match="its episodes have 13 rows, its columns 12"):
        load(path)


def test_zarr_runs_no_pickle_codec(tmp_path, monkeypatch):
    path = write_zarr(tmp_path / "a.zarr", version=2)
    header = json.loads((path / "data/state/.zarray").read_text())
    (path / "data/state/.zarray").write_text(json.dumps(header | {"filters": [{"id": "pickle"}]}))
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("it was unpickled"))
    with pytest.raises(DatasetError, match=r"a\.zarr: .*pickle"):
        load(path)


def test_robomimic(tmp_path):
    path = write_robomimic(tmp_path / "low_dim.hdf5")
    dataset = load(path, infos=True)
    assert_array_equal(dataset.episode_lengths, [3] * 9 + [4, 5])
    last = dataset.episode(-1)
    assert_array_equal(last["observation"]["eef"][:, 0], 100 + np.arange(5))
    assert_same(last["next"]["observation"]["view"], pictures(101 + np.arange(5)))
    assert_array_equal(last["next"]["terminated"], [0, 0, 0, 1, 1])
    assert_array_equal(last["infos"]["states"][:, 0], 100.5 + np.arange(5))

    valid = load(path, split="valid", columns={"observation": ["obs/eef"]})[:]
    assert_array_equal(valid["observation"][:, 0], [90, 91, 92, 93, 100, 101, 102, 103, 104])
    assert_array_equal(valid["next"]["observation"], valid["observation"] + 1)
    states = load(path, split="valid", columns={"observation": "states"})
    assert states[0]["next"]["observation"] == 91.5  # Not `next_obs`, which is something else.
    with pytest.raises(DatasetError, match=r"no split 'train', only \['valid'\]"):
        load(path, split="train")
    with h5py.File(path, "a") as file:  # The datasets above hold no file open.
        del file["data/demo_3/obs/eef"]
        file["data/demo_3/obs/eef"] = np.zeros((2, 1))
    with pytest.raises(DatasetError, match=r"'data/demo_3/obs/eef' has shape \(2, 1\); expected"):
        load(path)


def test_columns_name_the_actions_of_a_robosuite_file(tmp_path):
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        for number, length in enumerate((3, 4), 1):
            demo, rows = file.create_group(f"data/demo_{number}"), np.arange(length)[:, None] / 8
            demo.update(states=rows + number, joint_velocities=rows, gripper_actuations=-rows)
    action = ["joint_velocities", "gripper_actuations"]
    batch = load(tmp_path, columns={"action": action})[:]
    assert_array_equal(batch["action"] * 8, [[t, -t] for t in (0, 1, 0, 1, 2)])
    assert_array_equal(batch["observation"][:, 0] * 8, [8, 9, 16, 17, 18])


def test_isaac_lab_has_no_rewards_or_successors(tmp_path):
    dataset = load(write_robomimic(tmp_path / "a.hdf5", successors=False).parent, infos=True)
    assert_array_equal(dataset.episode_lengths, [2] * 9 + [3, 4])
    assert_same(dataset.episode(-1)["next"]["observation"]["view"], pictures(101 + np.arange(4)))
    assert not dataset[:]["next"]["terminated"].any()


@pytest.fixture(params=["zarr", "robomimic", "lerobot"])
def with_images(request, tmp_path):
    if request.param == "lerobot":
        return load(LEROBOT / "v3")
    return load({"zarr": write_zarr, "robomimic": write_robomimic}[request.param](tmp_path / "a"))


def test_images_on_disk_go_wherever_others_do(with_images):
    whole = with_images[:]
    assert_same(pickle.loads(pickle.dumps(with_images))[:], whole)
    assert_same(jax.device_get(with_images.to_device()[np.arange(len(with_images))]), whole)
    assert_same(with_images.select([1])[:], with_images.episode(1))
    windows = with_images.windows(history=2, horizon=3)
    assert_same(windows[2]["observation"], with_images[1:3]["observation"])
    assert_same(jax.device_get(windows.to_device().sample(KEY, 4)), windows.sample(KEY, 4))


@pytest.mark.parametrize("kind", ["zarr", "robomimic"])
def test_images_are_not_read_until_they_are_sampled(tmp_path, kind):
    if kind == "zarr":
        path = write_zarr(tmp_path / "a", (100, 200), side=96)
    else:
        path = write_robomimic(tmp_path / "a", (200, 200), side=96)
    tracemalloc.start()
    dataset = load(path)
    dataset[[0, 150]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.nbytes > 22e6 > 4 * peak


def test_stable_baselines(tmp_path):
    starts = np.isin(np.arange(7), (0, 4))
    steps = {"obs": np.arange(7.0)[:, None], "actions": np.arange(7)[:, None] % 2}
    more = {"rewards": np.ones(7), "episode_returns": np.array([4.0, 3.0])}
    np.savez(tmp_path / "expert.npz", **steps, **more, episode_starts=starts)
    dataset = load(tmp_path / "expert.npz")
    assert_array_equal(dataset[:]["next"]["observation"][:, 0], [1, 2, 3, 5, 6])
    assert_array_equal(dataset.episode_returns, [4, 3])
    assert dataset.action_spec == Discrete(2)


def test_imitation(tmp_path, monkeypatch):
    data = {"obs": np.arange(7.0)[:, None], "acts": np.array([0, 1, 2, 1, 0]), "indices": [3]}
    data |= {"rews": np.arange(5.0), "terminal": [False, True], "infos": np.array([{}] * 5)}
    np.savez(tmp_path / "final.npz", **data)
    monkeypatch.setattr(pickle, "load", lambda *_: pytest.fail("it was unpickled"))
    batch = load(tmp_path, infos=True)[:]
    assert_array_equal(batch["next"]["observation"][:, 0], [1, 2, 3, 5, 6])
    assert_array_equal(batch["action"], data["acts"])
    assert_array_equal(batch["next"]["reward"], data["rews"])
    assert_array_equal(batch["next"]["truncated"], [0, 0, 1, 0, 0])
    assert_array_equal(batch["next"]["terminated"], [0, 0, 0, 0, 1])
    assert "reward" not in load(tmp_path, columns={"action": "acts", "reward": None})[0]["next"]
    np.savez(tmp_path / "final.npz", **data | {"indices": [1, 3]})
    with pytest.raises(DatasetError, match="'indices' does not cut 5 actions"):
        load(tmp_path / "final.npz")


def test_an_rlds_folder_is_named(tmp_path):
    (folder := tmp_path / "bridge/1.0.0").mkdir(parents=True)
    for name in ("dataset_info.json", "features.json", "bridge-train.tfrecord-00000-of-00001"):
        (folder / name).write_text("{}")
    for path in (tmp_path, folder, folder / "features.json"):
        with pytest.raises(DatasetError, match=r"1\.0\.0.*: this is RLDS"):
            load(path)


def test_real_pusht(real_data):
    dataset = load(real_data / "demonstrations/pusht_cchi_v7_replay.zarr.zip")
    assert (len(dataset), len(dataset.episode_lengths)) == (25_650 - 206, 206)
    assert_array_equal(np.cumsum(dataset.episode_lengths + 1)[:3], [161, 279, 420])
    assert set(dataset.observation_spec) == {"keypoint", "n_contacts", "state"}
    # The file's mean includes each episode's last action, which has no successor.
    assert_allclose(dataset.statistics("action").mean, [228.24, 293.99], rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "episodes", "size", "mean"),
    [("expert_pendulum", 100, 19_900, -149.87), ("imitation_cartpole", 57, 26_964, 473.05)],
)
def test_real_npz(real_data, name, episodes, size, mean):
    dataset = load(real_data / f"demonstrations/{name}.npz", infos=True)
    assert (len(dataset.episode_lengths), len(dataset)) == (episodes, size)
    assert_allclose(dataset.episode_returns.mean(), mean, atol=0.005)
