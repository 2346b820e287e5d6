"""jrl."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

import jrl
from experiments.peers.job import Job, score
from jrl.networks import CategoricalActor, Encoder, SharedEncoder, Value


class Jrl:
    def __init__(self, job: Job) -> None:
        settings = dict(job.settings)
        if sampler := settings.get("sampler"):  # It came as JSON.
            kind = jrl.replay.Slices if "length" in sampler else jrl.replay.Prioritized
            settings["sampler"] = kind(**sampler)
        self.job, self.agent = job, getattr(jrl.agents, job.algorithm)(**settings)
        make: Any = jrl.envs.from_gymnax if job.gymnax else jrl.envs.from_gymnasium
        if job.atari:
            make = jrl.envs.from_envpool
            self.agent = self.agent.replace(networks=_shared_cnn, hidden=type(self.agent).hidden)
        if job.envpool is not None:
            make = functools.partial(jrl.envs.from_envpool, **job.envpool)
        env = make(job.env, job.num_envs)
        if job.normalize:
            env = env if self.agent.normalize_observations else jrl.envs.NormalizeObservation(env)
            env = jrl.envs.NormalizeReward(env)
        self.env = env
        self.source = jrl.datasets.load(job.data, action_spec=env.action_spec) if job.data else env

    def train(self, directory: str | None = None) -> None:
        # It makes its usual reports, though the peers log nothing.
        options: dict[str, Any] = {"seed": self.job.seed, "directory": directory}
        run = jrl.train(self.agent, self.source, steps=self.job.steps, progress=False, **options)
        self.policy, self.metrics = run.policy, run.metrics

    def score(self, episodes: int) -> float:
        """In Gymnasium, as for the peers, unless only gymnax or EnvPool has the env."""
        if not self.job.env.endswith("MinAtar") and self.job.envpool is None:
            self._key, self._carry = jax.random.key(0), None
            return score(self, self.job.env, episodes)
        return float(jrl.evaluate(self.policy, self.env, episodes=episodes, seed=1000).mean())

    def curve(self) -> list[tuple[int, float]]:
        """Each report's step, and the mean return of the episodes since the one before."""
        reports = zip(self.metrics["step"], self.metrics.get("episode_return", ()), strict=False)
        return [(int(step), float(x)) for step, x in reports if np.isfinite(x)]

    def act(self, observations: np.ndarray) -> np.ndarray:
        action, self._key, self._carry = _act(self.policy, observations, self._key, self._carry)
        return np.asarray(action)


def _shared_cnn(observation_spec: Any, action_spec: Any, key: jax.Array) -> SharedEncoder:
    rngs = nnx.Rngs(key)
    encoder = Encoder(observation_spec, rngs=rngs)
    actor = CategoricalActor(encoder.out_features, action_spec.n, hidden=(), rngs=rngs)
    value = Value(encoder.out_features, hidden=(), rngs=rngs)
    return SharedEncoder(encoder, actor=actor, value=value)


@jax.jit
def _act(policy: jrl.collectors.Policy, observations: jax.Array, key: jax.Array, carry: Any) -> Any:
    key, now = jax.random.split(key)
    output = jrl.collectors.act(policy, observations, now, carry=carry)
    return output["action"], key, output.get("next", {}).get("carry")
