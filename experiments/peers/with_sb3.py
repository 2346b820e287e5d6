"""Stable-Baselines3, and SBX, which has the same interface over JAX."""

import collections
import math
import types
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize

from experiments.peers.job import Job


class Pool(DummyVecEnv):
    """An EnvPool, which SB3 has no adapter for."""

    def __init__(self, job: Job) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(job.env, num_envs=job.num_envs, seed=job.seed)
        VecEnv.__init__(self, job.num_envs, self.pool.observation_space, self.pool.action_space)

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_wait(self) -> tuple[Any, ...]:
        frames, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        if (ended := (terminated | truncated).nonzero()[0]).size:
            frames[ended] = self.pool.reset(ended.astype(np.int32))[0]
        return frames, rewards, terminated | truncated, [{} for _ in rewards]


class Episodes(BaseCallback):
    """Keeps the return of each training episode, with the step at which it ended."""

    def __init__(self) -> None:
        super().__init__()
        self.ended: list[tuple[int, float]] = []

    def _on_step(self) -> bool:
        infos = (info for info in self.locals["infos"] if "episode" in info)
        self.ended += [(self.num_timesteps, float(info["episode"]["r"])) for info in infos]
        return True


class SB3:
    def __init__(self, job: Job) -> None:
        makers = [lambda: gymnasium.make(job.env)] * job.num_envs
        self.job, self.env = job, Pool(job) if job.atari else DummyVecEnv(makers)
        self.carry = None  # That of the episodes which are being scored.
        self.episodes = None if job.own is None else Episodes()
        if job.own is None:
            self._with_jrls_settings(job, types.SimpleNamespace(**job.settings))
            return
        algorithm, self.normalizes = getattr(self.parts("relu")[0], job.algorithm), False
        self.model = algorithm("MlpPolicy", VecMonitor(self.env), seed=job.seed, **job.own)

    def _with_jrls_settings(self, job: Job, s: Any) -> None:
        self.normalizes = job.normalize or s.normalize_observations
        if self.normalizes:
            self.env = VecNormalize(self.env, gamma=s.gamma, norm_reward=job.normalize)
        library, policy = self.parts(s.activation)
        algorithm = getattr(library, "SAC" if job.algorithm == "DroQ" else job.algorithm)
        kind = "CnnPolicy" if job.atari else "MlpPolicy"
        if s.memory:
            if (job.algorithm, s.cell) != ("PPO", "lstm"):
                raise ValueError("SB3-contrib has memory only as an LSTM in PPO")
            from sb3_contrib import RecurrentPPO

            algorithm, kind = RecurrentPPO, "MlpLstmPolicy"
            policy |= {"lstm_hidden_size": s.memory}
        if job.algorithm in ("CrossQ", "TQC", "DroQ"):
            policy |= _sac_family(job, s)
        self.model = algorithm(
            kind,
            self.env,
            learning_rate=(lambda left: left * s.learning_rate) if s.anneal else s.learning_rate,
            gamma=s.gamma,
            policy_kwargs={"net_arch": [] if job.atari else s.hidden} | policy,
            seed=job.seed,
            **(_on_policy if job.algorithm in ("PPO", "A2C") else _off_policy)(job, s, self.env),
        )
        if job.atari:
            self.model.policy.to(memory_format=torch.channels_last)

    def parts(self, activation: str) -> tuple[Any, Any]:
        """The module with the algorithms, and its options for the policy."""
        torch.distributions.Distribution.set_default_validate_args(False)
        layer = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[activation]
        return stable_baselines3, {"activation_fn": layer, "optimizer_kwargs": {"fused": True}}

    def train(self) -> None:
        self.model.learn(self.job.steps, self.episodes, None, reset_num_timesteps=False)

    def curve(self) -> list[tuple[int, float]]:
        """As jrl reports it: the mean return of the episodes in each fiftieth of the run."""
        returns, width = collections.defaultdict(list), math.ceil(self.job.steps / 50)
        for step, earned in self.episodes.ended if self.episodes else ():
            returns[math.ceil(step / width) * width].append(earned)
        return [(step, float(np.mean(found))) for step, found in returns.items()]

    def act(self, observations: np.ndarray) -> np.ndarray:
        seen = self.env.normalize_obs(observations) if self.normalizes else observations
        actions, self.carry = self.model.predict(seen, self.carry, deterministic=True)
        return actions


class SBX(SB3):
    def parts(self, activation: str) -> tuple[Any, Any]:
        import jax
        import sbx

        return sbx, {"activation_fn": getattr(jax.nn, activation)}

    def train(self) -> None:
        import jax

        super().train()
        jax.block_until_ready(self.model.policy.actor_state)


def _sac_family(job: Job, s: Any) -> dict[str, Any]:
    """The options of SBX's policies. Its TQC always has two critics."""
    if job.algorithm == "TQC":
        return {"n_quantiles": s.n_quantiles}
    return {"dropout_rate": s.critic_dropout, "layer_norm": s.critic_layer_norm}


def _on_policy(job: Job, s: Any, env: Any) -> dict[str, Any]:
    options = {
        "n_steps": s.rollout_steps,
        "gae_lambda": s.lmbda,
        "ent_coef": s.entropy_coeff,
        "vf_coef": s.critic_coeff,
        "max_grad_norm": s.max_grad_norm,
        "normalize_advantage": s.normalize_advantage,
    }
    if job.algorithm == "A2C":
        return options | {"use_rms_prop": False}
    size = s.rollout_steps * job.num_envs // s.minibatches
    return options | {"batch_size": size, "n_epochs": s.epochs, "clip_range": s.clip_epsilon}


def _off_policy(job: Job, s: Any, env: Any) -> dict[str, Any]:
    options = {
        "buffer_size": min(s.buffer_size, job.steps),
        "learning_starts": s.warmup_steps,
        "batch_size": s.batch_size,
        "n_steps": s.n_step,
        "train_freq": s.rollout_steps,
        "gradient_steps": round(s.rollout_steps * job.num_envs * s.updates_per_step),
    }
    options |= {} if job.algorithm == "CrossQ" else {"tau": s.tau}
    if job.algorithm in ("CrossQ", "TQC", "DroQ"):
        return options | {"policy_delay": s.policy_delay}
    if job.algorithm == "DQN":
        # Its targets move once a vector step, not once an update. It has no double DQN.
        return options | {
            "target_update_interval": job.num_envs,
            "tau": 1 - (1 - s.tau) ** (job.num_envs * s.updates_per_step),
            "exploration_fraction": s.exploration_fraction,
            "exploration_final_eps": s.epsilon,
            "max_grad_norm": s.max_grad_norm,
        }
    if job.algorithm in ("TD3", "DDPG"):
        zeros = np.zeros(env.action_space.shape)
        return options | {"action_noise": NormalActionNoise(zeros, zeros + s.exploration_noise)}
    return options
