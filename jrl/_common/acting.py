"""The complete policy, how any policy is called, and the checks on what it meets and returns."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.flat import Flat
from jrl._common.masks import MASK, mask_in
from jrl._common.moments import Normalizer, standardize
from jrl._common.pytrees import pytree
from jrl.batch import CRITIC_ONLY, key_name
from jrl.specs import Box, Discrete, Spec, entries

# Some libraries write a huge number, such as float32's greatest, for a missing bound.
_UNBOUNDED = 1e30


def call(policy: Any, observation: Any, *args: Any, action_mask: Any = None, **kwargs: Any) -> Any:
    """Call a policy, and hand it the mask of legal actions if there is one."""
    policy = policy.tree if isinstance(policy, Flat) else policy
    if action_mask is not None and MASK in inspect.signature(policy).parameters:
        kwargs[MASK] = action_mask
    elif action_mask is not None and not any(MASK in name for name in _by_name(observation)):
        raise TypeError(
            "the env has action masks, which this policy cannot see. Give it the keyword "
            "'action_mask', or pass masks=False to the env's adapter if any action is allowed."
        )
    return policy(observation, *args, **kwargs)


class Wrapper:
    """A policy that hands its keywords on to the `policy` that it holds."""

    policy: Callable[..., Any]


def takes_carry(policy: Any) -> bool:
    """Whether a policy has the keyword `carry`, as one with memory does."""
    while isinstance(policy, Flat | Wrapper):
        policy = policy.tree if isinstance(policy, Flat) else policy.policy
    try:
        return "carry" in inspect.signature(policy).parameters
    except ValueError:  # A built-in function may have no signature.
        return False


def has_extras(output: Any) -> bool:
    """Whether a policy's output is a dict with `action`, and not the action alone."""
    return isinstance(output, Mapping) and "action" in output


def is_nested_as(spec: Spec, action: Any) -> bool:
    structure: Any = jax.tree.structure(spec)
    return bool(structure == jax.tree.structure(action))


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@pytree
@dataclasses.dataclass(frozen=True)
class CompletePolicy(Wrapper):
    """A policy with all that stands between it and an env: normalisers, masks and bounds.

    The agent adds its normaliser, `jrl.envs.freeze` adds the env's, and `train` adds the specs.

    Attributes:
        policy: It acts on normalised observations.
        normalizers: In the order in which they are applied.
        specs: The observation's and the action's. With them the action is clipped to its bounds,
            and the observation's `critic_only` may be left out.
        masked: Whether it was trained with action masks. It then never acts without one, which it
            finds in the observation or is given as `action_mask`.
        trained_on: Where the specs come from.
        takes_raw: Whether it is known to need no normaliser of an env's.
        maps: How many of `jrl.envs.MapObservation` its env had. It does not hold their functions.
    """

    policy: Callable[..., Any]
    normalizers: tuple[Normalizer, ...] = ()
    specs: Flat | None = None
    masked: bool = _static(False)
    trained_on: Literal["env", "data"] = _static("env")
    takes_raw: bool = _static(False)
    maps: int = _static(0)

    @classmethod
    def of(cls, policy: Any, *normalizers: Normalizer, **fields: Any) -> Self:
        """Put normalisers in front of those that a policy has, and set other fields."""
        if not isinstance(policy, cls):
            is_pytree = not jax.tree_util.all_leaves([policy])
            policy = cls(policy if is_pytree else jax.tree_util.Partial(policy))
        return dataclasses.replace(policy, normalizers=normalizers + policy.normalizers, **fields)

    def __call__(self, observation: Any, *args: Any, action_mask: Any = None, **kwargs: Any) -> Any:
        observation_spec, action_spec = (None, None) if self.specs is None else self.specs.tree
        if _lacks_critic_only(observation_spec, observation):
            observation = with_blanks(observation, observation_spec)
        if self.masked and action_mask is None:
            action_mask = mask_in(observation, action_spec, observation_spec)
            if action_mask is None:
                raise ValueError(
                    "the policy was trained with action masks, and was given none. Run it on an "
                    "env that has them, or call policy(observation, key, action_mask=mask)."
                )
        for normalizer in self.normalizers:
            observation = standardize(observation, normalizer.moments, normalizer.clip, jnp)
        output = call(self.policy, observation, *args, action_mask=action_mask, **kwargs)
        action = output["action"] if has_extras(output) else output
        if is_nested_as(action_spec, action):
            action = jax.tree.map(_clip, action_spec, action)
        return {**output, "action": action} if has_extras(output) else action

    def check_env(self, observation_spec: Spec, action_spec: Spec, maps: int) -> None:
        """Raise if an env with these specs and maps is not of the kind that it was trained on."""
        check_maps(self.maps, maps)
        if self.specs is not None:
            given, on_env = (observation_spec, action_spec), self.trained_on == "env"
            check_specs(self.specs.tree, given, on_env, observation_bounds=not self.normalizers)


