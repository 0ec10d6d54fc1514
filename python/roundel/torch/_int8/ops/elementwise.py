"""Functions of one value: ReLU, look-up tables, and the identity."""

import torch
from torch import Tensor, fx
from torch.nn import functional

from roundel.torch._int8.ops.op import Op
from roundel.torch._int8.ops.recognition import (
    RULES,
    Piece,
    Site,
    Translation,
    rule,
)
from roundel.torch._int8.ops.simulation import Coded, Simulation, constant
from roundel.torch._int8.program import DROPOUTS, Call
from roundel.torch._int8.tables import Table, is_non_negative, is_single
from roundel.torch._int8.tracing.capture import in_eval, is_added, operator_name

_LONGEST_CHAIN = 256  # Each call copies those before it.
_RELUS = {(0, 6): "relu6", (0, None): "relu", (0,): "relu"}


class Chains:
    """A run of elementwise calls on one tensor, such as x * sigmoid(x), is a single table."""

    def __init__(self) -> None:
        self._chains: dict[fx.Node, tuple[fx.Node, Table]] = {}

    def extend(self, site: Site) -> Translation | None:
        """None for a call that is no function of one value, or that has a better rule."""
        node, name = site.node, operator_name(site.node)
        constants = [each.name for each in node.all_input_nodes if site.is_constant(each)]
        sources = [each for each in node.all_input_nodes if not site.is_constant(each)]
        # A step of training goes into the table, unless others have to see its random numbers.
        added = [each for each in sources if is_added(each) and len(each.users) == 1]
        sources = [in_eval(each) if each in added else each for each in sources]
        earlier = [self._chains[source] for source in sources if source in self._chains]
        roots = {self._chains[each][0] if each in self._chains else each for each in sources}
        if len(roots) != 1 or not all(is_single(site.constants[key]) for key in constants):
            return None
        if reason := site.misfit(root := roots.pop()):
            return reason
        if not earlier:
            bounds = tuple(site.arguments.values())[1:]
            if name in ("hardtanh", "clamp", "clip", "clamp_min") and bounds in _RELUS:
                name = _RELUS[bounds]
            if name in ("relu", "relu6"):
                return site.one(name)
            if name in RULES and all(isinstance(arg, fx.Node) for arg in node.args):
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


class _Table(Simulation, kinds=["table"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        assert self.op.table is not None
        return self.op.table(xs[0], self.values, self.mode)

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        assert self.op.table is not None
        every_code = torch.arange(-127, 256, dtype=torch.float32)
        entries = self.op.table.entries(every_code * xs[0].scale, self.values)
        return (entries / scale)[xs[0].codes.long() + 127]


class _Relu(Simulation, kinds=["relu", "relu6"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return functional.relu(xs[0]) if self.op.kind == "relu" else functional.relu6(xs[0])

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        """The rounding clamps them, as it does when a ReLU is fused into another node."""
        return xs[0].codes * constant(xs[0].scale / scale)


@rule("alias", "clone", "contiguous", "to", "type_as", free=("other",))
def _identity(site: Site) -> Translation:
    return site.one("identity")


@rule(*DROPOUTS)
def _dropout(site: Site) -> Translation:
    if site["train"]:
        return "it drops values in eval mode too"
    return [Piece(Op("identity", dropout=Call.of(site.node)), (site.x,))]


class _Identity(Simulation, kinds=["identity"]):
    """It has no node in a graph, and so no codes of its own."""

    def floats(self, xs: list[Tensor]) -> Tensor:
        if (dropout := self.op.dropout) is None:
            return xs[0]
        dropped: Tensor = dropout({dropout.reads[0]: xs[0]}, self.mode)
        return dropped
