"""The partner of each torch layer in a JAX network: the one with which both compute the same."""

import collections
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bridge.data._conversion import to_jax, to_torch
from bridge.weights._comparison import ADVICE, Comparison, trial_inputs
from bridge.weights._layers import Layer, jax_layers, torch_layers, views
from jrl.networks import with_compute_dtype

_MOST_TRIES = 200
# Trained weights and extreme inputs lose more to rounding than random weights do.
_TOLERANCE, _TRAINED_TOLERANCE = 1e-4, 1e-3


def checked_pairs(
    module: Any, net: Any, example: Any, names: Mapping[str, str], *, from_torch: bool
) -> list[tuple[Tensor, Any]]:
    """Each of the module's weights, as a view in JAX's order, with the network's variable."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module; got a {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError("the torch module has lazy layers without weights yet: call it once first")
    candidates = _candidates([*torch_layers(module)], [*jax_layers(net)], names)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):  # Their shapes say all about them.
        return _pairs(module, net, next(candidates))

    # Trained weights may be 0, or alike, and so hide a difference.
    probe, twin = _with_random_weights(module), with_compute_dtype(net, "float32")
    examples = trial_inputs(probe, twin, example)
    comparison, gaps = Comparison(probe, twin, examples[0]), []
    for partners in itertools.islice(candidates, _MOST_TRIES):
        assign(_pairs(probe, twin, partners))
        if gap := comparison.gap(twin, _TOLERANCE):
            gaps.append(gap)
            continue
        # Only the real weights may reach a clip on the results.
        if from_torch:
            for copied, weight in zip(probe.parameters(), module.parameters(), strict=True):
                copied.data.copy_(weight)
        else:
            write(_pairs(probe, net, partners))
        assign(_pairs(probe, twin, partners))
        found = (Comparison(probe, twin, x).gap(twin, _TRAINED_TOLERANCE) for x in examples)
        if not (gaps := [*filter(None, found)]):
            return _pairs(module, net, partners)
        break
    advice = ADVICE
    if len(gaps) == _MOST_TRIES:
        advice = "Too many layers have one shape to try every order: pair some with `names`."
    raise ValueError(
        f"the {type(module).__name__} and the {type(net).__name__} compute different functions of "
        f"the same weights: {gaps[0]}. Compare their activations, strides, paddings, epsilons and "
        f"distributions. {advice}"
    )


def assign(pairs: list[tuple[Tensor, Any]]) -> None:
    for view, variable in pairs:
        variable[...] = to_jax(view.reshape(variable.shape)).astype(variable.dtype)


def write(pairs: list[tuple[Tensor, Any]]) -> None:
    for view, variable in pairs:
        view.copy_(to_torch(variable[...]).reshape(view.shape))


def _pairs(module: nn.Module, net: Any, partners: Mapping[str, str]) -> list[tuple[Tensor, Any]]:
    theirs, ours = [*torch_layers(module)], {layer.name: layer for layer in jax_layers(net)}
    return [
        (view, variable)
        for layer, weights in zip(theirs, views(theirs), strict=True)
        for view, variable in zip(weights, ours[partners[layer.name]].weights, strict=True)
        if view is not None
    ]


def _candidates(
    theirs: list[Layer], ours: list[Layer], names: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Every pairing that the shapes and `names` allow. The first keeps both sides' order."""
    for side, given, layers in (("torch", names, theirs), ("JAX", names.values(), ours)):
        known = [layer.name for layer in layers]
        for name in set(given) - set(known):
            raise ValueError(f"'names' has '{name}', which is not a layer of {side}: {known}")
    groups: dict[Any, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for name, kind, _, shapes in theirs:
        groups[kind, shapes, names.get(name)][0].append(name)
    for name, kind, _, shapes in ours:
        groups[kind, shapes, name if name in names.values() else None][1].append(name)
    unequal = [
        f"{kind} {shapes}: {left} in torch, {right} in JAX"
        for (kind, shapes, _), (left, right) in groups.items()
        if len(left) != len(right)
    ]
    if unequal:
        raise ValueError(
            "the layers differ. By kind, with their weights' shapes in JAX's layout, they are "
            f"{'; '.join(unequal)}. Of recurrent cells, only jrl's own pair. {ADVICE}"
        )
    order = [name for left, _ in groups.values() for name in left]
    choices = (itertools.islice(itertools.permutations(x), _MOST_TRIES) for _, x in groups.values())
    return (
        dict(zip(order, itertools.chain(*chosen), strict=True))
        for chosen in itertools.product(*choices)
    )


def _with_random_weights(module: nn.Module) -> nn.Module:
    probe, generator = copy.deepcopy(module).cpu().float().eval(), torch.Generator().manual_seed(0)
    for weight in probe.parameters():
        fan_in = weight[0].numel() if weight.ndim > 1 else 2
        weight.data = torch.randn(weight.shape, generator=generator) * (2 / fan_in) ** 0.5
    return probe
