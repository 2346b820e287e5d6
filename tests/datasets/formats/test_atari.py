import collections
import gzip
import io
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jrl import replay
from jrl.datasets import DatasetError, _frames, load
from jrl.datasets._io import frame_cache
from jrl.specs import Box, Discrete
from tests.datasets.damage import HTML_PAGE, LFS_POINTER, npy_header
from tests.datasets.writers import Ring, write_gzip
from tests.trees import assert_same

FRAMES = "$store$_observation_ckpt.0.gz"
# With a capacity of 40: two full checkpoints and a partial one, with episodes across their edges.
LENGTHS = (12, 30, 20, 15)


@pytest.fixture
def single(tmp_path):
    return Ring(40).play(10).play(12).save(tmp_path / "Pong" / "1" / "replay_logs", 0)


def entries():
    return sorted((Path(os.environ["JRL_CACHE"]) / "frames-v1").glob("[!.]*"))


def test_the_real_sample_equals_dopamines_own_batches(real_data):
    expected = np.load(real_data / "dopamine" / "expected_ckpt2.npz")
    dataset = load(real_data / "dopamine" / "Breakout", checkpoints=[2])
    batch = dataset[:]
    assert_same(batch["observation"], expected["state"])
    assert_same(batch["action"], expected["action"])
    assert_same(batch["next"]["observation"], expected["next_state"])
    assert_same(batch["next"]["reward"], expected["reward"])
    assert_same(batch["next"]["terminated"], expected["terminal"] != 0)
    assert dataset.observation_spec == Box((84, 84, 4), np.uint8)
    assert dataset.action_spec == Discrete(4)
    # Files 0 and 1 join: 999 rows less 12 pads and the last. Then the 223 of file 2.
    assert len(load(real_data / "dopamine")) == 986 + 223


@given(
    capacity=st.integers(12, 40),
    lengths=st.lists(st.integers(1, 15), max_size=6),
    unfinished=st.integers(7, 12),
)
def test_one_checkpoint_serves_what_dopamine_samples(
    tmp_path_factory, capacity, lengths, unfinished
):
    ring = Ring(capacity)
    for length in lengths:
        ring.play(length)
    ring.play(unfinished, end=None)
    cursor, terminal = ring.count % capacity, ring.columns["terminal"]
    rows = (
        range(cursor + 4 - capacity, cursor - 1) if ring.count >= capacity else range(3, cursor - 1)
    )
    valid = [row for row in rows if not terminal[np.arange(row - 3, row) % capacity].any()]
    folder = ring.save(tmp_path_factory.mktemp("ring"), 0)
    assert ring.check(load(folder)) == ring.columns["observation"][valid, 0, 0].tolist()


def test_a_terminal_row_inside_the_invalid_range_waits_for_the_next_checkpoint(tmp_path):
    ring = Ring(40)
    for number in range(2):
        ring.play(8).save(tmp_path, number)
        invalid = np.arange(ring.count - 1, ring.count + 4) % 40
        write_gzip(tmp_path / f"invalid_range_ckpt.{number}.gz", invalid)
    assert ring.check(load(tmp_path, checkpoints=[0])) == [*range(1, 8)]
    assert ring.check(load(tmp_path)) == [*range(1, 16)]


def test_a_run_joins_its_checkpoints_and_leaves_out_stale_rows(tmp_path):
    ring = Ring(40)
    dataset = load(ring.save_as_published(tmp_path, LENGTHS))
    # Step 67 ends checkpoint 1, 68 is lost, three more are only history, and 86 is the newest.
    assert ring.check(dataset) == [*range(1, 67), *range(72, 86)]
    assert dataset.episode_lengths.tolist() == [12, 30, 20, 4, 6, 8]
    assert ring.check(load(tmp_path / "$store$_action_ckpt.2.gz")) == [*range(72, 86)]
    assert ring.check(load(tmp_path, checkpoints=[2, 0])) == [*range(1, 33), *range(72, 86)]
    with pytest.raises(DatasetError, match=r"checkpoints \[0, 1, 2\], not \[7\]"):
        load(tmp_path, checkpoints=[7])


def test_overlapping_training_checkpoints_serve_each_step_once(tmp_path):
    ring = Ring(40)
    for number in range(12):
        ring.play(8).save(tmp_path, number)
    assert ring.check(load(tmp_path)) == [*range(1, 97)]


def test_an_episode_that_ends_without_a_terminal(tmp_path):
    ring = Ring(40).play(6, end="time-out").play(6)
    dataset = load(ring.save(tmp_path, 0))
    assert ring.check(dataset) == [*range(1, 6), *range(7, 13)]
    assert np.flatnonzero(dataset[:]["next"]["truncated"]).tolist() == [4]


