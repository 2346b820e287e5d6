import collections
import errno
import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from jrl.replay import Buffer, FrameStack, HostBuffer, Prioritized, WithoutReplacement
from tests.replay.data import (
    EXAMPLE,
    contents,
    each_of,
    filled,
    key,
    part,
    samplers,
    stacked_rollout,
    steps,
)
from tests.trees import assert_same

SAMPLES = Path(__file__).parent / "saved"
SAMPLERS = samplers(Prioritized(0.5, 0.25), 2)
each_sampler = each_of(SAMPLERS)
ROLLOUT = stacked_rollout([3, 1, 6, 4])


def used(kind, sampler):
    """A buffer that has wrapped round, been sampled and had priorities set."""
    buffer = kind.create(part(ROLLOUT, 0), 8, sampler, frames=FrameStack(3))
    buffer, _ = buffer.add(part(ROLLOUT, slice(11))).sample(key(0), 4)
    return buffer.update_priority([1, 5], [9.0, 0.25])


def future(buffer):
    buffer, first = buffer.sample(key(1), 4)
    buffer, second = buffer.add(part(ROLLOUT, slice(11, None))).sample(key(2), 4)
    return first, second, contents(buffer), buffer.priorities(buffer.indices())


@each_sampler
def test_a_loaded_buffer_goes_on_as_the_saved_one_does(kind, sampler, tmp_path):
    buffer = used(kind, sampler)
    buffer.save(str(tmp_path / "new folder" / "buffer"))
    assert_same(future(kind.load(tmp_path / "new folder" / "buffer")), future(buffer))


@each_sampler
def test_files_of_version_1_open_as_either_kind(kind, sampler):
    buffer = kind.load(SAMPLES / f"{type(sampler).__name__}-v1.zip")
    assert type(buffer.sampler) is type(sampler)
    assert_same(contents(buffer), part(ROLLOUT, slice(3, 11)))
    _, batch = buffer.sample(key(0), 4)
    assert_same(batch["observation"], ROLLOUT["observation"][np.asarray(batch["action"])])
    if isinstance(sampler, WithoutReplacement):
        assert batch["index"].tolist() == [0, 5, 4, 2]  # The rest of the saved epoch.
    if isinstance(sampler, Prioritized):
        np.testing.assert_allclose(buffer.priorities([0, 1, 5]), [1, 9, 0.25], rtol=1e-6)


def test_structure_and_dtypes_survive(kind, tmp_path):
    batch = {
        "agents": ({"a": np.ones((2, 3), jnp.bfloat16)}, [np.ones(2, np.complex64), None]),
        "by number": {7: np.ones((2, 0), np.uint16)},
        "näme/with.dots": {},
    }
    kind.create(part(batch, 0), 10**5).add(batch).save(tmp_path / "buffer")
    assert (tmp_path / "buffer").stat().st_size < 5000  # Unwritten rows are left out.
    assert_same(contents(kind.load(tmp_path / "buffer")), batch)


def test_loading_into_files_and_onto_the_device(tmp_path):
    path, batch = tmp_path / "buffer", {"id": np.array([1, 2]), "time": np.array([0.5, 1.5])}
    buffer = HostBuffer.create(part(batch, 0), 4, directory=tmp_path).add(batch)
    buffer.save(path)
    assert_same(contents(HostBuffer.load(path, directory=tmp_path / "maps")), batch)
    assert contents(Buffer.load(path).add(batch))["id"].tolist() == [1, 2, 1, 2]
    buffer.add(batch | {"id": np.array([0, 2**32])}).save(path)
    with pytest.raises(ValueError, match="'id' holds 4294967296"):
        Buffer.load(path)


@pytest.mark.parametrize("lengths", [[], [2, 0], [4, 1, 2, 3]])
def test_items_of_unlike_shapes_survive(lengths, tmp_path):
    buffer = HostBuffer.create(steps([0]), 3, ragged=True).add([steps(range(n)) for n in lengths])
    buffer.save(tmp_path / "buffer")
    assert_same(contents(HostBuffer.load(tmp_path / "buffer")), contents(buffer))
    with pytest.raises(ValueError, match="open it as a HostBuffer"):
        Buffer.load(tmp_path / "buffer")


