import dataclasses
import functools
import multiprocessing
import os

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from bridge import data_loader, prefetch
from tests.bridge.data.trees import assert_same
from tests.bridge.data.worker_datasets import Reporting

ROWS = torch.arange(20.0).view(10, 2)
# Any device but the CPU is refused, so this one can stand in for a GPU.
OFF_CPU = torch.ones(4, device="meta")


@pytest.fixture
def no_start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_workers_beside_a_running_jax(no_start_method):
    jnp.zeros(1).block_until_ready()
    environment = dict(os.environ)
    alone = list(prefetch(data_loader(Reporting(), 2)))
    loader = data_loader(Reporting(), 2, num_workers=2)
    epochs = [list(prefetch(loader)) for _ in range(2)]
    assert dict(os.environ) == environment
    assert multiprocessing.get_start_method(allow_none=True) is None
    workers = []
    for batches in epochs:
        np.testing.assert_array_equal([b["x"] for b in batches], [b["x"] for b in alone])
        assert all(b["process"]["confined"].all() for b in batches)
        assert not any(b["process"]["imported_jax"].any() for b in batches)
        workers.append({int(b["process"]["id"][0]) for b in batches})
    assert workers[0] == workers[1]
    assert len(workers[0] - {os.getpid()}) == 2


@pytest.mark.parametrize("has_gpu", [False, True])
def test_memory_is_pinned_only_with_a_gpu(monkeypatch, has_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert data_loader(ROWS).pin_memory is has_gpu
    assert data_loader(ROWS, pin_memory=False).pin_memory is False


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return {"x": 2 * super().__getitem__(int(index))[0]}


@pytest.mark.parametrize(
    "dataset",
    [
        ROWS,
        TensorDataset(ROWS, torch.arange(10)),
        Subset(Subset(TensorDataset(ROWS), [9, 7, 5, 3, 1]), [4, 0, 1, 2]),
        Doubled(ROWS),
        TensorDict(x=ROWS, batch_size=[10]),
    ],
)
def test_batches_equal_those_of_a_plain_loader(dataset):
    def batches(make):
        return list(make(dataset, 3, shuffle=True, generator=torch.Generator().manual_seed(0)))

    assert_same(batches(data_loader), batches(DataLoader))


def test_a_batch_is_fetched_in_one_call(monkeypatch):
    calls, original = [], TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *a: calls.append(a) or original(*a))
    assert len(list(data_loader(TensorDataset(ROWS), 5))) == len(calls) == 2

    class Batched(Reporting):
        def __getitems__(self, indices):
            return {"x": ROWS[indices]}

    assert_same(next(iter(data_loader(Batched(), 4))), {"x": ROWS[:4]})


@dataclasses.dataclass(slots=True)
class Holder:
    item: object


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        (TensorDataset(ROWS[:4], OFF_CPU), r"dataset.tensors\[1\]"),
        (ConcatDataset([Subset(OFF_CPU, [0])]), r"dataset.datasets\[0\].dataset"),
        (Holder({"reward": OFF_CPU}), r"dataset.item\['reward'\]"),
        (TensorDict(reward=OFF_CPU, batch_size=[4]), r"dataset.*\['reward'\]"),
        (Holder(torch.nn.Linear(1, 1, device="meta").forward), r"dataset.item.*\['weight'\]"),
        (Holder(functools.partial(torch.add, OFF_CPU)), r"dataset.item.args\[0\]"),
    ],
)
def test_gpu_tensors_are_caught_before_workers_start(dataset, name):
    with pytest.raises(ValueError, match=f"{name} is on meta.*Keep the dataset on the CPU"):
        data_loader(dataset, num_workers=1)


def test_the_check_applies_only_where_workers_would_fail():
    dataset = TensorDataset(OFF_CPU)
    assert len(list(data_loader(dataset, 2, pin_memory=False))) == 2
    with pytest.raises(ValueError, match="CUDA error: initialization error"):
        prefetch(DataLoader(dataset, num_workers=1, multiprocessing_context="fork"))


def test_jax_arrays_are_caught_and_cycles_are_harmless():
    dataset = Holder([jnp.ones(2)])
    dataset.item.insert(0, dataset)
    with pytest.raises(ValueError, match=r"dataset.item\[1\] is a JAX array.*np.asarray"):
        data_loader(dataset, num_workers=1)
