"""Correctness on the card: the project's own tests, and a run that must learn."""

import functools
import os
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import pytest

import jrl
from experiments.accelerator.report import JobReport, failure

_TESTS = Path(__file__).parents[2] / "tests"
_LEARNED = 400  # Of CartPole's 500. A random policy scores 22.


def estimators(report: JobReport) -> None:
    test = "parity/test_estimators.py::test_values_and_gradients"
    run_tests(report, "estimators in both forms equal TorchRL's", [_TESTS / test])


def losses(report: JobReport, names: Sequence[str]) -> None:
    test = "parity/test_losses.py::test_terms_and_gradients"
    tests = [_TESTS / f"{test}[{name}-defaults-{bits}]" for name in names for bits in (32, 64)]
    run_tests(report, "main losses and their gradients equal TorchRL's", tests)


def bridge(report: JobReport) -> None:
    import torch

    if jax.default_backend() == "cpu":
        case, groups = (
            "bridge with stand-ins for CUDA tensors",
            ["TestForcedDLPack", "TestSecondGPU"],
        )
    else:
        case, groups = "bridge with CUDA tensors and streams", ["TestOnGPU"]
        groups += ["TestOnTwoGPUs"] if torch.cuda.device_count() > 1 else []
    run_tests(report, case, [_TESTS / f"bridge/data/test_devices.py::{group}" for group in groups])


def jit(report: JobReport) -> None:
    tests = [_TESTS / "bridge/updates/test_device.py"]
    run_tests(report, "updates through bridge.jit equal eager torch's", tests)


def learning(report: JobReport) -> None:
    """PPO at the device's default precision. A seed may fall short, so three of five must pass."""
    case, scores = "PPO learns CartPole", cartpole_returns(range(5))
    returns = "returns " + ", ".join(f"{score:.0f}" for score in scores)
    if statistics.median(scores) >= _LEARNED:
        report.add({"case": case, "library": "jrl", "text": f"passed: {returns}"})
    else:
        report.add(failure(case, f"{returns}; fewer than three reach {_LEARNED}", library="jrl"))


def cartpole_returns(seeds: Iterable[int]) -> list[float]:
    """The final policy's mean return for each seed. All share one compiled program."""
    agent, steps = jrl.agents.PPO.preset("classic_control"), 50_000
    env = jrl.envs.from_gymnax("CartPole-v1", num_envs=8)
    train = functools.partial(jrl.train, steps=steps, report_every=steps, progress=False)
    policies = (train(agent, env, seed=seed).policy for seed in seeds)
    return [float(jrl.evaluate(policy, env, episodes=32).mean()) for policy in policies]


def run_tests(report: JobReport, case: str, tests: Sequence[Path]) -> None:
    """Run tests in this process. One that is skipped has shown nothing, and counts as failed."""
    # tests/conftest.py turns the compiler's optimisations off, and the last flag wins.
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=3 {os.getenv('XLA_FLAGS', '')}"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    outcomes = _Outcomes()
    code = pytest.main(["-p", "no:cacheprovider", "--tb=short", *map(str, tests)], [outcomes])
    if outcomes.others or code:
        reason = ", ".join(outcomes.others) or f"pytest ended with code {int(code)}"
        details = "\n\n".join(f"{name}\n{text}" for name, text in outcomes.others.items())
        report.add(failure(case, reason, details, "jrl"))
    else:
        report.add({"case": case, "library": "jrl", "text": f"passed: {outcomes.passed} tests"})


class _Outcomes:
    """A pytest plugin that counts what passed, and keeps the message of all else."""

    def __init__(self) -> None:
        self.passed, self.others = 0, dict[str, str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if not report.passed:
            self.others[f"{report.nodeid.split('::')[-1]} {report.outcome}"] = report.longreprtext
        elif report.when == "call":
            self.passed += 1

    pytest_collectreport = pytest_runtest_logreport
