"""d3rlpy."""

import types
from pathlib import Path
from typing import Any

import d3rlpy
import gymnasium
import numpy as np
import torch

from experiments.peers.job import Job


class D3rlpy:
    def __init__(self, job: Job) -> None:
        d3rlpy.seed(job.seed)
        torch.distributions.Distribution.set_default_validate_args(False)
        with Path(str(job.data)).open("rb") as file:
            episodes = d3rlpy.dataset.load_v1(file)
        self.data = d3rlpy.dataset.create_infinite_replay_buffer(episodes)
        self.job, self.model = job, _config(job).create()

    def train(self) -> None:
        steps, silence = self.job.steps, d3rlpy.logging.NoopAdapterFactory()
        self.model.fit(self.data, steps, steps, logger_adapter=silence, show_progress=False)

    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.model.predict(observations)


def _config(job: Job) -> Any:
    s, space = types.SimpleNamespace(**job.settings), gymnasium.make(job.env).action_space
    assert isinstance(space, gymnasium.spaces.Box)
    encoder = d3rlpy.models.VectorEncoderFactory(s.hidden, activation=s.activation)
    common = {
        "actor_learning_rate": s.learning_rate,
        "critic_learning_rate": s.learning_rate,
        "actor_encoder_factory": encoder,
        "critic_encoder_factory": encoder,
        "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler(space.low, space.high),
        "batch_size": s.batch_size,
        "gamma": s.gamma,
        "tau": s.tau,
    }
    if job.algorithm == "IQL":
        return d3rlpy.algos.IQLConfig(
            value_encoder_factory=encoder,
            expectile=s.expectile,
            weight_temp=s.temperature,
            **common,
        )
    if job.algorithm == "CQL":
        return d3rlpy.algos.CQLConfig(
            temp_learning_rate=s.learning_rate,
            alpha_learning_rate=0.0,  # A fixed weight on the conservative term.
            conservative_weight=s.min_q_weight,
            n_action_samples=s.num_random,
            **common,
        )
    return d3rlpy.algos.TD3PlusBCConfig(alpha=s.alpha, **common)