def test_unlike_shapes_of_version_1_open():
    batch = contents(HostBuffer.load(SAMPLES / "ragged-v1.zip"))
    assert batch["x"].tolist() == [[0, 1, 0], [0, 1, 2]]
    assert batch["mask"].sum(1).tolist() == [2, 3]


def test_what_cannot_be_saved_is_refused(tmp_path):
    pair = collections.namedtuple("Pair", "a b")
    with pytest.raises(TypeError, match="Pair without a pickle"):
        HostBuffer.create({"x": pair(0, 1)}, 4).save(tmp_path / "buffer")
    with pytest.raises(IsADirectoryError, match="one file"):
        HostBuffer.create(EXAMPLE, 4).save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def earlier(tmp_path):
    filled(HostBuffer, 3, sampler=Prioritized()).save(tmp_path / "buffer")
    return tmp_path / "buffer"


def assert_intact(path):
    assert_same(contents(HostBuffer.load(path)), steps(range(3)))


WRITER = """
import resource, signal, sys
import numpy as np
from jrl.replay import HostBuffer
buffer = HostBuffer.create({"x": 0}, 10**5).add({"x": np.arange(10**5)})
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
try:
    buffer.save(sys.argv[1])
except OSError as error:
    print(error.errno, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
buffer.save(sys.argv[1])
"""


def test_a_save_that_runs_out_of_room_or_is_killed_midway_leaves_the_previous_one(earlier):
    """A limit on file size first fails a write, as a full disk does, and then kills the writer."""
    writer = subprocess.run([sys.executable, "-c", WRITER, earlier], capture_output=True, text=True)
    assert (writer.stdout.strip(), writer.returncode) == (str(errno.EFBIG), -signal.SIGXFSZ)
    assert_intact(earlier)
    assert len(list(earlier.parent.iterdir())) == 2
    filled(HostBuffer, 1).save(earlier)
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_full_disk_is_noticed_beforehand(earlier, monkeypatch):
    usage = shutil.disk_usage(earlier)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="saving the buffer needs 27 kB of disk"):
        filled(HostBuffer, 1000).save(earlier)
    assert_intact(earlier)


def test_no_damage_goes_unnoticed(earlier):
    whole, refused = earlier.read_bytes(), 0
    cut = [whole[:n] for n in range(0, len(whole), 97)]
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(0, len(whole), 5)]
    expected = HostBuffer.load(earlier).sample(key(0), 20)[1]
    for number, data in enumerate([b"<html>", *cut, *flipped]):
        path = earlier.with_name(str(number))
        path.write_bytes(data)
        try:
            buffer, message = HostBuffer.load(path), ""
        except ValueError as error:
            buffer, message = None, str(error)
        if buffer is None:
            assert message.startswith(f"{path} is damaged")
            refused += 1
        else:  # A byte that means nothing, such as a date.
            assert_same(buffer.sample(key(0), 20)[1], expected)
    assert refused > len(cut) + len(flipped) / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "example": "new"}, "buffer has format version 2.*upgrade jrl"),
        ({"format": "other"}, "buffer is damaged, or not a saved buffer.*'other'"),
        ({"size": 2}, "buffer is damaged.*size 2"),
        ({"capacity": 4, "cursor": 3, "size": 3, "sampler": "Other"}, "buffer is damaged.*Other"),
        ({"capacity": 4, "size": 4}, "buffer is damaged.*'columns/0' has 12 bytes"),
    ],
)
def test_a_wrong_header_is_refused_by_name(kind, earlier, change, message):
    with zipfile.ZipFile(earlier) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["buffer.json"] = json.dumps(json.loads(members["buffer.json"]) | change)
    with zipfile.ZipFile(earlier, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with pytest.raises(ValueError, match=message):
        kind.load(earlier)


def test_an_edited_size_is_refused_before_anything_is_allocated(earlier, monkeypatch):
    with zipfile.ZipFile(earlier) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["buffer.json"]) | {"capacity": 10**6, "size": 10**6}
    with zipfile.ZipFile(earlier, "w") as archive:
        for name, data in (members | {"buffer.json": json.dumps(header)}).items():
            archive.writestr(name, data)
    monkeypatch.delattr("jrl.replay._store.Store.allocate")
    for kind in (Buffer, HostBuffer):
        with pytest.raises(ValueError, match=r"is damaged.*'columns/0' has \d+ bytes"):
            kind.load(earlier)
