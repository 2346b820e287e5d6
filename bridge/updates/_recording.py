"""One call in torch, recorded, and the program that is made from it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bridge.updates._calls import Calls, true_types
from bridge.updates._check import Expected
from bridge.updates._executable import Executable, Form
from bridge.updates._graph import Node, NotReplayableError, finish
from bridge.updates._memory import cast, is_dense, span, storage_id, viewer, whole
from bridge.updates._numbers import Number, Numbers, value_of
from bridge.updates._outcome import Containers
from bridge.updates._program import Leaf, Program, Source
from bridge.updates._recorder import Recorder
from bridge.updates._schedulers import steps_on_tape
from bridge.updates._state import State
from bridge.updates._trees import Structure, build, flatten, is_leaf, objects


class Recording:
    """The function gets copies of its inputs, so that each tensor has memory of its own and each
    number can be followed. What it does to the copies is then done to the inputs.

    Args:
        state: It has the variables.
        structure: That of the positional arguments, the keywords, and the variables' values.
        inputs: The parts of those.
    """

    def __init__(self, state: State, structure: Structure, inputs: list[Any]) -> None:
        self._state, self._inputs = state, inputs
        self._numbers = Numbers(len(inputs))
        self.recorder = Recorder(self._numbers)
        self._stand_ins = {id(x): x for _, x in state.found.tensors}
        leaves = (self._stand_in(i, x) for i, x in enumerate(inputs) if is_leaf(x))
        self._call, self._copies = build(structure, leaves), list[Any]()
        flatten(self._call, self._copies)
        generators = (torch.default_generator, *torch.cuda.default_generators)
        self._generator_states = {generator: generator.get_state() for generator in generators}
        copied = ((i, x) for i, x in enumerate(self._copies) if x is not inputs[i])
        # The position of each copied tensor, by its storage.
        self._given = {storage_id(x): i for i, x in copied if isinstance(x, Tensor) and x.numel()}

    def run(self, function: Callable[..., Any], variables: list[Any]) -> Any:
        """Call the function. Even if it raises, what it has done so far reaches the inputs.

        `variables` is the list of the variables' values that is among the inputs.
        """
        args, kwargs, values = self._call
        containers, result = Containers(self._copies), None
        positions = {id(x): i for i, x in enumerate(self._copies) if not isinstance(x, tuple)}
        for slot, value in zip(self._state.variables, values, strict=True):
            slot.set(value)
        try:
            with self._modes():
                result = function(*args, **kwargs)
        finally:
            values[:] = [slot.get() for slot in self._state.variables]
            self._outcome, self._leaves = containers.outcome(result, positions)
            self._overwritten = [i for i in self._given.values() if self._is_overwritten(i)]
            with torch.no_grad():
                for position in self._overwritten:
                    self._inputs[position].copy_(self._copies[position])
            result = self._outcome.apply(map(self._real, self._leaves), self._inputs)
            for slot, value in zip(self._state.variables, variables, strict=True):
                slot.set(value)
            for slot, before in self._state.found.fixed.values():
                if (now := slot.get()) is not before and isinstance(now, Tensor):
                    slot.set(
                        self._inputs[positions[id(now)]]
                        if id(now) in positions
                        else self._real(now)
                    )
        return result

    def draws_repeat(self) -> bool:
        """Whether the draws, made again in order, give the same values and the same last state."""
        draws, first_states = self.recorder.draws, self._generator_states
        if not {draw.generator for draw in draws} <= first_states.keys():
            return False
        last_states = {generator: generator.get_state() for generator in first_states}
        for generator, state in first_states.items():
            generator.set_state(state)
        checks = [draw.again().equal(draw.value) for draw in draws]
        for generator, state in last_states.items():
            checks.append(generator.get_state().equal(state))
            generator.set_state(state)
        return all(checks)

    def program(self, executables: dict[Executable, Executable]) -> tuple[Program, Expected]:
        """The program, and what torch got for it. It shares an equal one of the executables."""
        memory, conditions = self.recorder.memory, self._numbers.conditions
        for _, value in objects(self._outcome.structure):
            if id(value) not in self._state.found.reached:
                raise NotReplayableError(
                    f"returns or stores a new {type(value).__name__}. Keep to tensors, TensorDicts "
                    "and Python's own values"
                )
        written = (x.tensor for x in memory.outside() if x.before is not None)
        state = [x for x in written if storage_id(x) not in self._given]
        # Each new storage is one output, of which the results are views.
        results = {storage_id(self._copies[i]): whole(self._copies[i]) for i in self._overwritten}
        scalars = [Number(x.expected, x.source, self._numbers) for x in conditions]
        leaves = [self._leaf(x, results, scalars) for x in self._leaves]
        wanted = [whole(x) for x in results.values()]

        outputs = [memory.read(x) for x in (*state, *wanted)]
        numbers = (*(cast(x.source, torch.float64) for x in scalars), 0.0)
        graph, read = finish([*outputs, Node("stack", (numbers, 0))])
        available = dict(self._sources())
        sources = [available[node] for node in read]
        devices = {x.device for x in (*state, *wanted, *(x.example for x in sources))}
        executable = Executable(
            graph,
            inputs=tuple(Form.of(span(x.example)) for x in sources),
            outputs=tuple(Form.of(x) for x in (*state, *wanted)),
            device=_one_device(devices),
            precision=_PRECISIONS[torch.get_float32_matmul_precision()],
        )
        program = Program(
            tape=self._numbers.tape,
            executable=executables.setdefault(executable, executable),
            sources=sources,
            draws=self.recorder.draws,
            conditions=conditions,
            state=state,
            owners=[x for _, x in self._state.found.tensors if memory.is_written(x)],
            fresh=[*map(torch.empty_like, results.values())],
            overwritten=self._overwritten,
            with_history=[
                i
                for i, x in enumerate(leaves)
                if x.kind == "output" and self._leaves[i].requires_grad
            ],
            leaves=leaves,
            outcome=self._outcome,
        )
        named = {storage_id(x): name for name, x in reversed(self._state.found.tensors)}
        before = {storage_id(x.tensor): x.before for x in memory.outside()}
        expected = Expected(
            inputs=[span(x.example) for x in sources],
            outputs=[*state, *wanted],
            starts=[*(before[storage_id(x)] for x in state), *[None] * len(wanted)],
            names=[f"`{named.get(storage_id(x), 'a tensor')}`" for x in state]
            + [f"a result of shape {tuple(x.shape)}" for x in results.values()],
            scalars=[float(x.value) for x in scalars],
        )
        return program, expected

    def _stand_in(self, position: int, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return Number(value_of(value), position, self._numbers)
        if id(value) not in self._stand_ins:
            copy = value.clone() if is_dense(value) else viewer(value, 0)(span(value).clone())
            if copy.requires_grad:
                copy.register_hook(self._on_gradient)
            self._stand_ins[id(value)] = copy
        return self._stand_ins[id(value)]

    def _real(self, leaf: Any) -> Any:
        """A value of the outcome, without the copies and the `Number`s."""
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_complex():
            position = self._given.get(storage_id(leaf))
            return leaf if position is None else viewer(leaf)(self._inputs[position])
        return value_of(leaf)

    def _on_gradient(self, _: Tensor) -> None:
        self.recorder.failure = self.recorder.failure or (
            "sends a gradient into a tensor that was computed outside it. Detach that tensor, or "
            "compute it inside the function"
        )

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        calls = Calls(self.recorder)
        self._numbers.in_torch = calls.call
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._numbers, "in_torch", None)
            # Without these libraries, attention and recurrent layers run as plain operations.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            for library in (torch.backends.mkldnn, torch.backends.cudnn):
                stack.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False  # type: ignore[attr-defined]
            state = self._state
            stack.enter_context(
                steps_on_tape(state.found.schedulers, state.variables, self._numbers)
            )
            stack.enter_context(true_types(state.found.code))
            stack.enter_context(calls)
            stack.enter_context(self.recorder)
            yield

    def _is_overwritten(self, position: int) -> bool:
        copy, original = self._copies[position], self._inputs[position]
        if self.recorder.failure is None:
            return self.recorder.memory.is_written(copy)
        return not bool(((copy == original) | (copy.isnan() & original.isnan())).all())

    def _leaf(self, value: Any, results: dict[int, Tensor], scalars: list[Number]) -> Leaf:
        """Adds to the results or the scalars what the program must compute."""
        if type(value) is Number and isinstance(value.source, Node):
            scalars.append(value)
            return Leaf("scalar", len(scalars) - 1, type(value.value))
        if type(value) is Number:
            return Leaf("tape", value.source)
        if not isinstance(value, Tensor) or not value.numel():
            return Leaf("fixed", value)
        if (storage := storage_id(value)) in self._given:
            return Leaf("tape", self._given[storage], viewer(value))
        if self.recorder.memory.is_outside(value):
            return Leaf("fixed", value)  # A view of the state, which follows it.
        is_whole = is_dense(value) and value.nbytes == value.untyped_storage().nbytes()
        first = results.setdefault(storage, value if is_whole else whole(value))
        return Leaf("output", [*results].index(storage), None if first is value else viewer(value))

    def _sources(self) -> Iterator[tuple[Node | None, Source]]:
        for block in self.recorder.memory.outside():
            start = block.tensor if block.before is None else block.before
            if (position := self._given.get(storage_id(block.tensor))) is None:
                yield block.start, Source("state", block.tensor, start)
            else:
                example = viewer(self._copies[position].detach())(start)
                yield block.start, Source("given", position, example)
        for index, draw in enumerate(self.recorder.draws):
            yield draw.node, Source("draw", index, draw.value)
        passed = self._numbers.passed
        values = torch.tensor(list(passed.values()), dtype=torch.float64)
        yield self._numbers.vector, Source("numbers", list(passed), values)


# torch's settings for products of float32 matrices, in JAX's words. A CPU ignores both.
_PRECISIONS = {"highest": "highest", "high": "tensorfloat32", "medium": "bfloat16"}


def _one_device(devices: set[torch.device]) -> torch.device:
    """Beside an accelerator's tensors there may be some on the CPU, such as Adam's step count."""
    accelerators = {device for device in devices if device.type != "cpu"}
    if len(accelerators) > 1:
        raise NotReplayableError(f"uses several devices: {', '.join(map(str, accelerators))}")
    return next(iter(accelerators), torch.device("cpu"))
