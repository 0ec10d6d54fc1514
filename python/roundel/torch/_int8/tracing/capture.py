"""Tracing a copy of the user's model with torch.export, for any batch size."""

import copy
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from roundel._bridge import private
from roundel.torch._int8.program import Input, Ref, Signature, Values, fill
from roundel.torch._int8.tracing.checkpointing import ThroughCheckpoints
from roundel.torch._int8.tracing.mutation import remove_mutation

_PREFIX = "layers."
_AMPLE_BATCH = 1024  # torch may itself bound the batch, far above this, to pick a kernel.
_PLAIN = (type(None), bool, int, float, str, torch.dtype)


@dataclass
class Capture:
    nodes: list[fx.Node]  # In order, without the output.
    signature: Signature
    state: dict[str, str]  # From a node's name to a path in `tensors`.
    tensors: dict[str, Any]
    result: Any
    batch: set[str]  # The symbols of the batch size.
    in_place: set[fx.Node]  # Calls that must run as they are, and in their order.
    graph: fx.Graph
    registered: set[str]  # The paths in `tensors` of parameters and buffers.


def modules_of(node: fx.Node) -> list[str]:
    """The paths of the user's modules that were running, outermost first."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [path.removeprefix(_PREFIX) for path in paths if path.startswith(_PREFIX)]


def is_added(node: fx.Node) -> bool:
    """Whether it stands for steps that only training takes."""
    return "training" in node.meta and bool(node.meta["training"].calls)


def in_eval(node: fx.Node) -> fx.Node:
    """The call whose value it has in eval mode."""
    return node.all_input_nodes[0] if is_added(node) else node


class Example:
    """The example inputs, taken apart into tensors and a template of the arguments."""

    def __init__(self, model: nn.Module, example_inputs: object) -> None:
        self.tensors: dict[str, Tensor] = {}
        positional, keywords = _arguments(model, example_inputs)
        self.templates = {
            name: _template(name, argument, self.tensors)
            for name, argument in (positional | keywords).items()
        }
        self.inputs = _inputs(self.tensors)
        args = [self.templates[key] for key in positional]
        kwargs = {key: self.templates[key] for key in keywords}
        self.arguments: Callable[[Values], Any] = lambda values: fill((args, kwargs), values)


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, which notes how its result is laid out."""

    def __init__(self, model: nn.Module, example: Example, results: list[Any]) -> None:
        super().__init__()
        self.layers = model
        self.arguments, self.note = example.arguments, results.append

    def forward(self, tensors: dict[str, Tensor]) -> list[Any]:
        args, kwargs = self.arguments(tensors)
        outputs: list[Any] = []

        def refer(leaf: object) -> object:
            if isinstance(leaf, _PLAIN):
                return leaf
            if not isinstance(leaf, Tensor | torch.SymInt):
                raise TypeError(f"it returns a {type(leaf).__name__}, which is not a tensor")
            outputs.append(leaf)
            return Ref(str(len(outputs) - 1))

        with ThroughCheckpoints():
            result = self.layers(*args, **kwargs)
        self.note(private.tree_map(refer, result))
        return outputs


def capture(model: nn.Module, example: Example) -> Capture:
    """Trace `model` in the modes that it has. The result holds its very tensors."""
    examples, inputs = example.tensors, example.inputs
    results: list[Any] = []
    exported = _export(_Flat(model, example, results), examples, inputs)

    graph = exported.graph
    state, tensors, placeholders = _state(exported)
    named = dict(zip(examples, placeholders, strict=True))
    sizes = _batch_sizes(named, inputs, exported.range_constraints)
    _take_batch_from_inputs(graph, sizes)
    in_place = remove_mutation(graph, {node for node in graph.nodes if node.name in state})

    *nodes, output = graph.nodes
    outputs = {str(index): Ref(node.name) for index, node in enumerate(output.args[0])}
    signature = Signature(
        fill(example.templates, {name: Ref(node.name) for name, node in named.items()}),
        {node.name: inputs[name] for name, node in named.items()},
    )
    result = fill(results[-1], outputs)
    members = exported.graph_signature.parameters, exported.graph_signature.buffers
    registered = {path.removeprefix(_PREFIX) for paths in members for path in paths}
    return Capture(
        nodes, signature, state, tensors, result, set(sizes), in_place, graph, registered
    )


