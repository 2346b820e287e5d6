"""Routes between devices. Without a GPU, the GPU's code runs on CPU tensors with a forced route."""

import itertools
import threading
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from bridge import prefetch, to_jax, to_torch, torch_function
from bridge.data import _devices
from bridge.data._devices import Route
from tests.bridge.data.test_memory import pending_work
from tests.bridge.data.trees import assert_same


class Device(NamedTuple):
    platform: str
    local_hardware_id: int = 0


JAX_SIDES = {
    "cpu": [Device("cpu")],
    "gpu 0": [Device("gpu", 0)],
    "gpus 0 and 1": [Device("gpu", 0), Device("gpu", 1)],
    "tpu": [Device("tpu")],
    "metal": [Device("METAL")],
}
TORCH_SIDES = ["cpu", "cuda:0", "cuda:1", "mps:0", "xpu:0", "xla:0"]
SAME_GPU = {("cuda:0", "gpu 0"), ("cuda:0", "gpus 0 and 1"), ("cuda:1", "gpus 0 and 1")}


@pytest.mark.parametrize(
    ("torch_side", "jax_side"), list(itertools.product(TORCH_SIDES, JAX_SIDES))
)
def test_route_of_every_pair(torch_side, jax_side):
    if (torch_side, jax_side) in SAME_GPU:
        expected = Route.DLPACK
    else:
        expected = Route.HOST_NON_BLOCKING if torch_side in ("cuda:0", "cuda:1") else Route.HOST
    assert _devices.route(torch.device(torch_side), JAX_SIDES[jax_side]) is expected


@pytest.mark.parametrize(
    ("homes", "torch_gpus", "expected"),
    [
        ([Device("gpu", 1)], 2, torch.device("cuda:1")),
        ([Device("gpu", 0)], 0, None),
        ([Device("gpu", 0), Device("gpu", 1)], 2, None),
        ([Device("tpu")], 1, None),
    ],
)
def test_an_array_stays_only_on_a_gpu_that_torch_has(monkeypatch, homes, torch_gpus, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: torch_gpus)
    assert _devices.same_gpu(homes) == expected


class TestForcedDLPack:
    @pytest.fixture(autouse=True)
    def force(self, monkeypatch):
        monkeypatch.setattr(_devices, "route", lambda *_: Route.DLPACK)

    def test_values_layouts_and_dtypes(self):
        grid = torch.arange(12.0).view(3, 4)
        data = TensorDict(a=grid.T, b=grid[:, ::2], c=grid[0, 1:], d=grid.long(), e=grid.double())
        assert_same(to_torch(to_jax(data), like=data), data)

    @pytest.mark.parametrize("value", [2**32, 1e300])
    def test_64_bit_values_never_wrap(self, value):
        with pytest.raises(ValueError, match=r"'x' holds .* does not fit"):
            to_jax({"x": torch.from_numpy(np.array([0, value]))})

    def test_the_default_is_safe(self):
        busy, tensor = pending_work(), torch.ones(2**20)
        result = to_jax(tensor) + busy
        tensor.zero_()
        assert (np.asarray(result) == 1).all()

    def test_copy_false_shares(self):
        tensor = torch.ones(8)
        assert to_jax(tensor, copy=False).unsafe_buffer_pointer() == tensor.data_ptr()


class TestSecondGPU:
    """CPU tensors that claim to be on cuda:1, and like those leave only the current device."""

    @pytest.fixture(autouse=True)
    def force(self, monkeypatch):
        class Current(threading.local):
            index = 0

        def exchange(index):
            before = current.index
            current.index = before if index < 0 else index
            return before

        def export(tensor, **options):
            if current.index != 1:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return real(tensor, **options)

        current = self.current = Current()
        real = torch.Tensor.__dlpack__
        monkeypatch.setattr(_devices, "route", lambda *_: Route.DLPACK)
        monkeypatch.setattr(_devices, "wait", lambda devices: None)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
        monkeypatch.setattr(torch.Tensor, "__dlpack__", export)
        for name in ("_exchange_device", "_maybe_exchange_device"):
            monkeypatch.setattr(torch.cuda, name, exchange)

    def test_to_jax_and_prefetch(self):
        assert to_jax(torch.arange(3)).tolist() == [0, 1, 2]
        assert [batch.tolist() for batch in prefetch([torch.ones(2)])] == [[1, 1]]
        assert self.current.index == 0

    def test_both_passes_of_torch_function(self):
        x = torch.tensor([3.0, 4.0], requires_grad=True)
        torch_function(lambda x: x @ x)(x).backward()
        assert x.grad.tolist() == [6, 8]
        assert self.current.index == 0


