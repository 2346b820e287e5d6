"""Logs in any order give the transitions that were played, or are refused."""

import csv

import h5py
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jrl.datasets import DatasetError, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMS = (",", ";", "\t", "|", "parquet", "arrow", "npz", "hdf5", "npy", "dict")
NAMES = {"observation": ["x", "y"], "action": "a", "reward": "r"}


def play(rng, envs):
    """A row for each step of each env. An observation `x` is a number that no other has."""
    rows = []
    for env in range(envs):
        time = 0
        for episode in range(rng.integers(2, 5)):
            length, fell = rng.integers(3, 8), rng.random() < 0.5
            for step in range(length):
                x, last = 1000 * env + 100 * episode + step + 0.5, step == length - 1
                row = {"x": x, "y": -x, "next_x": x + 1, "next_y": -x - 1, "a": rng.integers(3)}
                row |= {"r": rng.integers(1, 99) / 4, "fell": last and fell}
                row |= {"late": last and not fell, "time": time, "duration": rng.uniform(1, 2)}
                rows.append(row | {"worker": env, "run": episode, "t": step})
                time += 1
    return rows


def write(folder, form, table):
    if form == "dict":
        return table
    path = folder / f"log.{form if form.isalnum() else 'csv'}"
    if form == "npy":
        for name, column in table.items():
            np.save(folder / name, column)
        return folder
    if form == "npz":
        np.savez(path, **table)
    elif form == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(table)
    elif form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(table), path)
    elif form == "arrow":
        pyarrow.feather.write_feather(pyarrow.table(table), path)
    else:
        with path.open("w", newline="") as file:
            mark = "," if form == ";" else "."
            cells = ([str(x).replace(".", mark) for x in column] for column in table.values())
            csv.writer(file, delimiter=form).writerows([table, *zip(*cells, strict=True)])
    return path


def found(dataset):
    """The episodes, each as its transitions."""
    episodes = []
    for episode in map(dataset.episode, range(len(dataset.episode_lengths))):
        after = episode["next"]
        successors = np.where(after["terminated"], 0, after["observation"][:, 0])
        columns = episode["observation"][:, 0], episode["action"], after["reward"], successors
        episodes.append(list(zip(*(column.tolist() for column in columns), strict=True)))
    return sorted(episodes)


