"""The rows of the learning table."""

import dataclasses
from typing import Any, Self

from experiments.peers.job import Job
from experiments.peers.remote import job_for
from jrl.agents import (
    A2C,
    BC,
    CQL,
    DDPG,
    DQN,
    FQL,
    IQL,
    PPO,
    PQN,
    REDQ,
    SAC,
    TD3,
    TD3BC,
    TDMPC2,
    TQC,
    Agent,
    CrossQ,
    DroQ,
    Rainbow,
)

REPLAY, RANDOM = "pendulum_v1.1.0.h5", "pendulum_random_v1.1.0.h5"
EXPERTS = "expert_pendulum.npz"
DATASETS = {REPLAY: "Pendulum replay", RANDOM: "Pendulum random", EXPERTS: "Pendulum experts"}


@dataclasses.dataclass(frozen=True)
class Task:
    """One agent on one env or dataset, beside a peer.

    Attributes:
        first_seed: That of jrl's first run. It is past any that a preset was tuned on.
        preset: The one that `agent` was made from.
        own: The peer's job, if it has settings of its own and not those of `agent`.
        published: A source and its mean return after as many steps, in place of a peer.
        episodes: The most that score a run.
    """

    agent: Agent
    env: str
    steps: int
    peer: str | None
    num_envs: int = 1
    data: str | None = None
    normalize: bool = False
    gymnax: bool = False
    envpool: dict[str, Any] | None = None
    seeds: int = 3
    first_seed: int = 0
    preset: str | None = None
    own: Job | None = None
    published: tuple[str, float] | None = None
    episodes: int = 100

    @property
    def name(self) -> str:
        source = DATASETS[self.data] if self.data else self.env
        mixed = " in bfloat16" if self.agent.compute_dtype == "bfloat16" else ""
        preset = f" `{self.preset}`" if self.preset else ""
        return f"{type(self.agent).__name__}{preset}{mixed} | {source}"

    @property
    def changes(self) -> str:
        """The settings that are not those of the preset, or the agent's defaults."""
        kind = type(self.agent)
        usual = vars(kind.preset(self.preset) if self.preset else kind())
        return ", ".join(f"`{k}={x}`" for k, x in vars(self.agent).items() if x != usual[k])

    def job(self, library: str, seed: int) -> Job:
        if self.own is not None and library != "jrl":
            return dataclasses.replace(self.own, seed=seed)
        names = "num_envs", "data", "normalize", "gymnax", "envpool"
        more = {name: getattr(self, name) for name in names}
        return job_for(self.agent, self.env, self.steps, seed=self.first_seed + seed, **more)

    def beside(self, peer: str, algorithm: str, own: dict[str, Any], **more: Any) -> Self:
        """With a peer that has settings of its own. `more` holds its `steps` and `num_envs`."""
        job = dataclasses.replace(Job(algorithm, {}, self.env, self.steps, own=own), **more)
        return dataclasses.replace(self, peer=peer, own=job)


def with_preset(kind: type[Agent], preset: str, env: str, steps: int, **more: Any) -> Task:
    agent = kind.preset(preset, **more.pop("settings", {}))
    return Task(agent, env, steps, None, preset=preset, **more)


PENDULUM, CARTPOLE, CLASSIC = "Pendulum-v1", "CartPole-v1", "classic_control"
CHEETAH, HOPPER, WALKER = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"

