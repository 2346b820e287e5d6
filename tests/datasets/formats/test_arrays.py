"""D4RL, d3rlpy, OGBench, VQ-BeT and dicts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jrl.datasets import DatasetError, load
from jrl.specs import Box, Discrete
from tests.datasets.writers import columns, pairs, write_hdf5
from tests.trees import assert_same


def without(data, *keys):
    return {key: value for key, value in data.items() if key not in keys}


def flagged(dataset, key):
    batch = dataset[:]
    return batch["observation"][batch["next"][key], 0].tolist()


def test_d4rl_without_successors(tmp_path):
    extras = {
        "infos/qpos": np.arange(12.0),
        "metadata/algorithm": b"SAC",
        "metadata/w": np.ones(12),
    }
    path = write_hdf5(tmp_path / "hopper_medium-v2.hdf5", columns() | extras, compression="gzip")
    dataset = load(path)
    assert pairs(dataset)[:7] == [
        (0, 1),
        (1, 2),
        (2, 3),
        (3, 3),
        (100, 101),
        (101, 102),
        (200, 201),
    ]
    assert flagged(dataset, "terminated") == [3, 204]
    assert flagged(dataset, "truncated") == [101]
    assert sorted(dataset[0]) == ["action", "next", "observation"]
    assert dataset.action_spec == Box((1,), low=-1, high=1)
    assert dataset.normalized_score(3234.3) == 100
    assert_same(load(path, infos=True)[5:7]["infos"], {"qpos": np.float32([5, 7])})


def test_a_time_out_keeps_its_stored_successor():
    dataset = load(columns(successors=True))
    assert len(dataset) == 12
    assert pairs(dataset)[6] == (102, 103)
    assert flagged(dataset, "truncated") == [102]


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=6), st.booleans())
def test_episodes_never_join(episodes, successors):
    lengths, terminal = zip(*episodes, (2, False), strict=True)
    data = columns(lengths, terminal, successors)
    data["timeouts"][-1] = False  # Cut off where the file ends.
    dataset = load(data)
    sizes = [n - (not end and not successors) for n, end in zip(lengths, terminal, strict=True)]
    assert dataset.episode_lengths.tolist() == [n for n in sizes if n]
    assert flagged(dataset, "done") == [100 * e + n - 1 for e, n in enumerate(sizes) if n]
    for (name, successor), ended in zip(
        pairs(dataset), dataset[:]["next"]["terminated"], strict=True
    ):
        assert successor == name + (successors or not ended)


def test_missing_time_outs_come_from_the_limit_or_the_successors():
    lengths, terminal = (2, 4, 4, 3, 4), (True, False, False, True, False)
    data = columns(lengths, terminal)
    assert_same(load(without(data, "timeouts"), max_episode_steps=4)[:], load(data)[:])
    with pytest.raises(DatasetError, match=r"nothing marks time-outs.*max_episode_steps"):
        load(without(data, "timeouts"))
    endless = load(without(data, "timeouts"), columns={"truncated": None})
    assert endless.episode_lengths.tolist() == [2, 11, 3]
    data = columns(lengths, terminal, successors=True)
    assert_same(load(without(data, "timeouts"))[:], load(data)[:])


def test_a_jump_ends_an_episode_whatever_the_flags_say():
    data = columns(successors=True)
    assert_same(load(data | {"timeouts": np.zeros(12)})[:], load(data)[:])


def test_done_alone_is_a_true_ending_unless_it_looks_like_a_time_limit():
    def with_dones(data):
        flags = {"dones": data["terminals"] | data["timeouts"]}
        return without(data, "terminals", "timeouts") | flags

    falls = columns(terminal=[True] * 3)
    assert_same(load(with_dones(falls))[:], load(falls)[:])
    data = columns([4, 2, 4], [False, True, False])
    with pytest.raises(DatasetError, match=r"2 episodes are done after 4 steps.*steps=4"):
        load(with_dones(data))
    assert_same(load(with_dones(data), max_episode_steps=4)[:], load(data)[:])
    assert flagged(load(with_dones(data), columns={"truncated": None}), "terminated") == [
        3,
        101,
        203,
    ]


def test_kitchen_has_no_time_outs(tmp_path):
    data = columns(terminal=[True] * 3)
    stored = without(data, "timeouts") | {"infos": np.zeros((12, 60))}
    stored["terminals"] = np.float32(stored["terminals"])
    assert_same(load(write_hdf5(tmp_path / "kitchen.hdf5", stored))[:], load(data)[:])


def test_columns_choose_from_a_folder_a_nested_dict_and_padded_arrays(tmp_path):
    data = columns()
    own = {
        "x": data["observations"],
        "u": data["actions"],
        "run": data["observations"][:, 0] // 100,
    }
    names = {"observation": "x", "action": "u", "episode": "run"}
    expected = load(without(columns(terminal=[False] * 3), "rewards"))[:]
    for name, column in own.items():
        np.save(tmp_path / name, column)
    for path in (tmp_path, tmp_path / "x.npy"):
        assert_same(load(path, columns=names)[:], expected)
    nested = {"next": own}
    assert_same(load(nested, columns={k: f"next/{x}" for k, x in names.items()})[:], expected)
    steps = padded()
    steps |= {"a": steps["observations"][..., 0], "b": steps["observations"][..., 1:]}
    assert_same(load(steps, columns={"observation": ["a", "b"]})[:], expected)


def test_antmaze_goes_on_after_a_terminal():
    near = np.isin(np.arange(12), [2, 3, 4, 5]).astype(np.float64)
    dataset = load(columns([6, 6], [False, False]) | {"terminals": near, "rewards": near})
    assert dataset.episode_lengths.tolist() == [6, 5]
    assert pairs(dataset)[2:7] == [(2, 3), (3, 4), (4, 5), (5, 5), (100, 101)]
    assert flagged(dataset, "terminated") == [2, 3, 4, 5]


def test_d3rlpy_flags_only_an_episodes_last_row(tmp_path):
    data = columns()
    stored = without(data, "timeouts") | {
        "actions": np.arange(12.0) % 3,
        "terminals": np.float32(data["terminals"] | np.roll(data["terminals"], -1)),
        "episode_terminals": np.float32(data["terminals"] | data["timeouts"]),
        "discrete_action": True,
        "version": b"1.0",
    }
    dataset = load(write_hdf5(tmp_path / "cartpole.h5", stored))
    assert_same(dataset[:], load(data | {"actions": np.arange(12) % 3})[:])
    assert dataset.action_spec == Discrete(3)
    assert "left out          discrete_action, version\n" in str(dataset)


@pytest.mark.parametrize(
    ("name", "episodes", "transitions", "mean_return", "action_spec"),
    [
        ("pendulum", 500, 99_000, -180.48, Box((1,), low=-2, high=2)),
        ("pendulum_random", 500, 99_000, -1223.62, Box((1,), low=-2, high=2)),
        ("cartpole", 1582, 99_866 - 134, 63.13, Discrete(2)),  # 134 episodes are cut off.
    ],
)
def test_real_d3rlpy_files(real_data, name, episodes, transitions, mean_return, action_spec):
    dataset = load(real_data / "d3rlpy" / f"{name}_v1.1.0.h5")
    assert (len(dataset.episode_lengths), len(dataset)) == (episodes, transitions)
    assert dataset.episode_returns.mean() == pytest.approx(mean_return, abs=0.005)
    assert dataset[:]["next"]["done"].sum() == episodes
    assert dataset.action_spec == action_spec


def test_ogbench_marks_last_states_and_has_no_rewards(tmp_path):
    data = without(columns([3, 3], [True, True]), "rewards", "timeouts")
    np.savez_compressed(tmp_path / "maze-v0.npz", **data, qpos=np.arange(6))
    dataset = load(tmp_path / "maze-v0.npz", infos=True)
    assert pairs(dataset) == [(0, 1), (1, 2), (100, 101), (101, 102)]
    assert (flagged(dataset, "truncated"), flagged(dataset, "terminated")) == ([1, 101], [])
    assert dataset[:]["infos"]["qpos"].tolist() == [0, 1, 3, 4]
    assert "reward" not in dataset[0]["next"]
    with pytest.raises(ValueError, match="stores no rewards"):
        _ = dataset.episode_returns
    compact = data | {"valids": ~data["terminals"], "terminals": np.array([0, 1, 1] * 2)}
    assert_same(load(compact)[:], load(data)[:])


def test_ogbench_masks_stop_the_bootstrap_within_an_episode():
    data = without(columns([3, 3], [True, True], successors=True), "timeouts")
    dataset = load(data | {"masks": np.float32([1, 0, 1, 1, 1, 1])})
    assert (flagged(dataset, "terminated"), flagged(dataset, "truncated")) == ([1], [2, 102])
    assert dataset.episode_lengths.tolist() == [3, 3]


def padded():
    mask = np.arange(5) < np.array([[4], [0], [3], [5]])
    data = {"masks": mask.astype(np.float32)}
    for key, values in without(columns(), "rewards", "terminals", "timeouts").items():
        data[key] = np.full((*mask.shape, values.shape[1]), np.nan)
        data[key][mask] = values
    return data


@pytest.mark.parametrize(
    "names",
    [
        ("existence_mask", "observations_seq", "actions_seq"),
        ("multimodal_push_masks", "multimodal_push_observations", "multimodal_push_actions"),
        ("data_msk", "data_obs", "data_act"),
        ("mask_save", "ob_save", "a_save"),
        ("Mask", "Observations", "Actions"),
    ],
)
def test_vq_bet_folders(tmp_path, names):
    for name, values in zip(names, padded().values(), strict=True):
        if name == "ob_save":
            np.save(tmp_path / "goal_save.npy", values[..., 1:])
            values = values[..., :1]
        np.save(tmp_path / f"{name}.npy", values.swapaxes(0, 1) if "seq" in names[1] else values)
    (tmp_path / "onehot_goals.pth").write_bytes(b"\x80 never opened")
    expected = load(without(columns(terminal=[False] * 3), "rewards"))[:]
    assert_same(load(tmp_path)[:], expected)
    assert_same(load(tmp_path / f"{names[1]}.npy")[:], expected)
    (tmp_path / f"{names[0]}.npy").unlink()
    with pytest.raises(DatasetError, match=f"{names[0]}.npy: the file is missing|has no value"):
        load(tmp_path)


def test_a_mask_with_a_hole_is_refused():
    data = padded()
    data["masks"][3, 1] = 0
    with pytest.raises(DatasetError, match="trajectory 3"):
        load(data)


def test_a_batch_loads_as_it_is():
    batch = load(columns())[:]
    assert_same(load(batch)[:], batch)


def test_a_batchs_padding_is_left_out():
    batch = load(columns())[:]
    padded = load(columns())[[0, 1, 2, 3, 0, 0, *range(4, 11), 0]]
    mask = ~np.isin(np.arange(14), [4, 5, 13])
    padded["next"]["reward"][~mask] = np.nan
    assert_same(load(padded | {"mask": mask})[:], batch | {"mask": np.ones(11, bool)})


def test_successors_that_torchrl_zeroed_count_as_never_stored():
    batch = load(columns(successors=True))[:]
    batch["next"]["observation"][batch["next"]["done"]] = 0
    dataset = load(batch)
    assert (len(dataset), flagged(dataset, "truncated")) == (11, [101])


def test_shuffled_transitions_are_refused_as_episodes():
    batch = load(columns())[[9, 1, 7, 4, 0, 10]]
    with pytest.raises(DatasetError, match=r"most rows do not start.*max_episode_steps=1"):
        load(batch)
    outcome = {"done": np.ones(6, bool), "truncated": ~batch["next"]["terminated"]}
    assert_same(load(batch, max_episode_steps=1)[:], batch | {"next": batch["next"] | outcome})


def test_nested_observations(tmp_path):
    data = columns()
    parts = {"observations/arm": data["observations"], "observations/eye/left": data["rewards"]}
    dataset = load(write_hdf5(tmp_path / "robot.h5", without(data, "observations") | parts))
    assert dataset.observation_spec == {"arm": Box((2,)), "eye": {"left": Box()}}
    assert dataset[0]["next"]["observation"]["eye"]["left"] == 2


def test_a_given_action_spec_wins_and_is_checked():
    data = columns() | {"actions": np.arange(12) % 3}
    assert load(data, action_spec=Discrete(18)).action_spec == Discrete(18)
    with pytest.raises(DatasetError, match="'action' spans 0 to 2"):
        load(data, action_spec=Discrete(2))
    with pytest.raises(DatasetError, match=r"'action' has rows of shape \(\)"):
        load(data, action_spec=Box((2,)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"actions": np.zeros((11, 1))},
            "differ in length: 'action' has 11, 'observation' has 12",
        ),
        ({"rewards": np.where(np.arange(12) == 7, np.nan, 0)}, "'rewards' holds NaN in row 7"),
        ({"rewards": np.full(12, 1e300)}, "'rewards' holds 1e.300, which does not fit float32"),
        ({"rewards": np.zeros((12, 2))}, r"'rewards' has shape \(12, 2\)"),
        ({"terminals": np.full(12, np.nan)}, "'terminals' holds NaN"),
        ({"terminals": np.arange(12) % 3}, "'terminals' holds 2 in row 2, and a flag is 0 or 1"),
        ({"terminated": np.zeros(12)}, "differ, and both stand for 'terminated'"),
        ({"actions": np.full((12, 1), np.nan)}, "'action' holds NaN"),
        ({"actions": np.full(12, 2**32)}, "'action' holds 4294967296"),
        ({"actions": np.array([b"up"] * 12)}, "'actions' is not an array of numbers"),
        ({"next_observations": np.zeros((12, 3))}, r"successors \[12, 3\]"),
        ({"obs": np.zeros((12, 2))}, "two columns stand for 'observation'"),
        ({key: value[:0] for key, value in columns().items()}, "holds no rows"),
    ],
)
def test_bad_columns_are_named(tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **columns() | change)
    for path in (tmp_path / "bad.npz", write_hdf5(tmp_path / "bad.h5", columns() | change)):
        with pytest.raises(DatasetError, match=f"{path.name}: .*{message}"):
            load(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["truncateds", "Truncation", "time_outs", "TimeLimit.truncated"])
def test_time_outs_are_read_under_their_other_names(tmp_path, name):
    data = columns([3] * 6, [True, False] * 3, successors=True)
    dones = data["terminals"] | data["timeouts"]
    flags = {"dones": dones, name: data["timeouts"], "isFirst": np.roll(dones, 1)}
    np.savez(tmp_path / "log.npz", **without(data, "terminals", "timeouts"), **flags)
    assert flagged(load(tmp_path / "log.npz"), "terminated") == [2, 202, 402]
    assert_same(load(data | {name: data["timeouts"]})[:], load(data)[:])


@pytest.mark.parametrize("name", ["was_cut_off", "hitTimeLimit", "infos/TimeLimit.truncated"])
def test_an_unread_column_that_looks_like_a_flag_is_refused(name):
    data = columns([3, 2, 3, 2, 4], [True, False, True, False, True], successors=True)
    dones, steps = data["terminals"] | data["timeouts"], without(data, "terminals", "timeouts")
    log = steps | {"dones": dones, name: data["timeouts"], "last_reward": data["rewards"]}
    with pytest.raises(DatasetError, match=f"'{name}' may mark where episodes end"):
        load(log)
    assert_same(load(log, columns={"truncated": name})[:], load(data)[:])
    assert_same(load(data | {name: np.arange(14) % 2})[:], load(data)[:])
    batch = load(data)[:]
    batch["next"] = without(batch["next"], "terminated", "truncated") | {name: data["timeouts"]}
    with pytest.raises(DatasetError, match=f"'next.{name}' may mark"):
        load(batch)


@pytest.mark.parametrize("shape", [(12,), (12, 1)])
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("spec", [Box((1,), low=0, high=2), Discrete(3)], ids=repr)
def test_one_action_takes_the_form_of_its_spec(shape, dtype, spec):
    data = columns(successors=True) | {"actions": (np.arange(12) % 3).astype(dtype).reshape(shape)}
    expected = (np.arange(12) % 3).astype(spec.dtype).reshape(12, *spec.shape)
    batch = load(data)[:] | {"action": data["actions"]}
    loaded = [load(x, action_spec=spec) for x in (data, batch)]
    for dataset in (*loaded, load(data).with_action_spec(spec)):
        assert_same(dataset[:]["action"], expected)
        assert (dataset[:]["action"].dtype, dataset.action_spec) == (spec.dtype, spec)


def test_continuous_actions_without_an_axis_are_vectors_of_one():
    data = columns()
    dataset = load(data | {"actions": data["actions"][:, 0]})
    assert_same(dataset[:], load(data)[:])
    assert dataset.action_spec == Box((1,), low=-1, high=1)
    with pytest.raises(DatasetError, match=r"'action' holds 0\.5; expected whole numbers"):
        load(data | {"actions": np.full(12, 0.5)}, action_spec=Discrete(2))
