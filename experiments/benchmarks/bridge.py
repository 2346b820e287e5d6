"""What it costs to cross between torch and JAX: python -m experiments.benchmarks.bridge"""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP
from torchrl.objectives import value as torchrl_value

import bridge
from bridge.data._exports import Exporter
from bridge.data._imports import import_all
from experiments.benchmarks.harness import Contender, Report, main, with_torch_threads

MIB = 2**20
BATCHES = 40


def small_leaves(report: Report) -> None:
    """Sixteen leaves of 1 KiB.

    "Ordinary kinds only" is the bridge with all support for unusual kinds taken out: the same work
    on each leaf, under a walk that knows nothing but nested TensorDicts.
    """

    def half() -> dict[str, torch.Tensor]:
        return {f"x{i}": torch.randn(32, 8) for i in range(8)}

    def walk(td: Any, leaf: Callable[[str, Any], Any], prefix: str = "") -> dict[str, Any]:
        return {
            key: leaf(prefix + key, value)
            if type(value) is torch.Tensor
            else walk(value, leaf, f"{prefix}{key}.")
            for key, value in td.items()
        }

    def ordinary_to_jax() -> dict[str, Any]:
        leaves: list[tuple[str, Any]] = []
        walk(td, lambda name, tensor: leaves.append((name, tensor)))
        arrays = iter(import_all(leaves, None, True, {}))
        return walk(td, lambda name, tensor: next(arrays))

    def ordinary_to_torch(tree: Any, like: TensorDict, prefix: str = "") -> TensorDict:
        exporter = Exporter(copy=True)
        entries = {
            key: exporter.tensor(tree[key], prefix + key, old.device, old.dtype)
            if type(old) is torch.Tensor
            else ordinary_to_torch(tree[key], old, f"{prefix}{key}.")
            for key, old in like.items()
        }
        return TensorDict(entries, like.batch_size, like.device, like.names, lock=like.is_locked)

    def each_from_dlpack() -> dict[str, Any]:
        return walk(td, lambda name, tensor: jax.dlpack.from_dlpack(tensor))

    td = TensorDict(half() | {"next": half()}, batch_size=[32])
    batch = bridge.to_jax(td)
    report.compare(
        "to_jax, 16 x 1 KiB",
        [
            Contender("bridge", lambda: bridge.to_jax(td)),
            Contender("ordinary kinds only", ordinary_to_jax),
            Contender("unsafe from_dlpack", each_from_dlpack),
        ],
    )
    report.compare(
        "to_torch, 16 x 1 KiB",
        [
            Contender("bridge", lambda: bridge.to_torch(batch, like=td)),
            Contender("ordinary kinds only", lambda: ordinary_to_torch(batch, td)),
        ],
    )


