"""What a rule is given, and the table of rules: one for each of torch's operators."""

import operator
from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from roundel._bridge import private
from roundel.torch._int8.ops.op import Op, Operand
from roundel.torch._int8.program import Values
from roundel.torch._int8.tracing.capture import operator_name

ALONG_BATCH = "it works along the batch axis"


class Piece(NamedTuple):
    op: Op
    sources: tuple[fx.Node | None, ...]  # None is the piece before.


Translation: TypeAlias = list[Piece] | str
"""The ops that stand for a call, or why it stays in float."""


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """With 1 for the batch."""
    return (1, *map(int, node.meta["val"].shape[1:]))


class Site:
    """A call, with its arguments by name. A getitem stands for the split or pool that it reads."""

    def __init__(self, node: fx.Node, constants: Values, batch: Container[str] = ()) -> None:
        self.node, self.constants, self._batch = node, constants, batch
        pair: Any = node.args if node.target is operator.getitem else (node, 0)
        self.call, self.item = pair
        schema = private.schema(self.call.target).arguments
        self.arguments = {each.name: each.default_value for each in schema}
        self.arguments |= dict(zip(self.arguments, self.call.args, strict=False)) | self.call.kwargs
        self.x = self.call.args[0]

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def is_constant(self, value: object) -> bool:
        return isinstance(value, fx.Node) and value.name in self.constants

    def misfit(self, *nodes: fx.Node) -> str | None:
        """Why a graph cannot hold one of these tensors, if so."""
        for node in nodes:
            value = node.meta.get("val")
            if not isinstance(value, Tensor) or value.dtype != torch.float32:
                return "it works on values that are not float32"
            sizes = [str(size) for size in value.shape]
            if not sizes or sizes[0] not in self._batch or not all(map(str.isdigit, sizes[1:])):
                return "the batch is not axis 0, and that alone, of each of its tensors"
        return None

    def lacks_batch(self) -> str | None:
        """conv1d and its like also take a tensor with no batch axis."""
        fits = len(shape_of(self.x)) == (3 if "1d" in operator_name(self.node) else 4)
        return None if fits else "it takes the batch axis for the channels"

    def operands(self, **names: str) -> dict[str, Operand]:
        """Those of the rule's `constants` that the call was given, under the op's names."""
        given = {key: self[name] for key, name in names.items()}
        return {key: Operand(value.name) for key, value in given.items() if value is not None}

    def axis(self, value: int) -> int:
        """Counted from the first, which is the batch."""
        return value % len(shape_of(self.x))

    def spatial(self, name: str, default: Any = 1) -> tuple[int, ...]:
        sizes, count = tuple(self[name] or default), len(shape_of(self.x)) - 2
        return sizes * count if len(sizes) == 1 else sizes

    def one(self, kind: str, **fields: Any) -> list[Piece]:
        return [Piece(Op(kind, fields), (self.x,))]

    def then_reshape(self) -> Piece:
        return Piece(Op("reshape", {"shape": shape_of(self.node)}), (None,))


class Rule(NamedTuple):
    translate: Callable[[Site], Translation]
    constants: tuple[str, ...]
    free: tuple[str, ...]
    splits: bool

    def __call__(self, site: Site) -> Translation:
        inputs = site.x if isinstance(site.x, list | tuple) else [site.x]
        if reason := site.misfit(*(each for each in inputs if not site.is_constant(each))):
            return reason
        for name, value in [*site.arguments.items()][1:]:
            nodes: list[fx.Node] = []
            fx.node.map_arg(value, nodes.append)
            is_allowed = name in self.free or (name in self.constants and site.is_constant(value))
            if nodes and not is_allowed:
                return f"its {name} is computed from the input"
        return self.translate(site)


RULES: dict[str, Rule] = {}


def rule(
    *names: str, constants: tuple[str, ...] = (), free: tuple[str, ...] = (), splits: bool = False
) -> Callable[[Callable[[Site], Translation]], Callable[[Site], Translation]]:
    """Have a function translate the calls of these operators of torch's.

    It is called only if every argument after the first is a plain value, but for those named here.

    Args:
        constants: The arguments that may be tensors, if they do not depend on the input.
        free: The arguments that may be anything.
        splits: Whether the function takes every result of the call, and not only the first.
    """

    def register(translate: Callable[[Site], Translation]) -> Callable[[Site], Translation]:
        RULES.update(dict.fromkeys(names, Rule(translate, constants, free, splits)))
        return translate

    return register
