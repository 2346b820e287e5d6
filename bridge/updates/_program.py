"""One recorded call, ready to be replayed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridge.updates._executable import Executable, can_share, shared
from bridge.updates._memory import span, viewer
from bridge.updates._numbers import Condition, Tape
from bridge.updates._outcome import Outcome
from bridge.updates._recorder import Draw


class Source(NamedTuple):
    """Where an input comes from.

    Attributes:
        kind: "state" is memory that outlives a call. "given" is the call's input at `where`, "draw"
            is the draw at `where`, and "numbers" are the tape's values at `where`.
        example: Its value before the recorded call.
    """

    kind: str
    where: Any
    example: Tensor


class Leaf(NamedTuple):
    """Where a tensor or a number of the outcome comes from.

    Attributes:
        kind: "output" and "scalar" are the program's, at `where`. "tape" is the tape's value at
            `where`, and "fixed" is `where` itself.
    """

    kind: str
    where: Any
    convert: Callable[[Any], Any] | None = None


@dataclasses.dataclass(eq=False)
class Program:
    """Running it changes nothing until all its conditions are known to hold.

    Attributes:
        sources: One for each of the executable's inputs.
        conditions: Those on the first of the executable's scalars, in order.
        state: The memory that the first of the executable's outputs overwrite.
        owners: The script's tensors in that memory. Autograd must learn that they have changed.
        fresh: A tensor for each of its other outputs.
        overwritten: The inputs that the function writes in place. The first of `fresh` are theirs.
        with_history: The leaves that torch would have given a gradient function.
    """

    tape: Tape
    executable: Executable
    sources: dataclasses.InitVar[Sequence[Source]]
    draws: Sequence[Draw]
    conditions: Sequence[Condition]
    state: Sequence[Tensor]
    owners: Sequence[Tensor]
    fresh: Sequence[Tensor]
    overwritten: Sequence[int]
    with_history: Sequence[int]
    leaves: Sequence[Leaf]
    outcome: Outcome

    def __post_init__(self, sources: Sequence[Source]) -> None:
        device = self.executable.device
        self._held = [x.where for x in sources if x.kind == "state"] + list(self.state)
        self._pointers = [*map(Tensor.data_ptr, self._held)]
        self._written = {x.data_ptr() for x in self.state}
        self._generators = {x.generator for x in self.draws} if self.conditions else set()
        self._expected = [float(x.expected) for x in self.conditions]

        # The executable always reads the same memory. What lies elsewhere is first copied there.
        self._arrays, self._staging, self._staged = [], [], []
        self._passed, self._numbers = [], np.zeros(0)
        for kind, where, example in sources:
            if kind == "state" and can_share(where, device):
                self._arrays.append(shared(where))
                continue
            place = torch.empty_like(span(example), device=device)
            self._arrays.append(shared(place))
            if kind == "numbers":
                host = place if place.is_cpu else torch.empty_like(example)
                self._passed, self._numbers = where, host.numpy()
                if host is place:
                    continue
                kind, where = "state", host
            is_expanded = kind == "given" and 0 in example.stride()  # It cannot be copied into.
            self._staging.append(place if is_expanded else viewer(example, 0)(place))
            self._staged.append(("expanded" if is_expanded else kind, where))
        self._given = [where for kind, where in self._staged if kind in ("given", "expanded")]
        self._expanded = [where for kind, where in self._staged if kind == "expanded"]

        targets = [*self.state, *map(span, self.fresh)]
        self._targets = [[targets[index] for index in x] for x in self.executable.bundles]
        self._sizes = [[*map(len, targets)] for targets in self._targets]

    def __call__(self, inputs: list[Any]) -> tuple[Any] | Condition:
        """The function's result in a tuple, or else the condition that this call does not meet."""
        try:
            values = self.tape.run(inputs)
        except Exception:  # torch runs the call instead, and raises in its turn.
            return Condition(None, None, "its arithmetic")
        if type(values) is Condition:
            return values
        if [*map(Tensor.data_ptr, self._held)] != self._pointers or self.is_aliased(inputs):
            return Condition(None, None, "the memory of its tensors")

        seeds = [(generator, generator.get_state()) for generator in self._generators]
        with torch.no_grad():
            drawn = [draw.again() for draw in self.draws]
            if self._passed:
                self._numbers[:] = [values[index] for index in self._passed]
            if self._staging:
                spans = {position: span(inputs[position]) for position in self._expanded}
                found: dict[str, Any] = {"given": inputs, "draw": drawn, "expanded": spans}
                origins = [x if kind == "state" else found[kind][x] for kind, x in self._staged]
                torch._foreach_copy_(self._staging, origins)
            scalars, bundles = self.executable(self._arrays)
            if scalars[: len(self._expected)] != self._expected:
                for generator, seed in seeds:
                    generator.set_state(seed)
                return self.unmet(scalars)
            outputs = self._take(bundles, inputs)
        found = {"output": outputs, "scalar": scalars, "tape": values}
        leaves = []
        for kind, where, convert in self.leaves:
            leaf = where if kind == "fixed" else found[kind][where]
            leaves.append(convert(leaf) if convert else leaf)
        if self.with_history:
            marked = _WithoutHistory.apply(_ANCHOR, *[leaves[i] for i in self.with_history])
            for index, tensor in zip(self.with_history, marked, strict=True):
                leaves[index] = tensor
        return (self.outcome.apply(iter(leaves), inputs),)

    def unmet(self, scalars: Sequence[float]) -> Any:
        pairs = zip(self.conditions, scalars, strict=False)
        return next((condition for condition, value in pairs if condition.expected != value), None)

    def _take(self, bundles: list[Tensor], inputs: list[Any]) -> list[Tensor]:
        """Write the state and the inputs in place, and return the new tensors."""
        for bundle, sizes, targets in zip(bundles, self._sizes, self._targets, strict=True):
            if len(targets) == 1:
                targets[0].copy_(bundle)
            else:
                torch.split_with_sizes_copy(bundle.to(targets[0].device), sizes, out=targets)
        torch.autograd.graph.increment_version(self.owners)
        for position, value in zip(self.overwritten, self.fresh, strict=False):
            inputs[position].copy_(viewer(inputs[position], 0)(value))
        if self.executable.device.type == "cuda":  # XLA may reuse the bundles' memory from here on.
            torch.cuda.current_stream(self.executable.device).synchronize()
        return [*map(Tensor.clone, self.fresh)]

    def is_aliased(self, inputs: list[Any]) -> bool:
        """Whether an input shares memory with something that the function writes in place."""
        memory = [inputs[i].untyped_storage().data_ptr() for i in self._given]
        if not self._written.isdisjoint(memory):
            return True
        if not self.overwritten:
            return False
        tensors = {id(x): x for x in inputs if isinstance(x, Tensor)}
        memory = [x.untyped_storage().data_ptr() for x in tensors.values()]
        written = [inputs[i].untyped_storage().data_ptr() for i in self.overwritten]
        return any(memory.count(x) > 1 or x in self._pointers for x in written)


class _WithoutHistory(torch.autograd.Function):
    """Makes `backward` raise, where a detached result would silently get no gradient."""

    @staticmethod
    def forward(context: Any, _: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        raise RuntimeError(
            "no gradient passes back through bridge.jit. Call backward inside the function."
        )


_ANCHOR = torch.zeros((), requires_grad=True)
