"""Choosing the program for a call, or running the call in torch and learning from it."""

import collections
import contextvars
import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from bridge.updates import _check
from bridge.updates._executable import Executable
from bridge.updates._graph import NotReplayableError
from bridge.updates._program import Program
from bridge.updates._recording import Recording
from bridge.updates._state import Change, Slot, State
from bridge.updates._trees import Structure, flatten, nodes, objects
from bridge.updates._watcher import Watcher

Arguments, Result = ParamSpec("Arguments"), TypeVar("Result")

# Within `_WINDOW` calls, how often one cause may keep a call from becoming a program, and how
# often one cause may need a new program. Optimisers and lazy modules do the former as they start.
_WINDOW, _MOST_FAILURES, _MOST_MISSES = 100, 3, 10
_MOST_PROGRAMS = 64
_BRANCHES = "Keep it in a tensor and choose with torch.where, or compute it outside and pass it in"
_PADS_EPISODES = re.compile(r"torchrl.(objectives.value|modules.tensordict_module.rnn)")
_PADDING = (
    "TorchRL pads each episode there. Give its estimators vectorized=False, and its recurrent "
    "modules recurrent_backend='scan', recurrent_recompute='full'"
)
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
    jitted = _Jitted(function)

    @functools.wraps(function, updated=())
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return jitted(args, kwargs)

    return call


