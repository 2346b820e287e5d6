import errno
import subprocess
import sys

import pytest

from jrl._common import files as _files


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "data"
    path.write_text("old")

    def write():
        with _files.publish(path) as draft:
            draft.write_text("new")
            raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"):
        write()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_the_next_write_clears_what_a_dead_process_left(tmp_path):
    path = tmp_path / "data [1]"
    script = (
        "import os, pathlib, sys\nfrom jrl._common.files import publish\n"
        "with publish(pathlib.Path(sys.argv[1])) as draft:\n draft.write_text('half')\n os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert not path.exists()
    assert len(list(tmp_path.iterdir())) == 1
    with _files.publish(path) as draft:
        draft.write_text("whole")
    assert list(tmp_path.iterdir()) == [path]


def test_of_two_builders_of_a_folder_the_first_to_finish_wins(tmp_path):
    path = tmp_path / "deep" / "cache"
    with _files.publish(path) as slow:
        slow.mkdir()
        with _files.publish(path) as quick:
            quick.mkdir()
            (quick / "by").write_text("quick")
        (slow / "by").write_text("slow")
    assert (path / "by").read_text() == "quick"
    assert list(path.parent.iterdir()) == [path]


def test_lack_of_room_is_reported_with_both_sizes(tmp_path):
    _files.require_memory(1, "a byte")
    _files.require_disk(tmp_path / "not" / "yet", 1, "a byte")
    with pytest.raises(MemoryError, match=r"the thing needs 1 PB of memory, but only .*B is free"):
        _files.require_memory(10**15, "the thing")
    with pytest.raises(OSError, match=r"the thing needs 1 PB of disk, but only .*not/yet"):
        _files.require_disk(tmp_path / "not" / "yet", 10**15, "the thing")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_ulimit_bounds_the_free_memory():
    script = (
        "import resource\nfrom jrl._common.files import free_memory\n"
        "resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))\nprint(free_memory())"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-c", script])) < 10**9
