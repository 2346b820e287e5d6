"""`bridge.jit`: a torch update, recorded while it runs and then replayed as one XLA program.

A call that no program fits runs in torch, so it is right whatever the function does. Meanwhile:

- `_watcher` notes the Python code that runs, and `_walk` finds all that this code can read;
- `_state` tells when any of that changes;
- `_recorder` turns the tensor operations into a graph, over the memory model in `_memory`;
- `_numbers` follows Python's numbers, and keeps each branch that they take as a condition.

`_recording` joins these into a `_program`, which `_check` compares with what torch just computed.
"""

from bridge.updates._jit import jit

__all__ = ["jit"]
