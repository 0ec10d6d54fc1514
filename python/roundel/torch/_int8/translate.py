"""From torch's operators to the library's: a rule for each, which may decline."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from roundel._int8.graph import Graph
from roundel.torch._int8.dynamic_layers import Product
from roundel.torch._int8.program import DROPOUTS, Call, Values
from roundel.torch._int8.segment import Op, Operand
from roundel.torch._int8.tables import Table, is_elementwise, is_non_negative, is_single
from roundel.torch._int8.tracing.capture import Capture, in_eval, is_added, operator_name


class Declined(Exception):
    """Why a call stays in float."""


class Piece(NamedTuple):
    op: Op
    sources: tuple[fx.Node | None, ...]  # None is the piece before.


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """With 1 for the batch."""
    return (1, *map(int, node.meta["val"].shape[1:]))


class Site:
    """A call, with its arguments by name. A getitem stands for the split or pool that it reads."""

    def __init__(self, node: fx.Node, constants: Values) -> None:
        self.node, self.constants = node, constants
        pair: Any = node.args if node.target is operator.getitem else (node, 0)
        self.call, self.item = pair
        schema = self.call.target._schema.arguments
        self.arguments = {each.name: each.default_value for each in schema}
        self.arguments |= dict(zip(self.arguments, self.call.args, strict=False)) | self.call.kwargs
        self.x = self.call.args[0]

    def __getitem__(self, name: str) -> Any:
        value = self.arguments.get(name)
        fx.node.map_arg(value, lambda _: _decline(f"its {name} is computed from the input"))
        return value

    def is_constant(self, value: object) -> bool:
        return isinstance(value, fx.Node) and value.name in self.constants

    def operands(self, **names: str) -> dict[str, Operand]:
        found = {key: self.arguments[name] for key, name in names.items()}
        for key, value in found.items():
            if value is not None and not self.is_constant(value):
                _decline(f"its {names[key]} is computed from the input")
        return {key: Operand(value.name) for key, value in found.items() if value is not None}

    def axis(self, value: int) -> int:
        return value % len(shape_of(self.x)) or _decline("it works along the batch axis")

    def spatial(self, name: str, default: Any = 1) -> tuple[int, ...]:
        sizes, count = tuple(self[name] or default), len(shape_of(self.x)) - 2
        return sizes * count if len(sizes) == 1 else sizes

    def one(self, kind: str, **fields: Any) -> list[Piece]:
        return [Piece(Op(kind, fields), (self.x,))]

    def then_reshape(self) -> Piece:
        return Piece(Op("reshape", {"shape": shape_of(self.node)}), (None,))


def _decline(reason: str) -> Any:
    raise Declined(reason)


def _check_rank(site: Site) -> None:
    """conv1d and its like also take a tensor with no batch axis."""
    wanted = 3 if "1d" in operator_name(site.node) else 4
    if len(shape_of(site.x)) != wanted:
        _decline("it takes the batch axis for the channels")


def _convolution(site: Site) -> list[Piece]:
    _check_rank(site)
    operands = site.operands(weights="weight", bias="bias")
    dilation = site.spatial("dilation")
    if isinstance(site["padding"], str):
        window = site.constants[operands["weights"].key].shape[2:]
        same = site["padding"] == "same"
        total = [same * step * (size - 1) for step, size in zip(dilation, window, strict=True)]
        before, after = [each // 2 for each in total], [each - each // 2 for each in total]
    else:
        before, after = list(site.spatial("padding")), list(site.spatial("padding"))
    source = site.x
    if (padding := _zero_padding(source, len(before))) is not None:
        source = source.args[0]
        for axis in range(len(padding) // 2):
            before[-1 - axis] += padding[2 * axis]
            after[-1 - axis] += padding[2 * axis + 1]
    fields = {"stride": site.spatial("stride"), "dilation": dilation, "groups": site["groups"]}
    fields |= {"pad_before": tuple(before), "pad_after": tuple(after)}
    return [Piece(Op("convolution", fields, operands), (source,))]


def _zero_padding(node: fx.Node, axes: int) -> list[int] | None:
    if operator_name(node) not in ("pad", "constant_pad_nd"):
        return None
    arguments = Site(node, {}).arguments
    sizes = list(arguments["pad"])
    zeros = arguments.get("mode", "constant") == "constant" and not arguments["value"]
    plain = all(isinstance(size, int) and size >= 0 for size in sizes)
    return sizes if zeros and plain and len(sizes) <= 2 * axes else None


def _linear(site: Site) -> list[Piece]:
    return [Piece(Op("linear", {}, site.operands(weights="weight", bias="bias")), (site.x,))]


def _batch_norm(site: Site) -> list[Piece]:
    if site["training"]:
        _decline("it uses each batch's own statistics")
    operands = site.operands(
        weights="weight", bias="bias", mean="running_mean", variance="running_var"
    )
    op = Op("batch_norm", {"epsilon": site["eps"]}, operands, norm=Call.of(site.node))
    return [Piece(op, (site.x,))]


def _arithmetic(site: Site) -> list[Piece]:
    name, a, b = operator_name(site.node), site.x, site.arguments["other"]
    if site.arguments.get("alpha", 1) != 1 or site.arguments.get("rounding_mode"):
        _decline("it has an alpha or a rounding mode")
    if site.is_constant(a) and name in ("add", "mul"):
        a, b = b, a
    if site.is_constant(b):
        return _with_constant(site, name, a, b)
    if name == "div" or not isinstance(b, fx.Node):
        _decline("it divides by a tensor, or by zero")
    if name == "sub":
        return [Piece(Op("scale", {"factor": -1.0}), (b,)), Piece(Op("add"), (a, None))]
    return [Piece(Op("add" if name == "add" else "multiply"), (a, b))]


def _with_constant(site: Site, name: str, x: fx.Node, constant: fx.Node) -> list[Piece]:
    shape, value = shape_of(site.node), site.constants[constant.name]
    sizes = (1,) * (len(shape) - value.ndim) + tuple(value.shape)
    axis, *others = [axis for axis, size in enumerate(sizes) if size != 1] or [1]
    if others or axis == 0 or value.dtype != torch.float32:
        _decline("its constant is not a float32 vector along one axis")
    if not value.isfinite().all() or (name == "div" and not value.all()):
        _decline("its constant makes values that are not finite")
    if name in ("add", "sub"):
        bias = Operand(constant.name, shape[axis], "negated" if name == "sub" else "plain")
        return [Piece(Op("bias", {"axis": axis}, {"bias": bias}), (x,))]
    if axis != 1:
        _decline("its constant does not lie along the channels")
    weights = Operand(constant.name, shape[1], "reciprocal" if name == "div" else "plain")
    return [Piece(Op("batch_norm", {"epsilon": 0.0}, {"weights": weights}), (x,))]


def _concat(site: Site) -> list[Piece]:
    axis = site["dim"] % len(shape_of(site.node)) or _decline("it works along the batch axis")
    return [Piece(Op("concat", {"axis": axis}), tuple(site.x))]


def _pool(site: Site) -> list[Piece]:
    _check_rank(site)
    window = site.spatial("kernel_size")
    stride, dilation = site.spatial("stride", window), site.spatial("dilation", [1])
    before = site.spatial("padding")
    # ceil_mode is more padding after the end.
    sizes = zip(shape_of(site.x)[2:], shape_of(site.node)[2:], strict=True)
    after = tuple(
        max(pad, (new - 1) * step + gap * (size - 1) + 1 - old - pad)
        for (old, new), size, step, gap, pad in zip(
            sizes, window, stride, dilation, before, strict=True
        )
    )
    is_max = "max" in operator_name(site.node)
    counts = not is_max and site["count_include_pad"] and any(before)
    if not is_max and (site["divisor_override"] or (counts and after != before)):
        _decline("its divisor is neither the window nor the part of it inside the input")
    if not counts:
        olds, news = shape_of(site.x)[2:], shape_of(site.node)[2:]
        axes = map(_trimmed, olds, news, window, stride, dilation, before, after)
        window, before, after = zip(*axes, strict=True)
    fields = {"window": window, "stride": stride, "pad_before": before, "pad_after": after}
    if is_max:
        return site.one("max_pool", dilation=dilation, **fields)
    return site.one("average_pool", count_padding=bool(counts), **fields)


def _trimmed(
    old: int, new: int, size: int, step: int, gap: int, before: int, after: int
) -> tuple[int, int, int]:
    """A window's size and padding, without the taps that fall outside the input at every place."""
    first = max(0, (before - (new - 1) * step) // gap)
    last = max(0, (gap * (size - 1) + 1 - before - old) // gap)
    return size - first - last, before - first * gap, after - last * gap


def _adaptive_pool(site: Site) -> list[Piece]:
    _check_rank(site)
    old, new = shape_of(site.x)[2:], shape_of(site.node)[2:]
    is_max = "max" in operator_name(site.node)
    if not is_max and math.prod(new) == 1:
        return site.one("global_pool")
    if any(a % b for a, b in zip(old, new, strict=True)):
        _decline("its windows differ in size")
    window = tuple(a // b for a, b in zip(old, new, strict=True))
    zeros = (0,) * len(window)
    fields = {"window": window, "stride": window, "pad_before": zeros, "pad_after": zeros}
    if is_max:
        return site.one("max_pool", dilation=(1,) * len(window), **fields)
    return site.one("average_pool", count_padding=False, **fields)


def _mean(site: Site) -> list[Piece]:
    rank = len(shape_of(site.x))
    axes = sorted(site.axis(axis) for axis in site["dim"] or [0])
    kept = [axis for axis in range(1, rank) if axis not in axes]
    if len(kept) != 1:
        _decline("it leaves more than one axis beside the batch, or none")
    pieces = [Piece(Op("global_pool"), (site.x,))]
    if kept != [1]:
        pieces = site.one("transpose", order=(0, *kept, *axes))
        pieces.append(Piece(Op("global_pool"), (None,)))
    return pieces if site["keepdim"] and kept == [1] else [*pieces, site.then_reshape()]


def _reshape(site: Site) -> list[Piece]:
    return site.one("reshape", shape=shape_of(site.node))


def _transpose(site: Site) -> list[Piece]:
    rank = len(shape_of(site.x))
    # The result's strides show the order, however the call spells it.
    probe = torch.empty((2,) * rank)
    moved = site.call.target(probe, *site.call.args[1:], **site.call.kwargs)
    order = tuple(probe.stride().index(stride) for stride in moved.stride())
    return site.one("transpose", order=order) if order[0] == 0 else _decline("it moves the batch")


def _slice(site: Site) -> list[Piece]:
    if site["dim"] == 0 and not site["start"] and site["step"] == 1:
        return site.one("identity")  # The result is known to hold the whole batch.
    axis = site.axis(site["dim"])
    bounds = slice(site["start"], site["end"], site["step"])
    start, stop, step = bounds.indices(shape_of(site.x)[axis])
    return site.one("slice", axis=axis, start=start, stop=stop, step=step)


def _part(site: Site) -> list[Piece]:
    """A narrow or a select, or one part of a split or an unbind."""
    name, axis = operator_name(site.node), site.axis(site["dim"])
    drops_axis = name in ("select", "unbind")
    if name in ("select", "narrow"):
        start = site["index" if name == "select" else "start"] % shape_of(site.x)[axis]
    else:
        parts = site.call.meta["val"][: site.item]
        start = sum(1 if drops_axis else int(part.shape[axis]) for part in parts)
    stop = start + (1 if drops_axis else shape_of(site.node)[axis])
    pieces = site.one("slice", axis=axis, start=start, stop=stop, step=1)
    return [*pieces, site.then_reshape()] if drops_axis else pieces


def _resize(site: Site) -> list[Piece]:
    old, new = shape_of(site.x), shape_of(site.node)
    # torch finds its pixels in floats, from the factor as given, so ask it which it takes.
    places = torch.arange(math.prod(old[2:]), dtype=torch.float32).reshape(1, 1, *old[2:])
    taken = site.call.target(places, *(site[name] for name in list(site.arguments)[1:]))
    for axis in range(2, len(old)):
        places = places.index_select(axis, torch.arange(new[axis]) * old[axis] // new[axis])
    if not torch.equal(taken, places):
        _decline("it does not take pixel floor(i * old / new)")
    return site.one("resize", shape=new)


def _dropout(site: Site) -> list[Piece]:
    if site["train"]:
        _decline("it drops values in eval mode too")
    return [Piece(Op("identity", dropout=Call.of(site.node)), (site.x,))]


def _each(rule: Callable[[Site], list[Piece]], *names: str) -> dict[str, Any]:
    return dict.fromkeys(names, rule)


_RULES: dict[str, Callable[[Site], list[Piece]]] = {
    **_each(_convolution, "conv1d", "conv2d"),
    **_each(_linear, "linear"),
    **_each(_batch_norm, "batch_norm"),
    **_each(_arithmetic, "add", "sub", "mul", "div"),
    **_each(_concat, "cat", "concat", "concatenate"),
    **_each(_pool, "max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d"),
    **_each(_adaptive_pool, "adaptive_avg_pool1d", "adaptive_avg_pool2d"),
    **_each(_adaptive_pool, "adaptive_max_pool1d", "adaptive_max_pool2d"),
    **_each(_mean, "mean"),
    **_each(_reshape, "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    **_each(_reshape, "view_as", "reshape_as", "_unsafe_view"),
    **_each(_transpose, "permute", "transpose", "swapaxes", "swapdims", "movedim", "mT"),
    **_each(_slice, "slice"),
    **_each(_part, "narrow", "select", "unbind", "chunk", "split", "split_with_sizes"),
    **_each(_resize, "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    **_each(_resize, "_upsample_nearest_exact1d", "_upsample_nearest_exact2d"),
    **_each(_dropout, *DROPOUTS),
    **_each(lambda site: site.one("identity"), "alias", "clone", "contiguous", "to", "type_as"),
}


def product_of(node: fx.Node, constants: Values, name: str) -> Product | None:
    """The call as a linear layer, if it multiplies by constant weights, wherever its batch is."""
    kind = operator_name(node)
    if kind not in _PRODUCTS or node.meta["val"].dtype != torch.float32:
        return None
    site = Site(node, constants)
    arguments: list[Any] = [site.arguments.get(key) for key in _PRODUCTS[kind]]
    x, weights, bias = arguments
    if any(site.arguments.get(key, 1) != 1 for key in ("alpha", "beta")):
        return None
    if not site.is_constant(weights) or (matrix := constants[weights.name]).ndim != 2:
        return None
    form: Any = "plain" if kind == "linear" else "transposed"
    operands = {"weights": Operand(weights.name, form=form)}
    channels, width = matrix.shape if kind == "linear" else matrix.T.shape
    if bias is not None:
        if not site.is_constant(bias) or constants[bias.name].shape != (channels,):
            return None
        operands["bias"] = Operand(bias.name)
    op = Op("linear", {}, operands, name=name)
    return Product(node.name, op, x.name, width) if matrix.numel() else None


# The names of the input, the weights and the bias.
_PRODUCTS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", ""),
    "matmul": ("self", "other", ""),
}


class Translator:
    """Translates the calls of one graph, in their order."""

    def __init__(self, capture: Capture, constants: Values) -> None:
        self._batch, self._constants = capture.batch, constants
        self._chains: dict[fx.Node, tuple[fx.Node, Table]] = {}

    def __call__(self, node: fx.Node) -> list[Piece]:
        name = operator_name(node)
        if name not in _RULES and not is_elementwise(node):
            _decline("there is no such int8 operator")
        site = Site(node, self._constants)
        if site.item and _RULES[name] is not _part:
            _decline("it gives indices")
        self._check(node)
        pieces = self._elementwise(site) if is_elementwise(node) else None
        if pieces is None:
            if name not in _RULES:
                _decline("it is not a function of one value")
            for source in site.x if isinstance(site.x, list | tuple) else [site.x]:
                if _RULES[name] is not _arithmetic or not site.is_constant(source):
                    self._check(source)
            pieces = _RULES[name](site)
        self._try(pieces, node)
        return pieces

    def _check(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.dtype != torch.float32:
            _decline("it works on values that are not float32")
        assert isinstance(value, Tensor)
        sizes = [str(size) for size in value.shape]
        if not sizes or sizes[0] not in self._batch or not all(map(str.isdigit, sizes[1:])):
            _decline("the batch is not axis 0, and that alone, of each of its tensors")

    def _elementwise(self, site: Site) -> list[Piece] | None:
        """A run of elementwise calls on one tensor, such as x * sigmoid(x), is a single table."""
        node, name = site.node, operator_name(site.node)
        constants = [each.name for each in node.all_input_nodes if site.is_constant(each)]
        sources = [each for each in node.all_input_nodes if not site.is_constant(each)]
        # A step of training goes into the table, unless others have to see its random numbers.
        added = [each for each in sources if is_added(each) and len(each.users) == 1]
        sources = [in_eval(each) if each in added else each for each in sources]
        earlier = [self._chains[source] for source in sources if source in self._chains]
        roots = {self._chains[each][0] if each in self._chains else each for each in sources}
        if len(roots) != 1 or not all(is_single(self._constants[key]) for key in constants):
            return None
        self._check(root := roots.pop())
        if not earlier:
            bounds = tuple(site.arguments.values())[1:]
            if name in ("hardtanh", "clamp", "clip", "clamp_min") and bounds in _RELUS:
                name = _RELUS[bounds]
            if name in ("relu", "relu6"):
                return site.one(name)
            if name in _RULES and all(isinstance(arg, fx.Node) for arg in node.args):
                return None
        calls = {call.key: call for _, table in earlier for call in table.calls}
        calls |= {each.name: Call.of(each) for each in added}
        constants += [key for _, table in earlier for key in table.constants]
        table = Table(root.name, (*calls.values(), Call.of(node)), tuple(dict.fromkeys(constants)))
        if len(table.calls) < _LONGEST_CHAIN:
            self._chains[node] = root, table
        if not earlier and name in ("mul", "div", "neg"):
            return site.one("scale", factor=table.entries(torch.ones(()), {}).item())
        return [Piece(Op("table", {"non_negative": is_non_negative(node)}, table=table), (root,))]

    def _try(self, pieces: list[Piece], node: fx.Node) -> None:
        """The library has the last word on what it takes."""
        graph, last = Graph(), 0
        try:
            for op, sources in pieces:
                for source in filter(None, sources):
                    self._check(source)
                inputs = [
                    last if source is None else graph.add("input", shape=shape_of(source))
                    for source in sources
                ]
                last = inputs[0]
                if op.kind != "identity":
                    last = replace(op, name=node.name).add_to(graph, inputs, self._constants)
        except ValueError as error:
            raise Declined(str(error)) from None
        if graph.outline(last).shape != shape_of(node):
            _decline("it broadcasts its input")


_LONGEST_CHAIN = 256  # Each call copies those before it.
_RELUS = {(0, 6): "relu6", (0, None): "relu", (0,): "relu"}
