"""TorchRL's PPO on discrete actions, from its fastest parts. It is timed, and not scored."""

import functools
import itertools
import types
from typing import Any

import gymnasium
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules import (
    MLP,
    ActorValueOperator,
    LSTMModule,
    ProbabilisticActor,
    ValueOperator,
    get_env_transforms_from_module,
    set_recurrent_mode,
)
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from experiments.benchmarks.networks import TorchCNN
from experiments.peers.job import Job


class TorchRL:
    def __init__(self, job: Job) -> None:
        torch.distributions.Distribution.set_default_validate_args(False)
        self.job = job
        self.settings = s = types.SimpleNamespace(**job.settings)
        build = _on_atari if job.atari else _with_memory if s.memory else _on_vectors
        env, actor, value, together = build(job, s)
        self.size = s.rollout_steps * job.num_envs
        self.batches = iter(Collector(env, actor, frames_per_batch=self.size))
        no_vmap = build is not _on_vectors
        self.gae = GAE(gamma=s.gamma, lmbda=s.lmbda, value_network=value, deactivate_vmap=no_vmap)
        self.loss = ClipPPOLoss(
            *together,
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
                samples = self.gae(rollout).exclude("next", "collector")
            samples = samples.reshape(-1, s.sequence_length) if s.memory else samples.reshape(-1)
            for _ in range(s.epochs):
                for rows in torch.randperm(len(samples)).chunk(s.minibatches):
                    with set_recurrent_mode(True):
                        terms = self.loss(samples[rows])
                    self.optimizer.zero_grad()
                    (
                        terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
                    ).backward()
                    torch.nn.utils.clip_grad_norm_(self.weights, s.max_grad_norm)
                    self.optimizer.step()


def _actor(logits: torch.nn.Module, key: str) -> ProbabilisticActor:
    return _sampling(TensorDictModule(logits, [key], ["logits"]))


def _sampling(logits: Any) -> ProbabilisticActor:
    return ProbabilisticActor(
        logits,
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def _on_vectors(job: Job, s: Any) -> tuple[Any, ...]:
    """The env, the actor, the value, and those two as the loss takes them."""
    makers = [functools.partial(gymnasium.make, job.env)] * job.num_envs
    vector = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    env = GymWrapper(vector, categorical_action_encoding=True)
    mlp = functools.partial(MLP, env.observation_spec["observation"].shape[-1], num_cells=s.hidden)
    actor, value = _actor(mlp(env.action_spec.n), "observation"), ValueOperator(mlp(1))
    return env, actor, value, (actor, value)


def _with_memory(job: Job, s: Any) -> tuple[Any, ...]:
    """Each role has an LSTM before its MLP. The value's runs while collecting too."""
    env = _on_vectors(job, s)[0]
    inputs = env.observation_spec["observation"].shape[-1]

    def lstm(name: str) -> LSTMModule:
        state = [f"{name}_h", f"{name}_c"]
        out_keys = [name, *(("next", key) for key in state)]
        return LSTMModule(
            inputs, s.memory, in_keys=["observation", *state, "is_init"], out_keys=out_keys
        )

    mlp = functools.partial(MLP, s.memory, num_cells=s.hidden)
    logits = TensorDictModule(mlp(env.action_spec.n), ["actor"], ["logits"])
    actor = _sampling(TensorDictSequential(lstm("actor"), logits))
    value = TensorDictSequential(lstm("value"), ValueOperator(mlp(1), ["value"]))
    policy = TensorDictSequential(actor, value[0])
    return (
        env.append_transform(get_env_transforms_from_module(policy)),
        policy,
        value,
        (actor, value),
    )


def _on_atari(job: Job, s: Any) -> tuple[Any, ...]:
    """The loss gets the value's head alone, so that the CNN runs once."""
    env, cnn = _Pool(job), _Frames(TorchCNN())
    both = ActorValueOperator(
        TensorDictModule(cnn.to(memory_format=torch.channels_last), ["observation"], ["hidden"]),
        _actor(torch.nn.Linear(512, env.action_spec.n), "hidden"),
        ValueOperator(torch.nn.Linear(512, 1), ["hidden"]),
    )
    actor = both.get_policy_operator()
    return env, actor, both.get_value_operator(), (actor, both.get_value_head())


class _Pool(EnvBase):
    """An EnvPool. TorchRL's own adapter needs the old `gym`."""

    def __init__(self, job: Job) -> None:
        import envpool

        size = job.num_envs
        super().__init__(batch_size=torch.Size([size]))
        self.pool = envpool.make_gymnasium(job.env, num_envs=size, seed=job.seed)
        frames = Unbounded((size, *self.pool.observation_space.shape), dtype=torch.uint8)
        self.observation_spec = Composite(observation=frames, shape=(size,))
        self.action_spec = Categorical(int(self.pool.action_space.n), (size,))
        self.reward_spec = Unbounded((size, 1))

    def _reset(self, tensordict: Any, **_: Any) -> TensorDict:
        rows = torch.arange(self.batch_size[0], dtype=torch.int32)
        if tensordict is not None and "_reset" in tensordict:
            rows = rows[tensordict["_reset"][:, 0]]
        first = self.observation_spec.zero()
        first["observation"][rows] = torch.from_numpy(self.pool.reset(rows.numpy())[0])
        return first

    def _step(self, tensordict: Any) -> TensorDict:
        frames, reward, ended, cut, _ = self.pool.step(tensordict["action"].int().numpy())
        after = {"reward": reward[:, None], "done": (ended | cut)[:, None]}
        return TensorDict(after | {"observation": frames}, self.batch_size)

    def _set_seed(self, seed: int | None) -> None:
        raise NotImplementedError("a pool takes its seed when it is built")


class _Frames(torch.nn.Sequential):
    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        flat = frames.flatten(0, -4).contiguous(memory_format=torch.channels_last)
        return super().forward(flat).unflatten(0, frames.shape[:-3])
