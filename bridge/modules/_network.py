"""A torch function as a `TorchNetwork`, checked against the original."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn
from torch.distributions import Distribution

from bridge.data._conversion import to_jax
from bridge.modules._buffers import CONVERTED
from bridge.modules._distributions import taken_apart
from bridge.modules._export import describe, named_tensors, record
from jrl._aten.networks import Frozen, Input, Path, Program, TorchNetwork

_ROWS = 5
QUICKLY = {"xla_backend_optimization_level": 0}
# Wide enough for a rounding error that tips a ReLU over.
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 0.05


def convert(
    module: nn.Module,
    function: Callable[..., Any],
    examples: Mapping[Path, Tensor],
    *,
    batched: bool | None = None,
    head: Callable[..., Any] | None = None,
) -> TorchNetwork:
    """Convert a function that uses `module`.

    Args:
        module: Holds the weights.
        function: Takes the examples in order. Returns tensors, in any nesting, or a distribution.
        examples: By their places among the network's arguments.
        batched: Whether their first axis is the batch, or None to find out.
        head: Finishes the result in JAX.
    """
    _check_ready(module)
    flat = _Flattened(function)
    with _undisturbed(module):
        with full_precision():
            rows, independent = _probe(flat, list(examples.values()), batched)
        graph, tensors = record(module, flat, rows)
        if not independent:
            raise ValueError(
                f"{describe(module, '')} does not give one result for each sample alone, as a "
                "network must: its results mix the samples, or do not start with the batch axis"
            )
        if head and flat.head:
            raise ValueError("'distribution' is given, but the module returns one of its own")
        arguments = [path[0] for path in examples]
        inputs = tuple(
            Input(path, arguments.count(path[0]) == 1, tuple(x.shape[1:]), x.is_floating_point())
            for path, x in zip(examples, rows, strict=True)
        )
        program = Program(graph, inputs, flat.structure, head or flat.head)
        net = TorchNetwork(program, variables(tensors))
        with full_precision():
            _compare(module, net, flat, rows, tensors)
    CONVERTED.note(module, [x for x in tensors.values() if not x.requires_grad])
    return net


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Neither side multiplies in TF32 or bfloat16, whose errors would fail a comparison."""
    of_torch: Any = torch.backends
    backends = of_torch.cuda.matmul, of_torch.cudnn.conv, of_torch.cudnn.rnn, of_torch.mkldnn.matmul
    precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with jax.default_matmul_precision("highest"):
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


def variables(tensors: Mapping[str, Tensor]) -> dict[str, nnx.Variable]:
    """Copies of the tensors, trainable where they are."""
    kinds = {name: nnx.Param if x.requires_grad else Frozen for name, x in tensors.items()}
    arrays = to_jax({name: x.detach() for name, x in tensors.items()})
    return {name: kinds[name](array) for name, array in arrays.items()}


@dataclasses.dataclass
class _Flattened:
    """Gives a function's results as a list, and notes how to put them together again."""

    function: Callable[..., Any]
    structure: Any = None
    head: Callable[..., Any] | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        result = self.function(*(x.clone() for x in inputs))
        if isinstance(result, Distribution):
            self.head, result = taken_apart(result)
        leaves, self.structure = jax.tree.flatten(result)
        for leaf in leaves or [result]:
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"the module returns a {type(leaf).__name__}; expected one distribution, or "
                    "tensors in tuples, lists and dicts"
                )
        return leaves


