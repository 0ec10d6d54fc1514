"""What `LowPrecision` adds to the state_dict of the optimizer that it wraps.

It is all under one key. torch.distributed.checkpoint keeps only the state and the groups, so those
repeat it, with the very same tensors.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from roundel.torch.optim import _ranks
from roundel.torch.optim._masters import MASTER, master_of

_KEY = "low_precision"
_GROUP_KEY = "low_precision_progress"
_VERSION = 1


def _indices(saved: Mapping[str, Any]) -> list[Any]:
    """What the state calls the parameter at each position: a number, or its name in the model."""
    return [index for group in saved["param_groups"] for index in group["params"]]


def add(saved: dict[str, Any], seed: int, steps: int, masters: dict[int, Tensor]) -> None:
    progress = {"version": _VERSION, "seed": seed, "steps": steps}
    saved[_KEY] = progress | {"masters": masters}
    saved["param_groups"] = [g | {_GROUP_KEY: dict(progress)} for g in saved["param_groups"]]
    saved["state"] = state = dict(saved["state"])
    for position, index in enumerate(_indices(saved)):
        # torch's optimizers take any entry to mean that they have set the state up.
        if position in masters and index in state:
            state[index] = state[index] | {MASTER: masters[position]}


def remove(saved: dict[str, Any]) -> dict[str, Any] | None:
    """Leave the wrapped optimizer's own in `saved`, and return the rest, if there is any."""
    own: dict[str, Any] | None = saved.pop(_KEY, None)
    groups = saved.get("param_groups")
    if not groups or _GROUP_KEY not in groups[0]:
        return own
    state = saved.get("state", {})
    if own is None:
        held = {at: state.get(index, {}) for at, index in enumerate(_indices(saved))}
        found = {at: entries[MASTER] for at, entries in held.items() if MASTER in entries}
        own = groups[0][_GROUP_KEY] | {"masters": found}
    saved["param_groups"] = [_without(group, _GROUP_KEY) for group in groups]
    saved["state"] = {index: _without(entries, MASTER) for index, entries in state.items()}
    return own


def _without(entries: Any, unwanted: str) -> Any:
    if not isinstance(entries, Mapping) or unwanted not in entries:
        return entries
    return {key: value for key, value in entries.items() if key != unwanted}


def masters(own: Mapping[str, Any], parameters: Mapping[int, Tensor]) -> dict[Tensor, Tensor]:
    """Copies of the saved master weights, each laid out like the parameter at its position."""
    if own.get("version") != _VERSION:
        raise ValueError(
            f"the state_dict has version {own.get('version')!r}, but this Roundel reads {_VERSION}"
        )
    copies: dict[Tensor, Tensor] = {}
    for position, values in own["masters"].items():
        if position not in parameters:
            raise ValueError(
                f"the state_dict has master weights for parameter {position}, but this optimizer "
                "keeps none: build it with the parameters and the master= of the saved one"
            )
        parameter = parameters[position]
        if values.shape != parameter.shape:
            raise ValueError(
                f"the saved master weights of parameter {position} have shape "
                f"{tuple(values.shape)}, but must have {tuple(parameter.shape)}"
            )
        copies[parameter], values = master_of(parameter), _ranks.whole(values)
        if _ranks.is_distributed(parameter):
            values = _ranks.Shard(parameter).part(values)
        _ranks.local(copies[parameter]).copy_(values)
    return copies
