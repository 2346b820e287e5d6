"""Why a converted loss may differ from its module: on purpose, or for what jrl lacks."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from flax import nnx
from torch import Tensor, nn
from torchrl.objectives.value import GAE, TD0Estimator

from bridge.losses._loss import MASKS, ConvertedLoss, Key
from bridge.losses._options import counterpart
from bridge.modules._buffers import all_modules
from bridge.modules._distributions import library_name
from jrl import losses
from jrl._aten.networks import member

ACCEPT = "Pass accept_differences=True to from_loss for jrl's form."
_READ_OF_ESTIMATORS = (
    *("advantage_key", "value_key", "value_target_key"),
    *("average_gae", "device", "differentiable", "time_dim", "value_network"),
)


class Difference(NamedTuple):
    """One that jrl makes on purpose, and how the check keeps clear of it to see all the rest.

    Attributes:
        entries: It shows only in a batch that has one of these.
        term: It shows only in this term.
        level: It shows only while the targets of this role lag.
        options: It does not show with these options.
    """

    what: str
    entries: tuple[Key, ...] = ()
    term: str | None = None
    level: str | None = None
    options: tuple[tuple[str, float], ...] = ()


def deliberate_differences(loss: ConvertedLoss, nets: Any) -> Iterator[Difference]:
    """Those of docs/parity.md that change a term, a gradient or a target of this loss."""
    function, options = loss.function, loss.options
    if function is losses.discrete_cql and loss.delayed:
        what = "'loss_qvalue' bootstraps from the target network, which TorchRL never reads"
        yield Difference(what, level="q")
    if function is losses.redq:
        what = "'loss_alpha' averages over s, and TorchRL's over s and s'"
        yield Difference(what, term="loss_alpha")
    if function is losses.ppo_kl and (options["increment"], options["decrement"]) != (1, 1):
        what = (
            "'loss_objective' has one beta and returns the next as info['beta'], where TorchRL "
            "changes its own between the value and the gradient"
        )
        yield Difference(what, options=(("increment", 1.0), ("decrement", 1.0)))
    if function in (losses.iql, losses.discrete_iql, losses.redq):
        what = "'loss_qvalue' discounts n steps by gamma**n, and TorchRL's by gamma"
        yield Difference(what, entries=(("steps_to_next_obs",),))
    if function is losses.td3_bc or options.get("normalize_advantage"):
        term = "loss_actor" if function is losses.td3_bc else "loss_objective"
        yield Difference(f"the batch's statistics in '{term}' leave padding out", entries=MASKS)
    for tie in getattr(nets, "ties", ()):
        weight = member(getattr(nets, tie.owner)).weights[tie.owners_name]
        if tie.role not in loss.delayed or not isinstance(weight, nnx.Param):
            continue
        if function is losses.ddpg and tie.owner not in loss.delayed:
            what = "in 'loss_value' the actor reads the shared trunk, and TorchRL's its target"
            yield Difference(what, level=tie.owner)
        if not tie.trains:
            yield Difference("the target of the shared trunk moves, and TorchRL's never does")


def likely_causes(module: Any, loss: ConvertedLoss, *, estimating: bool = False) -> str:
    """For a refusal, what the module or its estimator has that the conversion does not read."""
    found: list[str] = []
    if not estimating:
        read = {*loss.options, *counterpart(module).networks.values()}
        if getattr(module, "action_space", None) in ("one_hot", "categorical"):
            read.add("action_space")
        found += _unread(module, read if module.reduction == "mean" else read - {"reduction"})
        memories = {type(x).__name__ for x in all_modules(module) if hasattr(x, "recurrent_mode")}
        found += [f"the memory of its {name}" for name in sorted(memories)]
    if (estimating or not loss.estimator) and (estimator := module.value_estimator) is not None:
        if type(estimator) is not (GAE if estimating else TD0Estimator):
            found.append(f"its {type(estimator).__name__}")
        found += _unread(estimator, _READ_OF_ESTIMATORS)
    return f" The cause may be {'; or '.join(found)}." if found else ""


def _unread(module: Any, read: Collection[str]) -> Iterator[str]:
    """The methods of a user's subclass, and the options that are on and are off by default."""
    off = {"valid_key"}  # No constructor takes this one.
    kinds: tuple[Any, ...] = type(module).__mro__[:-1]
    for kind in kinds:
        if library_name(kind):
            options = inspect.signature(kind.__init__).parameters.items()
            off |= {name for name, x in options if x.default in (None, False, ())}
        elif own := [name for name, x in vars(kind).items() if callable(x) and name[:2] != "__"]:
            yield f"{kind.__name__}'s own {', '.join(own)}"
    for name in sorted(off.difference(read)):
        if isinstance(value := getattr(module, name, None), Tensor | nn.Module):
            yield name
        elif value:
            yield f"{name}={value!r}"
