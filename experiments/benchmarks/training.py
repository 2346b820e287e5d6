"""Whole training runs, beside TorchRL, Stable-Baselines3, SBX and rejax, with equal settings.

Each contender is a process of its own, and takes part on one thread and on all. The peers need
`make peers`.
"""

import contextlib
import functools
import os

from experiments.benchmarks.harness import Contender, Report, main
from experiments.peers.job import Job
from experiments.peers.remote import job_for, remote
from jrl.agents import PPO, SAC, TQC, CrossQ, DroQ

_SAC = SAC(warmup_steps=0)
_DESCENDANTS = (
    (CrossQ(hidden=(128, 128), warmup_steps=0), 150),
    (TQC(hidden=(128, 128), warmup_steps=0, num_critics=2), 150),
    (DroQ(hidden=(128, 128), warmup_steps=0), 10),
)
_WIDE = PPO(rollout_steps=64, epochs=8, minibatches=16)  # rejax's defaults.
# SB3-contrib takes gradients through whole rollouts, so the others do too.
_RECURRENT = PPO(memory=64, cell="lstm", sequence_length=128)
CASES: dict[str, tuple[Job, tuple[str, ...]]] = {
    "PPO, 8 Gymnasium CartPoles": (
        job_for(PPO(), "CartPole-v1", 10_240, num_envs=8),
        ("TorchRL", "SB3", "SBX"),
    ),
    "recurrent PPO, 8 Gymnasium CartPoles": (
        job_for(_RECURRENT, "CartPole-v1", 1_024, num_envs=8),
        ("TorchRL", "SB3"),
    ),
    "PPO, 8 gymnax CartPoles": (
        job_for(PPO(), "CartPole-v1", 409_600, num_envs=8, gymnax=True),
        ("rejax",),
    ),
    "PPO, 64 gymnax CartPoles": (
        job_for(_WIDE, "CartPole-v1", 131_072, num_envs=64, gymnax=True),
        ("rejax",),
    ),
    # Only jrl resets its envs at each call, which takes as long as 150 of these steps.
    "PPO, 8 Pongs": (
        job_for(PPO(epochs=4), "Pong-v5", 4_096, num_envs=8, atari=True),
        ("TorchRL", "SB3"),
    ),
    "SAC, Gymnasium Pendulum": (job_for(_SAC, "Pendulum-v1", 300), ("SB3", "SBX")),
    **{
        f"{type(agent).__name__}, Gymnasium Pendulum": (job_for(agent, "Pendulum-v1", n), ("SBX",))
        for agent, n in _DESCENDANTS
    },
    "SAC, gymnax Pendulum": (job_for(_SAC, "Pendulum-v1", 1_500, gymnax=True), ("rejax",)),
}


def run(report: Report) -> None:
    for case, (job, peers) in CASES.items():
        if not report.wants(case):
            continue
        with contextlib.ExitStack() as stack:
            contenders = []
            for library in ("jrl", *peers):
                for threads in sorted({1, os.cpu_count() or 1}):
                    call = stack.enter_context(remote(library, job, threads))
                    train = functools.partial(call, "train")
                    contenders.append(Contender(library, train, f"{threads} thr"))
            report.compare(case, contenders, work=(job.steps, "steps"))


if __name__ == "__main__":
    main(run, rounds=5)
