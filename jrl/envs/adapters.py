"""Parts for writing an adapter of a simulator, or a loop over an env."""

# The names outside `__all__` are for jrl's other packages and the bridge.
# ruff: noqa: F401

from jrl._common.masks import as_mask, mask_in, mask_spec
from jrl.envs._built import settings_in, settings_later, settings_of_vector
from jrl.envs._code import within
from jrl.envs._describe import checksum_of, checksum_of_code, hides_score, origin_of, without_times
from jrl.envs._env import (
    admit_actions,
    agents_spec,
    as_frame,
    check_info_keys,
    check_signals,
    reward_spec,
    successor,
)
from jrl.envs._gymnasium.wrappers import (
    RawRewards,
    action_space_of,
    bypass_normalizer,
    reward_scaler,
    wrappers_of,
)
from jrl.envs._host import HostEnv, cast, replace_rows
from jrl.envs._legal import check_masks_declared
from jrl.envs._returns import RunningReturn
from jrl.envs._step_mdp import Key
from jrl.envs._transforms.base import (
    Transform,
    has_layer,
    layers,
    probe_wrappers,
    raw_reward,
    restart,
    retake,
)
from jrl.envs._transforms.inside import NormalizedInside, normalized_inside
from jrl.envs._transforms.map import count_maps
from jrl.envs._transforms.normalize import (
    AdoptedNormalizer,
    check_normalizers,
    check_policy,
    fitted_to,
    normalizes,
)

__all__ = [
    "HostEnv",
    "RunningReturn",
    "admit_actions",
    "agents_spec",
    "as_frame",
    "as_mask",
    "mask_in",
    "mask_spec",
    "replace_rows",
    "reward_spec",
    "successor",
]