def test_prefetch_reads_its_source_on_the_callers_gpu_and_stream(monkeypatch):
    stream, chosen = types.SimpleNamespace(device=torch.device("cuda:1")), threading.local()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda x: setattr(chosen, "device", x))
    monkeypatch.setattr(torch.cuda, "set_stream", lambda x: setattr(chosen, "stream", x))
    source = ([chosen.device.index, chosen.stream is stream] for _ in range(1))
    assert list(prefetch(source)) == [[1, True]]
    assert not vars(chosen)


def test_a_non_blocking_copy_is_complete_before_it_is_read(monkeypatch):
    queued = []

    def slow_copy(source, device, non_blocking):
        queued.append((torch.full_like(source, 2**40), source))
        return queued[-1][0]

    def wait(devices):
        for target, source in queued if devices else ():
            target.copy_(source)

    monkeypatch.setattr(_devices, "route", lambda *_: Route.HOST_NON_BLOCKING)
    monkeypatch.setattr(_devices, "wait", wait)
    monkeypatch.setattr(torch.Tensor, "to", slow_copy)
    batch = to_jax([torch.arange(3), torch.ones(2)])
    assert [array.tolist() for array in batch] == [[0, 1, 2], [1, 1]]
    assert len(queued) == 2


def test_a_device_that_jax_lacks_is_reached_through_the_host():
    like = TensorDict(x=torch.ones(2), batch_size=[2], device="meta")
    assert to_torch({"x": jnp.ones(2)}, like=like).device.type == "meta"
    assert to_torch({"x": jnp.ones(2)}, like=like, device="cpu")["x"].tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that torch can use")
class TestOnGPU:
    def test_a_tensor_stays_on_its_gpu(self):
        data = TensorDict(x=torch.randn(3, 4).T, id=torch.arange(4), batch_size=[4], device="cuda")
        batch = to_jax(data)
        assert batch["x"].device.platform == "gpu"
        assert_same(to_torch(batch, like=data), data)

    def test_copy_false_shares_pointers(self):
        tensor = torch.ones(1024, device="cuda")
        array = to_jax(tensor, copy=False)
        assert array.unsafe_buffer_pointer() == tensor.data_ptr()
        assert to_torch(array, copy=False).data_ptr() == tensor.data_ptr()

    @pytest.mark.parametrize("platform", ["gpu", "cpu"])
    def test_both_streams_are_respected(self, platform):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(2**24, device="cuda")
            torch.cuda._sleep(10**8)
            array = to_jax(tensor.add_(1), device=jax.devices(platform)[0])
            tensor.zero_()
            assert to_torch(array + 1, device="cuda").eq(2).all()

    def test_pinned_batches_reach_the_gpu(self):
        (array,) = prefetch([torch.ones(8).pin_memory()])
        assert (array.device.platform, array.tolist()) == ("gpu", [1] * 8)

    def test_torch_function(self):
        x = torch.randn(5, dtype=torch.float64, device="cuda", requires_grad=True)
        assert torch.autograd.gradcheck(torch_function(jnp.sin), x)

    def test_prefetch_waits_for_the_callers_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(2**24, device="cuda")
            torch.cuda._sleep(10**8)
            (array,) = prefetch([tensor.add_(1)])
        assert (array == 1).all()

    def test_the_backward_pass_keeps_the_callers_precision(self):
        seen = []

        @torch_function
        def square(x):
            seen.append(jax.default_matmul_precision.value)
            return x @ x

        with jax.default_matmul_precision("bfloat16"):
            square(torch.ones(2, device="cuda", requires_grad=True)).backward()
        assert seen == ["bfloat16"] * 2


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs that torch can use")
class TestOnTwoGPUs:
    def test_a_tensor_stays_on_the_second(self):
        tensor = torch.arange(4.0, device="cuda:1")
        for array in (to_jax(tensor), to_jax(tensor, copy=False), *prefetch([tensor])):
            assert array.device.local_hardware_id == 1
            torch.testing.assert_close(to_torch(array + 1), tensor + 1)
        assert torch.cuda.current_device() == 0

    def test_it_moves_when_asked(self):
        tensor = torch.arange(4.0, device="cuda:1")
        array = to_jax(tensor, device=jax.devices()[0])
        assert array.device == jax.devices()[0]
        torch.testing.assert_close(to_torch(array, like=tensor), tensor)

    def test_torch_function(self):
        x = torch.randn(5, dtype=torch.float64, device="cuda:1", requires_grad=True)
        assert torch.autograd.gradcheck(torch_function(jnp.sin), x)
