"""LeRobot's datasets. `write_lerobot.py` made the samples with LeRobot's own writer."""

import json
import pickle
import shutil
from pathlib import Path

import av
import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jrl.datasets import DatasetError, load
from jrl.datasets._io.video import read_frames
from tests.datasets import write_lerobot
from tests.trees import assert_same

LEROBOT = Path(__file__).parents[1] / "lerobot"
ROWS = np.delete(np.arange(16), [3, 12, 15])  # Each episode's last row has no successor.


@pytest.mark.parametrize("inside", ["", "meta/info.json", "data/chunk-000"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_lerobot(version, inside):
    dataset = load(LEROBOT / version / inside)
    assert_array_equal(dataset.episode_lengths, [3, 8, 2])
    assert_array_equal(dataset.episode_returns, [6, 72, 42])
    order = np.array([12, 0, 10, 3, 3, 11, 1, 4])  # Back and forth, with seeks and without.
    batch, rows = dataset[order], np.delete(np.arange(16), [3, 12, 15])[order]
    assert not batch["next"]["terminated"].any()
    for seen, numbers in ((batch["observation"], rows), (batch["next"]["observation"], rows + 1)):
        written = jax.tree.map(lambda *x: np.stack(x), *map(write_lerobot.frame, numbers))
        assert_same(seen["state"], written["observation.state"])
        assert_same(seen["gripper"], written["observation.gripper"])
        assert_same(seen["images"]["wrist"], written["observation.images.wrist"])
        # The video is lossy, and neighbouring frames differ by 15.
        assert_allclose(seen["images"]["top"] * 1.0, written["observation.images.top"], atol=6)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_an_incomplete_lerobot_download(tmp_path, version):
    path = shutil.copytree(LEROBOT / version, tmp_path / "copy")
    video, table = (max(path.glob(f"{x}/**/*.{y}")) for x, y in [("videos", "mp4"), ("data", "p*")])
    video.write_bytes(video.read_bytes()[:200])
    with pytest.raises(DatasetError, match=video.name):
        load(path)[-1]
    video.unlink()
    with pytest.raises(DatasetError, match=f"{video.name}: the file is missing"):
        load(path)
    assert len(load(path, columns={"observation": "observation.state"})) == 13
    shutil.copy(min(table.parent.iterdir()), table)
    with pytest.raises(DatasetError, match="are not those of the episodes that 'meta' lists"):
        load(path)


def test_lerobot_of_another_version_or_with_paths_elsewhere(tmp_path):
    path = shutil.copytree(LEROBOT / "v2", tmp_path / "copy")
    info = json.loads((path / "meta/info.json").read_text())
    for change, cause in [
        ({"codebase_version": "v1.6"}, "LeRobot v1.6, and jrl reads versions 2 and 3"),
        ({"data_path": "../other.parquet"}, "'data_path' leads outside"),
        ({"features": {"observation.side": {"dtype": "Video"}}}, "'observation.side' is in meta"),
        ({"features": None}, "not as LeRobot writes it"),
    ]:
        (path / "meta/info.json").write_text(json.dumps(info | change))
        with pytest.raises(DatasetError, match=cause):
            load(path)


def decoded(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def rewrite(path, name, change):
    table = pyarrow.parquet.read_table(path)
    column = pyarrow.array(change(table[name].to_numpy()), table[name].type)
    pyarrow.parquet.write_table(
        table.set_column(table.column_names.index(name), name, column), path
    )


def test_depth_is_one_channel_of_millimetres():
    dataset = pickle.loads(pickle.dumps(load(LEROBOT / "depth")))
    written = np.stack([write_lerobot.depth(row) for row in ROWS]).astype(np.float32)
    depth = dataset[:]["observation"]["depth"]
    assert_same(depth["mm"], written)
    assert_allclose(depth["m"], written, rtol=1e-6)
    assert depth["video"].dtype == np.float32
    assert_allclose(depth["video"], written, atol=1)  # Its 12 bits resolve 1.3 to 2.1 mm here.


def test_a_video_that_is_not_what_its_metadata_says(tmp_path):
    path = shutil.copytree(LEROBOT / "depth", tmp_path / "copy")
    text = (path / "meta/info.json").read_text()
    for old, new, cause in [
        ('"is_depth_map": true', '"is_depth_map": false', "gray12le, and its metadata says colour"),
        ("video.depth_max", "other", "the depth scale of 'observation.depth.video' is incomplete"),
    ]:
        (path / "meta/info.json").write_text(text.replace(old, new))
        with pytest.raises(DatasetError, match=cause):
            load(path)


def test_each_row_alone_gets_the_frame_of_a_plain_decode():
    dataset = load(LEROBOT / "depth", columns={"observation": "observation.images.top"})
    (video,) = (LEROBOT / "depth/videos/observation.images.top").rglob("*.mp4")
    found = np.stack([dataset[i]["observation"] for i in range(len(dataset))])
    assert_same(found, decoded(video)[ROWS])


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx265", {"x265-params": "keyint=2:log-level=none"}),
        ("libx265", {"x265-params": "keyint=8:bframes=4:b-adapt=0:log-level=none"}),
        ("libx264", {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("libx264", {"x264-params": "keyint=250"}),
    ],
)
def test_seeking_in_open_groups_of_pictures(tmp_path, codec, options):
    path, noise = tmp_path / "a.mp4", np.random.default_rng(0).integers(256, size=(64, 94, 3))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, options, width=64, height=64)
        for i in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.uint8(noise[:, i : i + 64]))))
        container.mux(stream.encode())
    expected = decoded(path)
    for frames in (*np.arange(30)[:, None], np.arange(30), np.arange(1, 30, 7)):
        assert_same(np.stack(read_frames(path, frames / 30, 30, depth=False)), expected[frames])


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_timestamps_that_drift_do_not_choose_the_frames(tmp_path, version):
    path = shutil.copytree(LEROBOT / version, tmp_path / "copy")
    for table in path.glob("data/*/*.parquet"):
        rewrite(table, "timestamp", lambda time: time * 1.25)
    assert_same(load(path)[:], load(LEROBOT / version)[:])


def test_stale_indices(tmp_path):
    path = shutil.copytree(LEROBOT / "v3", tmp_path / "copy")
    last = max(path.glob("meta/episodes/*/*.parquet"))
    rewrite(last, "data/file_index", np.zeros_like)
    assert_same(load(path)[:], load(LEROBOT / "v3")[:])
    rewrite(last, "videos/observation.images.top/to_timestamp", lambda time: time - 0.1)
    with pytest.raises(DatasetError, match=r"episode 2 of .* has 2 frames for 3 rows"):
        load(path)
    rewrite(last, "videos/observation.images.top/file_index", np.zeros_like)
    with pytest.raises(DatasetError, match=r"episode 2 of .* on another episode's frames"):
        load(path)
