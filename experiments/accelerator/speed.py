"""Speed on the card. A rehearsal has smaller sizes, and only one of its jobs runs Inductor."""

import functools
import os
import shutil

import jax

import jrl
from experiments.accelerator.report import JobReport
from experiments.benchmarks.harness import Contender

_ENVS = 4096


def estimators(report: JobReport, *names: str) -> None:
    from experiments.benchmarks import estimators

    compiler = _set_up_torch()
    large = () if _rehearsing() else estimators.LARGE_WORKLOADS
    for workload in (*estimators.TORCHRL_WORKLOADS, *large):
        if workload.name in names:
            with report.attempt(workload.case):
                estimators.compare(report, workload, compiler)


def update(report: JobReport, name: str) -> None:
    from experiments.benchmarks import losses

    compiler = _set_up_torch()
    if _rehearsing() and name == "dqn":  # The cheapest to generate code for.
        compiler = "inductor" if shutil.which(os.getenv("CXX", "g++")) else compiler
        text = "Inductor" if compiler == "inductor" else "none, for want of a C++ compiler"
        report.add({"case": "code generator of update dqn", "library": "TorchRL", "text": text})
    losses.compare_update(report, name, 256, compiler)


def jit(report: JobReport, name: str) -> None:
    from experiments.benchmarks import jit

    jit.compare(report, name, _set_up_torch())


def loss(report: JobReport, name: str) -> None:
    from experiments.benchmarks import losses

    compiler = _set_up_torch()
    for work in ("forward", "gradient"):
        with report.attempt(f"{work} {name}"):
            losses.compare_loss(report, name, work, compiler)


def replay(report: JobReport) -> None:
    from experiments.benchmarks import replay

    for sampler in ("uniform", "prioritised", "slices"):
        with report.attempt(f"replay, {sampler}"):
            replay.device(report, replay.vectors, 1000 if _rehearsing() else 100_000, sampler)


def training(report: JobReport) -> None:
    from experiments.benchmarks import envs

    rollout_steps, rounds = (2, 1) if _rehearsing() else (128, 10)
    steps = _ENVS * rollout_steps * rounds
    agent = jrl.agents.PPO(rollout_steps=rollout_steps)
    env = jrl.envs.from_gymnax("CartPole-v1", _ENVS)

    def train() -> object:
        return jrl.train(agent, env, steps=steps, report_every=steps, progress=False).state

    contender = Contender("jrl", train, on_device=True)
    report.compare(f"PPO, {_ENVS:,} gymnax CartPoles", [contender], work=(steps, "steps"))
    envs.scan(report, _ENVS)


def methods(report: JobReport) -> None:
    """GAE's two forms against the window's length, and against the width of one step."""
    lengths, widths = [2, 4, 8, 16, 32, 64, 512], [4**power for power in range(6, 11)]
    if _rehearsing():
        lengths, widths = lengths[::3], widths[:2]
    shapes = [("length", (t, 1024)) for t in lengths] + [("width", (32, n)) for n in widths]
    for sweep, shape in shapes:
        with report.attempt(case := f"method by {sweep}, gae {list(shape)}"):
            reward, value, next_value, chance = jax.random.uniform(jax.random.key(0), (4, *shape))
            arrays = reward, value, next_value, chance < 0.1, chance < 0.05
            gamma, lmbda = jax.device_put((0.99, 0.95))
            gae = functools.partial(
                jrl.estimators.gae, *arrays, gamma=gamma, lmbda=lmbda, time_axis=0
            )
            contenders = [
                Contender(method, functools.partial(gae, method=method), on_device=True)
                for method in ("auto", "sequential", "parallel")
            ]
            report.compare(case, contenders, seconds=0.02)


def _rehearsing() -> bool:
    return jax.default_backend() == "cpu"


def _set_up_torch() -> str:
    """Give both libraries one precision, and return the backend for `torch.compile`."""
    import torch._dynamo

    from experiments.benchmarks import torch_peers

    torch_peers.use_full_precision()
    # A job's cases all stay compiled until they are timed. Past the limit, torch would run eagerly.
    torch._dynamo.config.recompile_limit = 64
    return "eager" if _rehearsing() else "inductor"
