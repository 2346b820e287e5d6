"""What a new process pays before it works: imports, and compiling with and without JAX's cache."""

import functools
import os
import subprocess
import sys
import tempfile

from experiments.benchmarks.harness import Contender, Report, main

IMPORTS = {
    "import estimators and losses": {
        "jrl": "import jrl.estimators, jrl.losses",
        "JAX alone": "import jax",
        "TorchRL": "import torchrl.objectives",
    },
    "import all for training": {
        "jrl": "import jrl.training",
        "JAX alone": "import jax",
        "TorchRL": "import torchrl.objectives, torchrl.collectors, torchrl.envs",
    },
}
FIRST_ROUNDS = {
    "first round of PPO": ("PPO()", "'CartPole-v1', 8"),
    "first round of SAC": ("SAC(warmup_steps=0)", "'Pendulum-v1'"),
}


def python(code: str, **variables: str) -> None:
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | variables)


def run(report: Report) -> None:
    for case, statements in IMPORTS.items():
        report.compare(
            case, [Contender(name, functools.partial(python, x)) for name, x in statements.items()]
        )
    for case, (agent, env) in FIRST_ROUNDS.items():
        arguments = f"jrl.agents.{agent}, jrl.envs.from_gymnasium({env})"
        script = f"import jrl; jrl.train({arguments}, steps=1, progress=False)"
        with tempfile.TemporaryDirectory() as cache:
            cached = functools.partial(
                python,
                script,
                JAX_COMPILATION_CACHE_DIR=cache,
                JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            )
            uncached = functools.partial(python, script, JAX_ENABLE_COMPILATION_CACHE="false")
            report.compare(case, [Contender("cached", cached), Contender("uncached", uncached)])


if __name__ == "__main__":
    main(run, rounds=3)
