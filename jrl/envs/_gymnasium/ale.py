"""ALE's own vector env, which by default clips rewards where nothing can read the game's."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import ClipReward

from jrl.envs._gymnasium.wrappers import built_by, wrappers_of


def is_ale(env: VectorEnv) -> bool:
    return built_by(env, "ale_py")


def with_own_rewards(env: VectorEnv) -> VectorEnv:
    """Move the clipping of rewards out of the emulator, into a wrapper that jrl listens beneath."""
    core: Any = env.unwrapped
    if core.batch_size != core.num_envs:
        raise ValueError(
            f"{env} steps only {core.batch_size} of its envs at a time. Leave out batch_size."
        )
    if core.spec is None:
        return env
    if core.spec.kwargs.get("life_loss_info"):
        raise ValueError(
            f"with life_loss_info=True, {env} reports endings after which the game goes on. "
            "Leave it out, and pass info_keys=('lives',) to record the lives."
        )
    if not core.spec.kwargs.get("reward_clipping", True):
        return env
    twin = gymnasium.make_vec(core.spec, reward_clipping=False)
    twin.spec = core.spec  # So that `describe` gives the user's options.
    core.close()
    if env is core:
        return ClipReward(twin, -1, 1)
    *_, innermost = wrappers_of(env)
    innermost.env = ClipReward(twin, -1, 1)
    return env


def hides_score(env: VectorEnv) -> bool:
    """Whether this is ALE's env without a spec. Nothing then shows whether it clips rewards."""
    return is_ale(env) and env.unwrapped.spec is None
