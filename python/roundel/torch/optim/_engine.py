"""`rdl_optimizer_step` on torch's tensors. docs/reference/update-rules.md has the formulas."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from roundel import _core, _storage
from roundel._bridge import cuda, tensors
from roundel._scheme import Scheme
from roundel._storage import Packed

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HOST = torch.device("cpu")


class Settings(NamedTuple):
    """The fields of `rdl_optimizer`, in its order."""

    rule: str  # What rdl_update_rule_name gives, in lower case.
    learning_rate: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    beta3: float = 0.0
    epsilon: float = 0.0
    weight_decay: float = 0.0
    dampening: float = 0.0
    learning_rate_decay: float = 0.0
    alpha: float = 0.0
    alpha_warmup: float = 0.0
    beta3_warmup: float = 0.0
    trust_coefficient: float = 0.0
    max_update_ratio: float = 0.0
    seed: int = 0
    decoupled_decay: bool = False
    nesterov: bool = False
    maximize: bool = False
    stochastic_weights: bool = False


class State(NamedTuple):
    """A flat packed tensor. Each part is contiguous, and only its bytes count."""

    scheme: Scheme
    codes: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None


class Parameter(NamedTuple):
    """The fields of `rdl_parameter`."""

    weight: Tensor
    gradient: Tensor
    step: int
    key: int
    momentum: State | None = None
    second_moment: State | None = None
    slow_momentum: State | None = None
    offset: int = 0
    squares: Tensor | None = None


# Plain tuples of the same fields will do, and are several times faster to make.
StateFields: TypeAlias = tuple[Scheme, Tensor, Tensor | None, Tensor | None]
_Kept: TypeAlias = StateFields | None
ParameterFields: TypeAlias = tuple[Tensor, Tensor, int, int, _Kept, _Kept, _Kept, int]
Group: TypeAlias = tuple[Settings, Sequence[ParameterFields | Parameter]]


class Gpus:
    """What the steps of one optimizer leave behind on GPUs."""

    def __init__(self) -> None:
        self._counters: dict[torch.device, Tensor] = {}
        self.state_was_elsewhere = False
        """Set by a step that had to copy some state to its weight's device and back."""

    def counter(self, device: torch.device) -> int:
        """The address where the kernels on `device` count the values that they skip."""
        if device not in self._counters:
            self._counters[device] = torch.zeros((), dtype=torch.int64, device=device)
        return self._counters[device].data_ptr()

    def skipped(self) -> int:
        """Waits for each device's current stream."""
        return sum(map(int, self._counters.values()))


def is_stochastic(weight_rounding: object) -> bool:
    if weight_rounding not in ("nearest", "stochastic"):
        raise ValueError(
            f"weight_rounding is {weight_rounding!r:.60}, but must be 'nearest' or 'stochastic'"
        )
    return weight_rounding == "stochastic"


def home(weight: Tensor) -> torch.device:
    """Where the steps of `weight` run, and so where its state belongs."""
    return weight.device if cuda.serves(weight.device) else _HOST


def step(settings: Settings, parameters: Sequence[ParameterFields | Parameter]) -> int:
    """Update the weights and states in place, and count the values that were skipped."""
    gpus = Gpus()
    return step_groups([(settings, parameters)], gpus) + gpus.skipped()


def step_groups(groups: Sequence[Group], gpus: Gpus) -> int:
    """`step` for each group in turn, once all have been checked. It counts only the host's."""
    tensors.refuse_tracing("an optimizer's step")
    weights = [p[0] for _, parameters in groups for p in parameters]
    skipped: int | None = None
    if not (weights and isinstance(weights[0], Tensor) and cuda.serves(weights[0].device)):
        skipped = _core.optimizer_step(groups)
    elif not any(p[8:] and p[-1] is not None for _, parameters in groups for p in parameters):
        skipped = 0 if _step_on_gpu(groups, gpus) else None
    if skipped is None:
        skipped = _step_on_copies(groups, gpus)
    torch.autograd.graph.increment_version(weights)
    return skipped


@torch.no_grad()
def measure(settings: Settings, parameters: Sequence[Parameter]) -> Tensor:
    """`rdl_optimizer_measure`: a row of two sums for each parameter, on the host."""
    squares = torch.zeros(len(parameters), 2, dtype=torch.float64, device="cpu")
    for parameter, row in zip(parameters, squares, strict=True):
        (group,) = _Copies([(settings, [parameter._replace(squares=row)])]).on_host
        _core.optimizer_measure(group, row)
    return squares


def _step_on_gpu(groups: Sequence[Group], gpus: Gpus | None) -> bool:
    """Queue a step, unless a tensor is not dense or not on that GPU. No `gpus` only checks."""
    weight = next(p[0] for _, parameters in groups for p in parameters)
    device = weight.device
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "an optimizer's step cannot be captured in a CUDA graph, whose every replay would have "
            "the same step number and random bits: call step() outside the graph"
        )
    new_call = None if gpus is None else functools.partial(cuda.new_call, device)
    counter = 0 if gpus is None else gpus.counter(device)
    return bool(_core.cuda_optimizer_step(groups, weight.get_device(), new_call, counter))


