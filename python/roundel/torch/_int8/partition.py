"""Which calls run in int8, and how they gather into as few graphs as the float calls allow."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from roundel._bridge import private
from roundel._patterns import Patterns
from roundel.torch._int8.dynamic_layers import DynamicLayer
from roundel.torch._int8.ops.op import LAYERS, Op
from roundel.torch._int8.ops.recognition import Piece, shape_of
from roundel.torch._int8.program import (
    DROPOUTS,
    Call,
    Int8Call,
    Program,
    Ref,
    Step,
    Values,
    keys_in,
)
from roundel.torch._int8.segment import Segment
from roundel.torch._int8.tables import is_non_negative
from roundel.torch._int8.tracing.capture import (
    Capture,
    in_eval,
    is_added,
    modules_of,
    operator_name,
)
from roundel.torch._int8.translate import Translator, dynamic_layer_of

Pieces = dict[fx.Node, list[Piece]]


class FloatRow(NamedTuple):
    """A call that stays in float."""

    name: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Partition:
    program: Program
    segments: tuple[Segment, ...]
    floats: tuple[FloatRow, ...]
    loose: tuple[DynamicLayer, ...] = ()  # Float calls with weights, which no graph can take.
    outputs: tuple[tuple[str, str], ...] = ()  # The name and the key of each tensor to judge by.
    size: int = 0  # How many values are computed for one sample.

    @property
    def grid_count(self) -> int:
        return sum(segment.grid_count for segment in self.segments)

    @property
    def calls(self) -> list[Step]:
        return [step for step in self.program.steps if not isinstance(step, Int8Call)]

    @property
    def outline(self) -> object:
        """Equal for two partitions whose ranges and stored graphs can stand for each other."""
        nodes = (node for segment in self.segments for node in segment.nodes)
        return [(n.op, n.name, n.shape, n.inputs, n.leader, n.non_negative) for n in nodes]

    @functools.cached_property
    def dynamic_layers(self) -> list[DynamicLayer]:
        """The layers that can run in int8 outside a graph."""
        found = []
        for number, segment in enumerate(self.segments):
            for node in segment.nodes:
                op = segment.ops[index := node.fused[0]]
                if op.kind in LAYERS and op.fields.get("groups", 1) == 1:
                    shape = segment.nodes[node.inputs[0]].shape
                    width = shape[-1] if op.kind == "linear" else shape[1] * math.prod(node.window)
                    source = key_of(number, op.inputs[0])
                    found.append(
                        DynamicLayer(key_of(number, index), op, source, width, node.window)
                    )
        return [*found, *self.loose]


def key_of(segment: int, op: int) -> str:
    """That of an op's value, when it leaves its graph."""
    return f"{segment}:{op}"


def partition(
    capture: Capture, skip: Sequence[str], unsigned: bool, all_integer: bool
) -> Partition:
    constants = _constants(capture)
    names = _Names(capture, constants)
    skipped = _skipped(capture, names, skip)
    pieces, reasons = _translate(capture, constants, skipped)
    _drop_pointless(capture, pieces, reasons)
    live = _live(capture, pieces)
    free = (n for n in live if n in reasons and n not in skipped and n not in capture.in_place)
    loose = tuple(filter(None, (dynamic_layer_of(node, constants, names[node]) for node in free)))
    loose = () if all_integer else loose
    if not loose and not any(node in pieces for node in live):
        found = "; ".join(f"{names[node]}: {why}" for node, why in list(reasons.items())[:3])
        raise ValueError(f"no part of the model can run in int8 ({found or 'it computes nothing'})")

    stages = _stages(live, pieces, capture.in_place)
    stage_of = {node: stage for stage, nodes in enumerate(stages) for node in nodes}
    leaving = set(keys_in(capture.result)) | {
        source.name
        for node in live
        for source in _reads(node, pieces)
        if node not in pieces or stage_of[source] != stage_of[node]
    }
    steps: list[Call | Int8Call] = []
    segments: list[Segment] = []
    order, first_grid = {node: index for index, node in enumerate(live)}, 0
    for nodes in stages:
        if chosen := {node: pieces[node] for node in nodes if node in pieces}:
            ops, inputs, outputs = _gather(chosen, leaving, names, order)
            used = tuple(dict.fromkeys(key for op in ops for key in op.constants))
            steps.append(Int8Call(len(segments), inputs, outputs, used))
            segments.append(Segment(ops, constants, first_grid, unsigned))
            first_grid += segments[-1].grid_count
        calls = (node for node in nodes if node not in pieces and node.op == "call_function")
        steps += [_float_call(node, capture) for node in calls]

    state = {node.name: capture.state[node.name] for node in live if node.name in capture.state}
    floats = [FloatRow(names[n], operator_name(n), reasons[n]) for n in live if n in reasons]
    program = Program(capture.signature, state, tuple(steps), capture.result)
    judged = tuple((names.output(node), node.name) for node in _judged(capture, constants))
    size = sum(_size(node) for node in live if node in pieces or node in reasons)
    return Partition(program, tuple(segments), tuple(floats), loose, judged, size)


