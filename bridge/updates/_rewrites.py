"""Operations that are recorded, and run, as others.

torch makes a program's random draws before it starts, so no draw may depend on a tensor's values.
Those that would are split into plain noise and arithmetic, as torch's own kernels split them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import _fake_scan

# Draws that depend only on shapes and Python numbers.
DRAWS = {
    *("rand", "randint", "randn", "randperm", "rand_like", "randint_like", "randn_like", "normal"),
    *("bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_"),
    *("normal_", "random_", "uniform_"),
}


def rewrite_of(operation: Any, given: Mapping[str, Any]) -> Callable[..., Any] | None:
    """A function of all the operation's arguments that gives its result, if it needs one."""
    name = operation.__name__ if operation.namespace == "aten" else ""
    if name.startswith(("index.", "index_put", "_index_put_impl_")):
        indices, values = given["indices"], given.get("values")
        is_fill = len(indices) == 1 and values is not None and values.numel() == 1
        if any(map(is_mask, indices)) and not (is_fill and not given["accumulate"]):
            return lambda x, indices, *rest: operation(x, [*_without_masks(indices)], *rest)
    return _REWRITES.get(name)


@contextlib.contextmanager
def scans_as_loops() -> Iterator[None]:
    """torch's `scan` compiles its step, which would hide that code and the values that it reads."""
    operations: Any = torch._higher_order_ops
    scan, operations.scan = operations.scan, _fake_scan
    try:
        yield
    finally:
        operations.scan = scan


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Sequence[Any]) -> Iterator[Any]:
    for index in indices:
        yield from index.nonzero().unbind(1) if is_mask(index) else [index]


def _normal(mean: Any, std: Any, generator: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if isinstance(std, Tensor):
        torch._assert_async((std >= 0).all(), "normal expects all elements of std >= 0.0")
    noise = tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors)))
    if isinstance(std, Tensor):
        return noise.normal_(generator=generator) * std + mean
    return noise.normal_(0, std, generator=generator) + mean


def _bernoulli(like: Tensor, chance: Tensor, generator: Any) -> Tensor:
    torch._assert_async(((chance >= 0) & (chance <= 1)).all(), "probabilities must be in [0, 1]")
    noise = chance.new_empty(like.shape).uniform_(generator=generator)
    return (noise < chance).to(like.dtype)


def _multinomial(weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    total = weights.sum(-1, keepdim=True)
    is_valid = (weights >= 0).all() & (total > 0).all() & total.isfinite().all()
    torch._assert_async(is_valid, "probabilities must be finite, not negative and not all 0")
    if count == 1 or not replacement:
        race = weights / torch.empty_like(weights).exponential_(generator=generator)
        return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices
    noise = weights.new_empty((*weights.shape[:-1], count), dtype=torch.float64)
    edges = weights.cumsum(-1)
    return torch.searchsorted(
        (edges / edges[..., -1:]).double(), noise.uniform_(generator=generator)
    )


def _dropout(x: Tensor, rate: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
    return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept


_REWRITES: dict[str, Callable[..., Any]] = {
    **{f"normal.{kind}": _normal for kind in ("Tensor_float", "float_Tensor", "Tensor_Tensor")},
    "bernoulli.default": lambda chance, generator: _bernoulli(chance, chance, generator),
    "bernoulli.Tensor": _bernoulli,
    "bernoulli_.Tensor": lambda x, *rest: x.copy_(_bernoulli(x, *rest)),
    "equal.default": lambda x, y: x.shape == y.shape and bool((x == y).all()),
    "masked_select.default": lambda *both: Tensor.__getitem__(*torch.broadcast_tensors(*both)),
    "multinomial.default": _multinomial,
    "select_copy.int": lambda x, *place: x.select(*place).clone(),
    "native_dropout.default": _dropout,
}