def check_maps(trained: int, given: int) -> None:
    if given < trained:
        raise ValueError(
            f"the policy was trained with {trained} MapObservation, and the env has {given}. "
            "A policy does not hold the function: wrap the env in jrl.envs.MapObservation too."
        )


def check_specs(trained: Spec, given: Spec, on_env: bool, observation_bounds: bool) -> None:
    """Raise unless a policy for one pair `(observation_spec, action_spec)` can act under another.

    Args:
        on_env: Whether `trained` is an env's. A dataset's bounds are only those of its samples.
        observation_bounds: Whether these count. An env that normalises has the scaled ones.
    """
    if trained == given:
        return
    seen = trained[0]
    if _lacks_critic_only(seen, given[0]):
        seen = {key: part for key, part in seen.items() if key != CRITIC_ONLY}
    _compare("observation", seen, given[0], on_env, on_env and observation_bounds)
    _compare("action", trained[1], given[1], on_env, on_env)


def _compare(name: str, trained: Spec, given: Spec, counts: bool, bounds: bool) -> None:
    """Compare keys and shapes, and on request the numbers of choices and the bounds of floats."""

    def fits(ours: Box | Discrete, theirs: Box | Discrete) -> bool:
        if ours.shape != theirs.shape:
            return False
        if not counts:  # A dataset need not hold every choice.
            return name != "action" or not (
                isinstance(ours, Discrete) and (ours.high > theirs.high).any()
            )
        if (ours.dtype.kind == "f") != (theirs.dtype.kind == "f"):
            return False
        if isinstance(ours, Discrete):
            return np.array_equal(ours.high, theirs.high)
        a, b = (np.array([leaf.low, leaf.high], float) for leaf in (ours, theirs))
        both = (np.abs(a) < _UNBOUNDED) & (np.abs(b) < _UNBOUNDED)
        return not bounds or np.allclose(a[both], b[both], rtol=1e-3, atol=0)

    ours, theirs = _by_name(trained), _by_name(given)
    if list(ours) != list(theirs) or not all(map(fits, ours.values(), theirs.values())):
        raise ValueError(
            f"the env's '{name}_spec' is {given}, but the policy was trained with {trained}. "
            "Give the env the wrappers and transforms that it had in training."
        )


def _by_name(tree: Any) -> dict[str, Any]:
    return {key_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _lacks_critic_only(spec: Spec, given: Any) -> bool:
    are_dicts = isinstance(spec, Mapping) and isinstance(given, Mapping)
    return are_dicts and spec.keys() - given.keys() == {CRITIC_ONLY}


def with_blanks(observation: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Add the entries that are missing. Floats are NaN, so a network that reads one shows it."""
    shape = batch_shape(observation, spec)

    def blank(leaf: Box | Discrete) -> jax.Array:
        return jnp.full(shape + leaf.shape, jnp.nan if leaf.dtype.kind == "f" else 0, leaf.dtype)

    return {k: observation[k] if k in observation else jax.tree.map(blank, spec[k]) for k in spec}


def batch_shape(observation: Mapping[str, Any], spec: Spec) -> tuple[int, ...]:
    """The leading axes of an observation that has some of the spec's entries."""
    known = {key: spec[key] for key in observation if key in spec}
    (name, leaf, value), *_ = entries(known, observation, "observation")
    shape = jnp.shape(value)
    if shape[max(len(shape) - len(leaf.shape), 0) :] != leaf.shape:
        raise ValueError(f"'{name}' has shape {shape}; expected [..., *{leaf.shape}]")
    return shape[: len(shape) - len(leaf.shape)]


def _clip(spec: Box | Discrete, action: Any) -> Any:
    shape = jnp.shape(action)
    fits = isinstance(spec, Box) and shape[max(len(shape) - len(spec.shape), 0) :] == spec.shape
    return jnp.clip(action, spec.low, spec.high).astype(jnp.result_type(action)) if fits else action


def complete_part(policy: Any) -> CompletePolicy | None:
    """The `CompletePolicy` that a policy is or holds."""
    nodes = jax.tree.leaves(policy, lambda node: isinstance(node, CompletePolicy))
    return next((node for node in nodes if isinstance(node, CompletePolicy)), None)


def check_actions(spec: Spec, action: Any, observation: Any, first_step: int) -> None:
    """Raise at the first invalid action in `[T, N]`: NaN, or the -1 that NaN logits give."""
    for name, leaf, value in entries(spec, action, "action"):
        value = np.asarray(value)
        void = value == -1 if isinstance(leaf, Discrete) else value != value
        if not void.any():
            continue
        t, env = np.argwhere(void)[0][:2]
        causes = [
            f" '{key_name(path)}' is not finite there."
            for path, x in jax.tree.leaves_with_path({"observation": observation})
            if not np.isfinite(np.asarray(x)[t, env]).all()
        ]
        raise FloatingPointError(
            f"the policy gave no valid '{name}' at step {first_step + t + 1:,} of env {env}, "
            f"but {value[void][0]}.{''.join(causes)}"
        )
