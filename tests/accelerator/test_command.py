"""The command for a GPU: what it keeps when a job fails, and what it makes of the timings."""

import importlib
import json
import os
import pkgutil
import sys
import zipfile

import jax
import pytest

import jrl
from experiments.accelerator import __main__ as command
from experiments.accelerator import checks, jobs, processes, results, speed, wheels
from experiments.accelerator.processes import Job
from experiments.accelerator.report import JobReport, failure
from experiments.benchmarks import harness, losses
from experiments.benchmarks.harness import Contender, Report

JOBS = "tests.accelerator.jobs"


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["accelerator", f"--output={tmp_path}", *arguments])
        with pytest.raises(SystemExit) as ending:
            command.main()
        return ending.value.code

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return run


def timed(case, **seconds):
    common = {"variant": "", "on_device": True, "first_call": 1}
    timings = [common | {"library": x.replace("_", " "), "rounds": [t]} for x, t in seconds.items()]
    return {"case": case, "job": f"time {case.split()[0]}", "timings": timings}


def test_failures_lose_no_other_row_and_fail_the_command(run, monkeypatch, tmp_path):
    journal = tmp_path / "journal"
    timing = Job("timing", f"{JOBS}:with_a_broken_peer", (journal,))
    monkeypatch.setattr(jobs, "JOBS", [timing, Job("crash", f"{JOBS}:crashing"), timing])
    assert run("--rehearsal", "--processes=2") == "3 of 6 cases failed."

    table = (tmp_path / "rehearsal.md").read_text()
    assert table.count("| sum | jrl | ") == 2
    assert "| sum | broken | **failed**: ZeroDivisionError" in table
    assert "| before the crash | jrl | 1 s |" in table
    assert "| crash |  | **failed**: its process ended with code 3 |" in table
    saved = json.loads((tmp_path / "rehearsal.json").read_text())
    assert "last words" in saved["cases"][3]["error"]
    assert journal.read_text() == "cc" + "t" * 10  # Nothing is timed while another job compiles.


def test_what_outlasts_the_limit_is_a_failed_row():
    cases = processes.run([Job(name, f"{JOBS}:hanging") for name in "ab"], 1, seconds=0.1)
    assert [case["case"] for case in cases if "out of time" in case["error"]] == ["a", "b"]