def large_leaf(report: Report, mib: int) -> None:
    case = f"copy, {mib} MiB"
    if not report.wants(case):
        return
    tensor = torch.ones(mib * MIB // 4)
    array, source = bridge.to_jax(tensor), tensor.numpy()
    target = source.copy()
    contenders = [
        Contender("to_jax", lambda: bridge.to_jax(tensor)),
        Contender("to_torch", lambda: bridge.to_torch(array)),
        Contender("memcpy to new memory", source.copy),
        Contender("memcpy to used memory", lambda: np.copyto(target, source)),
        *with_torch_threads("torch clone", tensor.clone),
    ]
    report.compare(case, contenders, work=(mib, "MiB"))


def shared_leaves(report: Report) -> None:
    tensors = {"1 KiB": torch.ones(256), "256 MiB": torch.ones(64 * MIB)}
    arrays = {size: bridge.to_jax(tensor, copy=False) for size, tensor in tensors.items()}
    for convert, inputs in ((bridge.to_jax, tensors), (bridge.to_torch, arrays)):
        calls = {size: functools.partial(convert, x, copy=False) for size, x in inputs.items()}
        report.compare(
            f"{convert.__name__}, copy=False", list(itertools.starmap(Contender, calls.items()))
        )


def overlap(report: Report, case: str, source: Callable[[], Iterable[Any]]) -> None:
    """Time a loop whose update costs as much as its source, and reads its loss at every step."""

    @jax.jit
    def update(batch: Any, rounds: int) -> jax.Array:
        x = batch["x"].reshape(-1)[:256].astype(np.float32)
        return jax.lax.fori_loop(0, rounds, lambda _, y: jax.numpy.sin(y), x).sum()

    def seconds(call: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return min(times)

    def in_turn() -> Iterator[Any]:
        return map(bridge.to_jax, source())

    def train(batches: Iterable[Any], rounds: int) -> list[float]:
        return [float(update(batch, rounds)) for batch in batches]

    def fetch() -> int:
        return sum(1 for _ in in_turn())

    ready = [next(in_turn())] * BATCHES
    rounds = round(2000 * seconds(fetch) / seconds(lambda: train(ready, 2000)))
    times = report.compare(
        case,
        [
            Contender("prefetch", lambda: train(bridge.prefetch(source()), rounds)),
            Contender("in turn", lambda: train(in_turn(), rounds)),
            Contender("source alone", fetch),
            Contender("update alone", lambda: train(ready, rounds)),
        ],
    )
    exposed = times["prefetch"].median - times["update alone"].median
    report.record(
        case, "source time hidden", 100 * (1 - exposed / times["source alone"].median), "%"
    )


def prefetching(report: Report) -> None:
    def waiting() -> Iterator[TensorDict]:
        for _ in range(BATCHES):
            time.sleep(0.003)
            yield TensorDict(x=torch.ones(256, 8), batch_size=[256])

    if report.wants(case := "prefetch, source waits for I/O"):
        overlap(report, case, waiting)
    if report.wants(case := "prefetch, ReplayBuffer of frames"):
        torch.set_num_threads(1)
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4096), batch_size=256)
        buffer.extend(TensorDict(x=torch.ones(4096, 4, 84, 84, dtype=torch.uint8), batch_size=4096))
        overlap(report, case, lambda: itertools.islice(buffer, BATCHES))


def estimator(report: Report, name: str, shape: tuple[int, int], with_critic: bool) -> None:
    case = f"{name} {list(shape)}" + (" with critic" if with_critic else "")
    if not report.wants(case):
        return

    def state() -> dict[str, torch.Tensor]:
        return {"observation": torch.randn(*shape, 8), "state_value": torch.randn(*shape, 1)}

    done = torch.rand(*shape, 1) < 0.01
    after = {"reward": torch.randn(*shape, 1), "done": done, "terminated": done.clone()}
    td = TensorDict(state() | {"next": state() | after}, shape, names=[None, "time"])
    critic = TensorDictModule(MLP(8, 1, num_cells=[64, 64]), ["observation"], ["state_value"])
    options = {"gamma": 0.99, "lmbda": 0.95, "value_network": critic if with_critic else None}
    ours = getattr(bridge, name)(**options)
    contenders = with_torch_threads("bridge", functools.partial(ours, td))
    for form, vectorized in (("loop", False), ("vec", True)):
        theirs = getattr(torchrl_value, name)(**options, vectorized=vectorized)
        torch.testing.assert_close(
            ours(td.clone())["advantage"], theirs(td.clone())["advantage"], atol=1e-4, rtol=1e-4
        )
        contenders += with_torch_threads("TorchRL", functools.partial(theirs, td), form)
    report.compare(case, contenders)


def run(report: Report) -> None:
    torch.manual_seed(0)
    small_leaves(report)
    for mib in (16, 256):
        large_leaf(report, mib)
    if report.wants("to_jax, copy=False") or report.wants("to_torch, copy=False"):
        shared_leaves(report)
    prefetching(report)
    for name in ("GAE", "TDLambdaEstimator"):
        for shape in ((64, 128), (256, 512), (1024, 128), (1024, 1024)):
            estimator(report, name, shape, with_critic=False)
        estimator(report, name, (64, 128), with_critic=True)


if __name__ == "__main__":
    main(run)
