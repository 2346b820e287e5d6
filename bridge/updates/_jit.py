"""Choosing the program for a call, or running the call in torch and learning from it."""

import contextvars
import functools
import types
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from bridge.updates import _check, _refusals
from bridge.updates._executable import Executable
from bridge.updates._graph import NotReplayableError
from bridge.updates._program import Program
from bridge.updates._recording import Recording
from bridge.updates._rewrites import scans_as_loops
from bridge.updates._state import Change, State
from bridge.updates._trees import Structure, flatten, nodes, objects
from bridge.updates._walk import Slot, Walk
from bridge.updates._watcher import Watcher

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Of programs, and of objects among the arguments. Past that all are dropped, to bound the memory.
_MOST_KEPT = 64
_RUNNING = contextvars.ContextVar["_Jitted | None"]("bridge.jit", default=None)


def jit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a torch update, with its backward pass and optimisers, as one XLA program.

    The first calls run in torch while they are recorded. Each new program is compared with what
    torch computed in that call, and later calls replay it. torch keeps all the state: after each
    call the weights, buffers, gradients and optimiser state are in the script's own tensors.

    Args:
        function: It takes and returns tensors, TensorDicts and Python's own values, and may use
            any modules, optimisers and Python state.

    Raises:
        ValueError: At a call, if the function cannot be replayed, needs ever new programs, or
            differs from torch. The message names the line or the variable, and the way out. That
            call's update has been made, once, in torch.

    Examples:
        >>> net = torch.nn.Linear(3, 1)
        >>> sgd = torch.optim.SGD(net.parameters(), lr=0.1)
        >>> @jit
        ... def update(x):
        ...     loss = (net(x) - 1).square().mean()
        ...     sgd.zero_grad()
        ...     loss.backward()
        ...     sgd.step()
        ...     return loss.item()
        >>> [update(torch.ones(8, 3)) for _ in range(20)][-1] < 1e-6
        True
    """
    if not callable(function):
        raise TypeError(f"bridge.jit takes a function; got a {type(function).__name__}")
    return _Jitted(function)


class _Call(NamedTuple):
    """One call, flattened.

    Attributes:
        values: Those of the variables. A program stores their next ones in this list.
        inputs: The parts of the arguments and of `values`.
        key: The structure of those, the global modes and the repeated tensors. A program has one.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values: list[Any]
    inputs: list[Any]
    key: tuple[Structure, tuple[Any, ...], tuple[Any, ...]]


