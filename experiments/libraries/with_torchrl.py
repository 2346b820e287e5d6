"""TorchRL's PPO on discrete actions, from its fastest parts. It is timed, and not scored."""

import functools
import itertools
import types

import gymnasium
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from experiments.libraries.job import Job


class TorchRL:
    def __init__(self, job: Job) -> None:
        torch.distributions.Distribution.set_default_validate_args(False)
        self.job = job
        self.settings = s = types.SimpleNamespace(**job.settings)
        makers = [functools.partial(gymnasium.make, job.env)] * job.num_envs
        vector = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
        env = GymWrapper(vector, categorical_action_encoding=True)
        mlp = functools.partial(
            MLP, env.observation_spec["observation"].shape[-1], num_cells=s.hidden
        )
        actor = ProbabilisticActor(
            TensorDictModule(mlp(env.action_spec.n), ["observation"], ["logits"]),
            ["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        value = ValueOperator(mlp(1), ["observation"])
        self.size = s.rollout_steps * job.num_envs
        self.batches = iter(Collector(env, actor, frames_per_batch=self.size))
        self.gae = GAE(gamma=s.gamma, lmbda=s.lmbda, value_network=value)
        self.loss = ClipPPOLoss(
            actor,
            value,
            entropy_coeff=s.entropy_coeff,
            critic_coeff=s.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=s.normalize_advantage,
            functional=False,
        )
        self.weights = list(self.loss.parameters())
        self.optimizer = torch.optim.Adam(self.weights, s.learning_rate, fused=True)

    def train(self) -> None:
        s = self.settings
        for rollout in itertools.islice(self.batches, self.job.steps // self.size):
            with torch.no_grad():
                samples = self.gae(rollout).exclude("next", "collector").reshape(-1)
            for _ in range(s.epochs):
                for rows in torch.randperm(self.size).chunk(s.minibatches):
                    terms = self.loss(samples[rows])
                    self.optimizer.zero_grad()
                    (
                        terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
                    ).backward()
                    torch.nn.utils.clip_grad_norm_(self.weights, s.max_grad_norm)
                    self.optimizer.step()
