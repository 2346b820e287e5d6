"""What equal weights leave open: the activations, and the distribution that an actor returns.

TorchRL's classes are known by their names, since the weights also cross without TorchRL.
"""

import math
import warnings
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from jrl.networks import (
    MLP,
    BoundedGaussianActor,
    CategoricalActor,
    DeterministicActor,
    GaussianActor,
    NatureCNN,
    TanhGaussianActor,
)

_ACTIVATIONS = {
    "relu": nn.ReLU(),
    "tanh": nn.Tanh(),
    "elu": nn.ELU(),
    "gelu": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "leaky_relu": nn.LeakyReLU(),
    "mish": nn.Mish(),
}
_CATEGORICALS = {"Categorical", "OneHotCategorical", "MaskedCategorical", "MaskedOneHotCategorical"}
_DISTRIBUTIONS: dict[Any, set[str]] = {
    CategoricalActor: _CATEGORICALS,
    GaussianActor: {"Normal", "IndependentNormal"},
    BoundedGaussianActor: set(),  # No distribution of TorchRL's has its mean and its scale.
    TanhGaussianActor: {"TanhNormal"},
    DeterministicActor: {"TanhDelta", "TanhModule", "Delta"},
}


def compare_distributions(module: nn.Module, net: Any) -> None:
    """Raise if a torch actor would act otherwise than one of jrl's with the same weights."""
    kinds = tuple(_DISTRIBUTIONS)
    nodes = jax.tree.leaves(net, is_leaf=lambda node: isinstance(node, kinds))
    actors = [node for node in nodes if isinstance(node, kinds)]
    for part in module.modules() if actors else ():
        differences = [_difference(part, actor, module) for actor in actors]
        if all(differences):
            raise ValueError(
                f"the torch actor has {differences[0]}, unlike {type(actors[0]).__name__}, so the "
                "same weights would act differently. Make the two agree, or use an NNX module of "
                "your own that returns the same distribution as the torch actor."
            )


def _difference(part: Any, actor: Any, module: nn.Module) -> str | None:
    """What one torch module does that `actor` does not."""
    name, options = type(part).__name__, {}
    if name == "NormalParamExtractor":
        x = torch.linspace(-20, 5, 26)
        ours = nn.functional.softplus(x + math.log(math.expm1(0.99))) + 0.01
        same = torch.allclose(part(torch.cat([x, x]))[1], ours, atol=1e-5)
        fits = same and isinstance(actor, TanhGaussianActor)
        return None if fits else "a NormalParamExtractor with another scale"
    if name == "AddStateIndependentNormalScale":
        same = part.scale_mapping == "exp" and part.scale_lb <= 0.01
        fits = same and isinstance(actor, GaussianActor)
        return None if fits else f"a free scale, max({part.scale_mapping}(x), {part.scale_lb})"
    if name == "TanhModule":
        options = {key.rpartition("_")[2]: bound for key, bound in part.named_buffers()}
    elif "distribution_class" in vars(part):
        name = getattr(part.distribution_class, "__name__", repr(part.distribution_class))
        options = part.distribution_kwargs or {}
        softmax = any(isinstance(other, nn.Softmax) for other in module.modules())
        if "probs" in part.dist_keys and not softmax:
            return "probabilities for outputs"
    else:
        return None
    if not any(isinstance(actor, kind) and name in _DISTRIBUTIONS[kind] for kind in _DISTRIBUTIONS):
        return f"a {name}"
    if options.get("tanh_loc"):
        return "tanh_loc=True"
    if name.startswith("Tanh"):
        low, high = (
            torch.as_tensor(options.get(key, default)).tolist()
            for key, default in (("low", -1.0), ("high", 1.0))
        )
        if not (np.allclose(low, actor.low) and np.allclose(high, actor.high)):
            return f"the bounds {low} and {high}"
    return None


def compare_activations(module: nn.Module, net: Any) -> None:
    """Only warn: an activation that the module calls as a function cannot be seen."""
    known = tuple(map(type, _ACTIVATIONS.values()))
    theirs = {repr(m).replace("inplace=True", "") for m in module.modules() if isinstance(m, known)}
    theirs = {text.replace(", )", ")") for text in theirs}
    for block in jax.tree.leaves(net, is_leaf=lambda node: isinstance(node, MLP | NatureCNN)):
        if isinstance(block, NatureCNN):
            name = "relu"
        elif isinstance(block, MLP) and (len(block.layers) > 1 or block.activate_final):
            name = block.activation
        else:
            continue
        if theirs and repr(_ACTIVATIONS[name]) not in theirs:
            warnings.warn(
                f"outputs will differ: the JAX network uses {name}, which is torch's "
                f"{_ACTIVATIONS[name]}, but the torch module has {', '.join(sorted(theirs))}",
                stacklevel=4,
            )
