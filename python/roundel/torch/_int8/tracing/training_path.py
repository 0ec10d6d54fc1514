"""What a model does in training alone, found by matching its two traces call by call.

The eval trace is the one that runs. A call that training only switches, such as dropout, is told
its other arguments. Calls that training adds between two others, such as stochastic depth, hang on
a new dropout that does nothing in eval mode.
"""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from roundel._bridge import private
from roundel.torch._int8.program import DROPOUTS, Call, Ref, Training
from roundel.torch._int8.tracing.capture import Capture, modules_of, operator_name

_SWITCHES = {
    **dict.fromkeys(DROPOUTS, ("p", "train")),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), ("dropout", "train")),
    "batch_norm": ("training",),
    "instance_norm": ("use_input_stats",),
    "rrelu": ("training",),
    "scaled_dot_product_attention": ("dropout_p",),
}


class Diverges(Exception):
    """How training leaves the path of eval mode."""


def add_training(trace: Capture, other: Capture, modules: Container[str]) -> None:
    """Mark in `trace` what `other`, made in training mode, does beside it. `modules` are paths."""
    match = _Match(trace, other, modules)
    for node, training in match.switched.items():
        node.meta["training"] = training
    for last, (source, training, users) in match.added.items():
        with trace.graph.inserting_after(
            match.last_input if source.op == "placeholder" else source
        ):
            node = trace.graph.call_function(torch.ops.aten.dropout.default, (source, 0.0, False))
        node.meta["val"], node.meta["training"] = source.meta["val"], training
        node.meta["nn_module_stack"] = last.meta.get("nn_module_stack", {})
        for user, place in users:
            user.args, user.kwargs = _replaced(user, place, node)
    *trace.nodes, output = trace.graph.nodes
    results = iter(output.args[0])
    trace.result = private.tree_map_only(Ref, lambda _: Ref(next(results).name), trace.result)


