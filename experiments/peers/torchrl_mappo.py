"""TorchRL's MAPPO on a PettingZoo env of homogeneous agents, with the settings of jrl's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import (
    ExplorationType,
    MarlGroupMapType,
    PettingZooWrapper,
    SerialEnv,
    set_exploration_type,
)
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives.multiagent import MAPPOLoss
from torchrl.objectives.value import MultiAgentGAE

from jrl.agents import MAPPO

SEEN, ACTION, VALUE = (("agents", key) for key in ("observation", "action", "state_value"))
SIGNALS = {key: ("agents", key) for key in ("reward", "done", "terminated")}


def _wrapped(make: Callable[[], Any]) -> PettingZooWrapper:
    together = MarlGroupMapType.ALL_IN_ONE_GROUP
    return PettingZooWrapper(make(), group_map=together, categorical_actions=True)


class TorchRLMAPPO:
    """One shared actor, and a critic of all the observations."""

    def __init__(
        self,
        agent: MAPPO,
        make: Callable[[], Any],
        num_envs: int,
        seed: int,
        workers: int = 0,
    ) -> None:
        torch.manual_seed(seed)
        self._agent, one = agent, functools.partial(_wrapped, make)
        env = SerialEnv(num_envs, one)
        env.set_seed(seed)
        count, features = env.full_observation_spec[SEEN].shape[-2:]

        def network(outputs: int, central: bool, key: tuple[str, str]) -> TensorDictModule:
            net = MultiAgentMLP(
                features,
                outputs,
                count,
                centralized=central,
                share_params=True,
                num_cells=list(agent.hidden),
                activation_class=torch.nn.Tanh,
            )
            return TensorDictModule(net, [SEEN], [key])

        self._actor = ProbabilisticActor(
            network(env.full_action_spec[ACTION].n, False, ("agents", "logits")),
            in_keys={"logits": ("agents", "logits")},
            out_keys=[ACTION],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        self._critic = network(1, True, VALUE)
        self._gae = MultiAgentGAE(gamma=agent.gamma, lmbda=agent.lmbda, value_network=self._critic)
        self._gae.set_keys(value=VALUE, **SIGNALS)
        self._loss = MAPPOLoss(
            self._actor,
            self._critic,
            clip_epsilon=agent.clip_epsilon,
            entropy_coeff=agent.entropy_coeff,
            critic_coeff=agent.critic_coeff,
            loss_critic_type="l2",
            functional=False,
        )
        self._loss.set_keys(action=ACTION, value=VALUE, **SIGNALS)
        self._optimizer = torch.optim.Adam(self._loss.parameters(), fused=True)
        frames = agent.rollout_steps * num_envs
        if workers:
            shares = [functools.partial(SerialEnv, num_envs // workers, one)] * workers
            self._collector = MultiSyncCollector(
                shares, self._actor, frames_per_batch=frames, cat_results=0
            )
        else:
            self._collector = Collector(env, self._actor, frames_per_batch=frames)
        self._rollouts = iter(self._collector)

    def train(self, rounds: int) -> None:
        """Collect and learn, with a learning rate that falls to 0 over these rounds."""
        agent: Any = self._agent
        for done in range(rounds):
            self._optimizer.param_groups[0]["lr"] = agent.learning_rate * (1 - done / rounds)
            rollout = next(self._rollouts)
            with torch.no_grad():
                samples = self._gae(rollout).exclude("next", "collector").reshape(-1)
            for _ in range(agent.epochs):
                for rows in torch.randperm(len(samples)).chunk(agent.minibatches):
                    terms = self._loss(samples[rows])
                    self._optimizer.zero_grad()
                    total = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
                    total.backward()
                    for net in (self._actor, self._critic):
                        torch.nn.utils.clip_grad_norm_(net.parameters(), agent.max_grad_norm)
                    self._optimizer.step()
            self._collector.update_policy_weights_()

    def act(self, observations: np.ndarray) -> np.ndarray:
        """The most likely actions for `[..., n_agents, features]`."""
        with torch.no_grad(), set_exploration_type(ExplorationType.MODE):
            return self._actor(torch.tensor(observations))[1].numpy()

    def close(self) -> None:
        self._collector.shutdown()
