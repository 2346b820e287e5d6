"""Noticing CNN branches whose features are joined, which no order of layers shows how to pair."""

from torch import nn

from bridge.weights._pairing import Layer, Pairs
from jrl import networks

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_ADVICE = "Convert the module with bridge.from_module, which follows what it computes."


def refuse_joined_branches(module: nn.Module, pairs: Pairs) -> None:
    """Raise where a dense layer may read several convolutions, or read them in another order."""
    ends: list[Layer] = []  # The last convolution of each branch so far.
    first: Layer | None = None
    for layer, _ in pairs:
        if isinstance(layer.layer, _CONVOLUTIONS):
            first = first if first and ends else layer
            ends = _ends_after(module, ends, first, layer)
        elif isinstance(layer.layer, nn.Linear):
            if len(ends) > 1:
                names = [end.name for end in ends]
                raise ValueError(
                    f"'{layer.name}' follows the CNN branches that end in {names}. torch and JAX "
                    "flatten an image in different orders, and the weights do not show which of "
                    f"its inputs come from which branch. {_ADVICE}"
                )
            ends = []
    _refuse_other_order(pairs)


def _ends_after(module: nn.Module, ends: list[Layer], first: Layer, new: Layer) -> list[Layer]:
    widths, conv = [end.layer.out_channels for end in ends], new.layer
    if not ends or (len(ends) > 1 and conv.in_channels == sum(widths)):
        return [new]
    # One that fits both the image and the last convolution may read either.
    may_start = conv.in_channels == first.layer.in_channels
    continues = conv.in_channels == widths[-1]
    if continues and may_start:
        continues = _in_one_sequence(module, ends[-1].name, new.name)
    is_shortcut = set(conv.kernel_size) == {1} and conv.out_channels == widths[-1] and not may_start
    return [*ends[:-1], new] if continues or is_shortcut else [*ends, new]


def _in_one_sequence(module: nn.Module, first: str, second: str) -> bool:
    for a, b in zip(first.split("."), second.split("."), strict=False):
        if a != b:
            break
        module = module.get_submodule(a)
    return isinstance(module, nn.Sequential)


def _refuse_other_order(pairs: Pairs) -> None:
    latest: dict[int, tuple[int, str]] = {}
    for theirs, ours in pairs:
        for owner, part in zip(ours.owners, ours.owners[1:], strict=False):
            if isinstance(owner, networks.Encoder):
                place = next(i for i, other in enumerate(owner.parts) if other is part)
                before, name = latest.get(id(owner), (0, ""))
                if place < before:
                    raise ValueError(
                        f"torch has '{name}' before '{theirs.name}', but the Encoder joins their "
                        f"branches the other way round, by their sorted keys. {_ADVICE}"
                    )
                latest[id(owner)] = place, theirs.name
