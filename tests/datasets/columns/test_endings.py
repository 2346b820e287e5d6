"""Logs whose endings are easy to misread give the steps that were played, or say what to pass."""

import numpy as np
import pytest

from jrl.datasets import DatasetError, load
from tests.datasets.writers import columns, pairs
from tests.trees import assert_same

LENGTHS, FELL = (5, 8, 3, 8, 6), (True, False, True, False, True)
REWARDS = {
    "dense": lambda row: 0.0 if row["reset"] else row["obs"] + 1,
    "shifted": lambda row: -0.1 if row["reset"] else row["obs"] + 1,
    "sparse": lambda row: float(row["terminated"]),
    "none": None,
}


def vector_log(mode, reward="dense", names=()):
    """Three envs in turn. Also the real steps: observation, successor, and whether terminal."""
    lanes, played = [], []
    for env in range(3):
        rows, episode, step = [], 0, 0
        for number, length in enumerate(np.roll(LENGTHS, env)):
            first, fell = 1000.0 * env + 100 * number, FELL[number - env]
            for t in range(length + (mode == "next_step")):
                last, reset = t == length - 1, t == length
                is_new = reset or (last and mode == "same_step")
                row = {"obs": first + t, "next_obs": first + (100 if is_new else t + 1), "env": env}
                row |= {"terminated": last and fell, "truncated": last and not fell}
                rows.append(
                    row | {"action": t % 2, "episode": episode, "step": step, "reset": reset}
                )
                episode, step = episode + last, 0 if last else step + 1
                played += [] if reset else [(first + t, first + t + 1, last, fell)]
        lanes.append(rows[:-1] if mode == "next_step" else rows)
    rows = [row for tick in zip(*lanes, strict=True) for row in tick]
    keys = ("obs", "action", "terminated", "truncated", "env", *names)
    log = {key: np.array([row[key] for row in rows]) for key in keys}
    if REWARDS[reward]:
        log["reward"] = np.array([REWARDS[reward](row) for row in rows])
    return log, played, np.array([row["reset"] for row in rows])


def served(dataset):
    batch = dataset[:]
    successors = np.where(batch["next"]["terminated"], -1, batch["next"]["observation"])
    return sorted(zip(batch["observation"].tolist(), successors.tolist(), strict=True))


def real(played, kept=lambda x: True):
    """`kept` says whether the successor of the time-out at this observation is stored."""
    steps = [x for x in played if not x[2] or x[3] or kept(x[0])]
    return sorted((x, -1 if last and fell else after) for x, after, last, fell in steps)


@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize("successors", [(), ("next_obs",)])
@pytest.mark.parametrize("names", [(), ("episode",), ("step",), ("episode", "step")])
def test_the_rows_of_next_step_autoreset_are_no_steps(reward, successors, names):
    log, played, resets = vector_log("next_step", reward, names + successors)
    with pytest.raises(DatasetError, match="autoreset='next_step'"):
        load(log)
    expected = real(played, lambda x: successors or x % 1000 < 400)
    dataset = load(log, autoreset="next_step")
    assert served(dataset) == expected
    if reward == "shifted":
        assert dataset.episode_returns.sum() == sum(x[0] + 1 for x in played)
    else:
        emptied = load(log | {"action": np.where(resets, np.nan, log["action"])})
        assert_same(emptied[:], dataset[:])


def test_same_step_autoreset_stores_no_final_observation():
    log, played, _ = vector_log("same_step", names=["next_obs"])
    assert served(load(log)) == real(played, lambda x: False)
    assert len(load(log, autoreset="disabled")) == len(played)
    with pytest.raises(DatasetError, match="and here it is not"):
        load(log, autoreset="next_step")
    log, played, _ = vector_log("same_step", "sparse", ["next_obs"])
    assert served(load(log, autoreset="same_step")) == real(played, lambda x: False)
    log, played, _ = vector_log("disabled", "sparse", ["next_obs"])
    assert served(load(log)) == real(played)


def test_a_flat_batch_may_have_an_env():
    log, played, _ = vector_log("disabled", names=["next_obs"])
    outcome = {key: log[key] for key in ("reward", "terminated", "truncated")}
    batch = {"observation": log["obs"], "action": log["action"]}
    batch["next"] = outcome | {"observation": log["next_obs"]}
    assert served(load(batch | {"env": log["env"]})) == real(played)
    assert served(load(batch | {"worker": log["env"]}, columns={"env": "worker"})) == real(played)
    with pytest.raises(DatasetError, match="from_rollout"):
        load({key: x.reshape(-1, 3) for key, x in log.items()})
    with pytest.raises(TypeError, match="For a list of rows"):
        load([log])


