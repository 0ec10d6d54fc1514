"""From a trace's calls to ops of the library's, by the rules in `ops`."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from roundel._int8.graph import Graph
from roundel.torch._int8.dynamic_layers import DynamicLayer
from roundel.torch._int8.ops.elementwise import Chains
from roundel.torch._int8.ops.op import Op, Operand
from roundel.torch._int8.ops.recognition import RULES, Piece, Site, Translation, shape_of
from roundel.torch._int8.program import Values
from roundel.torch._int8.tables import is_elementwise
from roundel.torch._int8.tracing.capture import Capture, operator_name

# The names of the input, the weights and the bias.
_MATMULS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", ""),
    "matmul": ("self", "other", ""),
}


class Translator:
    """Translates the calls of one graph, in their order."""

    def __init__(self, capture: Capture, constants: Values) -> None:
        self._batch, self._constants, self._chains = capture.batch, constants, Chains()

    def __call__(self, node: fx.Node) -> Translation:
        rule = RULES.get(operator_name(node))
        if rule is None and not is_elementwise(node):
            return "there is no such int8 operator"
        site = Site(node, self._constants, self._batch)
        if site.item and not (rule and rule.splits):
            return "it gives indices"
        if reason := site.misfit(node):
            return reason
        pieces = self._chains.extend(site) if is_elementwise(node) else None
        if pieces is None:
            pieces = "it is not a function of one value" if rule is None else rule(site)
        return pieces if isinstance(pieces, str) else _refusal(site, pieces) or pieces


def _refusal(site: Site, pieces: list[Piece]) -> str | None:
    """The library has the last word on what it takes, and its error is the reason."""
    graph, last = Graph(), 0
    for op, sources in pieces:
        if reason := site.misfit(*filter(None, sources)):
            return reason
        try:
            inputs = [
                last if source is None else graph.add("input", shape=shape_of(source))
                for source in sources
            ]
            last = inputs[0]
            if op.kind != "identity":
                last = replace(op, name=site.node.name).add_to(graph, inputs, site.constants)
        except ValueError as error:
            return str(error)
    return None if graph.outline(last).shape == shape_of(site.node) else "it broadcasts its input"


def dynamic_layer_of(node: fx.Node, constants: Values, name: str) -> DynamicLayer | None:
    """The call as a linear layer, if it multiplies by constant weights, wherever its batch is."""
    kind = operator_name(node)
    if kind not in _MATMULS or node.meta["val"].dtype != torch.float32:
        return None
    site = Site(node, constants)
    arguments: list[Any] = [site.arguments.get(key) for key in _MATMULS[kind]]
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
    return DynamicLayer(node.name, op, x.name, width) if matrix.numel() else None
