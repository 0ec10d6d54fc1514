"""Choose modules of a model and make them round what they read and write."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from roundel._patterns import Patterns
from roundel._scheme import Scheme
from roundel.torch._simulate.forward import (
    LoweredForward,
    lowering_of,
    rounds_weights,
    uncalled_child,
    weight_paths,
)
from roundel.torch._simulate.quantizer import Quantizer
from roundel.torch._simulate.weights import named_weights, planned_weights
from roundel.torch._survey import check_module, is_conv1d

Model = TypeVar("Model", bound=nn.Module)

_MATRIX_PRODUCTS = (
    nn.Linear,
    nn.Bilinear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
)
_NESTING = "_use_nested_tensor_unless_lowered"


def lower(
    model: Model,
    *,
    types: type[nn.Module] | Iterable[type[nn.Module]] | None = None,
    names: str | Iterable[str] | None = None,
    weights: str | Scheme | Quantizer | None = None,
    inputs: str | Scheme | Quantizer | None = None,
    outputs: str | Scheme | Quantizer | None = None,
    errors: str | Scheme | None = None,
) -> Model:
    """Add fake quantization to the chosen modules of `model`, in place, and return it.

    Parameters and state_dict keys stay as they are. Lowering a module again replaces the roles
    that the new call gives and keeps the others.

    Args:
        model: The model. It can itself be chosen; its name is "".
        types: Chooses instances of these classes, subclasses included.
        names: Chooses modules whose names match these fnmatch patterns. Given both, a module must
            satisfy both. Given neither, linear, convolution, attention and recurrent layers,
            and for `weights` whatever `plan_model` says.
        weights: Rounds the module's parameters, biases excepted, wherever a forward reads them.
            Groups run along the axes that the layer sums over.
        inputs: Rounds its floating-point arguments, except those whose name ends in "mask".
        outputs: Rounds its floating-point results. These three each take a scheme, for the forward
            pass, or a Quantizer, which is copied for each place.
        errors: The scheme for the output gradients: those that arrive at its results.

    Raises:
        TypeError, ValueError: An argument is bad, nothing matches, or a chosen module cannot be
            rounded. The model is unchanged.
    """
    check_module(model)
    given = {"weights": weights, "inputs": inputs, "outputs": outputs}
    roles: dict[str, Scheme | Quantizer] = {
        role: value if isinstance(value, Quantizer) else Scheme(value)
        for role, value in given.items()
        if value is not None
    }
    if errors is not None:
        roles["errors"] = Scheme(errors)
    if not roles:
        raise ValueError("nothing to round: give weights, inputs, outputs or errors")

    if weights is None:
        lowerings = [LoweredForward(module, roles) for module in _choose(model, types, names)]
    elif types is None and names is None:
        lowerings = _by_plan(model, roles, weights)
    else:
        _check_weights(chosen := _choose(model, types, names))
        lowerings = [LoweredForward(m, roles, named_weights(m, weights)) for m in chosen]
    for lowering in lowerings:
        lowering.attach()
    _watch_reads(model)
    _stop_nesting(model)
    return model


def _by_plan(
    model: nn.Module, roles: dict[str, Scheme | Quantizer], weights: str | Scheme | Quantizer
) -> list[LoweredForward]:
    """Round the weights that `quantize_model` would pack. Only matmuls get the other roles."""
    planned, left = planned_weights(model, weights)
    chosen = _choose(model, None, None, may_be_empty=bool(planned))
    lowerings = [
        LoweredForward(module, roles, planned.get(module) or named_weights(module, weights))
        for module in chosen
        if module not in left
    ]
    for name, module in model.named_modules():
        if module in planned and module not in chosen:
            _check_forward(module, name)
            own = {"weights": roles["weights"]}
            lowerings.append(LoweredForward(module, own, planned[module]))
    if not any(lowering.weights for lowering in lowerings):
        raise ValueError("weights is given, but none of the chosen modules has a weight to round")
    return lowerings


def _watch_reads(model: nn.Module) -> None:
    """A forward that is not torch's own may read the weights of the modules below it."""
    for module in model.modules():
        home = getattr(getattr(type(module), "forward", None), "__module__", None) or "torch."
        if home.startswith(("torch.", "roundel.")) or isinstance(module, torch.jit.ScriptModule):
            continue
        if below := [m for m in module.modules() if m is not module and rounds_weights(m)]:
            if (lowering := lowering_of(module)) is None:
                (lowering := LoweredForward(module, {})).attach()
            lowering.below = below


