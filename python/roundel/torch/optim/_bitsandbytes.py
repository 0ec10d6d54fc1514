"""Reading the state_dict of one of bitsandbytes' optimizers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from roundel._scheme import Grouping, derive
from roundel.torch.optim import _engine, _moments
from roundel.torch.optim._groups import Group, Plan

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048)  # Since and before bitsandbytes 0.44.
_SETTINGS = ("betas", "eps", "alpha", "t_alpha", "t_beta3")


def is_its_state(saved: Mapping[str, Any]) -> bool:
    if states := [state for state in saved["state"].values() if state]:
        return "state1" in states[0] or _NESTED in states[0]
    group = saved["param_groups"][0]  # Saved before the first step.
    return "betas" in group and "eps" in group and "maximize" not in group


def common_entries(group: Group) -> Group:
    """Those that mean the same here, whatever the rule."""
    return {key: value for key, value in group.items() if key not in _SETTINGS}


def read_state(
    nested: Mapping[str, Any], names: _moments.Names, plan: Plan, shape: torch.Size
) -> dict[str, Any]:
    """The state under torch's names, in float32."""
    saved = {**nested, **nested.get(_NESTED, {})}
    if plan.settings.rule in ("rmsprop", "adagrad"):
        held = {"1": [names.second_moment], "2": []}
    else:
        held = {"1": [names.momentum, names.slow_momentum], "2": [names.second_moment]}
    state = {"step": saved.get("step")}
    for digit, given in held.items():
        if rows := [name for name in given if name is not None]:
            state |= zip(rows, _values(saved, digit, len(rows), shape), strict=True)
        elif f"state{digit}" in saved:
            raise ValueError(f"it has 'state{digit}', which this rule does not keep")
    return state


def _values(saved: Mapping[str, Any], digit: str, rows: int, shape: torch.Size) -> list[Tensor]:
    key, count = f"state{digit}", shape.numel()
    dtype = torch.uint8 if f"qmap{digit}" in saved else torch.float32
    stored = _moments.saved_tensor(saved, key, dtype, rows * count).view(rows, count)
    if saved[key].shape != (expected := (rows,) * (rows > 1) + tuple(shape)):
        raise ValueError(f"{key} has shape {tuple(saved[key].shape)}, but must have {expected}")
    if dtype == torch.float32:
        return [row.view(shape) for row in stored]
    table = _moments.saved_tensor(saved, f"qmap{digit}", torch.float32, 256)
    scales = _moments.saved_tensor(saved, f"absmax{digit}", torch.float32, None)
    blocks = [size for size in _BLOCKS if rows * -(-count // size) == len(scales)]
    if not blocks:
        raise ValueError(
            f"absmax{digit} has {len(scales)} values, but must have one for each 256 or 2048 codes"
        )
    scheme = derive("codebook", table=table.tolist(), group=Grouping("flat", blocks[0]))
    return [
        _engine.decode(_engine.State(scheme, codes, absmax), count).view(shape)
        for codes, absmax in zip(stored, scales.view(rows, len(scales) // rows), strict=True)
    ]