class _Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        has_attributes = isinstance(function, types.FunctionType)
        functools.update_wrapper(self, function, updated=["__dict__"] * has_attributes)
        self._function = function
        self._refusals = _refusals.Refusals(getattr(function, "__name__", type(function).__name__))
        self._watcher = Watcher()
        self._changing: dict[Any, Slot] = {}
        self._last_inputs: dict[str, Structure] = {}
        self._state: State
        self._forget()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of an object that holds its own jitted method must train the copy."""
        return _Jitted, (self._function,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (outer := _RUNNING.get()) is not None:  # It becomes part of the outer function.
            outer._roots[id(self._function)] = self._refusals.name, self._function
            return self._function(*args, **kwargs)
        self._refusals.calls += 1
        cause = None if self._state.is_unchanged() else _refusals.changed_by_script(self._adapt())
        variables = self._state.variables
        before = [slot.read(slot.owner, slot.key) for slot in variables]
        values, inputs = before.copy(), list[Any]()
        key = flatten((args, kwargs, values), inputs), self._modes(), self._state.repeats(inputs)
        programs = self._programs.get(key, [])
        unmet: Any = None
        for program in programs:
            if type(answer := program(inputs)) is tuple:
                for slot, old, new in zip(variables, before, values, strict=True):
                    if new is not old:
                        slot.set(new)
                if unmet:  # The next call is most likely to take the same branches.
                    programs.insert(0, programs.pop(programs.index(program)))
                return answer[0]
            unmet = unmet or answer

        failure, count = self._failures.get((key, unmet), (None, 0))
        if failure and count > 1:  # A rare branch that prints, say. Recording it again is no use.
            result = self._function(*args, **kwargs)
        else:
            call = _Call(args, kwargs, values, inputs, key)
            cause = cause or (_refusals.unmet_condition(unmet) if unmet else self._news(call))
            result, latest = self._learn(call)
            failure, count = latest, count + 1 if latest == failure else 1
            self._failures[key, unmet] = failure, count
        if failure:
            self._refusals.note_failure(failure)
        elif cause:
            self._refusals.note_miss(cause)
        return result

    def _learn(self, call: _Call) -> tuple[Any, str | None]:
        """Run the call in torch, and keep a program of it. Returns the result and any failure."""
        roots = {id(x): (name, x) for name, x in self._named(objects, call)}
        if not roots.keys() <= self._roots.keys():
            self._roots |= roots
            self._adapt()
        state, generators = self._state, self._state.generator_states()
        # The first call lets lazy parts start, and shows which code there is. So does one that
        # brings a new object with variables of its own.
        is_recorded = self._refusals.calls > 1 and len(state.variables) == len(call.values)
        recording = Recording(state, call.key[0], call.inputs) if is_recorded else None
        try:
            result = self._run_in_torch(call, recording)
        finally:
            changes = self._adapt()

        if recording and recording.recorder.unsupported:
            raise self._refusals.error(recording.recorder.failure or "")
        modes, drawn = self._modes(), state.generator_states().items() - generators.items()
        failures = (
            *(f"draws from {name}. Draw with torch, or outside the function" for name, _ in drawn),
            self._watcher.effect,
            recording and recording.recorder.failure,
            self._state.found.obstacle,
            _refusals.changed_by_function(changes),
            modes[: len(call.key[1])] != call.key[1] and "leaves a global mode changed",
        )
        failure = next((x for x in failures if x), None)
        # What this call has been the first to reach may have changed unseen.
        is_complete = not changes and state.covers(self._state) and modes == call.key[1]
        is_complete = is_complete and state.repeats(call.inputs) == call.key[2]
        if recording and is_complete and not failure:
            try:
                self._keep(recording, call)
            except NotReplayableError as error:
                failure = str(error)
        held: tuple[Sized, ...] = (
            self._roots,
            self._executables,
            self._failures,
            *self._programs.values(),
        )
        if max(map(len, held)) > _MOST_KEPT:
            self._forget()
        return result, failure

    def _run_in_torch(self, call: _Call, recording: Recording | None) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._watcher.watching(is_paused=lambda: recording and recording.recorder.depth):
                return self._function(*args, **kwargs)

        token = _RUNNING.set(self)
        try:
            with scans_as_loops():
                if recording:
                    return recording.run(watched, call.values)
                return watched(*call.args, **call.kwargs)
        finally:
            _RUNNING.reset(token)

    def _keep(self, recording: Recording, call: _Call) -> None:
        """Check the recording's program against the call, and keep it."""
        if self._watcher.has_rewound and not recording.draws_repeat():
            raise NotReplayableError(
                "sets a generator's state around a draw. Draw outside that part"
            )
        program, expected = recording.program(self._executables)
        if program.is_aliased(call.inputs):
            raise self._refusals.error(
                "writes in place to memory that an argument shares with another tensor, and this "
                "call has not seen that. Pass a clone"
            )
        if unmet := program.unmet(_check.run_on(program.executable, expected.inputs)[0]):
            raise NotReplayableError(_refusals.inexact_condition(unmet))
        if difference := _check.gap(program.executable, expected):
            raise ValueError(
                f"bridge.jit's program for `{self._refusals.name}` is not what torch computed: "
                f"{difference}. torch's result stands. Run this function without bridge.jit."
            )
        self._programs.setdefault(call.key, []).insert(0, program)

    def _adapt(self) -> list[Change]:
        """Walk the state again. Executables stay, so a program that is dropped soon comes back."""
        before, changes = self._state, list(self._state.changes())
        self._changing |= {x.slot.identity: x.slot for x in changes if x.slot}
        self._state = State(Walk(self._roots.values(), self._watcher, self._changing))
        if changes or not before.has_variables_of(self._state):
            self._programs.clear()
        return changes

    def _forget(self) -> None:
        self._roots = {id(self._function): (self._refusals.name, self._function)}
        self._programs: dict[Any, list[Program]] = {}
        self._executables: dict[Executable, Executable] = {}
        self._failures: dict[Any, tuple[str | None, int]] = {}
        self._state = State(Walk(self._roots.values(), self._watcher, self._changing))

    def _modes(self) -> tuple[Any, ...]:
        """The global settings that decide what torch, tensordict and TorchRL compute."""
        return (
            torch.is_grad_enabled(),
            torch.is_anomaly_enabled(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            *[mode.get_mode() for mode in self._watcher.modes],
        )

    def _named(self, find: Callable[..., Iterable[Any]], call: _Call) -> list[tuple[str, Any]]:
        """What `find` finds in the arguments and the variables, with names."""
        args, kwargs, values = call.key[0][-1]
        names = (slot.name for slot in self._state.variables)
        parts = [("args", args), ("kwargs", kwargs), *zip(names, values[-1], strict=False)]
        return [pair for name, part in parts for pair in find(part, name)]

    def _news(self, call: _Call) -> str:
        """What sets this call's inputs apart from those of the last one that needed a program."""
        earlier, self._last_inputs = self._last_inputs, dict(self._named(nodes, call))
        changed = [name for name, now in self._last_inputs.items() if earlier.get(name, now) != now]
        return _refusals.new_input(changed[-1]) if changed else "its state never settles"