# The peers' tuned settings for these envs, from RL Baselines3 Zoo.
ZOO_CROSSQ: dict[str, Any] = {"policy_delay": 2, "policy_kwargs": {"net_arch": [256, 256]}}
ZOO_TQC = {"learning_rate": 1e-3}
ZOO_DQN = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
ZOO_PPO = {
    "n_steps": 1024,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "use_sde": True,
    "sde_sample_freq": 4,
}
ZOO_SAC = {"learning_starts": 10_000}
# The sizes and the warm-up of jrl's preset, but SBX's TQC always has two critics, and not five.
SBX_TQC: dict[str, Any] = {"learning_starts": 1_000}
SBX_TQC |= {"policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [512, 512, 512]}}}
# The zoo has no DroQ for Pendulum. This is the size of jrl's preset.
SBX_DROQ = {
    "learning_rate": 1e-3,
    "gamma": 0.98,
    "batch_size": 128,
    "learning_starts": 200,
    "gradient_steps": 5,
    "policy_delay": 5,
    "policy_kwargs": {"net_arch": [64, 64], "dropout_rate": 0.01, "layer_norm": True},
}

# Small networks and batches are enough for Pendulum, and cost a tenth of the defaults' time.
ONLINE: dict[str, Any] = {"hidden": (64, 64)}
OFFLINE: dict[str, Any] = ONLINE | {"batch_size": 64, "learning_rate": 1e-3}
# dm_control's task as TD-MPC2's authors run it: each action is held for two of 1,000 steps.
# EnvPool pays one reward for the two, so the published returns are twice as large.
SWINGUP: dict[str, Any] = {"env": "CartpoleSwingup-v1", "steps": 25_000, "peer": None}
SWINGUP |= {"envpool": {"frame_skip": 2, "max_episode_steps": 500}}
# They are run in this order: the presets from the cheapest on, then the defaults, and MuJoCo last.
TASKS = (
    with_preset(PPO, CLASSIC, CARTPOLE, 100_000, num_envs=8),
    with_preset(PQN, CLASSIC, CARTPOLE, 500_000, num_envs=32),
    with_preset(SAC, CLASSIC, PENDULUM, 10_000),
    with_preset(DQN, CLASSIC, CARTPOLE, 150_000, num_envs=8, first_seed=20).beside(
        "SB3", "DQN", ZOO_DQN, steps=50_000
    ),
    with_preset(CrossQ, CLASSIC, PENDULUM, 10_000).beside("SBX", "CrossQ", ZOO_CROSSQ),
    with_preset(TQC, CLASSIC, PENDULUM, 10_000, first_seed=20).beside("SBX", "TQC", ZOO_TQC),
    with_preset(PPO, CLASSIC, PENDULUM, 300_000, num_envs=8).beside(
        "SB3", "PPO", ZOO_PPO, steps=100_000, num_envs=4
    ),
    with_preset(Rainbow, CLASSIC, CARTPOLE, 50_000, num_envs=8),
    with_preset(TD3BC, "d4rl", PENDULUM, 50_000, data=REPLAY, settings=OFFLINE),
    with_preset(DroQ, CLASSIC, PENDULUM, 10_000).beside("SBX", "SAC", SBX_DROQ),
    with_preset(TDMPC2, CLASSIC, PENDULUM, 5_000),
    with_preset(PQN, "minatar", "Breakout-MinAtar", 10_000_000, num_envs=128, gymnax=True),
    Task(BC(**ONLINE), PENDULUM, 10_000, None, data=EXPERTS),
    Task(FQL(**OFFLINE, gamma=0.98, alpha=0.1), PENDULUM, 20_000, None, data=REPLAY),
    Task(PPO(), "CartPole-v1", 100_000, "SB3", num_envs=8),
    Task(PPO(), "Acrobot-v1", 500_000, "SB3", num_envs=8),
    Task(A2C(), "CartPole-v1", 100_000, "SB3", num_envs=8),
    Task(DQN(n_step=10), "CartPole-v1", 100_000, "SB3", num_envs=8),
    Task(SAC(**ONLINE), "Pendulum-v1", 20_000, "SB3"),
    Task(TD3(**ONLINE), "Pendulum-v1", 20_000, "SB3"),
    Task(DDPG(**ONLINE), "Pendulum-v1", 20_000, "SB3"),
    Task(CrossQ(**ONLINE), "Pendulum-v1", 10_000, None, seeds=4),
    Task(REDQ(**ONLINE, batch_size=64), "Pendulum-v1", 10_000, None),
    Task(PPO(compute_dtype="bfloat16"), "CartPole-v1", 100_000, None, num_envs=8),
    Task(SAC(**ONLINE, compute_dtype="bfloat16"), "Pendulum-v1", 20_000, None, seeds=1),
    Task(IQL(**OFFLINE, expectile=0.9), "Pendulum-v1", 50_000, "d3rlpy", data=REPLAY),
    Task(IQL(**OFFLINE, expectile=0.9), "Pendulum-v1", 50_000, "d3rlpy", data=RANDOM),
    Task(CQL(**OFFLINE, num_random=4), "Pendulum-v1", 50_000, "d3rlpy", data=REPLAY),
    Task(TD3BC(**OFFLINE, scale_cloning=False), "Pendulum-v1", 50_000, "d3rlpy", data=REPLAY),
    Task(PPO(), HOPPER, 1_000_000, "SB3", num_envs=8, normalize=True),
    *(
        with_preset(PPO, "mujoco", env, 1_000_000, normalize=True, published=("CleanRL", earned))
        for env, earned in ((CHEETAH, 1_443), (WALKER, 2_288), (HOPPER, 2_383))
    ),
    with_preset(SAC, "mujoco", CHEETAH, 100_000).beside("SBX", "SAC", ZOO_SAC),
    with_preset(SAC, "mujoco", HOPPER, 300_000).beside("SBX", "SAC", ZOO_SAC),
    with_preset(DroQ, "mujoco", CHEETAH, 16_666, seeds=1, published=("SimbaV2", 4_271)),
    with_preset(CrossQ, "mujoco", CHEETAH, 14_000, seeds=1, published=("SimbaV2", 2_527)),
    with_preset(TQC, "mujoco", CHEETAH, 35_000, seeds=1).beside("SBX", "TQC", SBX_TQC),
    with_preset(TD3, "mujoco", CHEETAH, 1_000_000, published=("CleanRL", 9_583)),
    Task(SAC(warmup_steps=2_500), **SWINGUP),
    Task(TDMPC2(episodic=False, warmup_steps=2_500), **SWINGUP, episodes=10),
)