def _replaced(user: fx.Node, place: int, new: fx.Node) -> Any:
    """By place, since x + noise(x) reads one node twice."""
    target = _tensors(user)[place]
    before = _tensors(user)[:place].count(target)
    seen = iter(range(len(_tensors(user))))
    return fx.node.map_arg(
        (user.args, user.kwargs), lambda x: new if x is target and next(seen) == before else x
    )


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _tensors(node: fx.Node) -> list[fx.Node]:
    """The nodes that it reads, sizes excepted, in order and with repeats."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return [each for each in found if not _is_size(each)]


def _arguments(node: fx.Node) -> dict[Any, Any]:
    if not isinstance(node.target, private.OpOverload):
        return dict(enumerate(node.args)) | node.kwargs
    defaults = {each.name: each.default_value for each in private.schema(node.target).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _switches(node: fx.Node) -> tuple[str, ...]:
    is_operator = isinstance(node.target, private.OpOverload)
    return _SWITCHES.get(operator_name(node).rstrip("_"), ()) if is_operator else ()


def _form(node: fx.Node) -> str:
    value = node.meta.get("val")
    return f"{value.dtype} {value.shape}" if isinstance(value, Tensor) else ""


def _layout(trace: Capture) -> object:
    leaves, structure = private.tree_flatten(trace.result)
    return structure, [Ref if isinstance(leaf, Ref) else leaf for leaf in leaves]


def _content(value: Any) -> Hashable:
    """Of a constant, or of the body of a no_grad block or a cond: each trace names them anew."""
    if isinstance(value, Tensor):
        data = value.detach().to_dense().resolve_conj().contiguous().view(-1).view(torch.uint8)
        return value.dtype, value.shape, data.numpy().tobytes()
    if not isinstance(value, fx.GraphModule):
        return type(value).__name__
    numbers = {node: number for number, node in enumerate(value.graph.nodes)}
    return tuple(
        _content(getattr(value, node.target))
        if node.op == "get_attr"
        else (operator_name(node), repr(fx.node.map_arg((node.args, node.kwargs), numbers.get)))
        for node in numbers
    )


def _leaves(trace: Capture) -> dict[fx.Node, Hashable]:
    leaves: dict[fx.Node, Hashable] = {}
    for node in trace.graph.nodes:
        if node.name in trace.signature.inputs:
            leaves[node] = "input", trace.signature.inputs[node.name].name
        elif (path := trace.state.get(node.name)) is not None:
            leaves[node] = path if path in trace.registered else _content(trace.tensors[path])
    return leaves


class _Match:
    """Changes neither trace. Any pairing that it finds computes what the training trace does."""

    def __init__(self, trace: Capture, other: Capture, modules: Container[str]) -> None:
        self.switched: dict[fx.Node, Training] = {}
        # By the last added call: what it stands for, the calls, and the arguments that it becomes.
        self.added: dict[fx.Node, tuple[fx.Node, Training, list[tuple[fx.Node, int]]]] = {}
        self.last_input = trace.graph.find_nodes(op="placeholder")[-1]
        self._modules = modules
        self._order = {node: index for index, node in enumerate(other.graph.nodes)}
        self._extra: set[fx.Node] = set()  # The training calls that have no partner.
        self._claimed: set[fx.Node] = set()
        # For a node of either trace, the eval node that it is or is made from, if just one.
        self._origins: dict[fx.Node, fx.Node | None] = {}
        firsts: dict[Hashable, fx.Node] = {}
        for node, key in _leaves(trace).items():
            self._origins[node] = firsts.setdefault(key, node)
        self._origins |= {node: firsts.get(key, node) for node, key in _leaves(other).items()}

        waiting: dict[Hashable, deque[fx.Node]] = defaultdict(deque)
        for node in self._calls(trace):
            self._origins[node] = node
            waiting[self._key(node)].append(node)
        for node in self._calls(other):
            partners = waiting[self._key(node)]
            if partners and self._fits(node, partners[0]):
                self._pair(node, partners.popleft())
            else:
                self._extra.add(node)
                origins = {self._origins[each] for each in _tensors(node)} - {None}
                self._origins[node] = node if len(origins) > 1 else next(iter(origins), None)

        ours, theirs = (each.graph.output_node() for each in (trace, other))
        left = {node for partners in waiting.values() for node in partners}
        same = _layout(trace) == _layout(other) and self._key(ours) == self._key(theirs)
        if not same or not self._fits(theirs, ours) or left & trace.in_place:
            raise self._difference(trace, left)
        self._pair(theirs, ours)
        self._check_writes(other)

    def _calls(self, trace: Capture) -> Iterable[fx.Node]:
        for node in trace.graph.nodes:
            if node.op != "call_function" or _is_size(node):
                continue
            # Whether it is traced at all depends on the strides that a kernel happens to give.
            if operator_name(node) == "contiguous" and _tensors(node)[0] not in self._extra:
                self._origins[node] = self._origins[_tensors(node)[0]]
            else:
                yield node

    def _key(self, node: fx.Node) -> Hashable:
        def name(each: fx.Node) -> object:
            return each.meta["val"] if _is_size(each) else id(self._origins[each])

        switches = _switches(node)
        fixed = {key: value for key, value in _arguments(node).items() if key not in switches}
        return node.target, repr(fx.node.map_arg(fixed, name))  # type: ignore[arg-type]

    def _fits(self, node: fx.Node, partner: fx.Node) -> bool:
        pairs = zip(_tensors(node), _tensors(partner), strict=True)
        return all(_form(a) and _form(a) == _form(b) for a, b in pairs if a in self._extra)

    def _pair(self, node: fx.Node, partner: fx.Node) -> None:
        self._origins[node] = partner
        if switches := _switches(node):
            ours, theirs = _arguments(partner), _arguments(node)
            names = [name for name in switches if ours[name] != theirs[name]]
            if names:
                changes = tuple((list(ours).index(name), name, theirs[name]) for name in names)
                self.switched[partner] = Training(self._module(node), arguments=changes)
        pairs = list(enumerate(zip(_tensors(node), _tensors(partner), strict=True)))
        for place, (last, source) in pairs:
            if last in self._extra:
                if last not in self.added:
                    calls = self._claim(last, source)
                    self.added[last] = source, Training(self._module(last), calls=calls), []
                self.added[last][2].append((partner, place))

    def _claim(self, last: fx.Node, source: fx.Node) -> tuple[Call, ...]:
        """The calls that make `last` out of `source` alone."""
        members, waiting = {last}, [last]
        while waiting:
            node = waiting.pop()
            if node in self._claimed:
                raise Diverges(f"{self._describe(node)} runs only in training, for several tensors")
            for each in node.all_input_nodes:
                sized = _is_size(each) and operator_name(each) != "sym_size"
                if (each in self._extra or sized) and each not in members:
                    members.add(each)
                    waiting.append(each)
        self._claimed |= members & self._extra
        shape = [str(size) for size in source.meta["val"].shape]
        calls = {}
        for node in sorted(members, key=self._order.__getitem__):
            for each in node.all_input_nodes:
                if each in members:
                    continue
                if not _is_size(each):
                    target, rest = "aten.alias.default", ()
                elif (size := str(each.meta["val"])) in shape:
                    target, rest = "aten.sym_size.int", (shape.index(size),)  # type: ignore[assignment]
                else:
                    raise Diverges(f"{self._describe(node)} reads the batch size only in training")
                calls[each] = Call(each.name, target, (Ref(Training.INPUT), *rest), {})
            calls[node] = call = Call.of(node)
            if call.target == "aten.view.default":  # The tensor may have other strides by then.
                calls[node] = replace(call, target="aten.reshape.default")
        return tuple(calls.values())

    def _check_writes(self, other: Capture) -> None:
        """Training may write to its own tensors, and to what eval mode never reads."""
        for node in other.graph.nodes:
            blocks = isinstance(node.target, private.HigherOrderOperator)
            if node not in self._extra or not (blocks or node in other.in_place):
                continue
            shared = [each for each in _tensors(node) if each not in self._extra]
            state = [self._origins[each] for each in shared if each.op == "placeholder"]
            if state and not any(each is not None and each.users for each in state):
                continue
            copies = operator_name(node) == "clone"
            own = node in self._claimed and (copies or _tensors(node)[0] in self._extra)
            if not own and not copies and (state or not blocks):
                raise Diverges(f"{self._describe(node)} changes a tensor only in training")

    def _difference(self, trace: Capture, left: set[fx.Node]) -> Diverges:
        for node in trace.graph.nodes:
            if node in left and (node.users or node in trace.in_place):
                return Diverges(
                    f"{self._describe(node)} of eval mode runs otherwise, or not at all"
                )
        return Diverges("it returns other results")

    def _module(self, node: fx.Node) -> str:
        return next((path for path in modules_of(node)[::-1] if path in self._modules), "")

    def _describe(self, node: fx.Node) -> str:
        module = self._module(node)
        return f"the {operator_name(node)}" + (f" in {module!r}" if module else "")
