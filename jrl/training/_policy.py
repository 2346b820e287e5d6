"""The policy that a run gives: it takes raw observations, and gives actions that the env takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jrl import envs
from jrl._common.acting import CompletePolicy, Wrapper, batch_shape, has_extras, with_blanks
from jrl._common.masks import as_mask
from jrl._common.pytrees import pytree
from jrl.collectors import Policy
from jrl.envs.adapters import NormalizedInside, count_maps, has_layer
from jrl.networks import TeamActor, TeamQ
from jrl.training._plan import Plan
from jrl.training._state import RunState


def agent_policy(policy: Policy, name: str) -> Policy:
    """One agent's part of a team's policy: from its own observation to its own action.

    It takes that agent's `action_mask` too. With memory it takes and returns a `carry` of its own.

    Args:
        policy: A run's policy, or one from `load_policy`.
        name: The agent's.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jrl
        >>> from mpe2 import simple_speaker_listener_v4
        >>> env = jrl.envs.from_pettingzoo(simple_speaker_listener_v4.parallel_env)
        >>> agent = jrl.agents.IPPO(hidden=(), rollout_steps=4)
        >>> run = jrl.train(agent, env, steps=4, progress=False)
        >>> agent_policy(run.policy, "speaker_0")(jnp.ones((5, 3))).shape
        (5,)
    """
    if not isinstance(policy, CompletePolicy) or policy.specs is None:
        raise TypeError(f"expected a run's policy, or one from load_policy; got {type(policy)}")
    observation_spec, action_spec = policy.specs.tree
    by_name = isinstance(observation_spec, Mapping) and isinstance(action_spec, Mapping)
    agents = sorted(observation_spec.keys() & action_spec.keys()) if by_name else []
    if name not in agents:
        raise ValueError(f"the policy has no agent {name!r}; its agents are {agents}")
    if not any(map(_is_team, jax.tree.leaves(policy, _is_team))):
        raise ValueError(
            "the policy has no TeamActor or TeamQ, so an agent's action may depend on what the "
            "others observe. Train IPPO, MAPPO or QMIX."
        )
    return _AgentPolicy(policy, name)


def _is_team(node: Any) -> bool:
    return isinstance(node, TeamActor | TeamQ)


@pytree
@dataclasses.dataclass(frozen=True)
class _AgentPolicy(Wrapper):
    policy: CompletePolicy
    name: str = dataclasses.field(metadata={"static": True})

    def __call__(self, observation: Any, *args: Any, action_mask: Any = None, **kwargs: Any) -> Any:
        assert self.policy.specs is not None
        observation_spec, action_spec = self.policy.specs.tree
        given = {self.name: observation}
        if action_mask is not None:
            shape = batch_shape(given, observation_spec)
            action_mask = as_mask({self.name: action_mask}, action_spec, shape)
        everyone = with_blanks(given, observation_spec)
        output = self.policy(everyone, *args, action_mask=action_mask, **kwargs)
        if has_extras(output):
            return {**output, "action": output["action"][self.name]}
        return output[self.name]


def final_policy(plan: Plan, state: RunState) -> CompletePolicy:
    policy, env = plan.agent.policy(state.agent), plan.source.env
    return CompletePolicy.of(
        policy if env is None else envs.freeze(env, state.collector, policy),
        specs=plan.loop.specs,
        masked=plan.source.has_masks,
        trained_on="data" if env is None else "env",
        takes_raw=not has_layer(env, NormalizedInside),
        maps=count_maps(env),
    )
