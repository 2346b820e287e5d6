"""Files as users have them: untidy, damaged, or not what their name says."""

import contextlib
import gzip
import pickle
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jrl.datasets import DatasetError, load, save_minari
from tests.datasets.damage import HTML_PAGE, LFS_POINTER, npy_header, replaced
from tests.datasets.writers import Ring, columns, write_hdf5
from tests.trees import assert_same


def write_npz(path, data):
    with path.open("wb") as file:
        np.savez_compressed(file, **data)
    return path


FORMATS = pytest.mark.parametrize(("write", "name"), [(write_hdf5, "a.hdf5"), (write_npz, "a.npz")])


@FORMATS
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.reshape(len(x), -1),
        lambda x: x.astype(np.float64) if x.dtype.kind != "i" else x.astype(np.int64),
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: np.asfortranarray(x),
        lambda x: x.astype(np.uint8) * 255 if x.dtype.kind == "b" else x,
    ],
    ids=["columns", "64 bits", "big-endian", "fortran", "byte flags"],
)
def test_untidy_arrays_read_as_tidy_ones(tmp_path, write, name, change):
    data = columns() | {"actions": np.arange(12, dtype=np.int32) % 3}
    path = write(tmp_path / name, {key: change(value) for key, value in data.items()})
    assert_same(load(path)[:], load(data)[:])


@pytest.mark.parametrize("name", ["DATA.HDF5", "données d'été.h5", "a.b.H5", "Maze.NPZ"])
def test_untidy_places(tmp_path, monkeypatch, name):
    folder = tmp_path / "Mes données [1]" / "d4rl"
    folder.mkdir(parents=True)
    data = {key.upper(): value for key, value in columns().items()}
    path = (write_npz if "NPZ" in name else write_hdf5)(folder / name, data)
    for stray in (f"._{name}", ".DS_Store", "README.md", "meta.json", "old.h5.part"):
        (folder / stray).write_text("stray")
    write_npz(folder / "weights.npz", {"kernel": np.ones(3)})
    path.chmod(0o444)
    folder.chmod(0o555)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for place in (path, str(path), folder, tmp_path, f"~/{folder.parent.name}/", ".", name):
        assert_same(load(place)[:], load(columns())[:])
    assert sorted(tmp_path.rglob("*")) == before
    folder.chmod(0o755)


def test_a_file_that_is_open_elsewhere_or_has_no_suffix_loads(tmp_path):
    path = write_hdf5(tmp_path / "blob", columns())
    with h5py.File(path, "a") as file:
        file["alias"] = h5py.SoftLink("/rewards")
        assert len(load(path, infos=True)) == 11


def test_nothing_or_several_things_at_a_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load(tmp_path / "nowhere")
    with pytest.raises(DatasetError, match="found no dataset"):
        load(tmp_path)
    write_npz(tmp_path / "maze.npz", columns())
    write_npz(tmp_path / "maze-val.npz", columns())
    with pytest.raises(DatasetError, match=r"several datasets.*maze-val.npz, maze.npz"):
        load(tmp_path)


def test_a_broken_file_beside_a_dataset_may_be_the_one_that_was_meant(tmp_path):
    write_npz(tmp_path / "maze-val.npz", columns())
    (tmp_path / "maze.npz").write_bytes(LFS_POINTER)
    with pytest.raises(DatasetError, match=r"maze\.npz: this is a Git LFS pointer"):
        load(tmp_path)


@FORMATS
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:1], "cut off|damaged"),
        (lambda data: b"", "empty"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: HTML_PAGE, "HTML"),
    ],
)
def test_failed_downloads(tmp_path, write, name, damage, cause):
    path = write(tmp_path / name, columns())
    path.write_bytes(damage(path.read_bytes()))
    for place in (path, tmp_path):
        with pytest.raises(DatasetError, match=f"{name}: .*({cause})"):
            load(place)


