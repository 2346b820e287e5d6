"""Comparing a new program with what torch computed from the same inputs and noise.

No fixed tolerance suits a whole update. Adam turns a gradient that is only rounding error into a
full step, and a ReLU near 0 may switch. So where a tensor is not close at once, the program runs
again on inputs that are moved by rounding errors, and may differ by as much as that moves it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.updates._executable import Executable, shared

_TRIALS = 8
# In units of the precision: how far inputs are moved, and how far a result is off anyway.
_NUDGE, _ROUNDING = 8, 16
# The share of its change, or of its size if it is new, by which a tensor may always differ.
_SHARE, _SPREADS = 1e-4, 4
_TF32_PRECISION = 2**-10


class Expected(NamedTuple):
    """torch's side. All tensors are flat.

    Attributes:
        starts: For each output that overwrites state, its value before the call.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    starts: Sequence[Tensor | None]
    names: Sequence[str]
    scalars: Sequence[float]


def run_on(executable: Executable, inputs: Sequence[Tensor]) -> tuple[list[float], list[Tensor]]:
    """The scalars and each output, with nothing written to torch's state."""
    scalars, bundles = executable([shared(x.to(executable.device, copy=True)) for x in inputs])
    outputs: dict[int, Tensor] = {}
    for indices, bundle in zip(executable.bundles, bundles, strict=True):
        sizes = [executable.outputs[index].size for index in indices]
        outputs |= dict(zip(indices, bundle.cpu().split(sizes), strict=True))
    return scalars[:-1], [outputs[index] for index in sorted(outputs)]


def gap(executable: Executable, expected: Expected) -> str | None:
    """The first output in which the program is not torch, and by how much."""

    def results(inputs: Sequence[Tensor]) -> list[Tensor]:
        scalars, outputs = run_on(executable, inputs)
        return [*outputs, *torch.tensor(scalars, dtype=torch.float64)[:, None]]

    theirs = [*expected.outputs, *torch.tensor(expected.scalars, dtype=torch.float64)[:, None]]
    starts = [*expected.starts, *[None] * len(expected.scalars)]
    names = [*expected.names, *["a number read from a tensor"] * len(expected.scalars)]
    ours, precision = results(expected.inputs), _precision(executable, expected)
    errors = [*map(_distance, ours, theirs)]
    allowed = [
        _SHARE * _distance(x, torch.zeros_like(x) if start is None else start, finite=True)
        + _ROUNDING * precision * _distance(x, torch.zeros_like(x), finite=True)
        for x, start in zip(theirs, starts, strict=True)
    ]
    spreads, generator = [0.0] * len(ours), torch.Generator().manual_seed(0)
    for trial in range(_TRIALS + 1):
        rows = zip(names, errors, allowed, spreads, strict=True)
        failing = [(name, e, a + _SPREADS * s) for name, e, a, s in rows if e > a + _SPREADS * s]
        if not failing or trial == _TRIALS:
            break
        moved = results([_nudged(x, _NUDGE * precision, generator) for x in expected.inputs])
        distances = (_distance(x, y, finite=True) for x, y in zip(moved, ours, strict=True))
        spreads = [*map(max, spreads, distances)]
    if not failing:
        return None
    name, error, most = failing[0]
    return f"{name} differs by {error:.2g}, where rounding explains {most:.2g}"


def _distance(x: Tensor, y: Tensor, finite: bool = False) -> float:
    """The largest difference. NaN equals only NaN; with `finite`, it and infinity are left out."""
    dtype = torch.float32 if x.dtype == torch.float32 else torch.float64
    x, y = x.to("cpu", dtype), y.to("cpu", dtype)
    if math.isfinite(largest := float((x - y).abs_().max())):
        return largest
    differences = torch.where((x == y) | (x.isnan() & y.isnan()), 0, (x - y).abs())
    worst = 0 if finite else torch.inf
    return float(differences.nan_to_num(worst, worst).max())


def _nudged(x: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Whole numbers stay, since they are counts, flags and bounds."""
    if not x.is_floating_point():
        return x
    noise = 2 * torch.rand(x.shape, generator=generator).to(x.device) - 1
    return torch.where(x == x.round(), x, x + (x * size * noise).to(x.dtype))


def _precision(executable: Executable, expected: Expected) -> float:
    """The relative rounding error of the coarsest arithmetic in the program."""
    casts = {step.arguments[1] for step in executable.graph.steps if step.operation == "astype"}
    dtypes = {getattr(torch, name) for name in casts} | {x.dtype for x in expected.inputs}
    # cuDNN convolves in TF32 by default, whatever the precision of matrix products.
    convolves = any(step.operation == "convolution" for step in executable.graph.steps)
    is_reduced = executable.device.type != "cpu" and (
        executable.precision != "highest" or convolves
    )
    errors = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
    return max([*errors, _TF32_PRECISION if is_reduced else 0.0])
