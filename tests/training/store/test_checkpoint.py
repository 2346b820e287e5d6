"""Checkpoints that are missing, damaged or edited."""

import io
import json
import zipfile

import numpy as np
import pytest

from jrl.training import load_policy
from tests.training import child
from tests.training.tasks import bits


@pytest.mark.parametrize("damage", ["flip", "cut", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    whole = child.dqn(tmp_path)
    file = tmp_path / "checkpoints/640/state/0.npz"
    data = bytearray(file.read_bytes())
    data[data.index(np.asarray(whole.state.agent.nets.q.mlp.layers[0].kernel).tobytes())] ^= 1
    file.write_bytes({"flip": data, "cut": data[:-100], "empty": b""}[damage])
    with pytest.warns(UserWarning, match=r"640 is damaged.*Going on from step 480"):
        assert bits(child.dqn(tmp_path).state) == bits(whole.state)
    assert bits(load_policy(tmp_path / "checkpoints/640.damaged")) == bits(whole.policy)
    assert bits(child.dqn(tmp_path, callback=pytest.fail).state) == bits(whole.state)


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
