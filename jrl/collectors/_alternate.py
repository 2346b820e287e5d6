"""A jitted function and a Python one in turn, inside one compiled call on a CPU.

Entering XLA costs more than a small policy does, so the compiled loop calls Python instead.

Python is only ever called on the caller's own thread, to which a simulator's graphics context may
be bound. If XLA has moved to another thread, the loop ends, and the caller takes that turn and
enters it again. The same program thus computes every turn, whatever the timing.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jrl._common.transfer import Packed

_thread = threading.local()


@dataclasses.dataclass
class _Host:
    """Python's side of one call. `inputs` is None once it has ended."""

    respond: Callable[[Packed], Packed | None]
    inputs: Packed | None
    error: BaseException | None = None


def alternate(
    function: Any, weights: Any, static: Any, inputs: Packed, respond: Callable[[Packed], Any]
) -> None:
    """Repeat `inputs = respond(function(weights, inputs, static))`, until they are None."""
    host = _Host(respond, inputs)
    outer, _thread.host = getattr(_thread, "host", None), host  # An env may itself collect.
    try:
        while host.inputs is not None:
            outputs = _enter(function, weights, static, host.inputs)
            if host.error is not None:
                raise host.error
            if host.inputs is not None:
                host.inputs = respond(outputs)
    finally:
        _thread.host = outer


def _enter(*arguments: Any) -> Packed:
    try:
        return jax.block_until_ready(_loop(*arguments))
    except Exception as error:
        # Ctrl-C can strike in JAX's own code around the callback. That keeps only its text, in an
        # error whose type depends on whether the program has run before.
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


# XLA turns to other threads when many operations are ready at once. With this schedule they wait
# for each other's memory, and one packed array each way leaves fewer of them.
_ONE_BY_ONE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


@jax.jit(static_argnums=(0, 2), compiler_options=_ONE_BY_ONE)
def _loop(function: Any, weights: Any, static: Any, inputs: Packed) -> Packed:
    """Return the last outputs, which Python has not seen unless it has ended."""
    like, packing = function.eval_shape(weights, inputs, static), inputs.packing

    def take_turn(_: Any, results: Any, words: Any, going_on: Any) -> None:
        go_on, host = np.asarray(results[1]), getattr(_thread, "host", None)
        go_on[...] = False
        if host is None:
            return
        try:
            host.inputs = host.respond(Packed(np.asarray(words).copy(), like.packing))
            if host.inputs is not None:
                np.asarray(results[0])[...] = host.inputs.words
                go_on[...] = True
        except BaseException as error:
            host.error = error

    def turn(carry: Any) -> Any:
        """The carry is the inputs' words with the flag to go on, and the latest outputs."""
        outputs = function(weights, Packed(carry[0][0], packing), static)
        # A declared side effect would make each entry much slower. Instead each call reads what the
        # last one gave, so that XLA cannot move it out of the loop where the outputs are constant.
        return buffer_callback(take_turn, carry[0])(outputs.words, carry[0][1]), outputs

    first = (inputs.words, jnp.bool(True)), jax.tree.map(jnp.zeros_like, like)
    return jax.lax.while_loop(lambda carry: carry[0][1], turn, first)[1]