@pytest.mark.parametrize("name", ["traj", "seed", "text", "counter", "clock"])
def test_an_unread_column_shows_envs_in_turn(name):
    log, played, _ = vector_log("disabled", names=["episode", "step"])
    env, episode, step = (log.pop(key) for key in ("env", "episode", "step"))
    shown = {"traj": 3 * episode + env, "seed": 42 + env * env, "text": np.array([*"abc"])[env]}
    shown |= {"counter": step, "clock": np.arange(len(env)) // 3 * 0.05}
    log[name] = shown[name]
    with pytest.raises(DatasetError, match=f"'{name}' .* as if several envs"):
        load(log)
    if name in ("traj", "seed", "text"):
        assert served(load(log, columns={"env": name})) == real(played, lambda x: False)


def log_of(*keys, lengths=LENGTHS, fell=FELL):
    data = columns(lengths, fell, successors=True)
    name = data["observations"][:, 0]
    data |= {"episode": name // 100, "step": name % 100}
    data["dones"] = data["terminals"] | data["timeouts"]
    return {key: data[key] for key in ("observations", "actions", *keys)}


@pytest.mark.parametrize(("role", "scale"), [("episode", 1), ("episode", 0.25), ("step", 1)])
def test_an_unread_id_or_counter_shows_an_end_without_a_flag(role, scale):
    log = log_of("rewards", "terminals", "timeouts", role)
    expected = load(log)[:]
    log |= {"timeouts": np.zeros(30), "other": log.pop(role) * scale}
    with pytest.raises(DatasetError, match=f"add '{role}': 'other'"):
        load(log)
    assert_same(load(log, columns={role: "other"})[:], expected)


def test_ordinary_extra_columns_cast_no_doubt():
    log, rng = (
        log_of("rewards", "terminals", "timeouts", "episode", "step"),
        np.random.default_rng(0),
    )
    extras = {"trial": log.pop("episode"), "t": log.pop("step"), "total": np.arange(30)}
    extras |= {
        "contact": rng.integers(2, size=30),
        "value": rng.random(30),
        "left": 9 - extras["t"],
    }
    assert_same(load(log | extras)[:], load(log)[:])


@pytest.mark.parametrize(("name", "one"), [("not_done", 1), ("discount", 0.99), ("alive", 1)])
def test_a_negated_flag(name, one):
    log = log_of("rewards", "next_observations", "episode", "terminals")
    expected = load(log)[:]
    log[name] = one * ~log.pop("terminals")
    with pytest.raises(DatasetError, match=f"Give '~{name}' as 'terminated'"):
        load(log)
    with pytest.raises(DatasetError, match=r"put ~ before its name|a flag is 0 or 1"):
        load(log, columns={"terminated": name})
    assert_same(load(log, columns={"terminated": f"~{name}"})[:], expected)


def test_starts_beside_flags():
    log = log_of("rewards", "terminals", "step")
    expected, starts = load(log)[:], log.pop("step") == 0
    assert_same(load(log | {"episode_starts": starts})[:], expected)
    with pytest.raises(DatasetError, match="Give 'is_first' as 'start'"):
        load(log | {"is_first": starts})
    assert_same(load(log | {"is_first": starts}, columns={"start": "is_first"})[:], expected)


@pytest.mark.parametrize("missing", [[0, 1], [3]])
def test_the_counter_shows_a_time_out_where_rows_are_missing(missing):
    log = log_of(
        "rewards", "dones", "episode", "step", lengths=(8, 5, 8), fell=(False, True, False)
    )
    log = {key: np.delete(x, missing, 0) for key, x in log.items()}
    batch = load(log, max_episode_steps=8)[:]
    assert batch["observation"][batch["next"]["terminated"], 0].tolist() == [104]


def test_terminals_of_unequal_episodes_are_true_endings_without_rewards_too():
    dataset = load(log_of("next_observations", "terminals", fell=[True] * 5))
    assert dataset[:]["next"]["terminated"].sum() == 5


def test_one_more_row_after_the_flag_is_the_final_observation():
    log = log_of("rewards", "terminals", "timeouts", "episode", "step", lengths=np.add(LENGTHS, 1))
    for key in ("terminals", "timeouts"):
        log[key] = log[key] | np.roll(log[key], -1)
    dataset = load(log)
    assert pairs(dataset) == pairs(load(log_of("next_observations")))
    assert dataset[:]["next"]["terminated"].sum() == 3


@pytest.mark.parametrize("form", ["obs_next_{}", "obs_{}_next"])
def test_a_wildcard_takes_no_successors(form):
    states = np.random.default_rng(0).random((9, 12), np.float32)
    log = {f"obs_{i}": states[:-1, i] for i in range(12)} | {"action": [0] * 8, "episode": [0] * 8}
    log |= {form.format(i): states[1:, i] for i in sorted(range(12), key=str)}
    with pytest.raises(DatasetError, match=f"also matches {form.format(0)}"):
        load(log, columns={"observation": "obs_*"})
    batch = load(log, columns={"observation": "obs_*", "next_observation": form.format("*")})[:]
    assert_same((batch["observation"], batch["next"]["observation"]), (states[:-1], states[1:]))


def test_a_header_in_a_comment_and_times_as_text(tmp_path):
    rows = [f"{t},{-t},0,7,2024-01-01T00:00:0{t}" for t in (2, 0, 1)]
    (tmp_path / "log.csv").write_text("\n".join(["# obs_0,obs_1,action,episode,time", *rows]))
    batch = load(tmp_path / "log.csv", columns={"observation": "obs_*", "step": "time"})[:]
    assert batch["next"]["observation"].tolist() == [[1, -1], [2, -2]]