def _is_float(node: fx.Node) -> bool:
    return _makes_tensor(node) and node.meta["val"].is_floating_point()


def _size(node: fx.Node) -> int:
    """A size that is not fixed counts as 1."""
    return math.prod(size for size in node.meta["val"].shape if isinstance(size, int))


def _judged(capture: Capture, constants: Values) -> list[fx.Node]:
    """The outputs. Labels, and tensors whose size depends on values, give way to their sources."""
    computed: set[fx.Node] = set()  # Floats, and what comes of them.
    for node in capture.nodes:
        is_new = node.op == "call_function" and node.name not in constants
        if is_new and (_is_float(node) or not computed.isdisjoint(node.all_input_nodes)):
            computed.add(node)
    needed, found = set(keys_in(capture.result)), []
    for node in reversed(capture.nodes):
        if node.name in needed and node in computed:
            if _is_float(node) and not free_unbacked_symbols(node.meta["val"]):
                found.append(node)
            else:
                needed.update(source.name for source in node.all_input_nodes)
    return found[::-1]


def _constants(capture: Capture) -> Values:
    """The values that do not depend on the input: the state, and what is computed from it."""
    values = {key: capture.tensors[path] for key, path in capture.state.items()}
    for node in capture.nodes:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        random = random and operator_name(node) not in DROPOUTS
        known = all(source.name in values for source in node.all_input_nodes)
        if node.op == "call_function" and known and not random and node not in capture.in_place:
            with torch.no_grad():
                values[node.name] = Call.of(node)(values)
    return values


