"""Finds parents that use a child's weight themselves, where changing the child cannot reach."""

import ast
import contextlib
import functools
import inspect
import textwrap
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from roundel.torch._lowered import weight_paths

_METADATA = frozenset({"device", "dim", "dtype", "ndim", "numel", "requires_grad", "shape", "size"})


def warn_of_bypasses(model: nn.Module, chosen: Mapping[nn.Module, str]) -> None:
    """Warn, on behalf of `lower`, of each `self.child.weight` in the source of a forward."""
    weights = {module: weight_paths(module) for module in chosen}
    reads: dict[type[nn.Module], list[str]] = {}
    for parent in model.modules():
        if not parent._modules:
            continue
        if (kind := type(parent)) not in reads:
            reads[kind] = _attributes_read(kind)
        for read in reads[kind]:
            owner, _, name = read.rpartition(".")
            try:
                child = parent.get_submodule(owner)
            except AttributeError:
                continue
            if child is not parent and (name,) in weights.get(child, ()):
                warnings.warn(
                    f"{kind.__name__}.forward reads self.{read} itself, and lowering "
                    f"{chosen[child]!r} does not round that use: call roundel.round there",
                    stacklevel=3,
                )


def _parse(method: Callable[..., Any]) -> ast.Module | None:
    home = inspect.getmodule(method)
    if home is None or home.__name__.startswith("torch.nn."):  # Callers know torch's own layers.
        return None
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError, TypeError):
        return None


def _attributes_read(kind: type[nn.Module]) -> list[str]:
    """The dotted names after `self.` whose values the forward of `kind` uses."""
    if (tree := _parse(kind.forward)) is None:
        return []
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    described = {node.value for node in attributes if node.attr in _METADATA}
    names = {ast.unparse(node) for node in attributes if node not in described}
    return sorted(name.removeprefix("self.") for name in names if name.startswith("self."))


def read_by_parents(model: nn.Module) -> set[nn.Module]:
    """The modules whose `weight` an ancestor's source needs to be a float matrix."""
    found = set()
    for parent in model.modules():
        kind: type = type(parent)
        for owner in _weights_read(kind) if parent._modules else ():
            with contextlib.suppress(AttributeError):
                found.add(parent.get_submodule(owner))
        if isinstance(parent, nn.MultiheadAttention):
            found.add(parent.out_proj)
    return found


@functools.lru_cache(maxsize=256)
def _weights_read(kind: Any) -> frozenset[str]:
    """Each `child` of a `self.child.weight` in forward, or in a method that forward reaches."""
    pending, seen, owners = ["forward"], {"forward"}, set()
    while pending:
        method = getattr(kind, pending.pop(), None)
        if not inspect.isfunction(method) or (tree := _parse(method)) is None:
            continue
        nodes = list(ast.walk(tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        # Code that names int8 knows not to cast its input to a packed weight's dtype.
        aware = any(node.attr == "int8" for node in attributes)
        harmless = {"device", "requires_grad", *(["dtype"] if aware else [])}
        described = {node.value for node in attributes if node.attr in harmless}
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                described.update(node.args)
        for node in attributes:
            owner = ast.unparse(node.value)
            if owner == "self" and node.attr not in seen:
                seen.add(node.attr)
                pending.append(node.attr)
            elif node.attr == "weight" and owner.startswith("self.") and node not in described:
                owners.add(owner.removeprefix("self."))
    return frozenset(owners)
