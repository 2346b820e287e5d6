"""Masks of legal actions in stored data."""

import warnings

import gymnasium
import jax
import numpy as np
import pytest

import jrl
from jrl.datasets import DatasetError, load, save_minari
from jrl.specs import Discrete
from tests.datasets.writers import columns, write_hdf5
from tests.envs import toys
from tests.trees import assert_same


def masks_of(observation):
    """Of four actions, step t of any episode forbids t % 3."""
    return np.arange(4) != observation[:, :1] % 100 % 3


def masked(successors=False):
    data = columns(successors=successors)
    actions = ((data["observations"][:, 0] % 100 + 1) % 3).astype(int)
    return data | {"actions": actions, "action_mask": masks_of(data["observations"])}


def saved_as_npz(folder, data):
    np.savez(folder / "log.npz", **data)
    return folder / "log.npz"


@pytest.mark.parametrize("name", ["action_mask", "Action_Masks", "infos/action_mask"])
@pytest.mark.parametrize(
    "save", [saved_as_npz, lambda folder, data: write_hdf5(folder / "log.h5", data)]
)
def test_a_successor_has_the_mask_of_the_next_row(tmp_path, save, name):
    data = masked()
    data[name] = data.pop("action_mask").astype(np.float32)
    dataset = load(save(tmp_path, data))
    assert dataset.action_spec == Discrete(4)  # The last is never taken.
    for batch in (dataset[:], jax.device_get(dataset.to_device()[np.arange(len(dataset))])):
        for step in (batch, batch["next"]):
            assert_same(step["action_mask"], masks_of(step["observation"]))


def test_a_stored_successor_has_its_stored_mask_or_else_the_next_rows():
    data = masked(successors=True)
    expected = masks_of(data["next_observations"])
    assert_same(load(data | {"next_action_masks": expected})[:]["next"]["action_mask"], expected)
    after = load(data)[:]["next"]
    assert_same(after["action_mask"], expected | after["done"][:, None])


def test_padded_trajectories_keep_their_masks():
    data = {key: x.reshape(2, 6, *x.shape[1:]) for key, x in masked().items()}
    data = {key: data[key] for key in ("observations", "actions", "action_mask")}
    batch = load(data | {"mask": np.arange(6) < [[3], [5]]})[:]
    assert_same(batch["action_mask"], masks_of(batch["observation"]))
    assert len(batch["action"]) == 6


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (np.logical_not, {}, "forbid 11 of the actions taken, first 1 in row 0"),
        (lambda mask: np.roll(mask, -1, 0), {}, "legal before the step"),
        (lambda mask: np.where(mask, 0, -np.inf), {}, "other values than 0 and 1"),
        (lambda mask: mask, {"action_spec": Discrete(5)}, r"\(12, 4\); expected \(12, 5\)"),
        (lambda mask: mask[1:], {}, "differ in length"),
    ],
)
def test_masks_that_do_not_fit_are_refused(change, options, message):
    data = masked()
    data["action_mask"] = change(data["action_mask"])
    with pytest.raises(DatasetError, match=f"{message}.*masks=False"):
        load(data, **options)
    assert "action_mask" not in load(data, **options, masks=False)[:]


def test_the_padding_of_continuous_actions_is_no_mask_of_choices():
    with warnings.catch_warnings(action="error"):
        assert "action_mask" not in load(columns() | {"action_mask": np.ones((12, 1))})[:]


def test_a_target_skips_what_the_successor_forbids():
    batch = load(masked())[:2]  # Their successors forbid the actions 1 and 2.
    nets = jrl.Networks(q=jax.tree_util.Partial(lambda x: 0 * x[:, :1] + np.float32([0, 9, 1, 0])))
    _, info = jrl.losses.dqn(nets, nets, batch, gamma=1.0, loss_function="l1")
    assert info["loss"] == (abs(9 - (1 + 1)) + abs(1 - (2 + 9))) / 2


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "jrl"])
def test_minari_keeps_masks_in_its_infos(tmp_path, storage):
    minari = pytest.importorskip("minari")
    rows = jrl.collectors.rollout(jrl.envs.from_gymnasium(toys.Gate), None, jax.random.key(0), 6)
    dataset = jrl.datasets.from_rollout(rows)
    if storage == "jrl":
        save_minari(dataset, "gate-v0", root=tmp_path)
    else:
        spaces = toys.Gate().observation_space, gymnasium.spaces.Discrete(3)
        kind = minari.dataset.minari_storage.MinariStorage
        kind.new(tmp_path / "data", *spaces, None, storage).update_episodes(
            minari.data_collector.EpisodeBuffer(
                observations=np.vstack([e["observation"], e["next"]["observation"][-1:]]),
                actions=e["action"],
                rewards=e["next"]["reward"],
                terminations=e["next"]["terminated"],
                truncations=e["next"]["truncated"],
                infos={"action_mask": np.vstack([e["action_mask"], e["next"]["action_mask"][-1:]])},
            )
            for e in map(dataset.episode, range(2))
        )
    found = load(tmp_path)[:]
    assert_same(found["action_mask"], dataset[:]["action_mask"])
    assert_same(found["next"]["action_mask"], dataset[:]["next"]["action_mask"])
    assert "action_mask" not in load(tmp_path, masks=False)[:]
