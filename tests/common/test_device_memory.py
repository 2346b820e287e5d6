import dataclasses

import jax
import pytest

from jrl._common.device_memory import free_bytes, require_room
from jrl.replay import Buffer


@dataclasses.dataclass
class Card:
    used: int | None
    platform: str = "gpu"

    def memory_stats(self):
        return None if self.used is None else {"bytes_limit": 10**9, "bytes_in_use": self.used}


def test_free_bytes_are_those_of_one_device(monkeypatch):
    monkeypatch.setattr("jrl._common.files.free_memory", lambda: 123)
    assert free_bytes(Card(4 * 10**8)) == 6 * 10**8
    assert free_bytes(Card(None)) is None
    with jax.default_device("cpu"):
        assert free_bytes() == 123


def test_a_buffer_must_fit_one_device_however_many_there_are(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [Card(0)] * 8)
    with pytest.raises(MemoryError, match=r"needs 2 GB on Card.* only 1 GB is free"):
        Buffer.create({"action": 0}, 5 * 10**8)


def test_every_card_needs_room_and_cpu_devices_share_theirs(monkeypatch):
    require_room(10**9, "it", "", [Card(0), Card(None)])
    with pytest.raises(MemoryError, match="used=1,"):
        require_room(10**9, "it", "", [Card(0), Card(1)])
    monkeypatch.setattr("jrl._common.files.free_memory", lambda: 100)
    with pytest.raises(MemoryError, match="needs 120 B"):
        require_room(60, "it", "", [Card(0, "cpu")] * 2)
