"""What a lowered module runs in place of its own forward.

The quantizers are not children of the module: a Sequential would run them as layers.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.utils import parametrize

from roundel._bridge import private
from roundel._bridge.tensors import Decodable, refuse_script, refuse_symbolic_trace
from roundel._fold import Fold
from roundel._scheme import Scheme
from roundel.torch._simulate.quantizer import Quantizer
from roundel.torch._simulate.reads import Rounders, run_unwatched, run_watched, unwatched

Path = tuple[str, ...]

_CALLER = "_lowered_module"

# An older Dynamo can use a `__dict__` only one name at a time, and otherwise breaks the graph.
_DYNAMO_NEEDS_NAMES = torch.__version__ < "2.13"


class RoundedWeight(NamedTuple):
    """Where a module finds a weight, and how that is rounded."""

    path: Path
    quantizer: Quantizer
    summed: tuple[int, ...] | None  # The axes that groups run along, unless that is the last.

    def round(self, weight: Any) -> Any:
        if not isinstance(weight, Tensor):
            return _round_tree(self.quantizer, weight, [])
        weight = unwatched(weight)
        if self.summed is None:
            return self.quantizer(weight)
        fold = Fold(tuple(weight.shape), self.summed)
        return fold.to_weight(self.quantizer(fold.to_matrix(weight)))


class LoweredForward:
    """Set as a module's `forward` attribute, where it hides the method of the module's class.

    One with no roles is there only for the weights of the modules `below` it.
    """

    def __init__(
        self,
        module: nn.Module,
        roles: Mapping[str, Scheme | Quantizer],
        weights: list[RoundedWeight] | None = None,
    ) -> None:
        earlier = lowering_of(module)
        self.module = module
        self.roles: dict[str, Scheme | Quantizer] = {
            **(earlier.roles if earlier else {}),
            **copy.deepcopy(roles),
        }
        inputs = self.roles.get("inputs")
        kept = earlier.weights if earlier else []
        self.weights: list[RoundedWeight] = kept if weights is None else weights
        self.below: list[nn.Module] = earlier.below if earlier else []
        self.replaced: Any = earlier.replaced if earlier else vars(module).get("forward")
        self.inputs = None if inputs is None else place(inputs)
        self.outputs = _place_outputs(self.roles.get("outputs"), self.roles.get("errors"))
        owners = [module, *(read_path(module, path[:-1]) for path, _, _ in self.weights)]
        self.attribute_names = sorted({name for owner in owners for name in vars(owner)})
        self.masks = _mask_positions(module)
        self.is_leaf = _is_stock(type(module)) and not module._modules

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of the first release lack some fields, and have each weight as a pair."""
        if "below" not in state:
            weights = [RoundedWeight(path, quantizer, None) for path, quantizer in state["weights"]]
            state = {**state, "weights": weights, "below": [], "replaced": None, "is_leaf": False}
        vars(self).update(state)

    def attach(self) -> None:
        if (earlier := lowering_of(self.module)) is not None:
            earlier.detach()
        vars(self.module).update(self._overrides())
        self.hook = self.module.register_forward_pre_hook(_name_caller, with_kwargs=True).id

    def detach(self) -> None:
        for name in self._overrides():
            del vars(self.module)[name]
        if self.replaced is not None:
            vars(self.module)["forward"] = self.replaced
        private.remove_forward_pre_hook(self.module, self.hook)

    def _overrides(self) -> dict[str, Callable[..., Any]]:
        if not self.roles:
            return {"forward": self}
        return {
            "forward": self,
            "extra_repr": self.describe,
            "_get_name": self.name,
            "__prepare_scriptable__": refuse_script,
        }

    def name(self) -> str:
        """The module's `_get_name`, and the one chance to refuse a trace that would not round.

        torch.fx runs the forward of its root's class, and asks the root itself only for this.
        """
        # make_fx sets the same flag, but calls the module.
        if private.is_fx_tracing() and private.dispatch_mode(private.PROXY_MODE) is None:
            refuse_symbolic_trace()
        return type(self.module)._get_name(self.module)  # type: ignore[no-untyped-call, no-any-return]

    def quantizers(self) -> list[tuple[str, Quantizer]]:
        """Each quantizer with the name of its place, in the order in which they run."""
        places = [] if self.inputs is None else [("inputs", self.inputs)]
        places += [(".".join(path), quantizer) for path, quantizer, _ in self.weights]
        return places + list(zip(("outputs", "errors"), self.outputs, strict=False))

    def describe(self) -> str:
        own = type(self.module).extra_repr(self.module)
        return ", ".join([own] * bool(own) + [f"{role}={how}" for role, how in self.roles.items()])

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the arguments of the module's own forward."""
        return type(self.module).forward.__get__(self.module)  # type: ignore[no-any-return]

    @property
    def __code__(self) -> CodeType:
        """torch.export reads this from the forward of the outermost module."""
        return type(self.module).forward.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = kwargs.pop(_CALLER, self.module)
        if self.below:
            return run_watched(self._rounders(), self._run, module, args, kwargs)
        if self.is_leaf and not any(isinstance(x, nn.Parameter) for x in args):
            return run_unwatched(self._run, module, args, kwargs)
        return self._run(module, args, kwargs)

    def _rounders(self) -> Rounders:
        """Found anew for each call, since functional_call and FSDP swap the parameters."""
        found: Rounders = []
        for module in self.below:
            lowering = lowering_of(module)
            for each in [] if lowering is None else lowering.weights:
                weight = read_path(module, each.path[:-1])._parameters.get(each.path[-1])
                if weight is not None:
                    found.append((weight, each.round))
        return found

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.inputs is not None:
            args, kwargs = self._round_arguments(self.inputs, args, kwargs)
        if self.weights:
            rounded = [
                (each.path, each.round(read_path(module, each.path))) for each in self.weights
            ]
            result = _run_with(module, rounded, self.attribute_names, args, kwargs)
        elif self.replaced is not None:
            result = self.replaced(*args, **kwargs)
        else:
            result = type(module).forward(module, *args, **kwargs)
        for quantizer in self.outputs:
            result = self._round_result(quantizer, result)
        return result

    def _round_arguments(
        self, quantizer: Quantizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        seen: list[tuple[Tensor, Tensor]] = []
        positional = [
            value if position in self.masks else _round_tree(quantizer, value, seen)
            for position, value in enumerate(args)
        ]
        return tuple(positional), {
            name: value if name.endswith("mask") else _round_tree(quantizer, value, seen)
            for name, value in kwargs.items()
        }

    def _round_result(self, quantizer: Quantizer, result: Any) -> Any:
        if isinstance(result, Tensor):
            return quantizer(result) if result.is_floating_point() else result
        if result is not None and not isinstance(result, Proxy) and private.tree_is_leaf(result):
            raise TypeError(
                f"{type(self.module).__name__} returned a {type(result).__name__}, but outputs "
                "must be tensors, or tuples, lists and dicts of them, to be rounded"
            )
        return _round_tree(quantizer, result, [])


def lowering_of(module: nn.Module) -> LoweredForward | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, LoweredForward) else None


