"""Python numbers that change between calls, followed through arithmetic and branches.

A number that comes from Python, such as a learning rate, is computed again in Python before each
run of the program. One that comes from a tensor, by `item`, is computed inside the program. Where
the function needs a number's actual value, as in a branch, that value becomes a condition: the
program holds only for calls that meet it.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.updates._graph import Node, current_line

NUMBER_TYPES = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_IN_GRAPH = {getattr(operator, x): x for x in (*_ARITHMETIC, *_COMPARISONS, "neg", "abs")}
_IN_GRAPH |= {getattr(np, x): x for x in ("exp", "log", "maximum", "minimum", "sqrt", "square")}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


class Condition(NamedTuple):
    """A value that must be as it was when the program was recorded, and the line that needs it."""

    source: Any
    expected: Any
    line: str


@dataclasses.dataclass
class Tape:
    """Python's part of a program. Values are numbered from the call's inputs onwards.

    Attributes:
        constants: The values after the inputs, with None in place of those that steps compute.
        steps: Conditions, and triples of a value, its function and its arguments.
    """

    constants: list[Any] = dataclasses.field(default_factory=list)
    steps: list[Any] = dataclasses.field(default_factory=list)

    def run(self, inputs: list[Any]) -> list[Any] | Condition:
        """All the values, or the first condition that is not met."""
        values = inputs + self.constants
        for step in self.steps:
            if type(step) is not Condition:
                target, function, arguments = step
                values[target] = function(*[values[index] for index in arguments])
            elif values[step.source] != step.expected:
                return step
        return values


class Numbers:
    """Records what is done with the `Number`s of one call.

    Attributes:
        vector: The program's input, which holds the values in `passed`.
        passed: Values of the tape, by their index.
        conditions: Those on values of the graph.
        in_torch: Calls a torch function whose arguments hold `Number`s.
    """

    def __init__(self, input_count: int) -> None:
        self.tape, self.vector = Tape(), Node()
        self.passed: dict[int, Any] = {}
        self.conditions: list[Condition] = []
        self.in_torch: Callable[..., Any] | None = None
        self._input_count = input_count
        self._known: dict[Any, Any] = {}

    @property
    def is_recording(self) -> bool:
        return self.in_torch is not None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a pure function of numbers, as a `Number`."""
        if not self.is_recording:
            return function(*map(value_of, arguments))
        if function in _DIVISIONS and self._is_in_graph(arguments[1]):
            bool(arguments[1])  # Python raises for a divisor of 0, and JAX does not.
        if (
            function is operator.pow
            and self._is_in_graph(arguments[0])
            and value_of(arguments[1]) % 1
        ):
            bool(arguments[0] < 0)  # Python's result would be complex.
        try:
            value = function(*map(value_of, arguments))
        except Exception:
            replace_numbers(pinned, arguments)  # The function may catch it, and so branch.
            raise
        if not any(self._is_in_graph(x) for x in arguments):
            return Number(value, self._step(function, *map(self.index, arguments)), self)
        if function not in _IN_GRAPH:
            return function(*map(pinned, arguments))
        operands = tuple(self.node(x) if self._owns(x) else value_of(x) for x in arguments)
        return Number(value, Node(_IN_GRAPH[function], operands, current_line()), self)

    def pin(self, number: "Number") -> Any:
        """Make the number's present value a condition, and return it."""
        if self.is_recording and ("pin", number.source) not in self._known:
            self._known["pin", number.source] = True
            kept = self.conditions if self._is_in_graph(number) else self.tape.steps
            kept.append(Condition(number.source, number.value, current_line()))
        return number.value

    def node(self, number: "Number") -> Node:
        """The number within the graph."""
        if isinstance(number.source, Node):
            return number.source
        if ("node", number.source) not in self._known:
            node = Node("getitem", (self.vector, len(self.passed)))
            self.passed[number.source] = number.value
            if isinstance(number.value, int | np.integer):
                self.pin(self.apply(_is_small_integer, number))
                node = Node("astype", (node, "int64"))
            self._known["node", number.source] = node
        return self._known["node", number.source]

    def _owns(self, value: Any) -> bool:
        return type(value) is Number and value.numbers is self

    def _is_in_graph(self, value: Any) -> bool:
        return self._owns(value) and isinstance(value.source, Node)

    def index(self, value: Any) -> int:
        """Where the tape has a value from Python."""
        if self._owns(value):
            return value.source
        value = value_of(value)
        key = type(value), repr(value) if type(value) in NUMBER_TYPES else id(value)
        if key not in self._known:
            self._known[key] = self._add(value)
        return self._known[key]

    def _step(self, function: Callable[..., Any], *arguments: int) -> int:
        if (function, arguments) not in self._known:
            self._known[function, arguments] = target = self._add(None)
            self.tape.steps.append((target, function, arguments))
        return self._known[function, arguments]

    def _add(self, constant: Any) -> int:
        self.tape.constants.append(constant)
        return self._input_count + len(self.tape.constants) - 1


