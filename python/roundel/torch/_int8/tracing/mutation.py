"""In-place operators in a traced graph.

torch's own functionalization would also take apart batch norm and drop dropout, which training
needs whole.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from roundel._bridge import private
from roundel.torch._int8.program import DROPOUTS


def remove_mutation(graph: fx.Graph, state: set[fx.Node]) -> set[fx.Node]:
    """Make each write a new tensor, unless an older view sees it or it changes the `state`.

    Returns the calls that then have to stay, in their order. They work on a copy of their tensor
    and hand out copies of it, so no other call depends on when it runs.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    bases: dict[fx.Node, fx.Node] = {}
    families = defaultdict(list)
    for node in graph.nodes:
        source = _aliased(node)
        bases[node] = node if source is None else bases[source]
        families[bases[node]].append(node)

    kept: set[fx.Node] = set()
    for base, family in families.items():
        writes = [node for node in family if _written(node) is not None]
        if not writes:
            continue
        if base not in state and _are_unseen(family, order):
            for node in writes:
                node.target = _functional(node)
        else:
            isolated = _isolate(graph, family, order, copy_base=base not in state)
            kept |= isolated
            order |= {node: order.get(node, len(order)) for node in isolated}
    return kept


def _written(node: fx.Node) -> fx.Node | None:
    if isinstance(node.target, private.OpOverload):
        for index, argument in enumerate(private.schema(node.target).arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = node.args[index] if index < len(node.args) else node.kwargs[argument.name]
                return value if isinstance(value, fx.Node) else None
    return None


def _aliased(node: fx.Node) -> fx.Node | None:
    """The input whose memory the result may share."""
    first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
    if node.target is operator.getitem:
        return first if first is not None and _aliased(first) is not None else None
    if not isinstance(node.target, private.OpOverload):
        return None
    views = any(result.alias_info is not None for result in private.schema(node.target).returns)
    views = views or node.target.overloadpacket.__name__ in DROPOUTS
    return _written(node) or (first if views else None)


def _functional(node: fx.Node) -> Any:
    """The operator that returns what this one writes, or None."""
    target: Any = node.target
    name = target.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, target.namespace), name, None)
    pure = getattr(packet, private.overload_name(target), None)
    if pure is None or private.schema(pure).is_mutable:
        return None
    ours, theirs = ([each.type for each in private.schema(op).arguments] for op in (target, pure))
    values = (source.meta.get("val") for source in node.all_input_nodes)
    dtypes = {x.dtype for x in values if isinstance(x, Tensor)} - {torch.bool}
    return pure if ours == theirs and len(dtypes) <= 1 else None


def _are_unseen(family: list[fx.Node], order: dict[fx.Node, int]) -> bool:
    """Whether each write has a functional form, and nothing older is read after it."""
    last_read = -1
    for node in family:
        if _written(node) is not None and (last_read > order[node] or _functional(node) is None):
            return False
        last_read = max([last_read, *(order[user] for user in node.users)])
    return True


def _isolate(
    graph: fx.Graph, family: list[fx.Node], order: dict[fx.Node, int], *, copy_base: bool
) -> set[fx.Node]:
    def copy(source: fx.Node, before: fx.Node) -> fx.Node:
        with graph.inserting_before(before):
            node = graph.call_function(torch.ops.aten.clone.default, (source,))
        node.meta.update(source.meta)
        return node

    base, *members = family
    if copy_base:
        users = list(base.users)
        base = copy(base, min(users, key=order.__getitem__))
        for user in users:
            user.replace_input_with(family[0], base)
    kept = {base, *members} if copy_base else set(members)
    for member in (base, *members):
        for user in [user for user in member.users if user not in kept]:
            kept.add(snapshot := copy(member, user))
            user.replace_input_with(member, snapshot)
    return kept
