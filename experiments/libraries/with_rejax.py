"""rejax, which compiles a whole run on a gymnax env. It is timed, and not scored."""

import types

import jax
import rejax

from experiments.libraries.job import Job


class Rejax:
    def __init__(self, job: Job) -> None:
        s = types.SimpleNamespace(**job.settings)
        if job.algorithm == "PPO":
            options = {
                "agent_kwargs": {"activation": s.activation, "hidden_layer_sizes": s.hidden},
                "num_steps": s.rollout_steps,
                "num_epochs": s.epochs,
                "num_minibatches": s.minibatches,
                "ent_coef": s.entropy_coeff,
                "max_grad_norm": s.max_grad_norm,
            }
        else:
            options = {
                "agent_kwargs": {"activation": s.activation},
                "hidden_layer_sizes": s.hidden,
                "buffer_size": job.steps,
                "fill_buffer": s.warmup_steps,
                "batch_size": s.batch_size,
                "polyak": 1 - s.tau,
            }
        algorithm = getattr(rejax, job.algorithm).create(
            env=job.env,
            num_envs=job.num_envs,
            total_timesteps=job.steps,
            eval_freq=job.steps,
            skip_initial_evaluation=True,
            learning_rate=s.learning_rate,
            **options,
        )
        self.run = jax.jit(algorithm.replace(eval_callback=lambda *_: None).train)
        self.key = jax.random.PRNGKey(job.seed)

    def train(self) -> None:
        jax.block_until_ready(self.run(self.key))
