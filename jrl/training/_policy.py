"""The policy that a run gives: it takes raw observations, and gives actions that the env takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jrl import envs
from jrl._common.acting import Wrapper, call, has_extras, is_nested_as
from jrl._common.flat import Flat
from jrl.batch import CRITIC_ONLY
from jrl.collectors import Policy
from jrl.envs.adapters import as_mask, mask_in
from jrl.networks import TeamActor, TeamQ
from jrl.specs import Box, Discrete, Spec, entries
from jrl.training._plan import Plan
from jrl.training._state import RunState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CompletePolicy(Wrapper):
    """Finds the action mask in an observation that holds one, and clips the action to its bounds.

    The observation's `critic_only` may be left out.

    Attributes:
        specs: The observation's and the action's.
    """

    policy: Policy
    specs: Flat
    reads_mask: bool = dataclasses.field(metadata={"static": True})

    def __call__(self, observation: Any, *args: Any, action_mask: Any = None, **kwargs: Any) -> Any:
        observation_spec, action_spec = self.specs.tree
        are_dicts = isinstance(observation_spec, Mapping) and isinstance(observation, Mapping)
        if are_dicts and observation_spec.keys() - observation.keys() == {CRITIC_ONLY}:
            observation = _filled(observation, observation_spec)
        if action_mask is None and self.reads_mask:
            action_mask = mask_in(observation, action_spec, observation_spec)
        output = call(self.policy, observation, *args, action_mask=action_mask, **kwargs)
        action = output["action"] if has_extras(output) else output
        if is_nested_as(action_spec, action):
            action = jax.tree.map(_within, action_spec, action)
        return {**output, "action": action} if has_extras(output) else action


def agent_policy(policy: Policy, name: str) -> Policy:
    """One agent's part of a team's policy: from its own observation to its own action.

    It takes that agent's `action_mask` too. With memory it takes and returns a `carry` of its own.

    Args:
        policy: A run's policy, or one from `load_policy`.
        name: The agent's.

    Examples:
        >>> import jrl
        >>> from mpe2 import simple_speaker_listener_v4
        >>> env = jrl.envs.from_pettingzoo(simple_speaker_listener_v4.parallel_env)
        >>> agent = jrl.agents.IPPO(hidden=(), rollout_steps=4)
        >>> run = jrl.train(agent, env, steps=4, progress=False)
        >>> agent_policy(run.policy, "speaker_0")(jnp.ones((5, 3))).shape
        (5,)
    """
    if not isinstance(policy, CompletePolicy):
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _AgentPolicy(Wrapper):
    policy: CompletePolicy
    name: str = dataclasses.field(metadata={"static": True})

    def __call__(self, observation: Any, *args: Any, action_mask: Any = None, **kwargs: Any) -> Any:
        observation_spec, action_spec = self.policy.specs.tree
        given = {self.name: observation}
        if action_mask is not None:
            shape = _batch_shape(given, observation_spec)
            action_mask = as_mask({self.name: action_mask}, action_spec, shape)
        everyone = _filled(given, observation_spec)
        output = self.policy(everyone, *args, action_mask=action_mask, **kwargs)
        if has_extras(output):
            return {**output, "action": output["action"][self.name]}
        return output[self.name]


def _filled(observation: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Add the entries that are missing. Floats are NaN, so a network that reads one shows it."""
    shape = _batch_shape(observation, spec)

    def blank(leaf: Box | Discrete) -> jax.Array:
        return jnp.full(shape + leaf.shape, jnp.nan if leaf.dtype.kind == "f" else 0, leaf.dtype)

    return {k: observation[k] if k in observation else jax.tree.map(blank, spec[k]) for k in spec}


def _batch_shape(observation: Mapping[str, Any], spec: Spec) -> tuple[int, ...]:
    known = {key: spec[key] for key in observation if key in spec}
    (name, leaf, value), *_ = entries(known, observation, "observation")
    shape = jnp.shape(value)
    if shape[max(len(shape) - len(leaf.shape), 0) :] != leaf.shape:
        raise ValueError(f"'{name}' has shape {shape}; expected [..., *{leaf.shape}]")
    return shape[: len(shape) - len(leaf.shape)]


def _within(spec: Box | Discrete, action: Any) -> Any:
    shape = jnp.shape(action)
    fits = isinstance(spec, Box) and shape[max(len(shape) - len(spec.shape), 0) :] == spec.shape
    return jnp.clip(action, spec.low, spec.high).astype(jnp.result_type(action)) if fits else action


def final_policy(plan: Plan, state: RunState) -> Policy:
    policy = plan.agent.policy(state.agent)
    if plan.source.env is not None:
        policy = envs.freeze(plan.source.env, state.collector, policy)
    return CompletePolicy(policy, plan.loop.specs, plan.loop.reads_mask)