@pytest.mark.parametrize("rows", [10**6, 10**12])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_an_hdf5_header_that_claims_too_much(tmp_path, rows, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key in columns():
            file.create_dataset(key, (rows,), "f4", **options)
    with pytest.raises(DatasetError, match=r"a.h5: the header of .* claims"):
        load(tmp_path)


def test_a_numpy_header_that_claims_too_much(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for key in columns():
            archive.writestr(f"{key}.npy", npy_header((10**12,)))
    with pytest.raises(DatasetError, match=r"a.npz: '\w+': its header claims 4 TB"):
        load(tmp_path / "a.npz")
    for key in columns():
        (tmp_path / f"{key}.npy").write_bytes(npy_header((10**12,)))
    with pytest.raises(DatasetError, match=r"s.npy: its header claims 4 TB"):
        load(tmp_path)


def test_pickles_are_never_loaded(tmp_path, monkeypatch):
    objects = np.array([{"a": 1}] * 12)
    write_npz(tmp_path / "beside.npz", columns() | {"infos": objects})
    write_npz(tmp_path / "within.npz", columns() | {"rewards": objects})
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(columns()))
    monkeypatch.delattr(pickle, "load")
    monkeypatch.delattr(pickle, "loads")
    assert len(load(tmp_path / "beside.npz", infos=True)) == 11
    for name in ("within.npz", "data.pkl"):
        with pytest.raises(DatasetError, match=f"{name}: .*pickle"):
            load(tmp_path / name)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_cannot_name_another_file(tmp_path, way):
    other = write_hdf5(tmp_path / "other.h5", columns())
    path = write_hdf5(tmp_path / "inner" / "a.h5", columns())
    with h5py.File(path, "a") as file:
        del file["rewards"]
        if way == "link":
            file["rewards"] = h5py.ExternalLink(other, "rewards")
        elif way == "storage":
            file.create_dataset("rewards", (12,), "u1", external=[(other, 0, 12)])
        else:
            layout = h5py.VirtualLayout((12,), "f4")
            layout[:] = h5py.VirtualSource(other, "rewards", (12,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(DatasetError, match=r"a.h5: .*rewards.* outside the file"):
        load(path)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    top = tmp_path_factory.mktemp("samples")
    (top / "npy").mkdir()
    for key, value in columns().items():
        np.save(top / "npy" / key, value)
    return {
        "npy": top / "npy",
        "npz": write_npz(top / "a.npz", columns()),
        "atari": Ring(30).play(8).play(9).save(top / "atari", 0),
    }


@pytest.mark.parametrize("name", ["npy", "npz", "atari"])
@settings(max_examples=150)
@given(data=st.data())
def test_damaged_bytes_give_a_message_or_a_dataset(samples, name, data):
    place = samples[name]
    path = place if place.is_file() else data.draw(st.sampled_from(sorted(place.iterdir())))
    content = bytearray(path.read_bytes())
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.sampled_from([1, 2, 10**6]))] = data.draw(
        st.binary(max_size=2)
    )
    expected = load(place, progress=False)[:]
    with replaced(path, content), contextlib.suppress(DatasetError):
        batch = load(place, progress=False)[:]
        if name != "npy":  # The packed formats have checksums.
            assert_same(batch["observation"][:3], expected["observation"][:3])


def test_reading_imports_no_library_that_writes(tmp_path):
    places = [
        save_minari(load(columns()), "a-v0", root=tmp_path),
        Ring(30).play(8).save(tmp_path / "atari", 0),
    ]
    script = (
        "import sys, jax, jrl; [jrl.datasets.load(path)[:] for path in sys.argv[1:]]; "
        "assert not {'torch', 'tensorflow', 'minari', 'tensordict'} & set(sys.modules); "
        "assert not jax._src.xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", script, *places], check=True)


def test_an_intact_file_of_another_kind_is_not_called_cut_off(tmp_path):
    table = pyarrow.table({"x": [0.5, 1.5], "action": [0, 1]})
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "log.arrow")
    pyarrow.csv.write_csv(table, tmp_path / "log.csv")
    (tmp_path / "excel.CSV").write_text("x;größe\r\n0,5;1\r\n", "utf-16")
    (tmp_path / "log.jsonl").write_text('{"x": 0.5}\n')
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"x\n0.5\n"))
    (tmp_path / "half.parquet").write_bytes((tmp_path / "log.parquet").read_bytes()[:100])
    np.save(tmp_path / "states.npy", np.zeros(3))
    with zipfile.ZipFile(tmp_path / "log.zarr.zip", "w") as archive:
        archive.writestr(".zgroup", '{"zarr_format": 2}')
    with zipfile.ZipFile(tmp_path / "log.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    (tmp_path / "bridge.tfrecord-00000-of-00002").write_bytes(bytes(range(1, 99)))
    causes = {
        "log.parquet": "found x, action. Say which is which",
        "log.arrow": "found x, action. Say which is which",
        "log.csv": "found x, action. Say which is which",
        "excel.CSV": "UTF-16.*Save it as CSV in UTF-8",
        "log.jsonl": "JSON.*pass a dict",
        "log.csv.gz": "compressed with gzip",
        "half.parquet": "the file is cut off",
        "states.npy": "a single NumPy array.*actions.npy",
        "log.zarr.zip": "Zarr store lacks.*pass a dict",
        "bridge.tfrecord-00000-of-00002": "RLDS.*TensorFlow Datasets",
        "log.xlsx": "a spreadsheet. Save it as CSV",
    }
    for name, cause in causes.items():
        with pytest.raises(DatasetError, match=f"{name}: .*{cause}") as caught:
            load(tmp_path / name)
        assert ("cut off" in str(caught.value)) == (name == "half.parquet")