class Number:
    """Stands for an int or a float while a call is recorded.

    It passes `isinstance` as one, but is no subclass. So C code, such as `math.cos`, cannot read
    the value without asking for it.

    Attributes:
        source: Its index on the tape, or its node in the graph.
    """

    __slots__ = ("numbers", "source", "value")

    def __init__(self, value: Any, source: Any, numbers: Numbers) -> None:
        self.value, self.source, self.numbers = value, source, numbers

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return self != 0

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking for what it lacks says nothing about its value.
        return getattr(pinned(self), name)

    def __deepcopy__(self, _: Any) -> "Number":
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return type(self.value), (pinned(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_number, inputs)):
            result = self.numbers.apply(ufunc, *inputs)
            return result if type(value_of(result)) in NUMBER_TYPES else pinned(result)
        return getattr(ufunc, method)(*map(pinned, inputs), **options)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        found: list[Number] = []
        replace_numbers(found.append, (args, kwargs))

        def of_values(*values: Any) -> Any:
            rest = iter(values)
            positional, keywords = replace_numbers(lambda _: next(rest), (args, kwargs))
            return function(*positional, **keywords)

        if type(of_values(*map(value_of, found))) in NUMBER_TYPES:
            return self.numbers.apply(of_values, *found)
        return of_values(*map(pinned, found))

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found: list[Number] = []
        replace_numbers(found.append, (args, kwargs))
        in_torch = next((x.numbers.in_torch for x in found if x.numbers.is_recording), None)
        if in_torch is None:
            return function(*replace_numbers(pinned, args), **replace_numbers(pinned, kwargs or {}))
        return in_torch(function, args, kwargs or {})


def value_of(x: Any) -> Any:
    return x.value if type(x) is Number else x


def pinned(x: Any) -> Any:
    return x.numbers.pin(x) if type(x) is Number else x


def replace_numbers(function: Callable[[Number], Any], x: Any) -> Any:
    """Apply a function to each `Number` in a call's arguments."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind([replace_numbers(function, part) for part in x])
    if kind is dict:
        return {key: replace_numbers(function, part) for key, part in x.items()}
    if kind is slice:
        return slice(*replace_numbers(function, (x.start, x.stop, x.step)))
    return function(x) if kind is Number else x


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.integer | np.floating)


def _is_small_integer(x: Any) -> bool:
    """Whether a float64 holds it exactly."""
    return isinstance(x, int | np.integer) and abs(int(x)) <= 2**53


def _binary(function: Callable[..., Any], reflected: bool, is_branch: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        numbers = self.numbers if self.numbers.is_recording else getattr(other, "numbers", None)
        result = (numbers or self.numbers).apply(
            function, *(self, other)[:: -1 if reflected else 1]
        )
        return pinned(result) if is_branch else result

    return method


def _unary(function: Callable[..., Any], is_followed: bool) -> Callable[..., Any]:
    if is_followed:
        return lambda self, *options: self.numbers.apply(function, self, *options)
    return lambda self, *options: function(pinned(self), *options)


for _name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift", *_COMPARISONS):
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _binary(_function, False, _name in _COMPARISONS))
    if _name not in _COMPARISONS:
        setattr(Number, f"__r{_name}__", _binary(_function, True, False))
for _function in (operator.neg, operator.pos, operator.abs, round, math.floor, math.ceil):
    setattr(Number, f"__{_function.__name__}__", _unary(_function, is_followed=True))
for _function in (float, int, operator.index, math.trunc, hash, format, repr, str, divmod):
    setattr(Number, f"__{_function.__name__}__", _unary(_function, is_followed=False))
