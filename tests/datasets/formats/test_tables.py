"""Tables of one's own, and `columns=`."""

import csv
import io
import tracemalloc

import h5py
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from jrl.datasets import DatasetError, load
from jrl.datasets._columns import named, values
from jrl.datasets._io import csv as text_tables
from jrl.specs import Box, Discrete
from tests.trees import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLUMNS = {"observation": ["x", "y"], "action": "a", "reward": "r", "episode": "id"}
COLUMNS |= {"terminated": "fell"}
CLEAN = """id,t,x,y,a,r,fell,note
007,0,0.5,1,1,0.25,0,left
007,1,1.5,2,0,1,1,"a, b"
007,2,2.5,3,,,,
7,0,10,-1.25,2,-3,0,
7,1,11,0.001,1,4,0,café
7,2,12,1000,,,,
"""
LINES = CLEAN.splitlines()
EXPECTED = {
    "observation": np.array([[0.5, 1], [1.5, 2], [10, -1.25], [11, 0.001]], "f"),
    "action": np.array([1, 0, 2, 1], "i"),
    "next": {
        "observation": np.array([[1.5, 2], [2.5, 3], [11, 0.001], [12, 1000]], "f"),
        "reward": np.array([0.25, 1, -3, 4], "f"),
        "terminated": np.array([0, 1, 0, 0], bool),
        "truncated": np.array([0, 0, 0, 1], bool),
        "done": np.array([0, 1, 0, 1], bool),
    },
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", options=None, **columns):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / name, columns=COLUMNS | columns, **options or {})

    return read


def saved(change=str, **dialect):
    rows, text = csv.reader(LINES), io.StringIO()
    csv.writer(text, **dialect).writerows([*map(change, row)] for row in rows)
    return text.getvalue()


def lines(*numbers):
    return "\n".join(LINES[i] for i in (0, *numbers))


FORMS = {
    "clean": CLEAN,
    "Excel": saved().encode("utf-8-sig"),
    "Windows-1252": saved().encode("cp1252"),
    "old Mac": saved(lineterminator="\r"),
    "German": "sep=;\n" + saved(lambda cell: cell.replace(".", ","), delimiter=";"),
    "quoted decimal commas": saved(lambda cell: cell.replace(".", ",")),
    "tabs": saved(delimiter="\t"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces": saved(lambda cell: f" {cell} "),
    "upper case": CLEAN.upper(),
    "title and empty rows": "Robot log, week 3\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in LINES),
    "short rows": CLEAN.replace(",,,,", ""),
    "words": CLEAN.replace(",1,1,", ",1,1.0,")
    .replace(',1,"', ',TRUE,"')
    .replace(",,,,", ",NA,,no,"),
    "flag beside the final observation": CLEAN.replace('1,"a', '0,"a').replace("3,,,,", "3,,0,1,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_same_dataset(read, form):
    assert_same(read(FORMS[form])[:], EXPECTED)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "npz", "hdf5", "dict"])
def test_columns_of_other_containers(tmp_path, kind):
    text = pyarrow.csv.ConvertOptions(column_types={"id": "string"})
    table = pyarrow.csv.read_csv(io.BytesIO(CLEAN.encode()), convert_options=text)
    arrays = {name: table[name].to_numpy() for name in ("x", "y", "a", "r", "fell")}
    arrays["id"], path = np.array(table["id"].to_pylist(), "S"), tmp_path / f"log.{kind}"
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif kind == "npz":
        np.savez(path, **arrays)
    elif kind != "dict":
        {"parquet": pyarrow.parquet.write_table, "arrow": pyarrow.feather.write_feather}[kind](
            table, path
        )
    assert_same(load(arrays if kind == "dict" else path, columns=COLUMNS)[:], EXPECTED)


def test_other_columns_tell_a_decimal_comma_from_one_of_thousands(read):
    dataset = read("id;x;y;a;r;fell\n0;1,250;0,5;0;1;1")
    assert_array_equal(dataset[0]["observation"], [1.25, 0.5])
    for text in ("id;x;y;a;r;fell\n0;1.250;0.5;0;1;1", "id,x,y,a,r,fell\n0,1.250,5,0,1,1"):
        assert read(text)[0]["observation"][0] == 1.25


def test_other_ways_to_mark_episodes(read):
    assert_same(read(lines(1, 4, 2, 5, 3, 6), step="t")[:], EXPECTED)
    assert_same(read(lines(3, 2, 1, 6, 5, 4), step="t")[:], EXPECTED)
    assert_same(read(CLEAN, episode=None)[:], EXPECTED)
    assert_same(read(CLEAN, episode=None, step="t")[:], EXPECTED)
    by_limit = read(lines(1, 2, 4, 5), options={"max_episode_steps": 2}, episode=None)
    assert_array_equal(by_limit.episode_lengths, [2, 1])
    # Without its final observation, the last step is no transition unless it is terminal.
    assert_array_equal(read(lines(1, 2, 4, 5))[:]["observation"][:, 0], [0.5, 1.5, 10])
    gap = "id,step,x,y,a,r,fell\n" + "".join(f"0,{t},{t},0,0,0,0\n" for t in (0, 1, 2, 5, 6))
    assert_array_equal(read(gap)[:]["next"]["observation"][:, 0], [1, 2, 6])


def test_what_a_choice_of_columns_gives(read):
    dataset = read(CLEAN, observation={"place": ["t"], "height": "y"}, action=["a"])
    assert dataset.observation_spec == {"place": Box((1,)), "height": Box(())}
    assert dataset.action_spec == Box((1,), low=0, high=2)
    assert read(CLEAN).action_spec == Discrete(3)
    spec = Box((1,), low=-2, high=2)
    assert read(CLEAN, options={"action_spec": spec})[0]["action"].dtype == np.float32
    assert "reward" not in read(CLEAN, reward=None)[0]["next"]
    assert_array_equal(read(CLEAN, options={"infos": True})[:]["infos"]["t"], [0, 1, 0, 1])
    wide = CLEAN.replace("x,y", "q[0],q[1]", 1)
    assert_same(read(wide, observation="q[*]")[:], EXPECTED)


def test_usual_names_and_vectors_in_cells_need_no_columns(tmp_path):
    rows = ['0,"[0.5, 1]",[1.5 2. ],0.5', '0,"[1.5, 2]",[2.5 3. ],-1', '1,"[7, 8]",[9 10],1']
    (tmp_path / "log.csv").write_text("\n".join(["Episode,obs,next_obs,action", *rows]))
    table = {"episode": [0, 0, 1], "action": [0.5, -1, 1], "obs": [[0.5, 1], [1.5, 2], [7, 8]]}
    table["next_obs"] = [[1.5, 2], [2.5, 3], [9, 10]]
    dataset = load(tmp_path)
    assert_array_equal(dataset.episode_lengths, [2, 1])
    assert_array_equal(dataset[:]["next"]["observation"], table["next_obs"])
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "log.parquet")
    assert_same(load(tmp_path / "log.parquet")[:], dataset[:])
    with pytest.raises(DatasetError, match=r"several datasets\. Name one: log\.csv, log\.parquet"):
        load(tmp_path)


def test_images_of_an_hdf5_file_follow_their_rows(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["camera"] = np.arange(6, dtype="u1")[:, None, None] * np.ones((32, 32), "u1")
        file.update({"a": np.zeros(6, int), "env": np.arange(6) % 2, "t": np.arange(6) // 2})
    columns = {"observation": "camera", "action": "a", "episode": "env", "step": "t"}
    batch = load(tmp_path / "log.h5", columns=columns)[:]
    assert_array_equal(batch["next"]["observation"][:, 0, 0], [2, 4, 3, 5])


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        (CLEAN.encode("utf-16"), {}, "UTF-16"),
        (LINES[0], {}, "no rows"),
        (CLEAN, {"reward": "rr"}, "no column 'rr', only id, t, .*Is it 'r'"),
        (CLEAN.replace("note", "x"), {}, "2 columns are called 'x'"),
        (CLEAN, {"action": "note"}, "'note' holds 'left' in line 2, which is no number"),
        (CLEAN.replace("1.5", "#DIV/0!"), {}, "'x' holds '#DIV/0!' in line 3"),
        ('id,x,y,a,r,fell\n0,"1,200",0.5,0,1,1', {}, "'1,200' in line 2, where ',' may mark"),
        (FORMS["German"].replace("1000", "1.000"), {}, "'1.000' in line 8.*one decimal mark"),
        ("id;x;y;a;r;fell\n0;1.200;0,5;0;1;1", {}, "'1.200' in line 2, where '.' may mark"),
        ("id;x;y;a;r;fell\n0;1.200;5;0;1;1", {}, "'1.200' in line 2, where '.' may mark"),
        (CLEAN.replace("0.25", "0,25"), {}, "line 2: it has 9 cells, the header 8"),
        (CLEAN.replace("-1.25", ""), {}, "'y' has no value in line 5"),
        (CLEAN.replace("11", "inf"), {}, "'x' is infinite in line 6"),
        ('id,x,y,a,r,fell\n0,"[1, nan]",0,0,1,1', {}, "entry 1 of x, y has no value"),
        (CLEAN.replace("1000", '"1,000.5"'), {}, "'1,000.5' in line 7.*without grouping"),
        (CLEAN.replace("-3", ""), {}, "'r' has no value in line 5"),
        (CLEAN.replace("-3,0", "-3,"), {}, "'fell' has no value in line 5"),
        (CLEAN.replace("7,1,11", ",1,11"), {}, "'id' names no episode in line 6"),
        (CLEAN.replace(",1,4,", ",,0,"), {}, "no action in line 6, which is not its episode's"),
        (CLEAN.replace(",1,4,", ",,0,"), {"episode": None}, "no action in line 6, which is not"),
        (CLEAN.replace("1000,,", "1000,,5"), {}, "a reward and no action in line 7"),
        (lines(1, 2, 3, 6), {}, "no action in line 5, and no step of its episode before"),
        ("id,x,y,a,r,fell\nrun,0,0,0,1,0\nRun,0,0,1,1,1", {}, "both 'run' and, in line 3, 'Run'"),
        (CLEAN.replace("left", '"left'), {}, "line 2 has a stray or unclosed quote"),
        (CLEAN.replace("café", '"café'), {}, "line 6 has a stray or unclosed quote"),
        (
            lines(4, 5, 1).replace("é", "").replace("caf", '"a').replace("left", 'b"'),
            {},
            "line 3 has a stray",
        ),
        (CLEAN.replace("0,0.5,1,", "0,1,").replace("left", "0"), {}, "cells are missing in line 2"),
        (f"{LINES[1]}\n{CLEAN}", {}, "line 1 holds data, above the header in line 2"),
        (CLEAN.replace("0.25,0", "0.25,2"), {}, "'fell' holds 2.0 in line 2, and a flag is 0 or 1"),
        ('id,x,y,a,r,fell\n0,"[0,5, 1,5]",0,0,1,1', {}, "in line 2, which is no number"),
        (
            CLEAN,
            {"observation": "*"},
            "matches 'id', which would be both 'observation' and 'episode'",
        ),
        (lines(2, 1), {}, "flags of endings are on the first rows of episodes, as in line 2"),
        (lines(3, 2, 1), {"episode": None, "step": "t"}, "'t' is 2 in line 2 and 1 in line 3"),
        (lines(1, 4, 2), {}, "the episode in line 4 has had rows before"),
        (lines(1, 2, 1), {"step": "t"}, "'t' is 0 in line 2 and 0 in line 4"),
        (lines(1, 2), {"episode": None, "terminated": None}, "nothing marks the episodes"),
    ],
    ids=lambda x: x if isinstance(x, str) and "\n" not in x else "",
)
def test_what_cannot_be_read_is_named(read, text, columns, cause):
    with pytest.raises(DatasetError, match=rf"log\.csv: .*{cause}"):
        read(text, **columns)


def test_columns_that_would_be_ignored_are_refused(read):
    with pytest.raises(ValueError, match="'columns' has the key 'rewards'"):
        read(CLEAN, rewards="r")
    with pytest.raises(TypeError, match=r"columns\['action'\] is 4"):
        read(CLEAN, action=4)
    with pytest.raises(DatasetError, match="`columns` would be ignored"):
        load(EXPECTED, columns={"reward": "r"})
    with pytest.raises(DatasetError, match="'time_limit' may mark where episodes end"):
        read("id,x,y,a,r,fell,time_limit\n" + "0,0,0,0,0,0,0\n0,0,0,0,0,0,1\n" * 3)


def test_a_note_or_a_vector_may_span_lines(read):
    assert_same(read(CLEAN.replace("a, b", "a,\nb"))[:], EXPECTED)
    entries = ",\n".join("0123456789")
    assert read(f'id,x,y,a,r,fell\n0,"[{entries}]",10,0,1,1')[0]["observation"].tolist() == [
        *range(11)
    ]


def test_printing_says_what_was_read(read):
    assert str(read(CLEAN)).splitlines() == [
        "Dataset('log.csv', 4 transitions, 2 episodes)",
        "  observation       x, y",
        "  action            a",
        "  reward            r",
        "  terminated        fell",
        "  episode           id",
        "  episode ends      1 by id, 1 where the data stops",
        "  left out          t, note",
        "  rows              6: 4 transitions (1 terminal), 2 last observations",
        f"  action spec       {Discrete(3)}",
    ]


@pytest.mark.parametrize("shape", [(20_000, 8), (100, 1_600)])
@pytest.mark.parametrize("cell", ["1", "0.12345678901234567", "[1 2 3 4]"])
def test_reading_takes_no_more_memory_than_was_checked_for(tmp_path, monkeypatch, shape, cell):
    rows, width = shape[0] // (8 if "[" in cell else 1), shape[1]
    header = "episode,step,action," + ",".join(f"x{i}" for i in range(width))
    body = (f"{i % 7},{i // 7},1," + ",".join([cell] * width) for i in range(rows))
    (tmp_path / "log.csv").write_text("\n".join([header, *body]))
    allowed = [0]

    def reserve(size, *_):
        allowed.append(tracemalloc.get_traced_memory()[0] + size)

    for module in (text_tables, named, values):
        monkeypatch.setattr(module, "reserve", reserve)
    tracemalloc.start()
    load(tmp_path / "log.csv", columns={"observation": "x*"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < max(allowed) + 2**21
