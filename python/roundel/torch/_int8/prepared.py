"""The module that simulates int8, and the calls that make and calibrate it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel._bridge.collectives import Group, together
from roundel._int8.graph import Node
from roundel.torch._int8.deciding import decide
from roundel.torch._int8.dynamic_layers import is_int8, step_exact, step_rounded
from roundel.torch._int8.exact import run_exact
from roundel.torch._int8.floats import FakeQuantize, run_floats
from roundel.torch._int8.modes import Modes, capture_paths
from roundel.torch._int8.observers import Observers
from roundel.torch._int8.ops import MOVES
from roundel.torch._int8.ops.simulation import Coded
from roundel.torch._int8.partition import Partition, partition
from roundel.torch._int8.plan import Plan
from roundel.torch._int8.program import (
    EVAL,
    Int8Call,
    Mode,
    RunStep,
    Step,
    Values,
    detached,
    hold,
    step_as_it_is,
)
from roundel.torch._int8.ranges import Passes, Ranges
from roundel.torch._int8.report import Int8Report, Noise
from roundel.torch._int8.sample import Recent, Sample
from roundel.torch._int8.segment import scale_of
from roundel.torch._int8.trials import Trials

_STATE_VERSION = 2
_SCALES = ("moving_average", "learned")


class _WithGradientOf(torch.autograd.Function):
    """The value of `exact`, whose gradient goes to `near`."""

    @staticmethod
    def forward(ctx: Any, near: Tensor, exact: Tensor) -> Tensor:
        return exact.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


class Int8Module(nn.Module):
    """What `prepare` or `convert` made, and so what `prepare` cannot take."""


class PreparedModel(Int8Module):
    """A model that simulates int8. `prepare` makes one.

    In eval mode it has exactly the codes that `convert` will give. In training mode it rounds
    weights and activations in float32, with straight-through gradients. `layers` holds the
    parameters and buffers under the names that they had in the float model.
    """

    __module__ = "roundel.torch"
    _version = _STATE_VERSION  # torch puts it in the metadata of a state_dict.
    thresholds: Tensor
    loose: Tensor
    statistics_frozen: Tensor
    scales_frozen: Tensor
    log_gains: nn.Parameter | None
    _all_integer = False
    _sample: Sample | None = None

    def __init__(
        self, parts: Partition, layers: nn.Module, modes: Modes, learned: bool, momentum: float
    ) -> None:
        super().__init__()
        self.plan, self._momentum = Plan(parts), momentum
        self._modes, self._passes = modes, Passes()
        self._latest, self._example = Recent(), Recent()
        self.training = layers.training
        self.layers = layers
        zeros = torch.zeros(sum(each.grid_count for each in parts.segments), dtype=torch.float32)
        # A learned threshold is the calibrated one times exp(log_gain): it stays positive, one
        # learning rate suits them all, and weight decay draws it back to the calibration.
        self.register_parameter("log_gains", nn.Parameter(zeros) if learned else None)
        self.register_buffer("thresholds", torch.full_like(zeros, math.nan))
        self.register_buffer("loose", torch.zeros_like(zeros, dtype=torch.uint8))
        self.register_buffer("statistics_frozen", torch.tensor(False))
        self.register_buffer("scales_frozen", torch.tensor(False))

    @property
    def _parts(self) -> Partition:
        return self.plan.parts

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on arguments like `prepare`'s example, of any batch size."""
        inputs = self._parts.program.signature.bind(args, kwargs)
        if self.training:
            return self._train(inputs)
        exact = self._run_exact(inputs)
        if not torch.is_grad_enabled():
            return exact

        def join(near: Any, value: Any) -> Any:
            has_gradient = isinstance(near, Tensor) and near.requires_grad
            return _WithGradientOf.apply(near, value) if has_gradient else value  # type: ignore[no-untyped-call]

        thresholds = self._current_thresholds()
        near = self._run_rounded(inputs, EVAL, lambda grid, _: thresholds[grid])
        return private.tree_map(join, near, exact)

    def train(self, mode: bool = True) -> Self:
        """As for the float model, but a batch norm that was frozen in it stays in eval mode."""
        super().train(mode)
        if mode:
            self._modes.rest(self.layers)
        return self

    def freeze(self, *, statistics: bool = True, scales: bool = True) -> Self:
        """Set whether training leaves batch norm's statistics, and the scales, as they are.

        A range that nothing has set above zero yet still follows the batches.
        """
        self.statistics_frozen.fill_(bool(statistics))
        self.scales_frozen.fill_(bool(scales))
        return self

    def codes(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The int8 or uint8 codes of each tensor in eval mode, by name."""
        found: dict[str, Tensor] = {}

        def note(node: Node, coded: Coded) -> None:
            found[node.name] = coded.codes.to(torch.uint8 if node.non_negative else torch.int8)

        self._run_exact(self._parts.program.signature.bind(args, kwargs), note)
        return found

    def report(self, batches: Iterable[Any] = ()) -> Int8Report:
        """What is int8 and what is not, with each tensor's SQNR over `batches`, if any."""
        noise = Noise()
        for inputs in self._parts.program.signature.batches(batches):
            self._run_float(inputs, noise.expect)
            self._run_exact(inputs, noise.compare)
        return Int8Report(self._parts, self._current_thresholds(), noise)

    def extra_repr(self) -> str:
        return f"int8_graphs={len(self._parts.segments)}, float_calls={len(self._parts.floats)}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = state.pop("_parts", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if parts is not None:  # An older Roundel had no plans.
            self.plan = Plan(parts)
        if "_modes" not in state:
            why = "its pickle holds no trace of training, so load its state_dict into a new one"
            self._modes, self._passes = Modes(refusal=why), Passes()
            self._latest, self._example = Recent(), Recent()
            self.register_buffer("loose", torch.zeros_like(self.thresholds, dtype=torch.uint8))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        if (version := metadata.get("version", 1)) not in range(1, _STATE_VERSION + 1):
            raise ValueError(
                f"the state_dict has version {version!r:.20}, but this Roundel reads version "
                f"{_STATE_VERSION}: upgrade it"
            )
        if (thresholds := state_dict.get(f"{prefix}thresholds")) is not None:
            state_dict.setdefault(f"{prefix}loose", torch.zeros_like(thresholds, dtype=torch.uint8))
        if f"{prefix}thresholds" in state_dict and f"{prefix}plan.version" not in state_dict:
            state_dict.update(Plan(self.plan.base).state_dict(prefix=f"{prefix}plan."))
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def _check_whole(self) -> None:
        for name, parameter in self.named_parameters():
            if hasattr(parameter, "full_tensor"):
                raise ValueError(
                    f"{name!r} is sharded. Give fully_shard only the whole prepared model, and use "
                    "that only through forward: for the rest, load its full state_dict into a copy "
                    "that is not sharded"
                )

    def _current_thresholds(self) -> list[float]:
        """NaN where there is none yet."""
        self._check_whole()
        gains = 1 if self.log_gains is None else self.log_gains.detach().double().exp()
        return (self.thresholds.double() * gains).float().tolist()

    def _settled_thresholds(self) -> list[float]:
        if self.thresholds.isnan().any():
            raise RuntimeError("the model has no ranges yet: calibrate it or train it first")
        if not self._parts.segments and self.plan.is_empty:
            raise RuntimeError("none of the model's layers is in int8 yet: calibrate it first")
        thresholds = self._current_thresholds()
        if not all(map(math.isfinite, thresholds)):
            raise ValueError("a learned scale is not finite: training has diverged")
        return thresholds

    def _run(
        self,
        inputs: Values,
        run_segment: Callable[..., Sequence[Tensor]],
        mode: Mode = EVAL,
        run_step: RunStep = step_as_it_is,
        parts: Partition | None = None,
    ) -> Any:
        parts = parts or self._parts
        program, segments = parts.program, parts.segments

        def run_int8(call: Int8Call, values: Values) -> Sequence[Tensor]:
            return run_segment(segments[call.index], [values[key] for key in call.inputs], values)

        values = inputs | program.read_state(self.layers)
        values = values if torch.is_grad_enabled() else detached(values)
        return program.run(values, run_int8, mode, run_step)

    @torch.no_grad()
    def _run_exact(self, inputs: Values, visit: Callable[[Node, Coded], None] | None = None) -> Any:
        thresholds = self._settled_thresholds()
        run_segment = partial(run_exact, thresholds=thresholds, visit=visit)
        with torch.autocast("cpu", enabled=False):
            return self._run(inputs, run_segment, EVAL, step_exact)

    @torch.no_grad()
    def _run_float(
        self, inputs: Values, look: Callable[[Node, Tensor], None], parts: Partition | None = None
    ) -> Any:
        def visit(node: Node, x: Tensor) -> Tensor:
            look(node, x)
            return x

        return self._run(inputs, partial(run_floats, visit=visit), parts=parts)

    def _run_rounded(
        self, inputs: Values, mode: Mode, threshold_of: Callable[[int, Tensor], float]
    ) -> Any:
        gains = None if self.log_gains is None or self.scales_frozen else self.log_gains.unbind()

        def visit(node: Node, x: Tensor) -> Any:
            grid, unsigned = node.leader, node.non_negative
            if node.op in MOVES:
                return x
            x = x.float()
            scale = scale_of(threshold_of(grid, x), unsigned)
            return FakeQuantize.apply(x, None if gains is None else gains[grid], scale, unsigned)  # type: ignore[no-untyped-call]

        def run_step(step: Step, values: Values, mode: Mode) -> Any:
            y = step_rounded(step, values, mode)
            # DDP needs a gradient for every parameter, even if the plan has left no grid.
            return y + 0 * gains[0] if gains and is_int8(step) and not has_grids else y

        has_grids = bool(self._parts.segments)
        run_segment = partial(run_floats, visit=visit, round_weights=True, mode=mode)
        return self._run(inputs, run_segment, mode, run_step)

    def _train(self, inputs: Values) -> Any:
        self._check_whole()
        mode = self._modes.begin_pass(self.layers, statistics=not self.statistics_frozen)
        if (used := self._passes.repeat(inputs)) is not None:
            thresholds = iter(used)
            return self._run_rounded(inputs, mode, lambda *_: next(thresholds))
        if not self._sample:
            self._latest.add(inputs)
        ranges = Ranges(self.thresholds, self.loose, self.log_gains, bool(self.scales_frozen))
        result = self._run_rounded(inputs, mode, ranges.threshold)
        self._passes.note(inputs, ranges.used)
        ranges.write(self.thresholds, self.loose, self._momentum)
        return result


def prepare(
    model: nn.Module,
    example_inputs: Any,
    *,
    skip: str | Iterable[str] = (),
    scales: Literal["moving_average", "learned"] = "moving_average",
    momentum: float = 0.01,
    unsigned: bool = True,
    all_integer: bool = False,
) -> PreparedModel:
    """A copy of `model` that simulates int8, in the same mode. `model` is left as it is.

    Args:
        model: A float32 module that torch.export can trace.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Axis 0 is
            the batch, whose size stays free; the other sizes are fixed.
        skip: Patterns of the modules, or of the names in the report, to leave in float.
        scales: How training changes the activations' scales: "moving_average" or "learned".
        momentum: The weight of each training batch in a moving average.
        unsigned: Whether a tensor that cannot be negative uses all of uint8.
        all_integer: Whether every tensor that an int8 graph can hold stays in one, whatever
            calibration measures.

    Raises:
        TypeError, ValueError: An argument is bad, a pattern matches nothing, the model cannot be
            traced, or none of it can run in int8.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, Int8Module):
            subject = f"the module {name!r}" if name else "the model"
            raise ValueError(
                f"{subject} is a {type(module).__name__} already: give prepare the float model"
            )
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be a pattern or a list of them, not {skip!r:.60}")
    if scales not in _SCALES:
        raise ValueError(f"scales must be 'moving_average' or 'learned', not {scales!r}")
    if not isinstance(momentum, int | float) or not 0 < momentum <= 1:
        raise ValueError(f"momentum must be above 0 and at most 1, not {momentum!r}")
    traced, parts, modes = capture_paths(
        model, example_inputs, lambda x: partition(x, patterns, bool(unsigned), bool(all_integer))
    )
    layers = hold({path: traced.tensors[path] for path in parts.program.state.values()})
    modes.lay_out(layers, model)
    prepared = PreparedModel(parts, layers, modes, scales == "learned", momentum)
    prepared._all_integer = bool(all_integer)
    prepared._example.add(next(parts.program.signature.batches([example_inputs])))
    return prepared


def check_prepared(prepared: object) -> None:
    if not isinstance(prepared, PreparedModel):
        raise TypeError(f"expected the model that prepare gave, not a {type(prepared).__name__}")
    prepared._check_whole()


def calibrate(
    prepared: PreparedModel,
    batches: Iterable[Any],
    method: str = "minmax",
    *,
    percentile: float | None = None,
    momentum: float | None = None,
    group: Group | None = None,
) -> PreparedModel:
    """Set every range from the float model's values on `batches`, and return `prepared`.

    This also measures the int8 model against the float one on a sample of `batches`, and takes the
    tensors that one range cannot hold out of the int8 graphs.

    Args:
        prepared: What `prepare` gave. Its mode and weights stay, and on an error its ranges too.
        batches: Each is a tensor, a tuple or list of arguments, or a dict of keyword arguments.
            What the model does not take, such as labels, is left out.
        method: "minmax", "moving_average", "percentile", "mse" or "kl".
        percentile: For that method, the percentage of the values to keep unclipped.
        momentum: For "moving_average", the weight of each batch.
        group: A process group, such as `torch.distributed.group.WORLD`, whose ranks all make this
            call with their own batches. Each gets the ranges of all the batches, and an error on
            one is raised on all. With None, no other process takes part.
    """
    with together(group) as settings:
        check_prepared(prepared)
        base = prepared.plan.base
        sample = Sample(base)
        nodes = [node for each in base.segments for node in each.quantizers.values()]
        names = [node.name for node in nodes]
        observers = Observers(names, method, momentum, percentile, group)
        settings |= {"method": method, "percentile": percentile, "momentum": momentum}
        settings["the model's tensors"] = names

        def observe(node: Node, x: Tensor) -> None:
            # A mask's minus infinity is the widest of ranges, and is then found to be too wide.
            is_masked = x.numel() and x.min() == -math.inf
            observers.observe(node, x.clamp(min=torch.finfo(x.dtype).min) if is_masked else x)

        for inputs in base.program.signature.batches(batches):
            sample.add(inputs)
            # Zeros leave only the biases' range, which would pull an average down.
            if method != "moving_average" or any(x.any() for x in inputs.values()):
                prepared._run_float(inputs, observe, base)
            observers.batches += 1
    if group is not None:
        sample.merge(group)
    if not sample:
        raise ValueError("batches holds no sample to calibrate on")
    if not any(x.any() for batch in sample for x in batch.values()):
        raise ValueError("the calibration data is all zeros: calibrate on real inputs")
    ranges = observers.ranges({node.name: node.non_negative for node in nodes}) if nodes else {}
    thresholds = [0.0] * len(prepared.thresholds)
    for node in nodes:
        low, high = ranges[node.name]
        thresholds[node.leader] = max(thresholds[node.leader], -low, high)
    _check_not_zeros(base, thresholds)
    with together(group):
        plan = decide(Trials(base, prepared.layers, thresholds, sample), prepared._all_integer)
    if group is not None:
        plan.share(group)
    prepared._sample, prepared._latest, prepared._example = sample, Recent(), Recent()
    prepared.plan.load_state_dict(plan.state_dict())
    with torch.no_grad():
        prepared.thresholds.copy_(torch.tensor(thresholds))
        prepared.loose.zero_()
        if prepared.log_gains is not None:
            prepared.log_gains.zero_()
    return prepared


def _check_not_zeros(parts: Partition, thresholds: Sequence[float]) -> None:
    """Zeros give no range, and any that stood in for one would clip or erase real data."""
    inputs = parts.program.signature.inputs
    for call in parts.program.steps:
        if isinstance(call, Int8Call):
            tensors = parts.segments[call.index].tensors
            for index, key in enumerate(call.inputs):
                if key in inputs and not thresholds[tensors[index].leader]:
                    raise ValueError(
                        f"input {inputs[key].name!r} is all zeros in the calibration data, which "
                        "gives it no range: calibrate on real inputs, or skip what reads it"
                    )
