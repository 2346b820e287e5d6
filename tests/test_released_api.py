"""Every call that worked in a release still works, with the same defaults.

`api_released.txt` is the `api.txt` of the last release. Only a release replaces it.
"""

import ast
from pathlib import Path

import pytest

from tests.test_api import interface

RELEASED = Path(__file__).with_name("api_released.txt")
# The new default does what the old one did, wherever that one did not raise.
WIDENED = ["jrl.replay.FrameStack has another default for 'axis'"]


def parameters(signature):
    """The positional names in order, the others, and the defaults."""
    found = ast.parse(f"def f({signature}: pass").body[0].args
    positional = [a.arg for a in found.posonlyargs + found.args]
    others = {a.arg for a in found.kwonlyargs}
    others |= {star for star, arg in (("*", found.vararg), ("**", found.kwarg)) if arg}
    defaults = [*zip(reversed(positional), reversed(found.defaults), strict=False)]
    defaults += zip((a.arg for a in found.kwonlyargs), found.kw_defaults, strict=True)
    return positional, others, {name: ast.unparse(x) for name, x in defaults if x is not None}


def breaks(released, current):
    now = dict(line.partition("(")[::2] for line in current)
    for name, _, old in (line.partition("(") for line in released):
        if name not in now or (old and not now[name]):
            yield f"{name} is gone"
        elif old and old != now[name]:
            (order, others, defaults), (new_order, new_others, new_defaults) = map(
                parameters, (old, now[name])
            )
            before, after = {*order, *others}, {*new_order, *new_others}
            if new_order[: len(order)] != order:
                yield f"{name} takes its positional arguments in another order"
            yield from (f"{name} has lost '{x}'" for x in before - after)
            yield from (f"{name} needs '{x}'" for x in after - before - {*new_defaults, "*", "**"})
            changed = (x for x in defaults.keys() & after if new_defaults.get(x) != defaults[x])
            yield from (f"{name} has another default for '{x}'" for x in changed)


def test_nothing_released_has_gone_or_changed():
    assert [*breaks(RELEASED.read_text().splitlines(), interface())] == WIDENED


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("f(a, b=1, z=0, *, c=2, d=None, **more)", []),
        ("g(a, b=1, *, c=2)", ["f is gone"]),
        ("f(a, *, b=1, c=2)", ["f takes its positional arguments in another order"]),
        ("f(a, b=1)", ["f has lost 'c'"]),
        ("f(a, b=1, *, c=2, d)", ["f needs 'd'"]),
        ("f(a, b=3, *, c=2)", ["f has another default for 'b'"]),
    ],
)
def test_each_kind_of_break_is_found(current, expected):
    assert [*breaks(["f(a, b=1, *, c=2)"], [current])] == expected