@pytest.mark.parametrize("name", ["1/{1}/{0}.gz", "{0}_{1}.gz"], ids=["d4rl-atari", "SGI"])
def test_copies_without_add_count(tmp_path, name):
    ring = Ring(40)
    ring.save_as_published(tmp_path / "Pong", LENGTHS, name=name)
    expected = [*range(1, 33), *range(38, 67), *range(72, 86)]
    assert ring.check(load(tmp_path)) == expected
    assert ring.check(load(tmp_path / "Pong" / name.format("reward", 1))) == [*range(38, 67)]


def test_the_partial_checkpoint_alone_is_refused_without_add_count(tmp_path):
    Ring(40).play(30).play(30).save(tmp_path, 50, name="{1}/{0}.gz")
    with pytest.raises(DatasetError, match=r"only partly new.*checkpoints=\[49, 50\]"):
        load(tmp_path / "50")


def test_several_envs_without_padding(tmp_path):
    frames = np.arange(1, 25, dtype=np.uint8).reshape(2, 12, 1, 1).swapaxes(0, 1).copy()
    terminal = np.zeros((12, 2), bool)
    terminal[5, 1] = True
    data = {"observation": frames, "terminal": terminal, "action": terminal * 1, "reward": terminal}
    for name, column in data.items():
        write_gzip(tmp_path / f"{name}_1.gz", column)
    batch = load(tmp_path)[:]
    states, successors = batch["observation"][:, 0, 0], batch["next"]["observation"][:, 0, 0]
    assert states[:, -1].tolist() == [*range(4, 12), *range(16, 24)]
    assert (successors[10].tolist(), states[11].tolist()) == ([16, 17, 18, 0], [0, 0, 0, 19])


def test_a_game_has_its_runs_in_order_and_a_mirror_needs_a_game(tmp_path):
    for run, length in ((10, 7), (2, 6), (1, 5)):
        Ring(20).play(length).save(tmp_path / "dqn" / "Pong" / str(run) / "replay_logs", 0)
    assert load(tmp_path).episode_lengths.tolist() == [5, 6, 7]
    Ring(20).play(5).save(tmp_path / "dqn" / "Qbert" / "1" / "replay_logs", 0)
    with pytest.raises(DatasetError, match=r"several datasets.*Pong.*Qbert"):
        load(tmp_path)


def test_the_closed_bucket_is_explained():
    with pytest.raises(DatasetError, match=r"closed.*local copy"):
        load("gs://atari-replay-datasets/dqn/Pong")


@pytest.mark.parametrize("count", [1, 2])
def test_stacks_are_the_same_across_pieces(count):
    frames = np.random.default_rng(0).integers(256, size=(30, 3, 5), dtype=np.uint8)
    rows = np.random.default_rng(0).integers(3, 29, size=(5, 7))
    stacks = _frames.Frames(np.split(frames, [9, 10, 20])).stacks(rows, count)
    wanted = [frames[rows[..., None] + np.arange(-3, 1) + i] for i in range(count)]
    assert_same(stacks, [np.moveaxis(stack, 2, -1) for stack in wanted])


def test_the_device_holds_single_frames_and_stacks_them_alike(tmp_path):
    dataset = load(Ring(40).save_as_published(tmp_path, LENGTHS)).select([4, 1])
    device = dataset.to_device()
    assert_same(device[:], dataset[:])
    assert max(leaf.shape for leaf in jax.tree.leaves(device)) == (44, 2, 3)
    windows = dataset.windows(2, goal=1)
    assert_same(windows.to_device()[:], windows[:])
    assert dataset[[]]["observation"].shape == (0, 2, 3, 4)
    assert_same(jax.device_put(dataset[:]), device[:])


@pytest.mark.parametrize("frames", [(), replay.FrameStack(4)])
def test_stacks_fill_a_replay_buffer(single, frames):
    dataset = load(single)
    buffer = dataset.fill(replay.HostBuffer.create(dataset[0], 64, frames=frames))
    batch = buffer.read(buffer.indices())
    assert_same({key: batch[key] for key in dataset[0]}, dataset[:])


def test_a_pickled_dataset_maps_the_frames_again(tmp_path):
    Ring(2000).play(1990).save(tmp_path, 0)
    write_gzip(tmp_path / FRAMES, np.ones((2000, 40, 40), np.uint8))
    dataset = load(tmp_path)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 100_000
    assert_same(pickle.loads(pickled)[:50], dataset[:50])


