"""The estimators beside TorchRL's loop and vectorised forms, and beside rlax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rlax
import torch
from torchrl.objectives.value import functional as F

from experiments.benchmarks.harness import Contender, Report, main, with_torch_threads
from jrl import estimators

# What each estimator takes, in jrl's order and in TorchRL's.
_OURS = {
    "td0": "reward next_value done",
    "td1": "reward next_value done done",
    "td_lambda": "reward next_value done done",
    "gae": "reward value next_value done done",
}
_THEIRS = {
    "td0": ("td0_return_estimate", "gamma next_value reward done"),
    "td1": ("td1_return_estimate", "gamma next_value reward done done"),
    "td_lambda": ("td_lambda_return_estimate", "gamma lmbda next_value reward done done"),
    "gae": ("generalized_advantage_estimate", "gamma lmbda value next_value reward done done"),
}


def make_data(shape: tuple[int, ...], axis: int) -> dict[str, np.ndarray]:
    """rlax's GAE takes T + 1 values and knows no time-outs, so the data keeps to both."""
    rng = np.random.default_rng(0)
    longer = (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])
    values = rng.standard_normal(longer, np.float32)
    return {
        "values": values,
        "value": np.delete(values, -1, axis),
        "next_value": np.delete(values, 0, axis),
        "reward": rng.standard_normal(shape, np.float32),
        "done": rng.random(shape) < 0.1,
    }


def with_jrl(name: str, data: dict[str, Any], axis: int, **options: Any) -> Callable[[], Any]:
    x = jax.device_put(data)
    options |= {"gamma": x["gamma"]} | ({} if name == "td0" else {"time_axis": axis})
    options |= {"lmbda": x["lmbda"]} if name in ("td_lambda", "gae") else {}
    arguments = (x[key] for key in _OURS[name].split())
    return functools.partial(getattr(estimators, name), *arguments, **options)


def with_torchrl(name: str, data: dict[str, Any], form: str) -> Callable[[], Any]:
    function, keys = _THEIRS[name]
    x = {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}
    found = getattr(F, f"vec_{function}" if form == "vectorised" else function)
    return functools.partial(found, *(x[key] for key in keys.split()))


def with_rlax(name: str, data: dict[str, Any], axis: int) -> Callable[[], Any]:
    def one_row(reward: Any, values: Any, done: Any, gamma: Any, lmbda: Any) -> Any:
        discount = gamma * ~done
        if name == "gae":
            advantage = rlax.truncated_generalized_advantage_estimation(
                reward, discount, lmbda, values
            )
            return advantage, advantage + values[:-1]
        if name == "td1":
            return rlax.discounted_returns(reward, discount, values)
        return rlax.lambda_returns(reward, discount, values, lmbda)

    keys = ("reward", "values" if name == "gae" else "next_value", "done", "gamma", "lmbda")
    arguments = [jnp.asarray(data[key]) for key in keys]
    arguments = [x.reshape(x.shape[:2]) for x in arguments]
    axes = [1 - axis if x.ndim else None for x in arguments]
    return functools.partial(jax.jit(jax.vmap(one_row, axes, 1 - axis)), *arguments)


def compare(report: Report, name: str, shape: tuple[int, ...], gamma: Any, label: str = "") -> None:
    case = f"{name} {list(shape)}{label}"
    if not report.wants(case):
        return
    torch_layout = len(shape) == 3
    axis = 1 if torch_layout else 0
    data = make_data(shape, axis) | {"gamma": gamma, "lmbda": 0.95}
    contenders = [Contender("jrl", with_jrl(name, data, axis))]
    if name != "td0":
        contenders.append(Contender("rlax", with_rlax(name, data, axis)))
    if torch_layout:
        for form in ("loop",) if name == "td0" else ("loop", "vectorised"):
            contenders += with_torch_threads("TorchRL", with_torchrl(name, data, form), form)
    report.compare(case, contenders)
    ours, *peers = (jax.tree.leaves(c.call())[0] for c in contenders[:3])
    for theirs in peers:
        np.testing.assert_allclose(np.ravel(ours), np.ravel(np.asarray(theirs)), atol=1e-4)


def growth(report: Report) -> None:
    """Time and working memory against T, for both forms of the recurrence."""
    for steps in (1_000, 10_000, 100_000):
        if not report.wants(case := f"growth, gae [{steps}, 16]"):
            continue
        data = make_data((steps, 16), 0) | {"gamma": 0.99, "lmbda": 0.95}
        calls: dict[str, Any] = {
            method: with_jrl("gae", data, 0, method=method) for method in ("sequential", "parallel")
        }
        report.compare(case, [Contender(method, call) for method, call in calls.items()])
        for method, call in calls.items():
            memory = call.func.lower(*call.args, **call.keywords).compile().memory_analysis()
            used = memory.temp_size_in_bytes + memory.output_size_in_bytes
            report.record(case, method, used / 1e6, "MB")


def run(report: Report) -> None:
    for name in _OURS:
        compare(report, name, (300, 500, 1), 0.95)
    for shape in ((1, 512, 1), (32, 512, 1)):
        compare(report, "gae", shape, 0.99)
        compare(report, "gae", shape, np.full(shape, 0.99, np.float32), ", per-step γ")
    compare(report, "gae", (2048, 2048, 1), 0.99)
    compare(report, "gae", (2048, 2048), 0.99, ", time-major")
    growth(report)


if __name__ == "__main__":
    main(run)
