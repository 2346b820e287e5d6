"""Jobs in processes that compile side by side, and are then timed one at a time.

Compiling is most of the work, and would not fit the time limit in turn. Processes also keep a crash
or a CUDA error, after which the device is unusable, from reaching other jobs.
"""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from experiments.accelerator.report import JobReport, failure
from experiments.benchmarks.harness import Case

# Shares of the time limit: when compiling must end, and how long one job may then be timed.
_COMPILING, _ONE_TURN = 0.7, 0.125
_OUT_OF_TIME = "out of time; raise --minutes, or choose jobs with --only"


class Job(NamedTuple):
    """`function`, as "module:name", is called with a `JobReport` and then `arguments`."""

    name: str
    function: str
    arguments: tuple[Any, ...] = ()


def run(jobs: Sequence[Job], processes: int, seconds: float) -> list[Case]:
    """Run the jobs and return their cases, in order, each with the name of its `job`.

    What does not finish is a failed case.
    """
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as logs:
        workers = [_Worker(job, Path(logs, str(i))) for i, job in enumerate(jobs)]
        reason = _OUT_OF_TIME
        try:
            waiting = collections.deque(workers)
            while waiting and time.monotonic() < start + _COMPILING * seconds:
                for worker in _compile(waiting, processes, start + _COMPILING * seconds):
                    worker.time(min(start + seconds, time.monotonic() + _ONE_TURN * seconds))
        except KeyboardInterrupt:
            reason = "interrupted"
        finally:
            for worker in workers:
                worker.stop(reason)
    return [case | {"job": worker.job.name} for worker in workers for case in worker.cases]


class _Worker:
    """A job's process, as the one that started it sees it."""

    def __init__(self, job: Job, log: Path) -> None:
        self.job, self.cases, self._log = job, list[Case](), log
        self.state: Literal["new", "working", "compiled", "ended"] = "new"
        self.pipe, self._far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=_work, args=(job, self._far_end, log))
        log.touch()

    def start(self) -> None:
        self._process.start()
        self._far_end.close()
        self.state = "working"

    def receive(self) -> None:
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            self.stop(f"its process ended with code {self._process.exitcode}")
            return
        if message == "compiled":
            self.state = "compiled"
        elif message == "finished":
            # A second is enough to free its locks. Unloading torch is not awaited.
            self._process.join(timeout=1)
            self.stop(None)
        else:
            self.cases.append(message)

    def time(self, deadline: float) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a process that has ended.
            self.pipe.send("go")
        while self.state != "ended" and self.pipe.poll(max(deadline - time.monotonic(), 0)):
            self.receive()
        self.stop(_OUT_OF_TIME)

    def stop(self, reason: str | None) -> None:
        """End the process if it has not ended, and with a `reason` record a failure."""
        if self.state == "ended":
            return
        if self._process.is_alive():
            self._process.kill()
            self._process.join()
        self.state = "ended"
        if reason:
            output = self._log.read_text(errors="replace")[-4000:]
            self.cases.append(failure(self.job.name, reason, f"{reason}\n{output}"))
        failed = any("error" in case for case in self.cases)
        print(f"{self.job.name}: {'failed' if failed else 'done'}", file=sys.stderr, flush=True)


def _compile(waiting: collections.deque[_Worker], processes: int, deadline: float) -> list[_Worker]:
    """Start jobs while there is room, until all that remain have compiled and are idle."""
    live: list[_Worker] = []
    while time.monotonic() < deadline:
        live = [worker for worker in live if worker.state != "ended"]
        while waiting and len(live) < processes:
            live.append(waiting.popleft())
            live[-1].start()
        working = {worker.pipe: worker for worker in live if worker.state == "working"}
        if not working:
            break
        ready = multiprocessing.connection.wait(list(working), deadline - time.monotonic())
        for pipe in working.keys() & ready:
            working[pipe].receive()
    for worker in live:
        if worker.state == "working":
            worker.stop(_OUT_OF_TIME)
    return [worker for worker in live if worker.state == "compiled"]


def _work(job: Job, pipe: Connection, log: Path) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    report = JobReport(pipe.send)
    with report.attempt(job.name):
        pkgutil.resolve_name(job.function)(report, *job.arguments)
    if report.compiled:
        pipe.send("compiled")
        pipe.recv()
        report.time_compiled()
    pipe.send("finished")
