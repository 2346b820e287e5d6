"""PPO on MuJoCo Playground's CartpoleBalance, beside Brax's PPO with the same settings.

    python -m experiments.benchmarks.simulators

Brax needs an environment of its own: see `experiments.examples.playground`.
"""

import functools
import subprocess

import jrl
from experiments.benchmarks.harness import Contender, Report, main
from experiments.examples.playground import AGENT, NUM_ENVS, TASK, brax_command

STEPS = 4 * AGENT.rollout_steps * NUM_ENVS


def run(report: Report) -> None:
    def ours(library: str, **options: int) -> Contender:
        env = jrl.envs.from_playground(TASK, NUM_ENVS, **options)  # type: ignore[arg-type]
        train = functools.partial(jrl.train, AGENT, env, steps=STEPS, progress=False)
        return Contender(library, lambda: train().state.agent, on_device=True)

    command = brax_command(task=TASK, steps=STEPS, num_envs=NUM_ENVS, seed=0, on_request=True)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as brax:

        def theirs() -> None:
            assert brax.stdin
            assert brax.stdout
            brax.stdin.write(b"\n")
            brax.stdin.flush()
            if not brax.stdout.readline():
                raise RuntimeError("Brax has stopped; its error is above")

        contenders = [
            ours("jrl"),
            Contender("Brax", theirs, on_device=True),
            ours("jrl, reset_period=1", reset_period=1),
        ]
        report.compare(f"PPO, {NUM_ENVS} {TASK}s", contenders, work=(STEPS, "steps"))


if __name__ == "__main__":
    main(run, rounds=5)