def _check_ready(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if any(map(nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise ValueError(f"{describe(module, name)} has no weights yet: call the module once")
        if part.training and depends_on_mode(part):
            raise ValueError(
                f"{describe(module, name)} is in training mode, where it draws noise or moves its "
                "statistics, and a network here does neither. Call .eval() on that network first."
            )


def depends_on_mode(part: nn.Module) -> bool:
    kinds = {kind.__name__ for kind in type(part).__mro__}
    if "_DropoutNd" in kinds:
        return bool(part.p)
    if kinds & {"MultiheadAttention", "RNNBase"}:
        return bool(part.dropout)
    if "_NormBase" in kinds:
        return bool(part.track_running_stats)
    return bool(kinds & {"BatchRenorm1d", "NoisyLinear", "RReLU"})


@contextlib.contextmanager
def _undisturbed(module: nn.Module) -> Iterator[None]:
    """Run the module as a loss does, and leave it and torch's random numbers as they were."""
    before = {name: x.clone() for name, x in module.named_buffers()}
    validates = Distribution._validate_args  # Validation is control flow on data.
    Distribution.set_default_validate_args(False)
    try:
        with (
            torch.random.fork_rng([]),
            torch.enable_grad(),
            set_interaction_type(InteractionType.DETERMINISTIC),
        ):
            yield
    finally:
        Distribution.set_default_validate_args(validates)
        after = named_tensors(module)
        for name, old in before.items():
            if not torch.allclose(after[name], old, 0, 0, equal_nan=True):
                after[name].data = old
                owner, _, buffer = name.rpartition(".")
                raise ValueError(
                    f"{describe(module, owner)} changes its buffer '{buffer}' when it is called, "
                    "and a network here has no state. Call .eval() on it, or freeze it otherwise."
                )


def _probe(
    function: _Flattened, examples: list[Tensor], batched: bool | None
) -> tuple[list[Tensor], bool]:
    """A few rows to convert on, and whether each has a result of its own."""
    lengths = {x.shape[:1] for x in examples}
    readings = [examples] if len(lengths) == 1 and lengths.isdisjoint([(), (0,)]) else []
    readings += [] if batched else [[x[None] for x in examples]]
    if not readings:
        raise ValueError("the example is an empty batch; it needs at least one sample")
    errors, runs = [], []
    for reading in readings:
        rows = [varied(x) for x in reading]
        try:
            whole, part = function(*rows), function(*(x[-2:] for x in rows))
        except (RuntimeError, IndexError, AssertionError, ValueError) as error:
            errors.append(error)
            continue
        pairs = zip(whole, part, strict=True)
        if all(a.shape[:1] == (_ROWS,) and agree(to_jax(b), to_jax(a[-2:])) for a, b in pairs):
            return rows, True
        runs.append(rows)
    if not runs:
        raise errors[0]
    return runs[0], False


def varied(x: Tensor) -> Tensor:
    """The example's first rows, then changed ones: an example of zeros would show little."""
    rows = x.detach()[torch.arange(_ROWS) % len(x)]
    generator = torch.Generator().manual_seed(0)
    if rows.is_floating_point():
        noise = torch.rand(rows[2:].shape, generator=generator).to(rows)
        rows[2:] += noise * (0.5 - rows[2:]) / 2
    return rows


def _compare(
    module: nn.Module,
    net: TorchNetwork,
    function: _Flattened,
    rows: list[Tensor],
    tensors: Mapping[str, Tensor],
) -> None:
    """Raise unless the results agree, and the gradients of a random mixture of them."""
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    floats = {i: x.requires_grad_() for i, x in enumerate(rows) if x.is_floating_point()}
    results = function(*rows)
    mixture = [torch.randn(y.shape).to(y.device) * y.isfinite() for y in results]
    total = sum((y.float() * m)[m != 0].sum() for y, m in zip(results, mixture, strict=True))
    sources = [*(tensors[name] for name in names), *floats.values()]
    gradients = [*map(torch.zeros_like, sources)]
    if isinstance(total, Tensor) and total.requires_grad:
        gradients = [*torch.autograd.grad(total, sources, materialize_grads=True)]

    def mixed(sources: list[jax.Array], others: Any) -> tuple[Any, Any]:
        weights, inputs, mixture = others
        inputs = dict(enumerate(inputs)) | dict(zip(floats, sources[len(names) :], strict=True))
        ours = net.program.graph(
            weights | dict(zip(names, sources, strict=False)), [*inputs.values()]
        )
        return sum(jnp.sum(y * m, where=m != 0) for y, m in zip(ours, mixture, strict=True)), ours

    weights = {name: variable.get_value() for name, variable in net.weights.items()}
    run = jax.jit(jax.grad(mixed, has_aux=True), compiler_options=QUICKLY)
    slopes, ours = run(to_jax(sources), (weights, to_jax(rows), to_jax(mixture)))
    if not all(map(agree, ours, to_jax(results))):
        raise ValueError(
            f"{describe(module, '')} gives other results than its recording does in JAX. It may "
            "keep state between calls, or compute something outside torch."
        )
    labels = [*(f"'{name}'" for name in names), *(net.program.inputs[i].name for i in floats)]
    _compare_gradients(module, labels, slopes, to_jax(gradients))


def _compare_gradients(
    module: nn.Module, labels: Sequence[str], ours: Sequence[Any], theirs: Sequence[Any]
) -> None:
    def size(x: Any) -> float:
        return float(np.linalg.norm(np.asarray(x, np.float64)))

    # A gradient that is 0 in theory is rounding noise in practice.
    noise = _VALUE_TOLERANCE * max(filter(math.isfinite, map(size, theirs)), default=0) + 1e-6
    for label, a, b in zip(labels, ours, theirs, strict=True):
        error = size(np.asarray(a, np.float64) - np.asarray(b, np.float64))
        if math.isfinite(size(b)) and not error <= _GRADIENT_TOLERANCE * size(b) + noise:
            raise ValueError(
                f"in {describe(module, '')}, the gradient of {label} is not that of the forward "
                "pass, as with a custom autograd.Function or a backward hook. Write it with "
                ".detach() instead."
            )


def agree(ours: Any, theirs: Any) -> bool:
    """Whether two arrays are equal up to rounding."""
    if ours.shape != theirs.shape:
        return False
    is_float = jnp.issubdtype(theirs.dtype, jnp.floating)
    tolerance = max(_VALUE_TOLERANCE, 8 * float(jnp.finfo(theirs.dtype).eps)) if is_float else 0
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    typical = np.abs(theirs).max(where=np.abs(theirs) < 1e8, initial=1e-3)  # Not a masked logit.
    return bool(np.allclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True))
