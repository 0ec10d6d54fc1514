"""`rdl_optimizer_step` on torch's tensors. docs/update-rules.md has the formulas."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from roundel import _core, _tensors
from roundel._scheme import Scheme
from roundel._storage import LAYOUTS

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NATIVE = LAYOUTS.index("native")


class Settings(NamedTuple):
    """The fields of `rdl_optimizer`, in its order."""

    rule: str  # "sgd", "adam", "lion", "rmsprop", "adagrad", "ademamix", "lamb" or "lars"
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


# Plain tuples of the same fields will do, and are made several times sooner.
StateFields: TypeAlias = tuple[Scheme, Tensor, Tensor | None, Tensor | None]
_Kept: TypeAlias = StateFields | None
ParameterFields: TypeAlias = tuple[Tensor, Tensor, int, int, _Kept, _Kept, _Kept, int]
Group: TypeAlias = tuple[Settings, Sequence[ParameterFields]]


def step(settings: Settings, parameters: Sequence[ParameterFields]) -> int:
    """Update the weights and states in place, and count the values that were skipped."""
    return step_groups([(settings, parameters)])


def step_groups(groups: Sequence[Group]) -> int:
    """`step` for each group in turn, once all have been checked."""
    _tensors._refuse_tracing("an optimizer's step")
    try:
        skipped = _core.optimizer_step(groups)
    except BufferError:
        skipped = None
    if skipped is None:
        skipped = _step_on_copies(groups)
    torch.autograd.graph.increment_version([p[0] for _, parameters in groups for p in parameters])
    return skipped


def check_tensors(weight: Tensor, gradient: Tensor, key: int) -> None:
    """Refuse by name what no step can take."""
    for tensor, name in (weight, f"parameter {key}"), (gradient, f"parameter {key}'s gradient"):
        if tensor.layout != torch.strided:
            raise TypeError(
                f"{name} has layout {tensor.layout}, but sparse gradients and parameters are not "
                "implemented: use dense ones, such as an Embedding with sparse=False"
            )
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, but must be float32, bfloat16 or float16"
            )
    axes = zip(weight.shape, weight.stride(), strict=True)
    if weight.numel() and any(size > 1 and stride == 0 for size, stride in axes):
        raise ValueError(f"parameter {key} is expanded, so its values share memory: clone it")


@torch.no_grad()
def _step_on_copies(groups: Sequence[Group]) -> int:
    """For tensors that the extension cannot use where they are, such as another device's."""
    written: dict[int, tuple[Tensor, Tensor]] = {}

    def writable(tensor: Tensor, name: str) -> Tensor:
        if id(tensor) not in written:
            written[id(tensor)] = tensor, _tensors.to_host(_tensors._resolved(tensor, name))
        return written[id(tensor)][1]

    def state_on_host(state: _Kept, name: str) -> State | None:
        if state is None:
            return None
        scales, zero_points = (None if part is None else writable(part, name) for part in state[2:])
        return State(state[0], writable(state[1], name), scales, zero_points)

    def on_host(parameter: Parameter) -> Parameter:
        check_tensors(parameter.weight, parameter.gradient, parameter.key)
        name = f"parameter {parameter.key}"
        return parameter._replace(
            weight=writable(parameter.weight, name),
            gradient=_tensors.readable(parameter.gradient, f"{name}'s gradient"),
            momentum=state_on_host(parameter.momentum, f"{name}'s state"),
            second_moment=state_on_host(parameter.second_moment, f"{name}'s state"),
            slow_momentum=state_on_host(parameter.slow_momentum, f"{name}'s state"),
        )

    skipped = _core.optimizer_step(
        [(settings, [on_host(Parameter._make(p)) for p in given]) for settings, given in groups]
    )
    for tensor, copy in written.values():
        if not tensor.is_cpu or tensor.is_neg():
            tensor.copy_(copy)
    return skipped


def buffer_sizes(scheme: Scheme, count: int) -> tuple[int, int, int]:
    """The bytes of the codes, scales and zero points of a state of `count` values."""
    *sizes, outer_scales = _core.buffer_sizes(scheme._handle, _NATIVE, (count,))
    if outer_scales:
        raise ValueError(f"{scheme} has two levels of scales, but a state has one at most")
    return sizes[0], sizes[1], sizes[2]


def new_state(scheme: Scheme, count: int, value: float = 0.0) -> State:
    """A state of `count` equal values."""
    return encode(scheme, torch.full((), value, dtype=torch.float32, device="cpu").expand(count))


def encode(scheme: Scheme, values: Tensor) -> State:
    """A state that holds `values` in row-major order. Its parts are flat uint8."""
    flat = _tensors.readable(values, "a state").reshape(-1)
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
    return _tensors.dequantize(_packed(state, count), torch.float32)


def _packed(state: StateFields, count: int) -> "_core._Packed":
    parts = [None if part is None else _tensors.to_array(part, "a state") for part in state[1:]]
    return state[0]._handle, _NATIVE, (count,), parts[0], parts[1], parts[2], None
