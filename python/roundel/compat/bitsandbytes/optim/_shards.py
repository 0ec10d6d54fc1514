"""The state of a DTensor: each rank steps on its own, and a checkpoint has that of one process."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from roundel.compat.bitsandbytes import _blocks
from roundel.compat.bitsandbytes.optim._state import BLOCK, State
from roundel.torch.optim import _ranks, _sharded
from roundel.torch.optim._moments import Names

_Convert: TypeAlias = Callable[[dict[str, Any], Names], dict[str, Any]]


def _converted(rule: str, state: State, convert: _Convert) -> State:
    """Passes each moment through `convert` as the moment "x" of `roundel.torch.optim`.

    That gives "x", or else "x_codes" in their final shape and "x_scales".
    """
    result = dict(state)
    for digit in "12":
        values, absmax, qmap = f"state{digit}", f"absmax{digit}", f"qmap{digit}"
        if values not in state:
            continue
        is_second = digit == "2" or rule in ("rmsprop", "adagrad")
        names = Names(second_moment="x") if is_second else Names("x")
        stacked = (rule, digit) == ("ademamix", "1")
        moments: dict[str, list[Tensor]] = {values: [], absmax: []}
        for row in (0, 1) if stacked else (...,):
            if qmap not in state:
                moments[values].append(convert({"x": state[values][row]}, names)["x"])
                continue
            scheme = _blocks.scheme_of(_blocks.element_of(state[qmap], qmap), BLOCK)
            codes, scales = state[values][row].flatten(), state[absmax][row].view(torch.uint8)
            parts = convert({"x_scheme": scheme, "x_codes": codes, "x_scales": scales}, names)
            moments[values].append(parts["x_codes"])
            none = codes.new_empty(0)
            moments[absmax].append(parts.get("x_scales", none).to(codes.device).view(torch.float32))
        result |= {
            k: torch.stack(rows) if stacked else rows[0] for k, rows in moments.items() if rows
        }
    return result


def saved(rule: str, state: State, parameter: Any) -> State:
    """The moments as DTensors of the parameter's shape, beside whole scales."""
    shard = _ranks.Shard(parameter)

    def convert(moment: dict[str, Any], names: Names) -> dict[str, Any]:
        parts = _sharded.saved(moment, names, parameter)
        if "x" in parts:
            return parts
        parts = {key: _ranks.whole(part) for key, part in parts.items()}
        mine = shard.part(parts["x_codes"].view(shard.shape))
        return parts | {"x_codes": shard.spread(mine.clone(memory_format=torch.contiguous_format))}

    return _converted(rule, state, convert)


def loaded(rule: str, state: State, parameter: Any) -> State:
    """This rank's part of the state of the whole parameter."""
    mine = _ranks.local(parameter)

    def convert(moment: dict[str, Any], names: Names) -> dict[str, Any]:
        parts = _sharded.loaded(moment, names, parameter)
        if "x" in parts:
            return parts
        return parts | {"x_codes": parts["x_codes"].view(mine.shape).to(moment["x_codes"].device)}

    return _converted(rule, state, convert)
