"""Checkpoints that are missing, damaged or edited."""

import io
import json
import shutil
import struct
import zipfile

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.training import child
from tests.training.tasks import bits, stop_at


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    child.dqn(directory, checkpoint_seconds=1e9)
    return directory


@pytest.fixture
def directory(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(directory):
    return {file: file.read_bytes() for file in directory.glob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    "gone", [["checkpoints"], ["checkpoints/640"], ["checkpoints", "policy.npz"]]
)
def test_results_without_a_checkpoint_are_never_overwritten(directory, gone):
    for path in (directory / name for name in gone):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(directory)
    for _ in range(2):
        with pytest.raises(FileExistsError, match="but no checkpoint"):
            child.dqn(directory)
    assert contents(directory) == before


def events_in(directory):
    for file in (directory / "tensorboard").iterdir():
        with file.open("rb") as records:
            while header := records.read(12):
                event = Event.FromString(records.read(struct.unpack("<Q", header[:8])[0]))
                records.read(4)
                yield from ((value.tag, event.step) for value in event.summary.value)


def test_a_run_killed_before_its_first_checkpoint_starts_again_and_logs_each_step_once(tmp_path):
    options = {"tensorboard": True, "on_report": lambda row, run: {"a(b)": 1, "a[b]": 2}}
    with pytest.raises(KeyboardInterrupt):
        child.dqn(tmp_path, callback=stop_at(320), checkpoint_seconds=1e9, **options)
    shutil.rmtree(tmp_path / "checkpoints/320")
    (tmp_path / "policy.npz").unlink()
    with pytest.raises(KeyboardInterrupt):
        child.dqn(tmp_path, callback=stop_at(480), **options)
    assert bits(child.dqn(tmp_path, **options).state) == bits(child.dqn().state)
    for name in ("a(b)", "a[b]"):
        assert [step for tag, step in events_in(tmp_path) if tag == name] == [160, 320, 480, 640]


def rewrite(directory, name, change, compression=zipfile.ZIP_STORED):
    """Edit one member, and leave the checksums right."""
    file = directory / "checkpoints/640/state/0.npz"
    with zipfile.ZipFile(file) as archive:
        members = {x: archive.read(x) for x in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for member, data in members.items():
            archive.writestr(member, change(data) if member == f"{name}.npy" else data)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"capacity": 10**6}, r"has \(640,\) for 'buffer.*expected \(1000000,\)"),
        ({"sampler": {"HostBuffer": {}}}, "no valid replay buffer.*HostBuffer"),
        ({"transition": {"shape": [10**12], "dtype": "float32"}}, "larger than all that is stored"),
    ],
)
def test_an_edited_buffer_layout_is_refused(directory, edit, message):
    def change(data):
        record, file = json.loads(np.load(io.BytesIO(data)).tobytes()), io.BytesIO()
        record["buffer"] |= edit
        np.save(file, np.frombuffer(json.dumps(record).encode(), np.uint8))
        return file.getvalue()

    rewrite(directory, "record.json", change)
    with pytest.raises(ValueError, match=message):
        child.dqn(directory)


def test_an_array_that_claims_more_than_the_file_holds_is_refused(directory):
    rewrite(directory, "key", lambda data: data.replace(b"(2,), }         ", b"(9999999999,), }"))
    with pytest.raises(ValueError, match=r"the size of 'key\.npy' is not that of its shape"):
        child.dqn(directory)
    rewrite(directory, "key", lambda data: bytes(10**7), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match=r"would unpack to 10\.1 MB"):
        child.dqn(directory)
