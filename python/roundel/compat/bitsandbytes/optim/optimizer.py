"""The base classes of the optimizers."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import ParamsT

from roundel._bridge import private
from roundel.compat.bitsandbytes.optim import _rules, _shards, _state
from roundel.compat.bitsandbytes.optim._manager import ARGS_KEYS, GlobalOptimManager
from roundel.torch.optim import _engine, _ranks, _sharded
from roundel.torch.optim._stepper import Stepper

__all__ = ["GlobalOptimManager", "Optimizer1State", "Optimizer2State", "Optimizer8bit"]

# Keys of torch's groups. These optimizers keep them elsewhere, so a group's would do nothing.
_UNREAD = ("momentum", "dampening", "amsgrad", "centered", "maximize", "lr_decay")

# Each parameter's state and the number of its step, to be stored once the step has been taken.
_Stepped: TypeAlias = dict[torch.Tensor, tuple[_state.State, int]]


def _has_16_bits(group: dict[str, Any]) -> bool:
    return any(parameter.element_size() == 2 for parameter in group["params"])


class _Sealed:
    """Hides a state from torch's loader, which would cast it to the parameter's dtype."""

    def __init__(self, state: _state.State) -> None:
        self.state = state


class Optimizer8bit(Stepper):
    """Steps, saves and loads. `skipped` counts the updates of a value that were not finite."""

    optimizer_name: str
    args: Any
    nesterov = False
    adam_w_mode = True

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        optim_bits: int = 32,
        is_paged: bool = False,
    ) -> None:
        if not hasattr(self, "optimizer_name"):
            raise TypeError("Optimizer8bit has no rule: use Optimizer1State or Optimizer2State")
        self.is_paged, self.skipped, self._schemes = is_paged, 0, _state.Schemes()
        super().__init__(params, defaults)

    def _choose(self, name: str, names: Sequence[str], args: Any, *values: object) -> None:
        if name not in names:
            raise ValueError(f"optimizer_name is {name!r}, but must be one of {names}")
        self.optimizer_name = name
        self.args = args or SimpleNamespace(**dict(zip(ARGS_KEYS, values, strict=True)))

    def _config(self, group: dict[str, Any]) -> dict[str, Any]:
        own = {key: getattr(self.args, key) for key in ARGS_KEYS}
        own |= {"nesterov": self.nesterov, "adam_w_mode": self.adam_w_mode}
        return {"weight_rounding": "stochastic", **own, **group}

    def _check_group(self, group: dict[str, Any]) -> None:
        for key in _UNREAD:
            if group.get(key):
                raise NotImplementedError(f"{key}={group[key]!r} in a group is not implemented")
        config = self._config({**self.defaults, **group})
        _rules.check(_rules.RULES[self.optimizer_name], config, self.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_group(param_group)
        super().add_param_group(param_group)

    @private.disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, in one call of the library."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work, states = self._gather()
        self._take_step(work)
        for parameter, (state, step) in states.items():
            state["step"] = step
            self.state[parameter] = state
        return loss

    def _gather(self) -> tuple[list[_engine.Group], _Stepped]:
        rule = _rules.RULES[self.optimizer_name]
        overrides = GlobalOptimManager.get_instance()._overrides()
        # Parameters share settings if they have one group and step, and no override.
        work: dict[tuple[int, int], tuple[_engine.Settings, list[_engine.ParameterFields]]] = {}
        states: _Stepped = {}
        shards: dict[int, _ranks.Shard] = {}
        key = -1
        for group in self.param_groups:
            shared = self._config(group)
            for parameter in group["params"]:
                key += 1
                if (gradient := parameter.grad) is None:
                    continue
                own = overrides.get(id(parameter))
                config = shared | own if own else shared
                state, taken = states.get(parameter) or (self.state.get(parameter), 0)
                weight, offset = parameter, 0
                if _ranks.is_distributed(parameter):
                    weight, gradient, offset = _sharded.local_part(parameter, key, shards)
                if not state:
                    _engine.check_tensors(weight, gradient, key)
                    state = _state.new(rule, weight, parameter.numel(), config)
                step = (taken or state["step"]) + 1
                place = id(own or group), step
                if place not in work:
                    _rules.check(rule, config, self.defaults)
                    work[place] = _rules.settings(rule, config, step), []
                settings, parameters = work[place]
                moments = self._schemes.moments(rule, state)
                if rule == "sgd" and settings.beta1 == 0:
                    moments = None, None, None
                parameters.append((weight, gradient, step, key, *moments, offset))
                states[parameter] = state, step
        calls: list[_engine.Group] = list(work.values())
        if shards:
            calls = [_sharded.with_whole_norms(call, shards) for call in calls]
        return calls, states

    def state_dict(self) -> dict[str, Any]:
        """In the form that bitsandbytes writes and reads."""
        saved = super().state_dict()
        rule, states = _rules.RULES[self.optimizer_name], dict(saved["state"])
        for theirs, ours in zip(saved["param_groups"], self.param_groups, strict=True):
            if _has_16_bits(ours):
                theirs["weight_rounding"] = self._config(ours)["weight_rounding"]
            for key, parameter in zip(theirs["params"], ours["params"], strict=True):
                if _ranks.is_distributed(parameter) and states.get(key):
                    states[key] = _shards.saved(rule, self.state[parameter], parameter)
        return saved | {"state": {key: _state.saved(state) for key, state in states.items()}}

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Load a checkpoint of this class or of bitsandbytes'. A bad one changes nothing."""
        groups = state_dict["param_groups"]
        theirs, ours = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if theirs != ours:
            raise ValueError(f"the checkpoint has groups of {theirs} parameters, not of {ours}")
        rule, states = _rules.RULES[self.optimizer_name], {}
        for saved, group in zip(groups, self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                if given := state_dict["state"].get(key):
                    name = f"the state of parameter {key}"
                    state = _state.loaded(rule, parameter, given, name, move_to_device)
                    if _ranks.is_distributed(parameter) and state:
                        state = _shards.loaded(rule, state, parameter)
                    states[key] = _Sealed(state)
            self._check_group(saved)
        groups = [self.defaults | group for group in groups]
        for saved, group in zip(groups, self.param_groups, strict=True):
            if _has_16_bits(group):  # A run that does not say has rounded to nearest.
                saved.setdefault("weight_rounding", "nearest")
        super().load_state_dict(state_dict | {"state": states, "param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        names = "optimizer_name", "args", "nesterov", "adam_w_mode", "is_paged", "skipped"
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._schemes = _state.Schemes()
        self.state.update({p: s.state for p, s in self.state.items() if isinstance(s, _Sealed)})


class Optimizer1State(Optimizer8bit):
    """The rules that keep `state1` alone."""

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
    ) -> None:
        names = "momentum", "lars", "lion", "rmsprop", "adagrad"
        self._choose(optimizer_name, names, args, optim_bits, min_8bit_size, max_unorm, skip_zeros)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, optim_bits, is_paged)


class Optimizer2State(Optimizer8bit):
    """The rules that keep `state1` and `state2`."""

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        alpha: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
    ) -> None:
        names = "adam", "lamb", "ademamix"
        self._choose(optimizer_name, names, args, optim_bits, min_8bit_size, max_unorm, skip_zeros)
        if isinstance(betas, str):
            betas = [float(beta) for beta in betas.strip("() ").split(",")]
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        schedules = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, defaults | schedules, optim_bits, is_paged)
