"""The way in for TorchRL's envs."""

from collections.abc import Sequence

from torchrl.envs import EnvBase

from bridge.envs._host import TorchRLEnv
from bridge.envs._team import TorchRLTeam
from jrl.envs import Env
from jrl.envs.adapters import Key, check_info_keys


def from_torchrl(
    env: EnvBase,
    *,
    observation_keys: Sequence[Key] | None = None,
    check: bool = False,
    info_keys: Sequence[str] = (),
    masks: bool = True,
    team: bool = False,
) -> Env:
    """Make a jrl host env from any `EnvBase`: batched, transformed or parallel.

    The batch axes become one, of `num_envs` (1 if there are none). One-hot values become integers,
    and a lazy stack of heterogeneous agents a tuple of dicts. An observation or action with a
    single entry is that entry itself; with more it is a dict. `next["reward"]` sums all the
    rewards. Everything else that the env returns is in `next`, under its own keys. Where a
    transform scales or clips rewards, the env's own are in `next["raw_reward"]`, which episode
    returns sum. jrl takes over the work of `VecNorm` and `ObservationNorm`, so that their
    statistics end up in the policy.

    Args:
        env: The env. Closing the result closes it.
        observation_keys: The entries that the policy sees; a nested key is a tuple. By default,
            all but `step_count`, `episode_reward`, `is_init` and `traj_count`.
        check: Compare what the env returns with its specs on every step, before any cast.
        info_keys: Entries of one number each, to record in `next` as floats. The policy does not
            see them, unless `observation_keys` says so.
        masks: Whether the env's masks say which actions are legal: an `action_mask` entry, the one
            that an `ActionMask` transform names, or the masks of the action specs.
        team: Whether to lay groups of agents, such as VMAS's, out as `jrl.envs.from_pettingzoo`
            does, which IPPO, MAPPO and QMIX need. Observed entries outside the groups are the
            global state. A group's `info` and `mask` are not observed by default.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> env = from_torchrl(GymEnv("CartPole-v1"))
        >>> env.num_envs, env.action_spec
        (1, Discrete(2, (), int32))
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"expected a TorchRL EnvBase; got {env!r}")
    kind = TorchRLTeam if team else TorchRLEnv
    return kind(env, observation_keys, check, check_info_keys(info_keys), masks).with_normalizer()