def _arguments(model: nn.Module, example: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The example's positional and keyword arguments, both by name."""
    if not isinstance(example, Tensor | tuple | list | Mapping):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword arguments, "
            f"not {type(example).__name__}"
        )
    signature = inspect.signature(model.forward)
    args = () if isinstance(example, Mapping) else example
    args = (args,) if isinstance(args, Tensor) else args
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"example_inputs do not fit the model's forward: {error}") from None
    parameters = signature.parameters
    names = [key for key, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    ordered = {key: kwargs[key] for key in parameters if key in kwargs} | kwargs
    return dict(zip(names, args, strict=False)), ordered


def _template(name: str, argument: object, examples: dict[str, Tensor]) -> Any:
    """`argument` with a Ref for each tensor, which goes into `examples`."""

    def refer(path: Any, leaf: object) -> object:
        if isinstance(leaf, _PLAIN):
            return leaf
        if not isinstance(leaf, Tensor):
            raise TypeError(f"example input {name!r} holds a {type(leaf).__name__}, not a tensor")
        key = name + private.keystr(path)
        examples[key] = leaf.detach().cpu()
        return Ref(key)

    return private.tree_map_with_path(refer, argument)


def _inputs(examples: dict[str, Tensor]) -> dict[str, Input]:
    """The batch is axis 0 of the first tensor, and of each other that has its size there."""
    batch = next((len(x) for x in examples.values() if x.ndim), 0)
    if not batch:
        raise ValueError("example_inputs must hold a tensor with at least one sample along axis 0")
    return {
        name: Input(name, (None, *x.shape[1:]) if x.shape[:1] == (batch,) else (*x.shape,), x.dtype)
        for name, x in examples.items()
    }


def copy_of(model: nn.Module) -> nn.Module:
    """On the CPU and in eval mode."""
    # The older weight norm leaves a computed weight on its module, which deepcopy refuses.
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    model = copy.deepcopy(model, memo).cpu()
    model.eval()
    for module in model.modules():
        if isinstance(module, private.BatchNorm) and module.momentum is None:
            module.momentum = 0.1  # A trace cannot read the count. Each pass gives the true one.
    return model


def _export(
    flat: _Flat, examples: dict[str, Tensor], inputs: dict[str, Input]
) -> torch.export.ExportedProgram:
    # torch.export takes a size of 1 for a constant, so it gets two samples.
    batched = {name for name, each in inputs.items() if None in each.shape}
    tensors = {name: x[[0, -1]] if name in batched else x for name, x in examples.items()}
    shapes = {name: {0: torch.export.Dim.AUTO} if name in batched else None for name in tensors}
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore", FutureWarning)  # torch's use of its own pytrees.
            return torch.export.export(flat, (tensors,), dynamic_shapes=(shapes,), strict=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"torch.export cannot trace the model on a batch of two such samples: {reason}"
        ) from error


def _state(
    exported: torch.export.ExportedProgram,
) -> tuple[dict[str, str], dict[str, Any], list[fx.Node]]:
    """The paths of the nodes that hold state, what lies at each path, and the inputs' nodes."""
    held = {**exported.state_dict, **exported.constants}
    nodes = {node.name: node for node in exported.graph.nodes}
    state, tensors, inputs = {}, {}, []
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(nodes[spec.arg.name])
        else:
            assert spec.target is not None
            path = state[spec.arg.name] = spec.target.removeprefix(_PREFIX)
            tensors[path] = held[spec.target]
    for node in exported.graph.find_nodes(op="get_attr"):  # The body of a no_grad block or a cond.
        state[node.name] = node.target
        tensors[node.target] = getattr(exported.graph_module, node.target)
    return state, tensors, inputs


def _batch_sizes(
    nodes: dict[str, fx.Node], inputs: dict[str, Input], ranges: Mapping[Any, Any]
) -> dict[str, fx.Node]:
    """An input for each symbol that stands for the batch size."""
    limited = {str(symbol) for symbol, each in ranges.items() if each.upper < _AMPLE_BATCH}
    sizes = {}
    for name, node in nodes.items():
        if None in inputs[name].shape:
            size = str(node.meta["val"].shape[0])
            if not size.isidentifier() or size in limited or _is_tested(node):
                raise ValueError(
                    f"the model fixes or tests the batch size of {name!r}, which must be free"
                )
            sizes[size] = node
    return sizes


def _is_tested(node: fx.Node) -> bool:
    """Whether the trace assumed something of the batch size, such as that it is even, or not 64."""
    size = node.meta["val"].shape[0].node
    for guard in size.shape_env.guards:
        if guard.expr.free_symbols == {size.expr}:
            named = {abs(int(each)) for each in guard.expr.atoms() if each.is_Integer}
            for count in named | set(range(10)):
                if 2 <= count < _AMPLE_BATCH and not guard.expr.subs(size.expr, count):
                    return True
    return False


def _take_batch_from_inputs(graph: fx.Graph, sizes: dict[str, fx.Node]) -> None:
    """Asking an inner tensor for its size would bring it out of its int8 graph."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        if (source := sizes.get(str(node.meta["val"]))) is not None:
            node.args = (source, 0)


def operator_name(node: fx.Node) -> str:
    """Such as "conv2d"; one from outside aten keeps its namespace."""
    if isinstance(node.target, private.OpOverload):
        return str(node.target).rpartition(".")[0].removeprefix("aten.")
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
        return operator_name(node.args[0])
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""