def scheme_of_weight(module: nn.Module, key: str) -> Scheme | None:
    """What a module rounds one of its own parameters to, if anything."""
    lowering = lowering_of(module)
    own = (each for each in (lowering.weights if lowering else ()) if each.path == (key,))
    return next((each.quantizer.forward_scheme for each in own), None)


def release_weights(model: nn.Module) -> None:
    """Stop rounding the weights that are now packed, and drop the lowerings left idle."""
    for module in reversed(list(model.modules())):
        if (lowering := lowering_of(module)) is None:
            continue
        lowering.detach()
        lowering.weights = [w for w in lowering.weights if not _is_packed(module, w.path)]
        lowering.below = [each for each in lowering.below if rounds_weights(each)]
        if not lowering.weights:
            lowering.roles.pop("weights", None)
        if lowering.roles or lowering.below:
            lowering.attach()


def rounds_weights(module: nn.Module) -> bool:
    return (lowering := lowering_of(module)) is not None and bool(lowering.weights)


def _is_packed(module: nn.Module, path: Path) -> bool:
    return isinstance(read_path(module, path[:-1])._parameters.get(path[-1]), Decodable)


def uncalled_child(module: nn.Module) -> nn.Module | None:
    """The child, in one of torch's own modules, whose weight is read without calling it."""
    if isinstance(module, nn.MultiheadAttention):
        return module.out_proj
    if isinstance(module, getattr(nn, "LinearCrossEntropyLoss", ())):  # Older torch has none.
        return module.get_submodule("linear")
    return None


def weight_paths(module: nn.Module) -> list[Path]:
    """Where the forward of `module` finds the weights that no child rounds for it."""
    names = [
        name
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.is_floating_point() and not isinstance(parameter, Decodable)
    ]
    # Before each call, pruning and the older norms compute `weight` from `weight_orig` and so on.
    stems = [name.rpartition("_")[0] for name in names]
    names = [
        stem if isinstance(vars(module).get(stem), Tensor) else name
        for name, stem in zip(names, stems, strict=True)
    ]
    if parametrize.is_parametrized(module):
        names += list(module.parametrizations)  # type: ignore[arg-type]
    paths: list[Path] = [(name,) for name in dict.fromkeys(names) if "bias" not in name]
    for name, child in module.named_children():
        if isinstance(child, nn.ParameterList | nn.ParameterDict) or child is uncalled_child(
            module
        ):
            paths += [(name, *path) for path in weight_paths(child) if "bias" not in name]
    return paths


