"""Refusing a converted loss whose module has changed since, as a schedule would change it."""

import contextlib
import inspect
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from bridge.modules._buffers import Buffers, all_modules
from bridge.modules._distributions import library_name
from bridge.modules._network import depends_on_mode

_WAY_OUT = "Convert it again, or run the update with bridge.jit, which follows such changes."
_LATEST: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def settings_of(loss: Any, *, private: bool = False) -> dict[str, Any]:
    """The plain attributes, buffers and keys of a loss and its estimator, by name."""
    found = {"loss_mask_key": loss.loss_mask_key}
    if (estimator := loss._value_estimator) is not None:
        found["value_estimator"] = type(estimator)
    for owner in (loss,) if estimator is None else (loss, estimator):
        plain = {name: x for name, x in _attributes(owner).items() if private or name[0] != "_"}
        for name, value in (plain | owner._buffers).items():
            if isinstance(value, Tensor):
                found[name.lstrip("_")] = value.tolist()
            elif isinstance(value, int | float | str | tuple | None):
                found[name.lstrip("_")] = value
        found |= {f"tensor_keys.{name}": key for name, key in vars(owner.tensor_keys).items()}
    # TorchRL fills the key lists in when it likes, and α counts among the weights.
    return {k: x for k, x in found.items() if k not in ("training", "in_keys", "log_alpha")}


def own_classes(module: Any) -> list[type]:
    """Those of its classes that the user wrote."""
    kinds = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module))
    return [kind for kind in kinds if library_name(kind) is None]


def has_own_code(loss: Any) -> bool:
    """Whether it has a method of the user's, which may read any entry of a batch."""
    members = (pair for kind in own_classes(loss) for pair in vars(kind).items())
    return any(name[:2] != "__" and inspect.isroutine(x) for name, x in members)


def _attributes(module: Any) -> dict[str, Any]:
    """With the defaults that a user's class gives them."""
    return {k: x for owner in (*own_classes(module)[::-1], module) for k, x in vars(owner).items()}


def _layer_settings(layer: nn.Module) -> dict[str, Any]:
    """What a network's recording has taken as fixed, in one of its modules."""
    public = {name: x for name, x in _attributes(layer).items() if name[0] != "_"}
    public |= {name: repr(x) for name, x in (public.get("distribution_kwargs") or {}).items()}
    public["training"] = layer.training and depends_on_mode(layer)
    public |= {f"{k}.requires_grad": x.requires_grad for k, x in layer.named_parameters("", False)}
    return {name: x for name, x in public.items() if isinstance(x, int | float | str)}


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """TorchRL makes some settings only on first use, so only those that both have count."""
    return [name for name in before if name in after and repr(before[name]) != repr(after[name])]


class Watch:
    """A module's settings and buffers as they were converted. It does not keep the module alive."""

    def __init__(self, module: Any, settings: dict[str, Any], buffers: Sequence[Tensor]) -> None:
        self._module, self._settings = weakref.ref(module), settings
        self._buffers, self._written_since_change = Buffers(), False
        self._overridden: set[str] = set()
        self._buffers.note(module, buffers)
        others = (module, module._value_estimator)
        layers = (x for x in all_modules(module) if not isinstance(x, TensorDictBase))
        self._layers = [(weakref.ref(x), _layer_settings(x)) for x in layers if x not in others]
        _LATEST[module] = weakref.ref(self)

    def __call__(self, overrides: Collection[str], *, remember: bool = True) -> None:
        """Raise if something has changed that these keywords of a call do not replace."""
        self._overridden.update(overrides if remember else ())
        if (module := self._module()) is not None:
            self._check_settings(module, overrides)
            self._check_buffers(module)

    def __reduce__(self) -> Any:
        return type(None), ()  # A loss that is saved leaves its module behind.

    def _check_settings(self, module: Any, overrides: Collection[str]) -> None:
        now = settings_of(module)
        for name in changed_settings(self._settings, now):
            if name.removesuffix("_low").removesuffix("_high") not in overrides:
                raise ValueError(
                    f"the {type(module).__name__}'s '{name}' is {now[name]}, but was "
                    f"{self._settings[name]} when it was converted. {_WAY_OUT} Those in "
                    "loss.options can also be passed as keywords to each call of the loss."
                )
        for reference, before in self._layers:
            now = before if (layer := reference()) is None else _layer_settings(layer)
            for name in changed_settings(before, now):
                raise ValueError(
                    f"in the {type(module).__name__}, a {type(layer).__name__}'s '{name}' is "
                    f"{now[name]}, but was {before[name]} when it was converted. {_WAY_OUT}"
                )

    def _check_buffers(self, module: Any) -> None:
        for name, _, has_changed in self._buffers.noted(module):
            if has_changed:
                raise ValueError(
                    f"the buffer '{name}' has changed since the {type(module).__name__} was "
                    f"converted, and the converted loss has its old value. {_WAY_OUT}"
                )


@contextlib.contextmanager
def writing_back(module: Any) -> Iterator[None]:
    """A compiled update runs no Python, so writing its weights back is when a change shows."""
    watch = _LATEST[module]() if module in _LATEST else None
    if watch is None:
        yield
        return
    watch._check_settings(module, watch._overridden)
    # The first weights after a buffer's change may have been trained before it. Later ones not.
    if watch._written_since_change:
        watch._check_buffers(module)
    noted = [*watch._buffers.noted(module)]
    watch._written_since_change = any(has_changed for *_, has_changed in noted)
    yield
    watch._buffers.note(module, [x for _, x, has_changed in noted if not has_changed], again=True)