class _Names:
    """A module that makes one call lends it its path. Other calls add their operator's name."""

    def __init__(self, capture: Capture, constants: Values) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._quantized: set[fx.Node] = set()
        inputs = capture.signature.inputs
        self._names = {key: self.fresh(each.name) for key, each in inputs.items()}
        self._outputs: dict[str, str] = {}
        for place, leaf in private.tree_leaves_with_path(capture.result):
            if isinstance(leaf, Ref):
                parts = [str(entry).strip(".[]'") for entry in place]
                named = parts and not parts[0].isdigit()
                name = self.fresh("_".join(parts if named else ["output", *parts]))
                self._outputs.setdefault(leaf.key, name)
        self._ranks = {key: rank for rank, key in enumerate(self._outputs)}

        calls = [n for n in capture.nodes if _makes_tensor(n) and n.name not in constants]
        kinds = defaultdict(set)
        for node in itertools.filterfalse(is_added, calls):
            for path in modules_of(node):
                kinds[path].add(operator_name(node))
        for node in sorted(calls, key=is_added):  # Stored graphs hold the names of the others.
            path, kind = ["", *modules_of(node)][-1], operator_name(node)
            is_alone = path and len(kinds[path]) == (0 if is_added(node) else 1)
            name = path if is_alone else f"{path}.{kind}".lstrip(".")
            self._names[node.name] = self.fresh(name)

    def __getitem__(self, node: fx.Node) -> str:
        return self._names.get(node.name, node.name)

    def fresh(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            self._counts[name] += 1
            unique = f"{name}:{self._counts[name] + 1}"
        self._taken.add(unique)
        return unique

    def quantized(self, node: fx.Node) -> str:
        """A tensor that another graph has quantized already gets a second name."""
        name = self.fresh(self[node]) if node in self._quantized else self[node]
        self._quantized.add(node)
        return name

    def leaving(self, node: fx.Node) -> str:
        return self._outputs.get(node.name) or self.fresh(f"{self[in_eval(node)]}:float")

    def output(self, node: fx.Node) -> str:
        return self._outputs.get(node.name) or self[node]

    def output_rank(self, node: fx.Node) -> int:
        return self._ranks.get(node.name, len(self._ranks))


def _makes_tensor(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)


def _skipped(capture: Capture, names: _Names, skip: Sequence[str]) -> dict[fx.Node, str]:
    patterns, used, skipped = Patterns(skip), set(), {}
    for node in filter(_makes_tensor, capture.nodes):
        # A ModuleList is never called, so it is only a prefix of its members' paths.
        paths = [path.split(".") for path in modules_of(node)]
        prefixes = {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}
        if found := patterns.covering({names[node], *prefixes}):
            used.update(found)
            skipped[node] = f"skipped by {skip[found[-1]]!r}"
    for index, pattern in enumerate(skip):
        if index not in used:
            raise ValueError(f"the skip pattern {pattern!r} matches no layer that the model runs")
    return skipped


def _translate(
    capture: Capture, constants: Values, skipped: dict[fx.Node, str]
) -> tuple[Pieces, dict[fx.Node, str]]:
    translator = Translator(capture, constants)
    pieces, reasons = {}, {}
    for node in filter(_makes_tensor, capture.nodes):
        if node.name in constants:
            continue
        if node in skipped:
            reasons[node] = skipped[node]
        elif node in capture.in_place:
            reasons[node] = "its tensor is written in place, and the write is seen elsewhere"
        elif isinstance(translation := translator(node), str):
            reasons[node] = translation
        else:
            pieces[node] = translation
    return pieces, reasons


def _drop_pointless(capture: Capture, pieces: Pieces, reasons: dict[fx.Node, str]) -> None:
    """Quantizing loses accuracy, and only pays on the way to or from a layer with weights."""
    if not any(node in reasons for node in _live(capture, pieces)):
        return
    for node in list(pieces):
        fed = any(each in pieces or each.op == "placeholder" for each in _sources(pieces[node]))
        if not fed and pieces[node][0].op.kind not in LAYERS:
            del pieces[node]
            reasons[node] = "its input is float"
    neighbours = defaultdict(list)
    for node in pieces:
        for source in filter(pieces.__contains__, _sources(pieces[node])):
            neighbours[node].append(source)
            neighbours[source].append(node)
    waiting = [node for node in pieces if pieces[node][0].op.kind in LAYERS]
    reached = set(waiting)
    while waiting:
        found = set(neighbours[waiting.pop()]) - reached
        reached |= found
        waiting += found
    for node in [node for node in pieces if node not in reached]:
        del pieces[node]
        reasons[node] = "it joins no int8 convolution or linear layer"
    for node in [each for each in pieces if is_added(each) and each.users.keys() <= reasons.keys()]:
        del pieces[node]
        reasons[node] = "only training takes it"


def _sources(pieces: Iterable[Piece]) -> list[fx.Node]:
    return [source for piece in pieces for source in piece.sources if source is not None]


def _reads(node: fx.Node, pieces: Pieces) -> list[fx.Node]:
    return _sources(pieces[node]) if node in pieces else node.all_input_nodes


def _live(capture: Capture, pieces: Pieces) -> list[fx.Node]:
    needed = {*keys_in(capture.result), *(node.name for node in capture.in_place)}
    for node in reversed(capture.nodes):
        if node.name in needed:
            needed.update(source.name for source in _reads(node, pieces))
            needed.update(key for piece in pieces.get(node, ()) for key in piece.op.constants)
    return [node for node in capture.nodes if node.name in needed]


def _stages(live: list[fx.Node], pieces: Pieces, in_place: set[fx.Node]) -> list[list[fx.Node]]:
    """Each call in the first stage that can have it. A stage runs its int8 calls, then the rest."""
    numbers: dict[fx.Node, int] = {}
    last_write = 0
    for node in live:
        sources = _reads(node, pieces)
        waits = (numbers[each] + (node in pieces and each not in pieces) for each in sources)
        numbers[node] = max(waits, default=0)
        if node in in_place:
            numbers[node] = last_write = max(numbers[node], last_write)
    for node in (node for node in live if is_added(node) and node in pieces):
        # With its readers, so that no more tensors pass between the graphs than without it.
        readers = (numbers[user] for user in node.users if user in numbers)
        numbers[node] = max(numbers[node], min(readers, default=0))
    stages: list[list[fx.Node]] = [[] for _ in range(max(numbers.values()) + 1)]
    for node, number in numbers.items():
        stages[number].append(node)
    return stages


def _gather(
    pieces: Pieces, leaving: set[str], names: _Names, order: dict[fx.Node, int]
) -> tuple[list[Op], tuple[str, ...], tuple[str, ...]]:
    """The ops of one graph, and the keys of its inputs and outputs."""
    read = dict.fromkeys(source for each in pieces.values() for source in _sources(each))
    inputs = sorted((node for node in read if node not in pieces), key=order.__getitem__)
    ops = []
    for node in inputs:
        fields = {"shape": shape_of(node), "non_negative": is_non_negative(node)}
        ops.append(Op("input", fields, name=names.quantized(in_eval(node))))
    numbers = {node: index for index, node in enumerate(inputs)}
    for node, each in pieces.items():
        for count, (op, sources) in enumerate(each, 1):
            is_last = count == len(each)
            name = names.quantized(node) if is_last else names.fresh(f"{names[node]}.{op.kind}")
            reads = tuple(len(ops) - 1 if x is None else numbers[x] for x in sources)
            ops.append(replace(op, name=name, inputs=reads))
        numbers[node] = len(ops) - 1
    outputs = sorted((node for node in pieces if node.name in leaving), key=names.output_rank)
    ops += [Op("output", name=names.leaving(node), inputs=(numbers[node],)) for node in outputs]
    return ops, tuple(node.name for node in inputs), tuple(node.name for node in outputs)


def _float_call(node: fx.Node, capture: Capture) -> Call:
    call = Call.of(node)
    if call.target == "aten.view.default" and node not in capture.in_place:
        # An int8 graph's output may have other strides than it had in the trace.
        return replace(call, target="aten.reshape.default")
    return call
