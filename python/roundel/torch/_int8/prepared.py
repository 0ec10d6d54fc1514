"""The module that simulates int8, and the calls that make and calibrate it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from roundel._graph import Node
from roundel.torch._collectives import Group, together
from roundel.torch._int8.exact import Coded, run_exact
from roundel.torch._int8.floats import FakeQuantize, run_floats
from roundel.torch._int8.observers import Observers
from roundel.torch._int8.partition import Partition, partition
from roundel.torch._int8.paths import Modes, capture_paths
from roundel.torch._int8.program import EVAL, Int8Call, Mode, Values, detached, hold
from roundel.torch._int8.ranges import Passes, Ranges
from roundel.torch._int8.report import Int8Report, Noise
from roundel.torch._int8.segment import MOVES, scale_of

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

    def __init__(
        self, parts: Partition, layers: nn.Module, modes: Modes, learned: bool, momentum: float
    ) -> None:
        super().__init__()
        self._parts, self._momentum = parts, momentum
        self._modes, self._passes = modes, Passes()
        self.training = layers.training
        self.layers = layers
        zeros = torch.zeros(sum(each.grid_count for each in parts.segments), dtype=torch.float32)
        # A learned threshold is the calibrated one times exp(log_gain): it stays positive, one
        # learning rate suits them all, and weight decay draws it back to the calibration.
        self.register_parameter("log_gains", nn.Parameter(zeros) if learned else None)
        self.register_buffer("thresholds", torch.full_like(zeros, math.nan))
        self.register_buffer("loose", torch.zeros_like(zeros, dtype=torch.bool))
        self.register_buffer("statistics_frozen", torch.tensor(False))
        self.register_buffer("scales_frozen", torch.tensor(False))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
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
        return pytree.tree_map(join, near, exact)

    def train(self, mode: bool = True) -> Self:
        """As for the float model, but a batch norm that was frozen in it stays in eval mode."""
        super().train(mode)
        if mode:
            self._modes.rest(self.layers)
        return self

    def freeze(self, *, statistics: bool = True, scales: bool = True) -> Self:
        """Set whether training leaves batch norm's statistics, and the scales, as they are."""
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
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_modes" not in state:
            why = "its pickle holds no trace of training, so load its state_dict into a new one"
            self._modes, self._passes = Modes(refusal=why), Passes()
            self.register_buffer("loose", torch.zeros_like(self.thresholds, dtype=torch.bool))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        if (version := metadata.get("version", 1)) not in range(1, _STATE_VERSION + 1):
            raise ValueError(
                f"the state_dict has version {version!r:.20}, but this Roundel reads version "
                f"{_STATE_VERSION}: upgrade it"
            )
        if (thresholds := state_dict.get(f"{prefix}thresholds")) is not None:
            state_dict.setdefault(f"{prefix}loose", torch.zeros_like(thresholds, dtype=torch.bool))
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
        thresholds = self._current_thresholds()
        if not all(map(math.isfinite, thresholds)):
            raise ValueError("a learned scale is not finite: training has diverged")
        return thresholds

    def _run(
        self, inputs: Values, run_segment: Callable[..., Sequence[Tensor]], mode: Mode = EVAL
    ) -> Any:
        program, segments = self._parts.program, self._parts.segments

        def run_int8(call: Int8Call, values: Values) -> Sequence[Tensor]:
            return run_segment(segments[call.index], [values[key] for key in call.inputs], values)

        values = inputs | program.read_state(self.layers)
        return program.run(values if torch.is_grad_enabled() else detached(values), run_int8, mode)

    @torch.no_grad()
    def _run_exact(self, inputs: Values, visit: Callable[[Node, Coded], None] | None = None) -> Any:
        thresholds = self._settled_thresholds()
        with torch.autocast("cpu", enabled=False):
            return self._run(inputs, partial(run_exact, thresholds=thresholds, visit=visit))

    @torch.no_grad()
    def _run_float(self, inputs: Values, look: Callable[[Node, Tensor], None]) -> Any:
        def visit(node: Node, x: Tensor) -> Tensor:
            look(node, x)
            return x

        return self._run(inputs, partial(run_floats, visit=visit))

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

        run_segment = partial(run_floats, visit=visit, round_weights=True, mode=mode)
        return self._run(inputs, run_segment, mode)

    def _train(self, inputs: Values) -> Any:
        self._check_whole()
        mode = self._modes.begin_pass(self.layers, statistics=not self.statistics_frozen)
        if (used := self._passes.repeat(inputs)) is not None:
            thresholds = iter(used)
            return self._run_rounded(inputs, mode, lambda *_: next(thresholds))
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
) -> PreparedModel:
    """A copy of `model` that simulates int8, in the same mode. `model` is left as it is.

    Args:
        model: A float32 module that torch.export can trace.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Axis 0 is
            the batch, whose size stays free; the other sizes are fixed.
        skip: Patterns of the modules, or of the names in the report, to leave in float.
        scales: How training changes the activations' scales.
        momentum: The weight of each training batch in a moving average.
        unsigned: Whether a tensor that cannot be negative uses all of uint8.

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
    traced, modes = capture_paths(model, example_inputs)
    parts = partition(traced, patterns, bool(unsigned))
    layers = hold({path: traced.tensors[path] for path in parts.program.state.values()})
    modes.lay_out(layers, model)
    return PreparedModel(parts, layers, modes, scales == "learned", momentum)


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
        nodes = [node for each in prepared._parts.segments for node in each.quantizers.values()]
        names = [node.name for node in nodes]
        observers = Observers(names, method, momentum, percentile, group)
        settings |= {"method": method, "percentile": percentile, "momentum": momentum}
        settings["the model's tensors"] = names
        for inputs in prepared._parts.program.signature.batches(batches):
            prepared._run_float(inputs, observers.observe)
            observers.batches += 1
    ranges = observers.ranges({node.name: node.non_negative for node in nodes})
    thresholds = [0.0] * len(prepared.thresholds)
    for node in nodes:
        low, high = ranges[node.name]
        thresholds[node.leader] = max(thresholds[node.leader], -low, high)
    with torch.no_grad():
        prepared.thresholds.copy_(torch.tensor(thresholds))
        prepared.loose.zero_()
        if prepared.log_gains is not None:
            prepared.log_gains.zero_()
    return prepared