def test_it_refuses_a_machine_without_a_gpu_and_an_empty_choice(run, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert "JAX has no GPU" in run()
    assert "selects none of: check estimators" in run("--rehearsal", "--only=nothing")


def test_every_job_exists():
    assert all(callable(pkgutil.resolve_name(job.function)) for job in jobs.JOBS)


def test_a_skipped_test_is_no_pass(monkeypatch):
    def skipping(arguments, plugins):
        report = pytest.TestReport("a.py::test_a", ("", 0, ""), {}, "skipped", "no GPU", "setup")
        plugins[0].pytest_runtest_logreport(report)
        return pytest.ExitCode.OK

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(pytest, "main", skipping)
    cases = []
    checks.run_tests(JobReport(cases.append), "bridge", [])
    assert [case["text"] for case in cases] == ["**failed**: test_a skipped"]


def test_the_results_have_the_cards_name_the_switches_and_the_goals(tmp_path, monkeypatch):
    cases = [
        timed("gae [1, 2]", jrl=1, rlax=2, TorchRL=90, TorchRL_CUDA_graphs=15),
        timed("gae [3, 4]", jrl=1, TorchRL=30),
        timed("update sac", jrl=2, TorchRL_eager=1, TorchRL_CUDA_graphs=3),
        timed("method by length, gae [4, 8]", auto=1, sequential=1, parallel=2),
        timed("method by length, gae [16, 8]", auto=1, sequential=3, parallel=2),
        timed("method by width, gae [16, 8]", auto=1, sequential=1, parallel=2),
    ]
    monkeypatch.setattr(results, "machine", lambda: {"device": "A card 1.5"})
    results.write(cases, tmp_path, rehearsal=False, seconds=1)
    assert json.loads((tmp_path / "A-card-1-5.json").read_text())["machine"]["device"]
    table = (tmp_path / "A-card-1-5.md").read_text()
    assert table.startswith("# jrl on A card 1.5")
    assert "length of | jrl | 16 (of 4 to 16) |" in table
    assert "width of | jrl | none (of 8 to 8) |" in table
    assert "20 times TorchRL | jrl | met in 1 of 2 cases; least 15.00x |" in table
    assert "CUDA graphs | jrl | met in 1 of 1 cases; least 1.50x |" in table


def test_the_output_ends_with_the_checks_and_then_the_ratios(tmp_path, monkeypatch, capsys):
    cases = [
        timed("gae [1, 2]", jrl=1, rlax=2, TorchRL=90),
        timed("gae [3, 4]", jrl=2, jrl_on_modules=3, TorchRL=60),
        timed("PPO run", jrl=2) | {"work": (5000, "steps")},
        failure("update sac", "CUDA error", library="TorchRL") | {"job": "time update sac"},
        {"case": "losses", "library": "jrl", "text": "passed: 10 tests", "job": "check losses"},
        failure("check bridge", "out of time") | {"job": "check bridge"},
    ]
    monkeypatch.setattr(results, "machine", lambda: {"device": "a card"})
    results.write(cases, tmp_path, rehearsal=False, seconds=7)
    assert capsys.readouterr().out.splitlines()[-11:] == [
        "Summary of jrl on a card, after 7 s",
        "Checks",
        "  losses: passed: 10 tests",
        "  check bridge: failed: out of time",
        "How many times faster jrl is, from a job's least case to its greatest",
        "  gae: rlax 2x; TorchRL 30 to 90x",
        "  PPO: PPO run at 2,500 steps/s",
        "Findings",
        "  goal: GAE at 20 times TorchRL: met in 2 of 2 cases; least 30.00x",
        "Timings that failed",
        "  update sac TorchRL: failed: CUDA error",
    ]


def test_the_summary_keeps_every_job_within_60_lines_however_much_fails():
    passed = {"case": "a", "library": "jrl", "text": "passed"}
    cases = [
        (passed if job.name.startswith("check") else timed("a", jrl=1, peer=2)) | {"job": job.name}
        for job in jobs.JOBS
    ]
    cases += [failure("b" * 500, "broken") | {"job": "time gae"}] * 100
    lines = results.summary(cases, ["Summary"])
    assert len(lines) < 60
    assert len("\n".join(lines)) < 12_000
    assert sum(line.endswith(("passed", "peer 2x")) for line in lines) == len(jobs.JOBS)
    assert lines[-1] == f"  and {100 - sum('bbb' in line for line in lines)} more in the table"


@pytest.mark.parametrize(("found", "expected"), [("/bin/c++", "inductor"), (None, "eager")])
def test_one_job_of_a_rehearsal_takes_inductor_if_it_can(found, expected, monkeypatch):
    compilers = {}
    monkeypatch.setattr(speed, "_rehearsing", lambda: True)
    monkeypatch.setattr(speed, "_set_up_torch", lambda: "eager")
    monkeypatch.setattr(speed.shutil, "which", lambda _: found)
    monkeypatch.setattr(losses, "compare_update", lambda _, x, __, y: compilers.update({x: y}))
    for name in ("dqn", "sac"):
        speed.update(JobReport(print), name)
    assert compilers == {"dqn": expected, "sac": "eager"}


@pytest.mark.parametrize("sign", [1, -1])
def test_the_learning_check_tells_a_sound_ppo_from_a_broken_one(sign, monkeypatch):
    class Signed(jrl.agents.PPO):
        def estimate(self, state, rollout):
            found = super().estimate(state, rollout)
            return found | {"advantage": sign * found["advantage"]}

    monkeypatch.setattr(jrl.agents, "PPO", Signed)
    (score,) = checks.cartpole_returns([0])
    for scores, fails in (([score] * 3 + [500] * 2, sign < 0), ([score] * 2 + [500] * 3, False)):
        monkeypatch.setattr(checks, "cartpole_returns", lambda _, scores=scores: scores)
        cases = []
        checks.learning(JobReport(cases.append))
        assert ["error" in case for case in cases] == [fails]


@pytest.mark.parametrize(("first", "expected"), [(True, ["jrl", "card"]), (False, [])])
def test_no_ratio_sets_a_gpu_against_a_cpu(first, expected, monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    places = {"jrl": first, "card": True, "host": False}
    report = Report(rounds=1)
    report.compare("a", [Contender(x, list, on_device=places[x]) for x in places], seconds=0)
    assert list(harness.speed_ups(report.cases[0])) == expected
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[1] for row in rows if row.endswith("x |")] == expected


def test_only_missing_packages_come_from_the_wheels(tmp_path, monkeypatch):
    (tmp_path / "requirements.txt").write_text("# A comment.\njax\ntiny-peer\n")
    monkeypatch.setattr(wheels, "_REQUIREMENTS", tmp_path / "requirements.txt")
    with pytest.raises(SystemExit, match=r"lacks tiny-peer, and .* make accelerator-wheels"):
        wheels.install_missing(tmp_path, tmp_path / "site")

    with zipfile.ZipFile(tmp_path / "tiny_peer-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny_peer.py", "ANSWER = 42")
        about = "tiny_peer-1.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: tiny-peer\nVersion: 1")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{about}/RECORD", "")
    wheels.install_missing(tmp_path, tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert importlib.import_module("tiny_peer").ANSWER == 42
