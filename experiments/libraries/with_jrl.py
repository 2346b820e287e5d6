"""jrl."""

import jax
import numpy as np

import jrl
from experiments.libraries.job import Job


class Jrl:
    def __init__(self, job: Job) -> None:
        self.job, self.agent = job, getattr(jrl.agents, job.algorithm)(**job.settings)
        make = jrl.envs.from_gymnax if job.gymnax else jrl.envs.from_gymnasium
        env = make(job.env, job.num_envs)
        if job.normalize:
            env = jrl.envs.NormalizeReward(jrl.envs.NormalizeObservation(env))
        self.source = jrl.datasets.load(job.data, action_spec=env.action_spec) if job.data else env

    def train(self) -> None:
        # One report, at the end: the peers log nothing either.
        steps, seed = self.job.steps, self.job.seed
        self.policy = jrl.train(
            self.agent, self.source, steps=steps, seed=seed, report_every=steps, progress=False
        ).policy

    def act(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(_act(self.policy, observations))


@jax.jit
def _act(policy: jrl.collectors.Policy, observations: jax.Array) -> jax.Array:
    return policy(observations, jax.random.key(0))