def test_untidy_checkpoints(single, tmp_path):
    expected, untidy = load(single)[:], tmp_path / "Pông copy" / "Replay_Logs"
    for path in single.iterdir():
        column = np.load(io.BytesIO(gzip.decompress(path.read_bytes())))
        if column.ndim == 1:
            column = column[:, None].astype(">f8" if "action" not in path.name else ">i8")
        write_gzip(untidy / path.name.upper(), column)
    frames = gzip.decompress((single / FRAMES).read_bytes())
    (untidy / "episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(b"\x80 never opened"))
    (untidy / f"._{FRAMES}").write_text("stray")
    for content in (frames, gzip.compress(frames[:200]) + gzip.compress(frames[200:])):
        (untidy / FRAMES.upper()).write_bytes(content)
        assert_same(load(untidy.parent)[:], expected)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("observation", lambda data: data[:-20], "cut off"),
        ("observation", lambda data: data[:-8] + b"1234" + data[-4:], "CRC"),
        ("observation", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("observation", lambda _: gzip.compress(npy_header((10**9, 84, 84), "|u1")), "claims"),
        ("observation", lambda data: gzip.compress(gzip.decompress(data)[:-7]), "cut off"),
        ("action", lambda data: data[:-20], "cut off"),
        ("action", lambda data: HTML_PAGE, "HTML"),
        ("action", lambda _: np.zeros(39, np.int32), "differ in length"),
        ("action", lambda _: np.array([None] * 40), "pickled"),
        ("reward", lambda _: np.where(np.arange(40) == 5, np.nan, 0), "NaN in row 5"),
    ],
)
def test_damage_is_named_and_leaves_no_entry(single, name, damage, message):
    path = single / f"$store$_{name}_ckpt.0.gz"
    content = damage(path.read_bytes())
    (path.write_bytes if isinstance(content, bytes) else lambda x: write_gzip(path, x))(content)
    with pytest.raises(DatasetError, match=f"{name}_ckpt.0.gz: .*{message}"):
        load(single)
    assert not entries()


def test_a_missing_file_is_named(single):
    (single / "$store$_reward_ckpt.0.gz").unlink()
    with pytest.raises(DatasetError, match="checkpoint 0: the files of reward are missing"):
        load(single)


def test_a_large_cut_off_file_is_refused_without_reading_it_all(single, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(40, 200, 200), dtype=np.uint8)
    path = write_gzip(single / FRAMES, frames)
    path.write_bytes(path.read_bytes()[:-1000])
    monkeypatch.setattr(frame_cache, "_PROBE_BYTES", 10_000)
    monkeypatch.delattr(frame_cache.Entry, "fill")
    with pytest.raises(DatasetError, match="cut off"):
        load(single)


def test_frames_are_unpacked_once_with_a_bar_and_again_when_changed(single, capsys):
    before = load(single)
    assert "Unpacking frames: 100%" in capsys.readouterr().err
    expected, first = before[:], entries()
    assert_same(load(single)[:], expected)
    assert not capsys.readouterr().err

    ring = Ring(40).play(11).play(11)
    assert ring.check(load(ring.save(single, 0), progress=False)) == [*range(1, 23)]
    assert not capsys.readouterr().err
    assert len(entries()) == 1
    assert entries() != first
    assert_same(before[:], expected)


def test_a_damaged_entry_is_rebuilt(single):
    expected = load(single)[:]
    os.truncate(entries()[0] / "frames.npy", 150)
    assert_same(load(single)[:], expected)


def test_disk_space_is_checked_first(single, monkeypatch):
    usage = collections.namedtuple("usage", "total used free")(1000, 900, 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="needs 240 B of disk, but only 100 B is free"):
        load(single)
    assert not entries()


def test_a_cache_of_version_1_still_opens(tmp_path, monkeypatch):
    sample = shutil.copytree(Path(__file__).parents[1] / "sample_v1", tmp_path / "sample")
    monkeypatch.delattr(frame_cache.Entry, "fill")
    dataset = load(sample / "Pong", cache=sample / "cache")
    assert Ring(12).play(6).check(dataset) == [*range(1, 7)]


# Stops in the middle of unpacking, and goes on when its input ends.
FILLER = """
import sys, jrl, tqdm.auto
tqdm.auto.tqdm.update = lambda *_: (print("unpacking", flush=True), sys.stdin.read())
print(len(jrl.datasets.load(sys.argv[1], progress=False)))
"""


def test_the_cache_survives_a_kill_and_two_processes_at_once(single, monkeypatch):
    command = [sys.executable, "-c", FILLER, single]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as killed:
        assert killed.stdout.readline() == "unpacking\n"
        killed.kill()
    assert not entries()
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, **pipes) as first:
        assert first.stdout.readline() == "unpacking\n"
        monkeypatch.delattr(frame_cache.Entry, "_unpack")  # The second waits for the first.
        second = pool.submit(load, single)
        assert not wait([second], timeout=0.2).done
        assert first.communicate("")[0] == "22\n"
        assert Ring(40).play(10).play(12).check(second.result()) == [*range(1, 23)]
    (entry,) = entries()
    assert list(entry.parent.rglob("frames.npy")) == [entry / "frames.npy"]