class _Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._watcher = Watcher()
        self._calls = 0
        self._causes = collections.deque[tuple[int, str]]()
        self._last_key: tuple[Any, ...] | None = None
        self._changing: dict[Any, Slot] = {}
        self._forget()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (outer := _RUNNING.get()) is not None:  # It becomes part of the outer function.
            outer._roots[id(self._function)] = self._name, self._function
            return self._function(*args, **kwargs)
        self._calls += 1
        cause = None if self._state.is_unchanged() else self._notice_changes()
        variables = self._state.variables
        before = [slot.read(slot.owner, slot.key) for slot in variables]
        values, inputs = before.copy(), list[Any]()
        key = flatten((args, kwargs, values), inputs), self._modes()
        unmet, programs = None, self._programs.get(key, [])
        for program in programs:
            if type(answer := program(inputs)) is tuple:
                for slot, old, new in zip(variables, before, values, strict=True):
                    if new is not old:
                        slot.write(slot.owner, slot.key, new)
                if unmet:  # The next call is most likely to take the same branches.
                    programs.insert(0, programs.pop(programs.index(program)))
                return answer[0]
            unmet = unmet or answer
        if unmet:
            advice = _PADDING if _PADS_EPISODES.search(unmet.line) else _BRANCHES
            cause = f"the value that it needs at {unmet.line} keeps changing. {advice}"
        return self._learn(args, kwargs, key, inputs, values, cause or self._difference(key))

    def _learn(
        self,
        args: Any,
        kwargs: Any,
        key: Any,
        inputs: list[Any],
        values: list[Any],
        cause: str | None,
    ) -> Any:
        """Run the call in torch, and keep a program of it if it can be replayed."""
        self._last_key, self._kept = key, self._kept + 1
        new = {
            id(x): (name, x) for name, x in self._named(objects, key[0]) if id(x) not in self._roots
        }
        self._roots |= new
        if new:
            self._state = self._walk()
        state, generators = self._state, self._state.generator_states()
        # The first call lets lazy parts start, and shows which code there is. So does one that
        # brings a new object with variables of its own.
        is_recorded = self._calls > 1 and len(state.variables) == len(values)
        recording = Recording(state, key[0], inputs) if is_recorded else None
        try:
            result = self._run_in_torch(recording, args, kwargs)
        finally:
            for slot, value in zip(state.variables, values, strict=True) if recording else ():
                slot.set(value)
            changes = list(state.changes())
            self._adapt(changes)
        failure = self._watcher.effect or (recording and recording.recorder.failure)
        for name, value in state.generator_states().items():
            if value != generators[name]:
                failure = f"draws from {name}. Draw with torch, or outside the function"
        failure = failure or self._state.obstacle or _describe(changes)
        if key[1] != self._modes()[: len(key[1])]:
            failure = "leaves a global mode changed. Set it in a `with` block"
        is_complete = not changes and state.covers(self._state) and key[1] == self._modes()
        if recording and recording.recorder.unsupported:
            failure = recording.recorder.failure or ""
            advice = f" {_PADDING}." if _PADS_EPISODES.search(failure) else ""
            raise ValueError(f"bridge.jit cannot compile `{self._name}`: it {failure}.{advice}")
        if recording and is_complete and not failure:
            failure = self._keep(recording, key, inputs)
        if failure and self._has_recurred(failure, _MOST_FAILURES):
            raise ValueError(f"bridge.jit cannot compile `{self._name}`: it {failure}.")
        if cause and self._has_recurred(cause, _MOST_MISSES):
            raise ValueError(f"bridge.jit records `{self._name}` again and again, because {cause}.")
        if self._kept > _MOST_PROGRAMS:
            self._forget()
        return result

    def _run_in_torch(self, recording: Recording | None, args: Any, kwargs: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._watcher.watching(lambda: recording and recording.recorder.depth):
                return self._function(*args, **kwargs)

        token = _RUNNING.set(self)
        try:
            return recording.run(watched) if recording else watched(*args, **kwargs)
        finally:
            _RUNNING.reset(token)

    def _keep(self, recording: Recording, key: Any, inputs: list[Any]) -> str | None:
        """Check the recording's program and keep it. Returns the reason if there can be none."""
        states = recording.generator_states
        if self._watcher.has_rewound and not recording.recorder.draws_repeat(states):
            return "sets a generator's state around a random draw. Draw outside that part"
        try:
            program, expected = recording.program(self._executables)
        except NotReplayableError as error:
            return str(error)
        if program.is_aliased(inputs):
            raise ValueError(
                f"bridge.jit cannot compile `{self._name}`: it writes in place to memory that an "
                "argument shares with another tensor, and this call has not seen that. Pass a clone."
            )
        if unmet := program.unmet(_check.run_on(program.executable, expected.inputs)[0]):
            if not isinstance(
                unmet.expected, float
            ):  # Once, it may be a tie that rounding decides.
                return f"takes another branch at {unmet.line} than its program. Run it in torch"
            return (
                f"needs the exact value of a computed tensor at {unmet.line}. Return the tensor, "
                "or read it with `item`"
            )
        if difference := _check.gap(program.executable, expected):
            raise ValueError(
                f"bridge.jit's program for `{self._name}` is not what torch computed: {difference}. "
                "torch's result stands. Run this function without bridge.jit."
            )
        program.release_examples()
        self._programs.setdefault(key, []).insert(0, program)
        return None

    def _notice_changes(self) -> str | None:
        """Follow what the script has changed since the last call."""
        changes = list(self._state.changes())
        self._adapt(changes)
        if name := next((change.name for change in changes if change.slot is None), None):
            return (
                f"`{name}` keeps changing between calls. Keep what the function reads in tensors "
                "and numbers, apart from what it does not read"
            )
        return None

    def _adapt(self, changes: list[Change]) -> None:
        """The compiled executables stay, so a program that is recorded again costs little."""
        self._changing |= {x.slot.identity: x.slot for x in changes if x.slot}
        before, self._state = self._state, self._walk()
        if changes or not before.has_variables_of(self._state):
            self._programs.clear()

    def _walk(self) -> State:
        return State(self._roots.values(), self._watcher, self._changing)

    def _forget(self) -> None:
        self._roots = {id(self._function): (self._name, self._function)}
        self._programs: dict[Any, list[Program]] = {}
        self._executables: dict[Executable, Executable] = {}
        self._kept, self._state = 0, self._walk()

    def _modes(self) -> tuple[Any, ...]:
        """The global settings that decide what torch, tensordict and TorchRL compute."""
        autocast = torch._C._is_any_autocast_enabled() and [
            torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")
        ]
        return (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            autocast and tuple(autocast),
            *[mode.get_mode() for mode in self._watcher.modes],
        )

    def _named(self, walk: Any, structure: Structure) -> list[tuple[str, Any]]:
        args, kwargs, values = structure[-1]
        names = (slot.name for slot in self._state.variables)
        parts = [("args", args), ("kwargs", kwargs), *zip(names, values[-1], strict=False)]
        return [pair for name, part in parts for pair in walk(part, name)]

    def _difference(self, key: Any) -> str | None:
        """What sets this call apart from the last one that needed a program."""
        earlier = dict(self._named(nodes, self._last_key[0])) if self._last_key else {}
        for name, now in reversed(self._named(nodes, key[0])):
            if earlier.get(name, now) != now:
                return (
                    f"`{name}` keeps changing its shape or its identity. Pass tensors of a few "
                    "shapes, numbers and flags, and leave out what the function does not read"
                )
        return "it never settles" if self._last_key else None

    def _has_recurred(self, cause: str, most: int) -> bool:
        self._causes.append((self._calls, cause))
        while self._causes[0][0] <= self._calls - _WINDOW:
            self._causes.popleft()
        return sum(known == cause for _, known in self._causes) >= most


def _describe(changes: list[Change]) -> str | None:
    """A change of the function's own that no program could repeat."""
    name = next((change.name for change in changes if change.slot is None), None)
    if name and name.endswith(".data"):
        return f"replaces `{name}`. Write into it instead, with `copy_`"
    return name and f"changes `{name}`. Return the values, and store them outside the function"
