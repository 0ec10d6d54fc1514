"""What an optimizer's tensors are rounded by: a scheme, a function, or nothing."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from roundel._bridge import private
from roundel._scheme import Scheme, resolve
from roundel._storage import outer_levels
from roundel.torch._operators.rounding import Observer, round_in_place
from roundel.torch.optim import _ranks

Rule = Scheme | Callable[[Tensor], Tensor] | None
Rules = dict[str, Rule | dict[str, Rule]]
"""The rule of each role. Only "state" can have a dict, with a rule for each state key."""

ROLES = ("weights", "gradients", "state", "master")

# State that torch's optimizers divide by, so that zero in place of a small value is a huge step.
DIVISORS = frozenset(
    {"exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "sum", "variance"}
    | {"row_var", "col_var"}
)


def parse_rules(given: Mapping[str, object]) -> Rules:
    rules: Rules = {}
    for role, value in given.items():
        if role not in ROLES:
            raise ValueError(f"{role!r} is not one of the roles {', '.join(ROLES)}")
        if role == "state" and isinstance(value, Mapping):
            rules[role] = {key: _parse(rule, f"state[{key!r}]") for key, rule in value.items()}
        else:
            rules[role] = _parse(value, role)
    return rules


def _parse(value: object, name: str) -> Rule:
    if isinstance(value, str | Scheme):
        return Scheme(value)
    if value is None or callable(value):
        return value
    raise TypeError(f"{name} must be a scheme, a function of a tensor or None, not {value!r:.60}")


def warn_of_unknown_keys(used: Iterable[Rules], states: Iterable[Mapping[str, object]]) -> None:
    """Keys appear only once a step has been taken, when it is too late to refuse one."""
    asked = {key for rules in used if isinstance(by_key := rules["state"], dict) for key in by_key}
    known = {key for state in states for key in state}
    if unknown := sorted(asked - known):
        warnings.warn(
            f"state has a rule for {', '.join(map(repr, unknown))}, but the optimizer keeps only "
            f"these: {', '.join(sorted(known)) or 'nothing'}",
            stacklevel=2,
        )


def stored_values(tensor: Tensor) -> Tensor:
    """The tensor itself, or the stored values of a sparse one, once duplicates are summed."""
    if tensor.layout is torch.strided:
        return tensor
    if not tensor.is_sparse:
        return tensor.values()
    if not tensor.is_coalesced():
        tensor.copy_(tensor.coalesce())
    return private.sparse_values(tensor)


def _rounds_alone(shard: _ranks.Shard, rule: Rule) -> bool:
    """Whether each rank, given only its own values, gets what one process would."""
    if not shard.cuts or not isinstance(rule, Scheme):
        return not shard.cuts
    borders, scales, group = shard.borders(), rule.scale_format, rule._fields.grouping
    if scales is None:
        return borders is not None or not rule._stochastic
    if borders is None or any(level.scale_format for level in outer_levels(rule).values()):
        return False
    rank = len(shard.shape)
    if group.kind == "axis":
        return group.axis in (0, -rank)
    if rank > 1 and group.kind in ("row", "run"):
        return True
    return group.kind in ("run", "flat") and not any(border % group.length for border in borders)


@contextlib.contextmanager
def values_to_round(tensor: Tensor, rule: Rule) -> Iterator[tuple[Tensor, int]]:
    """A plain tensor to round in place of `tensor`, and the index of its first value."""
    if not _ranks.is_distributed(tensor):
        yield tensor, 0
        return
    shard, mine = _ranks.Shard(tensor), _ranks.local(tensor)
    if _rounds_alone(shard, rule):
        yield mine, shard.offset
    else:
        gathered = _ranks.whole(tensor)
        yield gathered, 0
        mine.copy_(shard.part(gathered))
    torch.autograd.graph.increment_version(tensor)


def apply_function(function: Callable[[Tensor], Tensor], tensor: Tensor, role: str) -> None:
    result = function(tensor.detach())
    if not isinstance(result, Tensor) or result.shape != tensor.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"the function for {role} returned {found}, but must return a tensor of shape "
            f"{tuple(tensor.shape)}"
        )
    tensor.copy_(result)


def round_divisor(
    tensor: Tensor, scheme: Scheme, seed: int, stream: int, observer: Observer | None, offset: int
) -> None:
    """Round in place, except that what would become zero is rounded up."""
    upward = tensor.clone()
    round_in_place(upward, resolve(scheme, "up"), seed, stream, None, offset)
    round_in_place(tensor, scheme, seed, stream, observer, offset)
    torch.where(tensor == 0, upward, tensor, out=tensor)