def played(rows, successors):
    episodes = {}
    for row in sorted(rows, key=lambda row: row["x"]):
        if successors or not row["late"]:
            transition = row["x"], row["a"], row["r"], 0 if row["fell"] else row["next_x"]
            episodes.setdefault(row["x"] // 100, []).append(transition)
    return sorted(episodes.values())


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("form", FORMS)
def test_random_logs(tmp_path, form, seed):
    rng = np.random.default_rng([seed, FORMS.index(form)])
    rows = play(rng, envs := rng.integers(1, 4))
    layout = rng.choice(["blocks", "turns", "chunks", "newest first", "shuffled"])
    keys = {
        "blocks": lambda row: 0,
        "turns": lambda row: row["time"],
        "chunks": lambda row: row["time"] // 4,
        "newest first": lambda row: -row["time"],
        "shuffled": lambda row: rng.random(),
    }
    rows.sort(key=keys[layout])

    # Each column is named in `columns=`, has its conventional name, or is not in the file.
    roles = {"env": "worker", "episode": "run", "step": "t"}
    roles |= {"terminated": "fell", "truncated": "late"}
    spelled = {name: name for name in ("x", "y", "a", "r")}
    needed = {"terminated"} | ({"step"} if layout in ("newest first", "shuffled") else set())
    needed |= {"env"} if envs > 1 else set()
    names, present = dict(NAMES), set()
    for role, name in roles.items():
        if role in needed or rng.random() < 0.7:
            present.add(role)
            spelled[name] = role if rng.random() < 0.5 else names.setdefault(role, name)
    if successors := rng.random() < 0.4:
        spelled |= {"next_x": "next_x", "next_y": "next_y"}
    spelled["duration"] = "timestep" if rng.random() < 0.5 else "duration"
    order = rng.permutation(list(spelled)).tolist()
    table = {spelled[name]: np.array([row[name] for row in rows]) for name in order}

    is_decided = {"episode", "step"} <= present or (
        layout in ("blocks", "turns", "chunks")
        and (
            "step" in present
            or (("env" in names or envs == 1) and present & {"episode", "truncated"})
        )
    )
    try:
        dataset = load(write(tmp_path, form, table), columns=names)
    except DatasetError:
        if is_decided:
            raise
    else:
        assert found(dataset) == played(rows, successors)


def successors(table, **names):
    table = {"obs": np.arange(len(next(iter(table.values()))))[:, None] * 1.0} | table
    table["action"] = np.zeros(len(table["obs"]), int)
    batch = load(table, columns=names)[:]
    pairs = zip(batch["observation"], batch["next"]["observation"], strict=True)
    return [(int(before[0]), int(after[0])) for before, after in pairs]


def test_envs_that_take_turns():
    turns, expected = [0, 1] * 3, [(0, 2), (2, 4), (1, 3), (3, 5)]
    flags = {"truncated": [0] * 6}
    assert successors({"env": turns} | flags) == expected
    assert successors({"worker": turns} | flags, env="worker") == expected
    assert len(successors({"player": turns} | flags, env=None)) == 5
    for unread in ({"player": turns}, {"worker": list("aabbaa")}):
        with pytest.raises(DatasetError, match="as if several envs were logged together"):
            successors(unread | flags)
    with pytest.raises(DatasetError, match=r"'step' is 0 in row 0 and 0 in row 1|is 1 in row 2"):
        successors({"step": [0, 0, 1, 1, 2, 2]} | flags)
    assert successors({"env": list("aabbaa")} | flags) == [(0, 1), (1, 4), (4, 5), (2, 3)]


@pytest.mark.parametrize("durations", [[0.03, 0.01, 0.02, 0.04], [17, 16, 17, 15], [1, 1, 1, 1]])
def test_a_column_that_counts_no_steps_leaves_the_order_alone(durations):
    assert successors({"episode": [0] * 4, "timestep": durations}) == [(0, 1), (1, 2), (2, 3)]


def test_an_unread_time_that_falls_is_refused():
    table = {"episode": [0] * 3, "t": [2, 1, 0]}
    with pytest.raises(DatasetError, match="as if the newest row came first"):
        successors(table)
    assert successors(table, step="t") == [(2, 1), (1, 0)]
    assert successors(table, step=None) == [(0, 1), (1, 2)]


def test_a_missing_id_is_named():
    with pytest.raises(DatasetError, match="'episode' names no episode in row 2"):
        successors({"episode": np.array(["a", "a", None, "b"], object)})


def test_a_clock_that_may_be_out_of_order_must_be_named():
    table = {"episode": [0] * 3, "timestep": [0.31, 0.2, 0.11]}
    with pytest.raises(DatasetError, match="add 'step': 'timestep'"):
        successors(table)
    assert successors(table, step="timestep") == [(2, 1), (1, 0)]


@pytest.mark.parametrize("steps", [[0, 1, 2, 4, 5], [100, 104, 108, 116, 120]])
def test_a_missing_row_cuts_its_episode(steps):
    assert successors({"step": steps, "truncated": [0] * 5}) == [(0, 1), (1, 2), (3, 4)]


def test_the_reset_steps_of_a_vector_env_are_no_transitions():
    fell = np.isin(np.arange(14), [2, 6, 11])
    table = {"terminated": fell, "truncated": [0] * 14, "reward": ~np.roll(fell, 1) * 1.0}
    with pytest.raises(DatasetError, match="spends that step on its reset"):
        successors(table)
