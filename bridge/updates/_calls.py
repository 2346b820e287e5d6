"""Where Python's numbers meet torch: as results of `item`, and as arguments of its functions."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from bridge.updates._graph import Node
from bridge.updates._memory import cast
from bridge.updates._numbers import Number, pinned, replace_numbers, value_of
from bridge.updates._recorder import Recorder
from bridge.updates._watcher import Code

# Functions that take a tensor wherever they take a number, with the same result.
_TAKE_TENSORS = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "pow", "rpow", "eq", "ne", "lt"),
    *("le", "gt", "ge", "clamp", "clip", "clamp_min", "clamp_max", "lerp", "where", "fill"),
    *("masked_fill", "iadd", "isub", "imul", "idiv", "itruediv", "radd", "rmul", "rtruediv"),
}
_FILL = {"tensor", "as_tensor", "scalar_tensor", "full", "full_like", "new_full", "new_tensor"}
_SCALE_BY_A_NUMBER = {"add", "sub", "addcdiv", "addcmul"}


class Calls(TorchFunctionMode):
    """Turns `item` into a `Number`, and carries `Number`s into the graph."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.item:
            return self._item(args[0])
        kwargs = kwargs or {}
        if kwargs and getattr(function, "__name__", "").rstrip("_") in _SCALE_BY_A_NUMBER:
            # torch would read such a tensor where no `Number` can stand for its value.
            scales = {key: kwargs.get(key) for key in ("alpha", "value")}
            read = {k: self._item(x) for k, x in scales.items() if isinstance(x, Tensor)}
            kwargs = kwargs | read
        return self.call(function, args, kwargs)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        found: list[Number] = []
        replace_numbers(found.append, (args, kwargs))
        if not found:
            return function(*args, **kwargs)
        name = function.__name__
        if name in _FILL and len(found) == 1 and args[-1] is found[0]:
            return self._standing_for(found[0], function(*args[:-1], found[0].value, **kwargs))
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if name.strip("_") in _TAKE_TENSORS and tensors:
            args, kwargs = self._as_tensors(name, args, kwargs, tensors)
        # Autograd would keep a scalar for the backward pass, as a constant.
        is_followed = not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        self.recorder.announced = (name if is_followed else "", args, kwargs)
        try:
            return function(*replace_numbers(value_of, args), **replace_numbers(value_of, kwargs))
        finally:
            replace_numbers(pinned, self.recorder.announced)
            self.recorder.announced = None

    def _item(self, tensor: Tensor) -> Any:
        self.recorder.is_item = True
        try:
            value = tensor.item()
        finally:
            self.recorder.is_item = False
        if self.recorder.failure or isinstance(value, bool):
            return value
        return Number(value, self.recorder.scalar, self.recorder.numbers)

    def _as_tensors(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[Any, Any]:
        """Operands become tensors. Keywords such as `alpha` stay numbers."""
        like = tensors[-1 if name == "where" else 0]
        is_clamp = name.startswith(("clamp", "clip"))  # Its bounds must be of one kind.

        def converted(x: Any) -> Any:
            if not (type(x) is Number or (is_clamp and isinstance(x, int | float))):
                return x
            dtype = torch.result_type(like, value_of(x))
            if dtype in (torch.float16, torch.bfloat16) and like.ndim and not is_clamp:
                dtype = torch.float32  # As torch holds a number. The result keeps its 16 bits.
            tensor = torch.tensor(value_of(x), dtype=dtype, device=like.device)
            return self._standing_for(x, tensor) if type(x) is Number else tensor

        operands = {
            key: converted(x) for key, x in kwargs.items() if key in ("min", "max", "other")
        }
        return [*map(converted, args)], kwargs | operands

    def _standing_for(self, number: Number, tensor: Tensor) -> Tensor:
        if number.numbers is self.recorder.numbers and not self.recorder.failure:
            value = Node("full", (tuple(tensor.shape), number.numbers.node(number)))
            with _disable_current_modes():
                self.recorder.memory.define(tensor, cast(value, tensor.dtype))
        return tensor


class _AsType(type):
    def __call__(cls, *arguments: Any) -> Any:
        return type(*map(value_of, arguments))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)


class _Type(type, metaclass=_AsType):
    """Python's `type`, which sees through a `Number`."""


@contextlib.contextmanager
def true_types(code: Code) -> Iterator[None]:
    """Within the block, `type(x) is float` in the user's code holds for a `Number` too."""
    with contextlib.ExitStack() as stack:
        for part, variables in code.globals.items():
            if "type" in part.co_names and "type" not in variables:
                variables["type"] = _Type
                stack.callback(variables.pop, "type")
        yield
