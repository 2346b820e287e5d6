"""How an agent holds its settings: as a frozen dataclass that is a pytree."""

import dataclasses
import inspect
from typing import Any, ClassVar, Literal, Self, TypeAlias, dataclass_transform

from jrl._common.counts import check_count
from jrl._common.pytrees import pytree
from jrl._common.ranges import Range, check_range

Need: TypeAlias = Literal["make_networks", "memory", "env", "discrete", "continuous"]


def static(
    default: Any,
    within: Range | None = None,
    *,
    least: int | None = None,
    needs: Need | tuple[Need, ...] = (),
) -> Any:
    """Declare a setting that is structure, such as a size: a new value compiles anew.

    Args:
        default: Its default. If that is None, None passes the checks.
        within: See `traced`.
        least: Declares a whole number, of at least this.
        needs: See `traced`.
    """
    metadata = dict(traced(default, within, needs=needs).metadata, static=True)
    if least is not None:
        metadata |= {"least": least, "optional": default is None}
    return dataclasses.field(default=default, metadata=metadata)


def traced(
    default: Any, within: Range | None = None, *, needs: Need | tuple[Need, ...] = ()
) -> Any:
    """Declare a number that can change without a new compilation, as any undeclared one can.

    Args:
        default: Its default.
        within: Its range, `(low, high, ends)`. The ends are `"[]"`, `"[)"`, `"(]"` or `"()"`.
        needs: What it has no effect without: networks that `"make_networks"` builds, networks with
            `"memory"`, an `"env"`, or a `"discrete"` or a `"continuous"` action. A run that lacks
            one refuses all values but the default.
    """
    metadata = {"within": within, "needs": (needs,) if isinstance(needs, str) else needs}
    return dataclasses.field(default=default, metadata={k: x for k, x in metadata.items() if x})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """Makes each subclass a frozen dataclass and a pytree.

    A subclass changes a default by assigning to its name, with or without an annotation. The
    setting keeps the rest of its declaration.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        inherited: dict[str, dataclasses.Field[Any]] = {}
        for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__[1:])):
            inherited |= {field.name: field for field in dataclasses.fields(base)}
        for name, field in inherited.items():
            given = inspect.getattr_static(cls, name, dataclasses.MISSING)
            if given is field.default and name not in annotations:
                continue
            new = given if isinstance(given, dataclasses.Field) else traced(given)
            new.metadata = type(field.metadata)(field.metadata | new.metadata)
            setattr(cls, name, new)
            annotations.setdefault(name, field.type)
        cls.__annotations__ = annotations
        pytree(dataclasses.dataclass(frozen=True, kw_only=True)(cls))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # What is static must be hashable.
            if field.metadata.get("static") and isinstance(getattr(self, field.name), list):
                object.__setattr__(self, field.name, tuple(getattr(self, field.name)))

    def replace(self, **settings: Any) -> Self:
        """Return a copy with other settings."""
        return dataclasses.replace(self, **settings)

    def check_settings(self) -> None:
        """Raise `ValueError` for a setting outside its range. Traced numbers pass."""
        for field in dataclasses.fields(self):
            value, declared = getattr(self, field.name), field.metadata
            if "within" in declared and not callable(value):  # A schedule has no range.
                check_range(value, field.name, *declared["within"])
            if "least" in declared and not (value is None and declared["optional"]):
                check_count(value, field.name, declared["least"])


def needing(settings: Settings, need: Need) -> list[dataclasses.Field[Any]]:
    """The settings that are declared to have no effect without this."""
    return [x for x in dataclasses.fields(settings) if need in x.metadata.get("needs", ())]


def check_widths(widths: Any, name: str) -> None:
    if not isinstance(widths, tuple):
        raise ValueError(f"'{name}' is {widths!r}; expected widths such as (256, 256)")
    for width in widths:
        check_count(width, name)
