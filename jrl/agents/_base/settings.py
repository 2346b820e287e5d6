"""How an agent holds its settings: as a frozen dataclass that is a pytree."""

import dataclasses
import inspect
from typing import Any, ClassVar, Self, dataclass_transform

import jax


def static(default: Any) -> Any:
    """Declare a setting that is structure, such as a size: a new value compiles anew."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """Makes each subclass a frozen dataclass and a pytree."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        inherited = dict(getattr(cls, "__dataclass_fields__", {}))
        for name, field in inherited.items():  # A new default leaves a static setting static.
            if field.metadata.get("static") and name in inspect.get_annotations(cls):
                default = vars(cls)[name]
                setattr(cls, name, static(getattr(default, "default", default)))
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # What is static must be hashable.
            if field.metadata.get("static") and isinstance(getattr(self, field.name), list):
                object.__setattr__(self, field.name, tuple(getattr(self, field.name)))

    def replace(self, **settings: Any) -> Self:
        """Return a copy with other settings."""
        return dataclasses.replace(self, **settings)
