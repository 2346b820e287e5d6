"""Parts for writing an adapter of a simulator, a transform, or a loop over an env."""

from jrl._common.masks import as_mask, mask_in, mask_spec
from jrl.envs._describe import hides_score
from jrl.envs._env import (
    admit_actions,
    agents_spec,
    as_frame,
    check_info_keys,
    check_signals,
    reward_spec,
    successor,
)
from jrl.envs._host import HostEnv, cast, replace_rows
from jrl.envs._legal import check_masks_declared
from jrl.envs._returns import RunningReturn
from jrl.envs._step_mdp import Key
from jrl.envs._transforms.base import layers, raw_reward, restart, retake
from jrl.envs._transforms.inside import NormalizedInside
from jrl.envs._transforms.normalize import AdoptedNormalizer, check_policy, fitted_to, normalizes

__all__ = [
    "AdoptedNormalizer",
    "HostEnv",
    "Key",
    "NormalizedInside",
    "RunningReturn",
    "admit_actions",
    "agents_spec",
    "as_frame",
    "as_mask",
    "cast",
    "check_info_keys",
    "check_masks_declared",
    "check_policy",
    "check_signals",
    "fitted_to",
    "hides_score",
    "layers",
    "mask_in",
    "mask_spec",
    "normalizes",
    "raw_reward",
    "replace_rows",
    "restart",
    "retake",
    "reward_spec",
    "successor",
]