def restore(model: Model) -> Model:
    """Undo every `lower` on `model` and the modules in it, and return it."""
    check_module(model)
    for module in model.modules():
        if (lowering := lowering_of(module)) is not None:
            lowering.detach()
        if vars(module).pop(_NESTING, False):
            vars(module)["use_nested_tensor"] = True
    return model


def _choose(
    model: nn.Module, types: object, names: object, *, may_be_empty: bool = False
) -> dict[nn.Module, str]:
    """The modules to lower, each with its name."""
    by_default = types is None and names is None
    classes = _as_classes(_MATRIX_PRODUCTS if by_default else types)
    # A container has no forward to lower, and a module that is used twice has two names.
    candidates = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if (isinstance(module, classes) or (by_default and is_conv1d(module)))
        and type(module).forward is not nn.Module.forward
        and not isinstance(module, Quantizer)
        and ".parametrizations." not in f".{name}"
    ]
    if not (candidates or may_be_empty):
        wanted = " or ".join(kind.__name__ for kind in classes)
        raise ValueError(f"the model has no module of type {wanted} to lower")
    if names is not None:
        candidates = _match(candidates, names)

    chosen = {module: name for name, module in reversed(candidates)}
    for name, module in model.named_modules():
        if (child := uncalled_child(module)) is not None and child in chosen:
            if module not in chosen:
                raise ValueError(
                    f"{chosen[child]!r} is never called, since its parent reads its "
                    f"weight: choose the {type(module).__name__} {name!r} too, or leave both out"
                )
            del chosen[child]
    for module, name in chosen.items():
        _check_forward(module, name)
    return chosen


def _as_classes(types: object) -> tuple[type[nn.Module], ...]:
    if types is None:
        return (nn.Module,)
    several = isinstance(types, Iterable) and not isinstance(types, str | nn.Module)
    classes: tuple[Any, ...] = tuple(types) if several else (types,)  # type: ignore[arg-type]
    if not classes:
        raise ValueError("types is empty, but must hold at least one class")
    for kind in classes:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise TypeError(f"types must hold classes such as torch.nn.Linear, not {kind!r:.60}")
    return classes


def _match(candidates: list[tuple[str, nn.Module]], names: object) -> list[tuple[str, nn.Module]]:
    patterns: list[Any] = (
        list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    )
    if not patterns:
        raise ValueError("names is empty, but must hold at least one pattern")
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"names must hold patterns such as 'layer1.*', not {pattern!r:.60}")
    known, asked = [name for name, _ in candidates], Patterns(patterns)
    if idle := asked.unmatched(known):
        examples = ", ".join(repr(name) for name in known[:6]) + ", ..." * (len(known) > 6)
        raise ValueError(f"the pattern {idle[0]!r} matches none of the modules {examples}")
    return [(name, module) for name, module in candidates if asked.covering([name])]


def _check_forward(module: nn.Module, name: str) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(f"{name!r} is TorchScript: lower a model before tracing it")
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        raise ValueError("an out_proj is never called: lower the MultiheadAttention that holds it")
    lowering = lowering_of(module)
    if (vars(module).get("forward") if lowering is None else lowering.replaced) is not None:
        raise ValueError(f"the forward of {name!r} has been replaced: lower a model before that")


def _check_weights(chosen: dict[nn.Module, str]) -> None:
    """Refuse a choice under which `weights` would silently do nothing."""
    with_weights = {module for module in chosen if weight_paths(module)}
    for module, name in chosen.items():
        if with_weights.isdisjoint(module.modules()) and any(map(weight_paths, module.modules())):
            raise ValueError(
                f"{name!r} has no weights of its own to round: choose the modules inside it"
            )
    if not with_weights:
        raise ValueError("weights is given, but none of the chosen modules has a weight")


def _stop_nesting(model: nn.Module) -> None:
    """Keep a TransformerEncoder from handing its layers nested tensors, which have no groups."""
    for module in model.modules():
        if (
            isinstance(module, nn.TransformerEncoder)
            and getattr(module, "use_nested_tensor", False)
            and any(map(lowering_of, module.layers.modules()))
        ):
            vars(module).update({"use_nested_tensor": False, _NESTING: True})
