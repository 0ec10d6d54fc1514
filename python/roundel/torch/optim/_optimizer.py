"""What the fused optimizers share: groups, the step, and the state_dict."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import ParamsT

from roundel._bridge import private
from roundel.torch.optim import _checkpoints, _engine, _moments, _ranks, _seeds, _sharded
from roundel.torch.optim._engine import Settings
from roundel.torch.optim._groups import Group, Plan, integer, learning_rate, number
from roundel.torch.optim._moments import Names, StateFormat
from roundel.torch.optim._stepper import Stepper

_NOT_IMPLEMENTED = ("amsgrad", "centered", "capturable", "differentiable")
_OF_SOME_RULES = ("nesterov", "decoupled_weight_decay")


class StateOptions(TypedDict, total=False):
    """The keyword-only arguments that torch's optimizers lack."""

    state: StateFormat | None
    state_rounding: str | None
    weight_rounding: str
    min_state_size: int
    seed: int | None


class Options(StateOptions, total=False):
    """Every keyword-only argument of `FusedOptimizer`."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class FusedOptimizer(_seeds.Seeded, Stepper):
    """An optimizer whose step is one call of `rdl_optimizer_step` for each group."""

    _names: ClassVar[Names]
    _momentum_is_optional: ClassVar[bool] = False
    _places: Mapping[int, tuple[int, int]] = MappingProxyType({})

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        *,
        state: StateFormat | None = None,
        state_rounding: str | None = "stochastic",
        weight_rounding: str = "stochastic",
        min_state_size: int = 4096,
        seed: int | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if state is None:
            state = "fp8_e6" if self._names.second_moment else "fp8_e5"
        defaults = defaults | {
            "state": state,
            "state_rounding": state_rounding,
            "weight_rounding": weight_rounding,
            "min_state_size": min_state_size,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
            "differentiable": differentiable,
        }
        self.defaults, self.skipped = defaults, 0
        self._seed = 0 if seed is None else integer(seed, "seed", 64)
        self._check(defaults)
        super().__init__(params, defaults)
        self._start_seed(None if seed is None else self._seed)

    # What a rule supplies.

    def _settings(self, group: Group) -> Settings:
        """The rule's own settings, without those that `_plan` reads for every rule."""
        raise NotImplementedError

    def _from_bitsandbytes(self, saved: Group) -> Group:
        """What a group of bitsandbytes means here, besides its `lr` and `weight_decay`."""
        raise NotImplementedError

    # Groups.

    def _plan(self, group: Group) -> Plan:
        for name in _NOT_IMPLEMENTED + _OF_SOME_RULES:
            if group.get(name) and (name in _NOT_IMPLEMENTED or name not in self.defaults):
                raise NotImplementedError(
                    f"{name} is {group[name]!r:.60}, but Roundel's {type(self).__name__} does not "
                    "implement it"
                )
        if "seed" in group:
            raise ValueError("a group has a seed, but that is an argument of the whole optimizer")
        settings = self._settings(group)._replace(
            learning_rate=learning_rate(group, self.defaults),
            weight_decay=number(group["weight_decay"], "weight_decay"),
            maximize=group["maximize"],
            stochastic_weights=_engine.is_stochastic(group["weight_rounding"]),
            seed=self._seed,
        )
        names = self._names
        if self._momentum_is_optional and not settings.beta1:
            names = names._replace(momentum=None)
        first = "initial_accumulator_value"
        return Plan(
            settings,
            _moments.moments(names, "float32", None),
            _moments.moments(names, group["state"], group["state_rounding"]),
            integer(group["min_state_size"], "min_state_size"),
            number(group[first], first) if first in self.defaults else 0.0,
        )

    def _check(self, group: Group) -> Plan:
        """`_plan`, and the checks that the library would make at the next step."""
        for name in (*_NOT_IMPLEMENTED, *_OF_SOME_RULES, "maximize"):
            if isinstance(flag := group.get(name), Tensor) and flag.numel() != 1:
                raise ValueError(f"{name} holds {flag.numel()} values, but must be True or False")
        plan = self._plan(group)
        _engine.step(plan.settings, [])
        return plan

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    # The step.

    @private.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        calls: list[_engine.Group] = []
        counted: list[dict[str, Any]] = []
        shards: dict[int, _ranks.Shard] = {}
        first_key, gathered = 0, False
        self._settle_seed()
        try:
            for group in self.param_groups:
                plan, parameters = self._plan(group), group["params"]
                fields = self._gather(plan, parameters, first_key, counted, shards)
                first_key += len(parameters)
                if len(set(map(id, parameters))) == len(parameters):
                    calls.append((plan.settings, fields))
                else:  # One that is listed twice steps twice, and a call has each state once.
                    calls += [(plan.settings, [one]) for one in fields]
            if shards:
                calls = [_sharded.with_whole_norms(call, shards) for call in calls]
            gathered = True
            self._take_step(calls)
        except BaseException as error:
            # An interrupt that comes during the library's call is raised once all has moved.
            if isinstance(error, Exception) or not gathered:
                for state in counted:
                    state["step"] -= 1
            raise
        return loss

    def _gather(
        self,
        plan: Plan,
        parameters: list[Tensor],
        first_key: int,
        counted: list[dict[str, Any]],
        shards: dict[int, _ranks.Shard],
    ) -> list[_engine.ParameterFields]:
        """Count a step for each parameter with a gradient, adding its state to `counted`.

        This loop is most of the time of a step on small tensors, so it is written out.
        """
        fields: list[_engine.ParameterFields] = []
        states, (_, small, large, least, first) = self.state, plan
        for key, p in enumerate(parameters, first_key):
            if (gradient := p.grad) is None:
                continue
            m, v, n = small if (count := p.numel()) < least else large
            weight, offset = p, 0
            if type(p) is not Parameter and _ranks.is_distributed(p):
                weight, gradient, offset = _sharded.local_part(p, key, shards)
                count = weight.numel()
            if not (state := states.get(p)):
                _engine.check_tensors(weight, gradient, key)
                state = states[p]
            try:
                momentum = None if m is None else m.fields(state, weight, count)
                second = None if v is None else v.fields(state, weight, count, first)
                slow = None if n is None else n.fields(state, weight, count)
            except ValueError as error:
                raise ValueError(f"the state of parameter {key}: {error}") from None
            state["step"] = step = int(state.get("step", 0)) + 1
            counted.append(state)
            fields.append((weight, gradient, step, key, momentum, second, slow, offset))
        return fields

    # Looking at the state.

    def state_bytes(self) -> int:
        """The bytes of all tensors of the state."""
        values = (value for state in self.state.values() for value in state.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def _holds(self, parameter: Tensor) -> bool:
        """In constant time. Users edit the groups, so a remembered place may be stale."""
        group, index = self._places.get(id(parameter), (0, 0))
        members = self.param_groups[group]["params"] if group < len(self.param_groups) else ()
        if index < len(members) and members[index] is parameter:
            return True
        self._places = {
            id(p): (group, index)
            for group, entries in enumerate(self.param_groups)
            for index, p in enumerate(entries["params"])
        }
        return id(parameter) in self._places

    def decoded_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Copies of a parameter's moments in float32, with its shape and under torch's names."""
        if not self._holds(parameter):
            raise ValueError("the tensor is not one of this optimizer's parameters")
        state = self.state.get(parameter, {})
        moments = {
            name: _moments.decoded(state, name, _ranks.local(parameter).shape).to(parameter.device)
            for name in self._names
            if name is not None and _moments.is_stored(state, name)
        }
        if _ranks.is_distributed(parameter):
            return {name: _ranks.Shard(parameter).spread(part) for name, part in moments.items()}
        return moments

    # Saving and copying.

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Each group has a "roundel" entry, with the format's version and the seed."""
        with self.register_state_dict_post_hook(FusedOptimizer._complete, prepend=True):
            return super().state_dict()

    def _complete(self: Any, saved: dict[str, Any]) -> None:
        rule = self._settings(self.defaults).rule
        self._drop_drawn_seed()
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            for p, index in dict(zip(ours["params"], theirs["params"], strict=True)).items():
                if _ranks.is_distributed(p) and index in saved["state"]:
                    saved["state"][index] = _sharded.saved(self.state[p], self._names, p)
        # Wrappers that shard or gather a state_dict keep only its state and its groups.
        for group in saved["param_groups"]:
            given = group["state"]
            is_pair = isinstance(given, tuple | list)
            group["state"] = tuple(map(str, given)) if is_pair else str(given)
            group[_checkpoints.KEY] = _checkpoints.header(rule, self._seed, self.skipped)

    @private.disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state_dict of this class, or of torch's or bitsandbytes' for the same rule.

        Nothing changes if it is refused.
        """
        # torch's own would cast the state to each parameter's dtype, and check nothing in it.
        saved = dict(state_dict)
        for before in private.optimizer_hooks(self, "load_state_dict_pre"):
            saved = before(self, saved) or saved
        loaded = _checkpoints.read(self, saved)
        self._seed_is_drawn &= _checkpoints.KEY not in saved["param_groups"][0]
        self.state, self.param_groups, self._seed, self.skipped = loaded
        for after in private.optimizer_hooks(self, "load_state_dict_post"):
            after(self)

    def _loaded_group(self, current: Group, saved: Mapping[str, Any]) -> Group:
        """Saved entries win, as in torch. The settings that they lack stay as they are."""
        kept = {key: current[key] for key in (*self.defaults, "param_names") if key in current}
        return kept | dict(saved) | {"params": current["params"]}

    def __getstate__(self) -> dict[str, Any]:
        names = "_seed", "_agreement", "skipped"
        return super().__getstate__() | {name: getattr(self, name) for name in names}