def check_tensors(weight: Tensor, gradient: Tensor, key: int) -> None:
    """Refuse by name what no step can take."""
    for tensor, name in (weight, f"parameter {key}"), (gradient, f"parameter {key}'s gradient"):
        if tensor is weight and tensor.layout != torch.strided:
            raise TypeError(
                f"{name} has layout {tensor.layout}, but must be dense: make it from to_dense()"
            )
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, but must be float32, bfloat16 or float16"
            )
    axes = zip(weight.shape, weight.stride(), strict=True)
    if weight.numel() and any(size > 1 and stride == 0 for size, stride in axes):
        raise ValueError(f"parameter {key} is expanded, so its values share memory: clone it")


class _Copies:
    """Groups whose tensors the library can use: on the host, or dense and on a GPU."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._written: dict[int, tuple[Tensor, Tensor]] = {}
        self.state_was_elsewhere = False
        self.on_host: list[Group] = []
        self.on_gpus: dict[torch.device, list[Group]] = {}
        for settings, given in groups:
            split: dict[torch.device, list[Parameter]] = {}
            for parameter in (Parameter(*fields) for fields in given):
                # The CUDA step takes no norms but its own.
                device = home(parameter.weight) if parameter.squares is None else _HOST
                split.setdefault(device, []).append(self._parameter(parameter, device))
            for device, parameters in (split or {_HOST: []}).items():
                some = self.on_gpus.setdefault(device, []) if cuda.serves(device) else self.on_host
                some.append((settings, parameters))

    def _parameter(self, parameter: Parameter, device: torch.device) -> Parameter:
        check_tensors(parameter.weight, parameter.gradient, parameter.key)
        name = f"parameter {parameter.key}"

        def part(tensor: Tensor) -> Tensor:
            self.state_was_elsewhere |= tensor.device != parameter.weight.device
            return self._writable(tensor, f"{name}'s state", device)

        def state(kept: _Kept) -> State | None:
            if kept is None:
                return None
            scales, zero_points = (None if tensor is None else part(tensor) for tensor in kept[2:])
            return State(kept[0], part(kept[1]), scales, zero_points)

        return parameter._replace(
            weight=self._writable(parameter.weight, name, device),
            gradient=_placed(parameter.gradient.to_dense(), f"{name}'s gradient", device),
            momentum=state(parameter.momentum),
            second_moment=state(parameter.second_moment),
            slow_momentum=state(parameter.slow_momentum),
        )

    def _writable(self, tensor: Tensor, name: str, device: torch.device) -> Tensor:
        if id(tensor) not in self._written:
            self._written[id(tensor)] = tensor, _placed(tensor, name, device)
        return self._written[id(tensor)][1]

    def write_back(self) -> None:
        for tensor, copy in self._written.values():
            if (tensor.device, tensor.data_ptr()) != (copy.device, copy.data_ptr()):
                tensor.copy_(copy)


def _placed(tensor: Tensor, name: str, device: torch.device) -> Tensor:
    values = tensors.resolved(tensor, name)
    if cuda.serves(device):
        return cuda.dense(values).to(device)
    # State that was left on a GPU is no reason to warn of a missing backend.
    return values.cpu() if cuda.serves(values.device) else tensors.to_host(values)


@torch.no_grad()
def _step_on_copies(groups: Sequence[Group], gpus: Gpus) -> int:
    """For tensors that the library cannot use as they are, or that are on several devices."""
    copies = _Copies(groups)
    # No device moves until all have passed. The host's groups are checked by their own step.
    passed = all(_step_on_gpu(some, None) for some in copies.on_gpus.values())
    if not passed or (skipped := _core.optimizer_step(copies.on_host)) is None:
        raise BufferError("a weight, gradient or state has no memory: its storage was freed")
    for some in copies.on_gpus.values():
        _step_on_gpu(some, gpus)
    copies.write_back()
    gpus.state_was_elsewhere |= copies.state_was_elsewhere
    return skipped


def buffer_sizes(scheme: Scheme, count: int) -> tuple[int, int, int]:
    """The bytes of the codes, scales and zero points of a state of `count` values."""
    sizes = _storage.buffer_sizes(scheme, "native", (count,))
    held = sizes.pop("codes"), sizes.pop("scales"), sizes.pop("zero_points")
    if sizes.pop("outer_scales"):
        raise ValueError(f"{scheme} has two levels of scales, but a state has one at most")
    if others := [name for name, size in sizes.items() if size]:
        raise ValueError(f"{scheme} has {others[0]}, which a state cannot hold")
    return held


def new_state(scheme: Scheme, count: int, value: float = 0.0) -> State:
    """A state of `count` equal values."""
    return encode(scheme, torch.full((), value, dtype=torch.float32, device="cpu").expand(count))


def encode(scheme: Scheme, values: Tensor) -> State:
    """A state that holds `values` in row-major order. Its parts are flat uint8."""
    flat = tensors.readable(values, "a state").reshape(-1)
    codes, scales, zero_points = (
        torch.empty(size, dtype=torch.uint8, device="cpu")
        for size in buffer_sizes(scheme, len(flat))
    )
    state = State(
        scheme, codes, scales if len(scales) else None, zero_points if len(zero_points) else None
    )
    _core.quantize(_packed(state, len(flat)), flat, None, 0, 0, 0)
    return state


def decode(state: StateFields, count: int) -> Tensor:
    """The `count` values of a state, as a new flat float32 tensor on the host."""
    return tensors.dequantize(_packed(state, count), torch.float32)


def _packed(state: StateFields, count: int) -> Packed[Any]:
    packed = Packed(state[0], "native", (count,), *state[1:])
    return packed.map(lambda part: tensors.to_array(part, "a state"))
