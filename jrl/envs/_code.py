"""What a Python function does, judged by its code and by the values that it reads."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def parts_of(function: Any, plain: Callable[[Any], Any], callers: tuple[Any, ...] = ()) -> Any:
    """A function's code and values, or None if it has neither. `plain` describes one value.

    Of a dict or an object it takes only the entries that the code names, so that a script's other
    options may change. It follows calls within the function's own module.
    """
    given: list[Any] = []
    while isinstance(function := inspect.unwrap(function), functools.partial):
        given, function = [*given, function.args, function.keywords], function.func
    is_python = isinstance(function, types.FunctionType | types.MethodType)
    bodies = vars(function).values() if isinstance(function, type) else [function]
    codes = [code for x in bodies for code in within(getattr(x, "__code__", None))]
    names = {x for code in codes for x in code.co_names + code.co_consts if isinstance(x, str)}
    home = getattr(function, "__globals__", None)

    def read(value: Any, around: tuple[int, ...] = ()) -> Any:
        if isinstance(value, types.ModuleType | type) or id(value) in around:
            return getattr(value, "__name__", None)
        if isinstance(value, types.FunctionType | functools.partial):
            is_foreign = home is not None and getattr(value, "__globals__", home) is not home
            if is_foreign or value in callers:
                return getattr(value, "__qualname__", None)
            return parts_of(value, plain, (*callers, value))
        around = (*around, id(value))
        if isinstance(value, tuple | list):
            return [read(part, around) for part in value]
        entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        if named := sorted(names.intersection(entries)):
            return {name: read(entries[name], around) for name in named}
        if isinstance(value, Mapping):
            return {str(plain(key)): read(part, around) for key, part in value.items()}
        return getattr(value, "__qualname__", None) if callable(value) else plain(value)

    # Every keyword counts, whether or not the code names it.
    values = [{k: read(x[k]) for k in x} if isinstance(x, dict) else read(x) for x in given]
    if not (is_python and codes and home is not None):
        return [getattr(function, "__name__", None), values] if given else None
    steps = [step for code in codes for step in dis.get_instructions(code)]
    variables = sorted({x.argval for x in steps if x.opname == "LOAD_GLOBAL"} & home.keys())
    cells = [x.cell_contents for x in function.__closure__ or () if x != types.CellType()]
    own = function.__defaults__, function.__kwdefaults__, getattr(function, "__self__", None)
    constants = [x.argval for x in steps if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    text = [(code.co_code.hex(), code.co_names) for code in codes], plain(constants)
    return text, values, read([own, cells, [home[name] for name in variables]])


def within(code: Any) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions which it defines."""
    if isinstance(code, types.CodeType):
        yield code
        for constant in code.co_consts:
            yield from within(constant)
