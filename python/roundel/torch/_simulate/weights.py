"""Which weights `lower` rounds, to what and along which axes: as `quantize_model` would."""

from collections import defaultdict

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from roundel._plan import rules
from roundel._plan.plan import make_plan
from roundel._scheme import Scheme
from roundel.torch._simulate.forward import (
    Path,
    RoundedWeight,
    place,
    read_path,
    uncalled_child,
    weight_paths,
)
from roundel.torch._simulate.quantizer import Quantizer
from roundel.torch._survey import is_pretrained, summed_axes, survey


def named_weights(module: nn.Module, how: str | Scheme | Quantizer) -> list[RoundedWeight]:
    """All the weights of a module that the user chose."""
    return [_rounded(module, path, how, _scheme_of(how)) for path in weight_paths(module)]


def planned_weights(
    model: nn.Module, how: str | Scheme | Quantizer
) -> tuple[dict[nn.Module, list[RoundedWeight]], set[nn.Module]]:
    """The weights of each module that the plan rounds, and the modules that it leaves in floats."""
    scheme = _scheme_of(how)
    if scheme is None:  # A quantizer of the user's own, or of gradients alone, packs nothing.
        return {}, set()
    found = survey(model)
    plan = make_plan([member for member, _ in found], [rules.Rule("*", scheme)])
    parents = {uncalled_child(module): module for module in model.modules()}
    planned: dict[nn.Module, dict[Path, RoundedWeight]] = defaultdict(dict)
    left = set()
    for member, tie in found:
        choice = plan[member.names[0]]
        # Nothing is stored here, so a scheme that would not shrink a weight still rounds it.
        own = choice.scheme or (None if member.role.stays else scheme)
        for slot in tie:
            if own is None:
                left |= {slot.module} if member.role.is_weight else set()
                continue
            module, path = slot.module, (slot.key,)
            if module in parents:
                child, module = module, parents[module]
                name = next(name for name, each in module.named_children() if each is child)
                path = name, slot.key  # type: ignore[assignment]
            summed = None if member.fold is None else member.fold.summed
            planned[module][path] = _rounded(module, path, how, own, summed)
    if any(map(is_pretrained, model.modules())):
        # Such a model is saved as the plan says, and no computed weight is ever packed.
        left |= set(filter(parametrize.is_parametrized, model.modules()))
    return {module: list(own.values()) for module, own in planned.items()}, left - set(planned)


def _scheme_of(how: str | Scheme | Quantizer) -> Scheme | None:
    asked = how.forward_scheme if isinstance(how, Quantizer) else how
    return None if asked is None else rules.for_models(asked)


def _rounded(
    module: nn.Module,
    path: Path,
    how: str | Scheme | Quantizer,
    scheme: Scheme | None,
    summed: tuple[int, ...] | None = None,
) -> RoundedWeight:
    quantizer = place(how if isinstance(how, Quantizer) else Scheme(how))
    quantizer.forward_scheme, owner = scheme, read_path(module, path[:-1])
    if scheme is None or scheme.group in (None, "tensor"):
        return RoundedWeight(path, quantizer, None)
    weight = getattr(owner, path[-1])
    rank = 2 + len(getattr(owner, "kernel_size", ()))
    shape = (1,) * rank if is_lazy(weight) else tuple(weight.shape)
    summed = summed or summed_axes(owner, path[-1], shape)[1]
    return RoundedWeight(path, quantizer, None if (len(shape), summed) == (2, (1,)) else summed)
