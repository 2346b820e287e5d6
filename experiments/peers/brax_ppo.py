"""Brax's PPO on a Playground task. It runs in Brax's own environment, which has no jrl.

It takes the `playground` example's settings as JSON, and prints the final return. With `on_request`
it instead does the job's steps again for each line of its input, and answers each with a line.
"""

import functools
import json
import sys
from typing import Any

import jax

_MOST_REQUESTS = 1_000


def train_brax(job: dict[str, Any], **options: Any) -> dict[str, Any]:
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import registry, wrapper

    widths = tuple(job["hidden"])
    *_, metrics = train.train(
        registry.load(job["task"], config_overrides={"impl": "jax"}),
        wrap_env_fn=wrapper.wrap_for_brax_training,
        episode_length=registry.get_default_config(job["task"]).episode_length,
        num_envs=job["num_envs"],
        unroll_length=job["rollout_steps"],
        batch_size=job["num_envs"] // job["minibatches"],
        num_minibatches=job["minibatches"],
        num_updates_per_batch=job["epochs"],
        learning_rate=job["learning_rate"],
        discounting=job["gamma"],
        gae_lambda=job["lmbda"],
        clipping_epsilon=job["clip_epsilon"],
        entropy_cost=job["entropy_coeff"],
        max_grad_norm=job["max_grad_norm"],
        normalize_observations=job["normalize_observations"],
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=widths,
            value_hidden_layer_sizes=widths,
            activation=getattr(jax.nn, job["activation"]),
        ),
        seed=job["seed"],
        **options,
    )
    return metrics


def main(job: dict[str, Any]) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # Its imports print.
    if not job.get("on_request"):
        scoring = {"num_eval_envs": job["episodes"], "deterministic_eval": True}
        metrics = train_brax(job, num_timesteps=job["steps"], num_evals=1, **scoring)
        print(float(metrics["eval/episode_reward"]), file=replies)
        return

    def await_request() -> None:
        if not sys.stdin.readline():
            sys.exit()

    def answer(step: int, metrics: Any) -> None:
        print(step, file=replies, flush=True)
        await_request()

    # Each call of Brax's `train` compiles anew, so the requests are epochs of a single call.
    await_request()
    epochs = {"num_timesteps": job["steps"] * _MOST_REQUESTS, "num_evals": _MOST_REQUESTS + 1}
    train_brax(job, run_evals=False, progress_fn=answer, **epochs)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
