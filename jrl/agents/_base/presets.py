"""Settings for the usual families of tasks, by agent. The manual says what backs each of them.

A changed value needs an entry in `jrl._common.changed_defaults`, so that stored runs go on.
"""

from typing import Any, TypeAlias

from jrl.losses import PerDimension
from jrl.replay import FrameStack

_Preset: TypeAlias = dict[str, Any]

_SMALL: _Preset = {"hidden": (64, 64), "gamma": 0.98, "batch_size": 128, "warmup_steps": 200}
_SMALL_Q: _Preset = {"hidden": (64, 64), "n_step": 10}
_MUJOCO: _Preset = {"learning_rate": 3e-4, "warmup_steps": 5_000}
# A CNN ends in a dense layer, so no MLP follows it.
_ATARI_Q: _Preset = {"hidden": (), "frames": FrameStack(4), "batch_size": 32, "anneal": False}
_PIXEL_PQN: _Preset = {"hidden": (), "minibatches": 32}
_REDQ: _Preset = _MUJOCO | {"updates_per_step": 20.0, "policy_delay": 20}
_ENTROPIES = {"hopper": -1.0, "half_cheetah": -3.0, "walker": -3.0, "ant": -4.0, "humanoid": -2.0}

PRESETS: dict[str, dict[str, _Preset]] = {
    "PPO": {
        "classic_control": {
            "learning_rate": 2e-3,
            "gamma": 0.95,
            "rollout_steps": 256,
            "minibatches": 16,
        },
        "mujoco": {
            "learning_rate": 3e-4,
            "normalize_observations": True,
            "rollout_steps": 2048,
            "minibatches": 32,
        },
        "atari": {
            "hidden": (),
            "learning_rate": 2.5e-4,
            "epochs": 3,
            "clip_epsilon": 0.1,
            "entropy_coeff": 0.01,
        },
    },
    "PQN": {
        "classic_control": {"hidden": (64, 64), "learning_rate": 2e-3, "lmbda": 0.95},
        "minatar": _PIXEL_PQN,
        "atari": _PIXEL_PQN | {"learning_rate": 2.5e-4, "anneal": False, "epsilon": 0.001},
    },
    "DQN": {
        "classic_control": _SMALL_Q | {"gamma": 0.995, "dueling": True, "epsilon": 0.1},
        "atari": _ATARI_Q
        | {
            "learning_rate": 1e-4,
            "n_step": 1,
            "warmup_steps": 50_000,
            "loss_function": "smooth_l1",
            "target_period": 2_500,
            "epsilon": 0.01,
            "exploration_fraction": 0.1,
        },
    },
    "Rainbow": {
        "classic_control": _SMALL_Q | {"support": (0.0, 100.0, 21)},
        "atari": _ATARI_Q
        | {"learning_rate": 6.25e-5, "warmup_steps": 20_000, "target_period": 2_000},
    },
    "SAC": {
        "classic_control": _SMALL,
        "mujoco": _MUJOCO | {"warmup_steps": 10_000},
        "rlpd": _MUJOCO
        | {
            "num_critics": 10,
            "sub_sample_len": 2,
            "critic_layer_norm": True,
            "updates_per_step": 20.0,
            "policy_delay": 20,
            "target_entropy": PerDimension(-0.5),
        },
    },
    "REDQ": {"mujoco": _REDQ}
    | {task: _REDQ | {"target_entropy": entropy} for task, entropy in _ENTROPIES.items()},
    "DroQ": {
        "classic_control": _SMALL | {"updates_per_step": 5.0, "policy_delay": 5},
        "mujoco": _MUJOCO,
    },
    "CrossQ": {
        "classic_control": _SMALL,
        "mujoco": {"critic_hidden": (2048, 2048), "warmup_steps": 5_000},
    },
    "TQC": {
        "classic_control": _SMALL
        | {"num_critics": 2, "learning_rate": 2e-3, "anneal": True, "n_step": 3},
        "mujoco": {"learning_rate": 3e-4, "critic_hidden": (512, 512, 512)},
    },
    "TD3": {"mujoco": {"learning_rate": 3e-4, "warmup_steps": 25_000}},
    "TD3BC": {"d4rl": {"normalize_observations": True, "scale_cloning": True}},
    "IQL": {"d4rl": {"expectile": 0.7, "temperature": 3.0, "squashed": False}},
    "CQL": {"d4rl": {"hidden": (256, 256, 256), "min_q_weight": 5.0, "bc_warmup_steps": 40_000}},
}
