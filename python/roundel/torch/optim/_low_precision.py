"""A wrapper that rounds what any torch optimizer reads and keeps."""

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._bridge import private
from roundel._scheme import Scheme
from roundel.torch import _grad_scaler_patch
from roundel.torch._loss_scale import depends_on_scale
from roundel.torch._operators.rounding import Observer
from roundel.torch.optim import _masters, _ranks, _seeds, _wrapper_checkpoints
from roundel.torch.optim._rounded_weights import RoundedWeights
from roundel.torch.optim._rounders import (
    parse_rules,
    stored_values,
    warn_of_unknown_keys,
)
from roundel.torch.optim._slots import OWN_RULES, Slot

_Given = str | Scheme | Callable[[Tensor], Tensor] | None


def _shared(name: str) -> Any:
    """An attribute that lives in the wrapped optimizer, which replaces it when loading."""
    return property(
        operator.attrgetter(f"optimizer.{name}"),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class LowPrecision(RoundedWeights, _grad_scaler_patch.WantsScaler):
    """Wrap `optimizer` so that its gradients, state, master weights and weights are rounded.

    Each of the four is a scheme, a function from a tensor to a tensor of its shape, or None. A
    parameter group overrides them with an entry such as `"low_precision": {"weights": None}`.

    Args:
        optimizer: Any optimizer. The wrapper shares its `param_groups` and `state`.
        weights: Rounds the trainable parameters now, and again after each step.
        gradients: Rounds each gradient before the step, while it still has its loss scale.
        state: Rounds each floating-point tensor of the state after the step, scalars excepted.
            A mapping gives a rule for each state key that is to be rounded.
        master: Keeps a copy of each parameter, which takes the updates, is rounded by this rule,
            and is what the weights are rounded from. Use "fp32" for an unrounded copy.
        loss_scale: What the loss was multiplied by. Gradients are divided by it once rounded.
        seed: Keys stochastic schemes. None draws it from torch's generator, or is 0 in a
            distributed job.
    """

    __module__ = "roundel.torch.optim"  # Pickles name the public path.

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    optimizer: Optimizer
    loss_scale: float
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        weights: _Given = None,
        gradients: _Given = None,
        state: _Given | Mapping[str, _Given] = None,
        master: _Given = None,
        loss_scale: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LowPrecision):
            found = type(optimizer).__name__
            raise TypeError(f"optimizer must be a torch optimizer not yet wrapped, not {found}")
        if not isinstance(loss_scale, numbers.Real) or not 0 < float(loss_scale) < math.inf:
            raise ValueError(f"loss_scale is {loss_scale!r:.60}, but must be positive and finite")
        if seed is not None and not 0 <= operator.index(seed) < 2**64:
            raise ValueError(f"seed is {seed}, but must be from 0 to 2**64 - 1")
        self.optimizer = optimizer
        self.loss_scale = float(loss_scale)
        self._rules = parse_rules(
            {"weights": weights, "gradients": gradients, "state": state, "master": master}
        )
        self._start_seed(None if seed is None else operator.index(seed))
        self._steps = 0
        self._masters = {}
        self._first_rounding = {}
        # Optimizer.__init__ would make groups and state of its own; this sets up only the hooks.
        self.__setstate__({})
        self._adopt(self._slots())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as the wrapped optimizer does."""
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer, and round its weights."""
        known = len(self._slots())
        self.optimizer.add_param_group(param_group)
        try:
            self._adopt(self._slots()[known:])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @private.disable_dynamo  # The step count keys the bits, so a graph would serve for one step.
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Round the gradients, step the wrapped optimizer, and round what it changed."""
        loss = _evaluate(closure)
        with torch.no_grad():
            if self._settle_seed() and _ranks.in_job():
                self._adopt_again()
            slots = [slot for slot in self._slots() if slot.parameter.grad is not None]
            masters = self._masters_of(slots)
            if not self._prepare_gradients(slots, masters):
                return loss
            self._first_rounding.clear()
            try:
                result = self._update(slots, masters, closure, loss)
            finally:
                for master in masters.values():
                    master.grad = None
            self._steps += 1
            self._round_weights(slots)
            self._round_state(slots)
        # torch.distributed.checkpoint takes a step of its own whenever the state is empty, and
        # keeps the master weights only of parameters that have an entry.
        state = self.state
        for slot in slots:
            state.setdefault(slot.parameter, {})
        if self._steps == 1:
            warn_of_unknown_keys([slot.rules for slot in slots], self.state.values())
        return result

    # The stages of a step.

    def _prepare_gradients(
        self, slots: list[Slot], masters: dict[Tensor, Tensor], evaluation: int = 0
    ) -> bool:
        """Round the gradients and remove their scale. False means that the step is skipped."""
        for parameter, _, _ in slots:
            if _ranks.is_distributed(parameter):
                parameter.grad = _ranks.settled_gradient(parameter)
        scale = self.loss_scale
        if hasattr(self, "found_inf"):
            scaler_scale = self._round_under_scaler(slots)
            if scaler_scale is None:
                return False
            scale *= scaler_scale
        else:
            self._round_gradients(slots, evaluation)
        # A 16-bit gradient is widened first: it may have been scaled so as not to underflow.
        _masters.lend_gradients(masters)
        if scale != 1.0 and slots:
            owners = [masters.get(slot.parameter, slot.parameter) for slot in slots]
            private.foreach_div_([_local_gradient(owner) for owner in owners], scale)
        return True

    def _round_gradients(
        self, slots: list[Slot], evaluation: int = 0, watch: Observer | None = None
    ) -> None:
        for slot in slots:
            if (rule := slot.rules["gradients"]) is not None:
                fixed = isinstance(rule, Scheme) and watch and depends_on_scale(rule)
                gradient = _gradient(slot.parameter)
                self._round(gradient, rule, slot, "gradients", evaluation, watch if fixed else None)

    def _round_under_scaler(self, slots: list[Slot]) -> float | None:
        """Round the gradients at GradScaler's scale and return it, or None on an overflow."""
        scaler, given = self._scaler, getattr(self, "grad_scale", None)

        def overflowed(here: bool) -> bool:
            anywhere = _ranks.on_any_rank(here, (slot.parameter for slot in slots))
            if anywhere and scaler is not None:
                for flag in private.overflow_flags(scaler, self):
                    flag.fill_(1.0)  # So that its next update lowers the scale.
            return anywhere

        if overflowed(bool(vars(self)["found_inf"])):
            return None
        scale = 1.0 if given is None else float(given)
        rounded = [_local_gradient(s.parameter) for s in slots if s.rules["gradients"] is not None]
        if not rounded:
            return scale
        if given is None and scaler is not None:  # `unscale_` has run: put the scale back.
            scale = scaler.get_scale()
            private.foreach_mul_([_local_gradient(slot.parameter) for slot in slots], scale)

        clipped: list[Tensor] = []
        self._round_gradients(slots, watch=lambda _, __, mask: clipped.append(mask.any()))
        finite = all(values.isfinite().all() for values in rounded)
        return None if overflowed(any(clipped) or not finite) else scale

    def _update(
        self,
        slots: list[Slot],
        masters: dict[Tensor, Tensor],
        closure: Callable[[], Any] | None,
        loss: Any,
    ) -> Any:
        """Step the wrapped optimizer. Its first call of the closure has been made already."""
        evaluations = 0

        @torch.no_grad()
        def evaluate() -> Any:
            nonlocal evaluations, loss
            if evaluations:
                # LBFGS moves the weights between calls, and the model must follow the masters.
                for slot in slots:
                    if slot.parameter in masters:
                        self._copy_master(slot, evaluations)
                with _masters.substituted(self.optimizer, {m: p for p, m in masters.items()}):
                    loss = _evaluate(closure)
                reached = [slot for slot in slots if slot.parameter.grad is not None]
                self._prepare_gradients(reached, masters, evaluations)
            evaluations += 1
            # A line search compares the loss with the gradients, so both lose the scale.
            return loss if loss is None or self.loss_scale == 1.0 else loss / self.loss_scale

        with _masters.substituted(self.optimizer, masters):
            return self.optimizer.step() if closure is None else self.optimizer.step(evaluate)

    def _round_state(self, slots: list[Slot]) -> None:
        state = self.state
        for slot in slots:
            if (rules := slot.rules["state"]) is None:
                continue
            by_key = isinstance(rules, dict)
            for key, value in state.get(slot.parameter, {}).items():
                if isinstance(value, Tensor) and value.is_floating_point():
                    rule = rules.get(key) if by_key else rules if value.ndim else None
                    if rule is not None:
                        self._round(_placed_like(slot.parameter, value), rule, slot, key)

    # Saving and copying.

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, plus the seed, the step count and the master weights."""
        for before in private.optimizer_hooks(self, "state_dict_pre"):
            before(self)
        self._drop_drawn_seed()
        for slot in self._slots():
            if slot.parameter in self._written and slot.parameter in self._masters:
                self._take_edits(slot)
        saved = self.optimizer.state_dict()
        # Rules come from the code that builds the optimizer: a function could not be loaded.
        saved["param_groups"] = [
            {key: value for key, value in group.items() if key != OWN_RULES}
            for group in saved["param_groups"]
        ]
        masters = {
            at: self._masters[p] if p in self._masters else _masters.master_of(self._unrounded(p))
            for p, at, rules in self._slots()
            if rules["master"] is not None and (p.requires_grad or p in self._masters)
        }
        _wrapper_checkpoints.add(saved, self._seed, self._steps, masters)
        for after in private.optimizer_hooks(self, "state_dict_post"):
            saved = after(self, saved) or saved
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returned, or the state_dict of an optimizer with no wrapper."""
        saved = dict(state_dict)
        for before in private.optimizer_hooks(self, "load_state_dict_pre"):
            saved = before(self, saved) or saved
        own, slots = _wrapper_checkpoints.remove(saved), self._slots()
        kept = {at: p for p, at, rules in slots if rules["master"] is not None}
        masters = {} if own is None else _wrapper_checkpoints.masters(own, kept)
        overrides = [group.get(OWN_RULES) for group in self.param_groups]
        # torch casts state to its parameter's dtype, and a master may be the wider of the two.
        holders = {
            p: masters[p] if p in masters else _masters.master_of(p)
            for p, _, rules in slots
            if rules["master"] is not None
        }
        with _masters.substituted(self.optimizer, holders):
            self.optimizer.load_state_dict(saved)
        for group, override in zip(self.param_groups, overrides, strict=True):
            if override is not None:
                group[OWN_RULES] = override
        self._masters, self._written = masters, {}
        if own is not None:
            self._seed, self._steps = own["seed"], own["steps"]
            self._seed_is_drawn = False
            # Until its first step, each rank saves the seed that it was given.
            self._agreement = (
                None if self._steps else _seeds.Agreement(self, self.param_groups, self._seed)
            )
            # Resumed weights are rounded already, and a second rounding can move a scale.
            for parameter in self._first_rounding:
                parameter.copy_(self._unrounded(parameter))
            self._first_rounding.clear()
        for after in private.optimizer_hooks(self, "load_state_dict_post"):
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler's `step` and a report's observer are tied to this very object, as hooks are.
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("step", "_observe", "_scaler") and not name.endswith("_hooks")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_written", {})
        if self._step_supports_amp_scaling:
            _grad_scaler_patch.install()

    def __repr__(self) -> str:
        rules = [f"{role}={rule!r}" for role, rule in self._rules.items() if rule is not None]
        scale = [f"loss_scale={self.loss_scale}"] * (self.loss_scale != 1.0)
        return f"{type(self).__name__}({', '.join([repr(self.optimizer), *rules, *scale])})"


def _evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return stored_values(parameter.grad)


def _local_gradient(parameter: Tensor) -> Tensor:
    return _ranks.local(_gradient(parameter))


def _placed_like(parameter: Tensor, state: Tensor) -> Tensor:
    """The fused optimizers keep a shard's moments as plain tensors."""
    plain = not _ranks.is_distributed(state)
    if _ranks.is_distributed(parameter) and plain and state.shape == _ranks.local(parameter).shape:
        return _ranks.Shard(parameter).spread(state)
    return stored_values(state)
