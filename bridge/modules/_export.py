"""Recording what a torch function computes, with `torch.export`, as a `Graph`."""

import operator
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from bridge.data._conversion import to_jax
from bridge.modules._schemas import STORAGE, bind, operation_key
from jrl._aten.graph import Constant, Graph, Step, Value, Weight
from jrl._aten.operations import OPERATIONS


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers. One that is tied has its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def describe(module: nn.Module, name: str) -> str:
    """How messages call a submodule."""
    kind = type(module.get_submodule(name)).__name__
    return f"'{name}' ({kind})" if name else f"the {kind}"


def record(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[Graph, dict[str, Tensor]]:
    """The graph of a function that uses `module`, for any length of the inputs' first axis.

    Returns:
        The graph, and the tensors that it knows by name: the floats among the module's.
    """
    try:
        program, one_row = _export(module, function, inputs), False
    except _FixedBatch:
        program, one_row = _export(module, function, [x[:1] for x in inputs]), True
    if not all(map(_translates, program.graph.nodes)):
        program = _simplified(program)
    translation = _Translation(module, program)
    return translation.graph(one_row), translation.weights


class _FixedBatch(Exception):
    """The function reads the batch size as a plain number, as `len(x)` does."""


class _Exported(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.root, self.function = module, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def _export(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> ExportedProgram:
    batch = torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in inputs),) if len(inputs[0]) > 1 else None
    try:
        with warnings.catch_warnings():  # torch's recurrent layers set off a warning of its own.
            warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
            return torch.export.export(
                _Exported(module, function), tuple(inputs), dynamic_shapes=shapes, strict=False
            )
    except GuardOnDataDependentSymNode as error:
        raise ValueError(
            f"{_culprit(module, error)} has control flow that depends on its data, which a "
            "compiled program cannot follow. Write it with torch.where."
        ) from error
    except Exception as error:
        if shapes and "specialized it to be a constant" in str(error):
            raise _FixedBatch from error
        raise ValueError(
            f"torch.export cannot record {_culprit(module, error)} for every batch size: "
            f"{str(error).strip().partition('For more information')[0]}"
        ) from error


def _culprit(module: nn.Module, error: BaseException) -> str:
    """The innermost submodule that was running, with the line that it was at."""
    names = {id(part): name for name, part in module.named_modules()}
    found = describe(module, "")
    for frame, line in traceback.walk_tb(error.__traceback__):
        if (name := names.get(id(frame.f_locals.get("self")))) is not None:
            found = f"{describe(module, name)}, at {frame.f_code.co_filename}:{line},"
    return found


def _operation(target: Any) -> str | None:
    """The key in `OPERATIONS`."""
    if isinstance(target, torch._ops.OpOverload):
        return operation_key(target.__name__) if target.namespace == "aten" else None
    name = getattr(target, "__name__", "")
    return name if name in OPERATIONS and target is getattr(operator, name, None) else None


def _out_of_place(node: fx.Node) -> str | None:
    """The key of an in-place operation, such as `relu_`, on a tensor that nothing else reads."""
    name, source = str(node.target).removeprefix("aten.").partition("_.")[0], node.args[0]
    schema = getattr(getattr(source, "target", None), "_schema", None)
    if schema is None or not isinstance(source, fx.Node) or name not in OPERATIONS:
        return None
    return name if len(source.users) == 1 and schema.returns[0].alias_info is None else None


def _is_assertion(node: fx.Node) -> bool:
    return str(node.target).startswith(("aten._assert", "aten.sym_constrain"))


def _translates(node: fx.Node) -> bool:
    if node.op != "call_function" or _is_assertion(node):
        return True
    return bool(_operation(node.target) or (node.args and _out_of_place(node)))


def _simplified(program: ExportedProgram) -> ExportedProgram:
    """Have torch rewrite writes in place, and unknown operations in terms of simpler ones."""
    graph = program.graph
    # The rewrite inlines blocks under `torch.no_grad`, and would forget that they stop gradients.
    blocks = torch.ops.higher_order.wrap_with_set_grad_enabled
    for block in graph.find_nodes(op="call_function", target=blocks):
        for result in () if block.args[0] else list(block.users):
            with graph.inserting_after(result):
                detached = graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            result.replace_all_uses_with(detached, lambda user, new=detached: user is not new)
    program.graph_module.recompile()
    table = torch.export.default_decompositions()
    for target in [target for target in table if _operation(target)]:
        table.pop(target)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # From torch's own use of its pytrees.
        return program.run_decompositions(table)


class _Translation:
    """Gathers the steps and weights that the results asked for depend on."""

    def __init__(self, module: nn.Module, program: ExportedProgram) -> None:
        signature = program.graph_signature
        self.module, self.program = module, program
        self.names = {id(tensor): name for name, tensor in named_tensors(module).items()}
        self.targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        self.known: dict[str, Any] = {x: Value(i) for i, x in enumerate(signature.user_inputs)}
        self.first_step = len(self.known)
        self.steps: list[Step] = []
        self.weights: dict[str, Tensor] = {}

    def graph(self, one_row: bool) -> Graph:
        results = self.program.graph.output_node().args[0]
        specs = self.program.graph_signature.output_specs
        outputs = [x for x, s in zip(results, specs, strict=True) if s.kind.name == "USER_OUTPUT"]
        needed = set(outputs)
        for node in reversed(self.program.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        for node in self.program.graph.nodes:
            if node in needed and node.name not in self.known and node.op != "get_attr":
                translate = self._tensor if node.op == "placeholder" else self._call
                self.known[node.name] = translate(node)
        return Graph(tuple(self.steps), self._argument(outputs), one_row)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        return self.known[argument.name] if isinstance(argument, fx.Node) else argument

    def _tensor(self, node: fx.Node) -> Weight | Constant:
        target = self.targets[node.name]
        if target is None or (tensor := self.program.constants.get(target)) is None:
            tensor = operator.attrgetter(str(target).removeprefix("root."))(self.module)
        if id(tensor) in self.names and tensor.is_floating_point():
            self.weights[self.names[id(tensor)]] = tensor
            return Weight(self.names[id(tensor)])
        if tensor.requires_grad:
            raise ValueError(
                f"{self._origin(next(iter(node.users)))} uses a trainable tensor of shape "
                f"{tuple(tensor.shape)} that is none of the module's parameters. Register it, "
                "with nn.Parameter or nn.ModuleList."
            )
        return Constant.of(to_jax(tensor))

    def _call(self, node: fx.Node) -> Value:
        target: Any = node.target
        operation = _operation(target) or (_out_of_place(node) if node.args else None)
        if operation is None:
            random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
            cause = (
                "draws random numbers, which a network cannot. Return the distribution instead."
                if random
                else "has no counterpart in JAX here"
            )
            raise ValueError(f"{self._origin(node)} calls '{target}', which {cause}")
        given = _bound(node)
        arguments = [value for name, value in given.items() if name not in STORAGE]
        if operation == "squeeze":  # Not the batch axis, even when its length is 1.
            arguments = [arguments[0], _unit_axes(*arguments)]
        value = self._add(operation, self._argument(arguments), node)
        if "dtype" in given or operation in ("to", "type_as"):
            dtype = str(node.meta["val"].dtype).removeprefix("torch.")
            return self._add("astype", (value, dtype), node)
        return value

    def _add(self, operation: str, arguments: tuple[Any, ...], node: fx.Node) -> Value:
        self.steps.append(Step(operation, arguments, self._origin(node)))
        return Value(self.first_step + len(self.steps) - 1)

    def _origin(self, node: fx.Node) -> str:
        names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
        known = dict(self.module.named_modules(remove_duplicate=False))
        inner = [x for x in (name.removeprefix("root.") for name in names) if x in known]
        return describe(self.module, inner[-1] if inner else "")


def _bound(node: fx.Node) -> Mapping[Any, Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return dict(enumerate(node.args))
    return bind(node.target, node.args, node.kwargs)


def _unit_axes(node: fx.Node, axes: Any = None) -> list[int]:
    shape = node.meta["val"].shape
    axes = range(len(shape)) if axes is None else [axes] if isinstance(axes, int) else axes
    return [axis for axis in axes if shape and isinstance(shape[axis], int) and shape[axis] == 1]
