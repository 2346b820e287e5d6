import jax
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

import bridge
from bridge.data._loaders import data_loader
from jrl.datasets import load
from tests.datasets.writers import Ring, columns


def assert_equal(tensors, arrays):
    assert all(isinstance(leaf, torch.Tensor) for leaf in jax.tree.leaves(tensors))
    jax.tree.map(np.testing.assert_array_equal, tensors, arrays)


@pytest.fixture(scope="module")
def dataset():
    return load(columns() | {"actions": np.arange(12) % 3})


def test_an_item_is_a_dict_of_tensors(dataset):
    items = bridge.TorchDataset(dataset)
    assert isinstance(items, torch.utils.data.Dataset)
    assert len(items) == len(list(items)) == 11
    assert_equal(items[5], dataset[5])
    assert (items[5]["action"].dtype, items[5]["next"]["done"].dtype) == (torch.int64, torch.bool)


def test_a_plain_loader_gathers_each_batch_once(dataset, monkeypatch):
    monkeypatch.delattr(torch, "stack")
    items = Subset(bridge.TorchDataset(dataset), [9, 2, 4, 0, 7])
    assert_equal(list(DataLoader(items, batch_size=3)), [dataset[[9, 2, 4]], dataset[[0, 7]]])


@pytest.mark.parametrize("choose", [lambda rows: rows[::-1], lambda rows: rows[:2]])
def test_a_collate_function_may_rearrange_the_samples(dataset, choose):
    items = bridge.TorchDataset(dataset)
    loader = DataLoader(items, 3, collate_fn=lambda rows: default_collate(choose(rows)))
    assert_equal(next(iter(loader)), dataset[choose([0, 1, 2])])


def test_goals_follow_torchs_generator(dataset):
    items = bridge.TorchDataset(dataset.windows(2, goal=1))

    def goals():
        torch.manual_seed(0)
        return items[[6] * 100]["goal"][:, 0, 0].tolist()

    assert goals() == goals()
    assert set(goals()) == {201, 202, 203, 204}


def test_workers_read_mapped_frames_after_jax_has_started(tmp_path):
    dataset = load(Ring(40).play(16).save(tmp_path / "Pong", 0), cache=tmp_path / "cache")
    dataset.sample(jax.random.key(0), 2)
    loader = data_loader(bridge.TorchDataset(dataset), 8, num_workers=1, persistent_workers=False)
    assert_equal(list(loader), [dataset[:8], dataset[8:]])


def test_the_device_form_is_refused(dataset):
    with pytest.raises(TypeError, match="on the host"):
        bridge.TorchDataset(dataset.to_device())
