"""Reading a state_dict: Roundel's own, torch's, or bitsandbytes'."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from roundel._scheme import Scheme
from roundel.torch.optim import _bitsandbytes, _engine, _moments, _ranks, _sharded
from roundel.torch.optim._groups import Group, Plan, integer
from roundel.torch.optim._masters import MASTER
from roundel.torch.optim._stepper import at_home

KEY = "roundel"
_VERSION = 1
_STARTS_ANY_TIME = ("sgd", "lars", "rmsprop")


class Target(Protocol):
    """The optimizer that a state_dict is read for."""

    _names: ClassVar[_moments.Names]
    _seed: int
    defaults: Group
    param_groups: list[Group]

    def _settings(self, group: Group) -> _engine.Settings: ...

    def _check(self, group: Group) -> Plan: ...

    def _from_bitsandbytes(self, saved: Group) -> Group: ...

    def _loaded_group(self, current: Group, saved: Mapping[str, Any]) -> Group: ...


class Loaded(NamedTuple):
    state: defaultdict[Tensor, Any]
    param_groups: list[Group]
    seed: int
    skipped: int


def header(rule: str, seed: int, skipped: int) -> dict[str, Any]:
    return {"version": _VERSION, "rule": rule, "seed": seed, "skipped": skipped}


def read(optimizer: Target, saved: Mapping[str, Any]) -> Loaded:
    """What `optimizer` is to hold. It shares no memory with `saved`."""
    _check_outline(optimizer.param_groups, saved)
    groups = copy.deepcopy(saved["param_groups"])
    own, *_ = [group.pop(KEY, None) for group in groups]
    seed, skipped = (optimizer._seed, 0) if own is None else _read_header(optimizer, own)
    from_bnb = own is None and _bitsandbytes.is_its_state(saved)
    loaded = Loaded(defaultdict(dict), [], seed, skipped)
    for current, group in zip(optimizer.param_groups, groups, strict=True):
        entries = group
        if from_bnb:
            entries = _bitsandbytes.common_entries(group) | optimizer._from_bitsandbytes(group)
        loaded.param_groups.append(optimizer._loaded_group(current, entries))
        plan = optimizer._check(loaded.param_groups[-1])
        for index, parameter in zip(group["params"], current["params"], strict=True):
            if not (state := saved["state"].get(index)):
                continue
            state = {
                key: _ranks.whole(state[key]) for key in sorted(state, key=str) if key != MASTER
            }
            if not state:
                continue
            try:
                if from_bnb:
                    state = _bitsandbytes.read_state(state, optimizer._names, plan, parameter.shape)
                state = _read_state(state, optimizer._names, plan, parameter)
                if _ranks.is_distributed(parameter):
                    state = _sharded.loaded(state, optimizer._names, parameter)
                loaded.state[parameter] = at_home(state, parameter)
            except (TypeError, ValueError) as error:
                raise ValueError(f"the saved state of parameter {index}: {error}") from None
    return loaded


def _check_outline(groups: list[Group], saved: Mapping[str, Any]) -> None:
    for key in ("state", "param_groups"):
        if key not in saved:
            raise ValueError(f"the state_dict has no {key!r}, so it is not an optimizer's")
    _check_containers(saved["state"], saved["param_groups"])
    theirs, ours = ([len(g["params"]) for g in some] for some in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"the state_dict has groups of {theirs} parameters, but this optimizer has {ours}"
        )
    known = {index for group in saved["param_groups"] for index in group["params"]}
    for index, state in saved["state"].items():
        if state and index not in known:
            raise ValueError(f"the state_dict has state for {index!r:.60}, which is in no group")


def _check_containers(states: object, groups: object) -> None:
    if not isinstance(states, Mapping) or not all(
        state is None or isinstance(state, Mapping) for state in states.values()
    ):
        raise ValueError("the state_dict's 'state' must hold a dict for each parameter")
    if not isinstance(groups, list | tuple) or not all(
        isinstance(group, dict) and isinstance(group.get("params"), list | tuple)
        for group in groups
    ):
        raise ValueError("the state_dict's 'param_groups' must be dicts with lists of 'params'")


def _read_header(optimizer: Target, own: object) -> tuple[int, int]:
    if not isinstance(own, Mapping):
        raise ValueError(f"the state_dict's {KEY!r} is {own!r:.60}, but must be a dict")
    if not isinstance(own.get("version"), int) or own["version"] != _VERSION:
        raise ValueError(
            f"the state_dict has version {own.get('version')!r}, but this Roundel reads {_VERSION}"
        )
    if own.get("rule") != (rule := optimizer._settings(optimizer.defaults).rule):
        raise ValueError(
            f"the state_dict is of the rule {own.get('rule')!r}, but this optimizer's is {rule!r}"
        )
    return integer(own.get("seed"), "the saved seed", 64), integer(own.get("skipped"), "skipped")


def _read_state(
    saved: Mapping[str, Any], names: _moments.Names, plan: Plan, parameter: Tensor
) -> dict[str, Any]:
    known = {key for name in names if name is not None for key in _moments.keys_of(name)}
    if unknown := sorted(map(repr, saved.keys() - known - {"step"})):
        raise ValueError(f"it has {', '.join(unknown)}, which this rule does not keep")
    state: dict[str, Any] = {"step": _read_step(saved, names)}
    for role, (name, moment) in enumerate(zip(names, plan.moments_for(parameter), strict=True)):
        if name is None:
            continue
        if not _moments.is_stored(saved, name):
            # A momentum can have been turned on since the last step.
            if state["step"] and (role == 1 or plan.settings.rule not in _STARTS_ANY_TIME):
                raise ValueError(f"it has no {name}")
        elif saved.get(name) is None:
            state |= _copy_packed(saved, name, parameter.numel())
        else:
            values = _moments.decoded(saved, name, parameter.shape)
            if not values.isfinite().all() or (role == 1 and (values < 0).any()):
                raise ValueError(f"{name} must be finite{' and not negative' * (role == 1)}")
            if moment is None:
                state[name] = values
            else:
                moment.store(state, values)
    return state


def _read_step(saved: Mapping[str, Any], names: _moments.Names) -> int:
    if "step" not in saved and names.second_moment is None:
        # torch's SGD counts no steps: all it needs to know is whether the first has been taken.
        return int(saved.get(names.momentum or "") is not None)
    step = saved.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    return integer(int(step) if isinstance(step, float) and step.is_integer() else step, "step")


def _copy_packed(saved: Mapping[str, Any], name: str, count: int) -> dict[str, Any]:
    scheme_key, *keys = _moments.keys_of(name)[1:]
    copied = {scheme_key: saved[scheme_key]}
    for key, size in zip(keys, _engine.buffer_sizes(Scheme(saved[scheme_key]), count), strict=True):
        if key in saved or size or key == keys[0]:
            copied[key] = _moments.saved_tensor(saved, key, torch.uint8, size).clone()
    return copied