def _name_caller(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Tell a forward that it is shared with a shallow copy, as DataParallel makes, and runs for it.

    That a hook exists also keeps a Transformer layer off its fused path, which calls no child.
    """
    lowering = lowering_of(module)
    if lowering is None or lowering.module is module:
        return None
    return args, {**kwargs, _CALLER: module}


def place(how: Scheme | Quantizer) -> Quantizer:
    return copy.deepcopy(how) if isinstance(how, Quantizer) else Quantizer(how)


def _place_outputs(
    outputs: Scheme | Quantizer | None, errors: Scheme | Quantizer | None
) -> list[Quantizer]:
    if not isinstance(errors, Scheme):
        return [] if outputs is None else [place(outputs)]
    if not isinstance(outputs, Quantizer):
        return [Quantizer(outputs, errors)]
    if outputs.backward_scheme is not None:
        raise ValueError("errors is given twice: also as the backward scheme of outputs")
    return [place(outputs), Quantizer(None, errors)]


def _mask_positions(module: nn.Module) -> tuple[int, ...]:
    """An additive mask holds -inf, which a scheme would saturate or turn into NaN."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return tuple(position for position, name in enumerate(names) if name.endswith("mask"))


def _round_tree(quantizer: Quantizer, tree: Any, seen: list[tuple[Tensor, Tensor]]) -> Any:
    """Round the float tensors in `tree`, and only once one that recurs, as in self-attention."""
    if not isinstance(tree, Tensor):
        if isinstance(tree, Proxy):
            refuse_symbolic_trace()
        return private.tree_map_only(
            (Tensor, Proxy), lambda leaf: _round_tree(quantizer, leaf, seen), tree
        )
    if not tree.is_floating_point():
        return tree
    for original, rounded in seen:
        if original is tree:
            return rounded
    rounded = quantizer(tree)
    seen.append((tree, rounded))
    return rounded


def read_path(owner: Any, path: Path) -> Any:
    for name in path:
        owner = getattr(owner, name)
    return owner


def _is_stock(kind: type[nn.Module]) -> bool:
    """Whether it is one of torch's layers or ours, whose forward sets nothing worth keeping."""
    return kind.__module__.startswith(("torch.nn.", "roundel."))


def _stand_in(module: nn.Module, weights: list[tuple[Path, Tensor]], names: list[str]) -> nn.Module:
    """A shallow copy of `module` in which `weights` hide the parameters at their paths."""
    kind = type(module)
    parametrized = "parametrizations" in module._modules
    by_name = _DYNAMO_NEEDS_NAMES and is_dynamo_compiling() and _is_stock(kind) and not parametrized
    if by_name:
        attributes = {name: getattr(module, name) for name in names if name in module.__dict__}
    else:
        attributes = dict(module.__dict__)
    if parametrized:
        kind = kind.__bases__[0]  # The class without the properties, which nothing could hide.
        for name in module.parametrizations:  # type: ignore[union-attr]
            if all(path != (name,) for path, _ in weights):
                attributes[name] = getattr(module, name)
    for path, value in weights:
        if len(path) == 1:
            attributes[path[0]] = value
        elif path[0] not in attributes:
            below = [(other[1:], weight) for other, weight in weights if other[0] == path[0]]
            attributes[path[0]] = _stand_in(getattr(module, path[0]), below, names)
    stand_in = object.__new__(kind)
    if by_name:
        for name, value in attributes.items():
            stand_in.__dict__[name] = value
    else:
        stand_in.__dict__.update(attributes)
    return stand_in


def _run_with(
    module: nn.Module,
    weights: list[tuple[Path, Tensor]],
    names: list[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the module's own forward on other weights.

    The module never holds them, so an exception, an interrupt or another thread finds it whole.
    """
    stand_in = _stand_in(module, weights, names)
    if _is_stock(type(stand_in)):
        return type(module).forward(stand_in, *args, **kwargs)
    before = dict(stand_in.__dict__)
    result = type(module).forward(stand_in, *args, **kwargs)
    for name, value in stand_in.__dict__.items():
        # A recurrent layer's list of its weights is the one thing not to keep.
        if (name not in before or before[name] is not value) and "_flat_weight" not in name:
            module.__dict__[name] = value
    return result
