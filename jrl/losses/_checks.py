"""The checks that need values, which a compiled loss cannot see. They run around it, in Python.

They add nothing to a compiled program, and never wait for an accelerator.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jrl._common.function_leaves import functions_as_structure
from jrl._common.pytrees import jitted_in
from jrl._common.ranges import FINITE, FRACTION, LIMIT, NON_NEGATIVE, Range, check_range
from jrl.batch import Batch, get
from jrl.distributions import Categorical, Joint
from jrl.losses._pieces import Info, Nets, clear_padding, on_valid
from jrl.losses._roles import frozen, legal_choice, policy_at, stored_log_prob

_Jitted = TypeVar("_Jitted", bound=Callable[..., Any])

_RANGES: dict[str, Range] = {
    "alpha": NON_NEGATIVE,
    "beta": NON_NEGATIVE,
    "clip_epsilon": LIMIT,
    "clip_value": LIMIT,
    "critic_coeff": NON_NEGATIVE,
    "decrement": FRACTION,
    "dtarg": NON_NEGATIVE,
    "entropy_coeff": FINITE,
    "expectile": FRACTION,
    "gamma": FRACTION,
    "high": (-math.inf, math.inf, "(]"),
    "increment": (1, math.inf, "[)"),
    "kl_to_inference_coeff": NON_NEGATIVE,
    "kl_to_ref_coeff": NON_NEGATIVE,
    "lagrange_thresh": FINITE,
    "low": (-math.inf, math.inf, "[)"),
    "max_alpha": (0, math.inf, "(]"),
    "min_alpha": NON_NEGATIVE,
    "min_q_weight": NON_NEGATIVE,
    "noise_clip": LIMIT,
    "period": (1, math.inf, "[)"),
    "policy_noise": NON_NEGATIVE,
    "support": FINITE,
    "target_entropy": FINITE,
    "target_entropy_weight": FRACTION,
    "tau": FRACTION,
    "temperature": NON_NEGATIVE,
}
_ORDERED = (("low", "high"), ("min_alpha", "max_alpha"))


def checked(scorer: str | None = None, **ranges: Range) -> Callable[[_Jitted], _Jitted]:
    """Decorate a jitted function, so that an option outside its range raises.

    Args:
        scorer: The role that scores discrete actions. An action that it does not have makes the
            total NaN, and a direct call then names that action.
        **ranges: Those that differ from `_RANGES`.
    """

    def decorate(jitted: Any) -> Any:
        signature = inspect.signature(jitted)
        defaults = {name: option.default for name, option in signature.parameters.items()}
        limits = {name: limit for name, limit in (_RANGES | ranges).items() if name in defaults}

        @functools.wraps(jitted, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if "low" in limits and not kwargs.keys() >= {"low", "high"}:
                kwargs = _bounds_of_actor(args[0] if args else kwargs.get("nets")) | kwargs
            for name in kwargs.keys() & limits.keys():
                _check_option(kwargs[name], name, limits[name])
            for pair in _ORDERED:
                if kwargs.keys() & pair & limits.keys():
                    _check_order({name: kwargs.get(name, defaults[name]) for name in pair})
            try:
                result = jitted(*args, **kwargs)
            except TypeError:  # Looking for functions beforehand would flatten the networks twice.
                if not any(map(callable, jax.tree.leaves((args, kwargs)))):
                    raise
                args, kwargs = functions_as_structure((args, kwargs))
                result = jitted(*args, **kwargs)
            if scorer and (total := _on_host(result[0])) is not None and not _finite(total):
                given = signature.bind(*args, **kwargs).arguments
                _check_actions(given["nets"], clear_padding(given["batch"]), result[1], scorer)
            return result

        # `jax.export` knows a jitted function by the first two.
        for method in ("lower", "trace", "eval_shape", "clear_cache"):
            setattr(call, method, getattr(jitted_in(jitted), method))
        return call

    return cast(Callable[[_Jitted], _Jitted], decorate)


def _bounds_of_actor(nets: Nets) -> dict[str, np.ndarray]:
    """Those that an actor of `jrl.networks` holds, where they are not the defaults."""
    actor, found = getattr(nets, "actor", None), {}
    for name, default in (("low", -1.0), ("high", 1.0)):
        if isinstance(bound := getattr(actor, name, None), tuple) and set(bound) != {default}:
            found[name] = np.array(bound)
    return found


def _finite(total: Any) -> bool:
    return math.isfinite(total.sum() if total.ndim else total)


def _check_option(value: Any, name: str, limits: Range) -> None:
    if name == "clip_value" and np.asarray(_on_host(value)).dtype == bool:  # It may be a flag.
        return
    for number in jax.tree.leaves(value):
        check_range(_on_host(number), name, *limits)
    atoms = np.asarray(_on_host(value)) if name == "support" else None
    if atoms is not None and atoms.ndim == 1 and (np.diff(atoms) <= 0).any():
        raise ValueError(f"'support' is {atoms}; expected increasing returns")


def _check_order(pair: Mapping[str, Any]) -> None:
    (first, low), (second, high) = ((name, _on_host(value)) for name, value in pair.items())
    if low is None or high is None or (np.ndim(low) and np.shape(high) not in ((), np.shape(low))):
        return
    if np.greater(low, high).any():
        raise ValueError(f"'{first}' is {low}, which is above '{second}', {high}")


def _check_actions(nets: Nets, batch: Batch, info: Info, scorer: str) -> None:
    """Raise if a stored action is why the loss is not finite."""
    if scorer == "q":
        q = frozen(nets, "q")(get(batch, "observation"))
        if "td_error" in info:  # The first atom or quantile stands for a distribution.
            q = q.reshape(*info["td_error"].shape, -1, q.shape[-1])[..., 0, :]
        policy = legal_choice(q, batch)
    else:
        policy = policy_at(frozen(nets, "actor"), batch)
    if not isinstance(policy, Categorical | Joint):
        return
    log_prob = _on_host(on_valid(stored_log_prob(policy, batch), batch))
    # A network that returns NaN gives no action a score, not even its own favourite.
    bad = ~np.isfinite(log_prob) & np.isfinite(_on_host(policy.log_prob(policy.mode())))
    if not bad.any():
        return
    sample = tuple(np.argwhere(bad)[0])
    action = jax.tree.map(lambda x: str(np.squeeze(_on_host(x)[sample])), batch["action"])
    if log_prob[sample] == -np.inf:
        cause = f"'action_mask' or '{scorer}' rules out"
    elif isinstance(policy, Joint):
        cause = f"is outside the spec of '{scorer}'"
    else:
        count = policy.logits.shape[-1]
        cause = f"is none of the {count} actions of '{scorer}' (0 to {count - 1}, or one-hot)"
    raise ValueError(f"'action' holds {action}, which {cause}")


def _on_host(x: Any) -> Any:
    """The value, or None if it is on an accelerator or abstract. An eager `grad` has values."""
    if isinstance(x, float | int | None):
        return x
    if isinstance(x, tuple | list):
        return None if any(_on_host(part) is None for part in x) else x
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
    if not isinstance(x, jax.Array):
        return x
    here = x.is_fully_addressable and all(device.platform == "cpu" for device in x.devices())
    return np.asarray(x) if here else None
