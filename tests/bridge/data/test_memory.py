"""Who shares memory with whom."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from bridge import to_jax, to_torch

SIZES = [16, 2**14, 2**20]  # One for each way of copying.


@jax.jit
def slow_zero(x):
    return jax.lax.fori_loop(0, 40, lambda _, y: jnp.sin(y), x).sum() * 0


def pending_work():
    return slow_zero(np.ones(2**17, np.float32))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_reused_buffer_never_changes_earlier_batches(size, start, as_array):
    buffer = torch.empty(size + start)[start:]
    busy, results = pending_work(), []
    for step in range(3):
        buffer.fill_(step)
        results.append(to_jax(buffer.numpy() if as_array else buffer) + busy)
    buffer.fill_(-1)
    assert [np.unique(result).tolist() for result in results] == [[0], [1], [2]]


@pytest.mark.parametrize("size", SIZES)
def test_the_source_may_move_and_grow(size):
    data = TensorDict(x=torch.ones(size), y=torch.ones(size, dtype=torch.int64))
    batch = to_jax(data)
    for tensor in data.values():
        tensor.resize_(2 * size)
    data.share_memory_().zero_()
    assert all((np.asarray(leaf) == 1).all() for leaf in batch.values())


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("make", [jnp.ones, np.ones])
def test_writing_to_an_export_leaves_the_array_alone(size, make):
    array = make(size)
    to_torch(array).zero_()
    assert (np.asarray(array) == 1).all()


def test_an_export_outlives_donation():
    array = jnp.ones(1024)
    tensor = to_torch(array)
    jax.jit(lambda x: x * 0, donate_argnums=0)(array).block_until_ready()
    assert tensor.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.uint8])
@pytest.mark.parametrize("shape", [(), (3, 5), (2**20,)])
@pytest.mark.parametrize("committed", [False, True])
def test_copy_false_shares_pointers(dtype, shape, committed):
    data = TensorDict(n={"x": torch.ones(shape, dtype=dtype)}, empty=torch.ones(0).long())
    with warnings.catch_warnings(action="error"), jax.default_device(jax.devices("cpu")[0]):
        batch = to_jax(data, copy=False, device=jax.devices("cpu")[0] if committed else None)
        back = to_torch(batch, like=data, copy=False)
    assert batch["n"]["x"].unsafe_buffer_pointer() == data["n", "x"].data_ptr()
    assert back["n", "x"].data_ptr() == data["n", "x"].data_ptr()


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (torch.ones(4, 4).T[1:], "not contiguous"),
        (torch.ones(5)[1:], "not aligned to 64 bytes"),
        (torch.ones(4, dtype=torch.int64), "narrowed to int32"),
        (torch.ones(4, dtype=torch.complex64).conj(), "a lazy conjugate"),
        (lazy_stack([TensorDict(y=torch.ones(2))] * 2), "a lazy stack"),
    ],
)
def test_copy_false_says_when_it_copies_and_then_copies_safely(value, reason):
    with pytest.warns(UserWarning, match=rf"copy=False: 'x' \({reason}"):
        batch = to_jax({"x": value}, copy=False, device=jax.devices("cpu")[0])
    value.mul_(0)
    assert (np.asarray(jax.tree.leaves(batch)[0]) == 1).all()
    value.add_(1)


def test_copy_false_says_when_an_export_is_copied():
    with pytest.warns(UserWarning, match=r"copy=False: 'id' \(cast to torch.int64"):
        to_torch({"id": jnp.arange(2)}, like=TensorDict(id=torch.arange(2)), copy=False)
