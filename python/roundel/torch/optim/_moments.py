"""How a parameter's moments lie in its dict of `optimizer.state`.

A float32 moment is a tensor of the parameter's shape under torch's name for it, say "exp_avg". Any
other is "exp_avg_scheme", a text, with the flat uint8 tensors "exp_avg_codes" and, if the scheme
has them, "exp_avg_scales" and "exp_avg_zero_points". So nothing can take codes for values.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from roundel._bridge import tensors
from roundel._scheme import Grouping, Scheme, derive, resolve, sets
from roundel.torch.optim import _engine
from roundel.torch.optim._stepper import at_home

StateFormat: TypeAlias = str | Scheme | tuple[str | Scheme, str | Scheme]

# A power of two leaves the grid where it is, so a value's neighbours do not change how it rounds.
_POWERS = "group=flat256,scale=pow2_ceil,quotient=reciprocal"

# The schemes of the momentum and of the second moment. Each scale_min keeps the least value normal.
FORMATS = {
    "float32": ("fp32", "fp32"),
    "bfloat16": ("bf16", "bf16"),
    "dynamic8": ("dynamic8", "udynamic8"),
    "fp8": (
        "e4m3:group=flat256,scale_min=2^-100",
        "float:exp=5,man=3,specials=fnu,group=flat256,scale_min=2^-100",
    ),
    "fp8_e5": (
        f"e5m2:{_POWERS},scale_min=2^-100",
        f"float:exp=6,man=2,specials=fnu,{_POWERS},scale_min=2^-90",
    ),
    "fp8_e6": (
        f"float:exp=6,man=1,specials=fn,{_POWERS},scale_min=2^-90",
        f"float:exp=7,man=1,specials=fnu,{_POWERS},scale_min=2^-60",
    ),
}
_FLOAT32 = Scheme("fp32")
_PARTS = ("codes", "scales", "zero_points")


class Names(NamedTuple):
    """The keys of the moments that a rule keeps, in the order of `rdl_parameter`."""

    momentum: str | None = None
    second_moment: str | None = None
    slow_momentum: str | None = None


def keys_of(name: str) -> tuple[str, ...]:
    """Every key that a moment can have."""
    return name, f"{name}_scheme", *(f"{name}_{part}" for part in _PARTS)


def is_stored(state: Mapping[str, Any], name: str) -> bool:
    return state.get(name) is not None or f"{name}_scheme" in state


def decoded(state: Mapping[str, Any], name: str, shape: torch.Size) -> Tensor:
    """A moment as a new contiguous float32 tensor on the host."""
    if state.get(name) is None:
        scheme, codes, scales, zero_points = keys_of(name)[1:]
        fields = Scheme(state[scheme]), state[codes], state.get(scales), state.get(zero_points)
        return _engine.decode(fields, shape.numel()).view(shape)
    tensors.check_floats(state[name], name)
    values = tensors.resolved(state[name], name).cpu()
    if values.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but its parameter has {tuple(shape)}"
        )
    return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


class Moment:
    """One moment under one scheme."""

    def __init__(self, name: str, scheme: Scheme, is_second: bool) -> None:
        self.name, self.scheme, self.is_second = name, scheme, is_second
        self._nearest = resolve(scheme, "nearest")
        self._bits = scheme.bits
        self._is_plain = self._nearest == _FLOAT32
        # The rounding does not change what the bytes mean, so it is not stored with them.
        self._text = self._nearest.expansion
        self._scheme_key, self._codes, self._scales, self._zero_points = keys_of(name)[1:]

    def fields(
        self, state: dict[str, Any], parameter: Tensor, count: int, first: float = 0.0
    ) -> _engine.StateFields:
        """The moment as a step takes it, for a parameter of `count` values.

        One that is absent starts at `first`, and one under another scheme is converted.
        """
        if self._is_plain:
            values = state.get(self.name)
            if (
                values is None
                or values.numel() != count
                or values.dtype is not torch.float32
                or not values.is_contiguous()
            ):
                self._adopt(state, parameter, first)
            return _FLOAT32, state[self.name], None, None
        if (
            state.get(self._scheme_key) != self._text
            or state[self._codes].numel() != (count * self._bits + 7) // 8
        ):
            self._adopt(state, parameter, first)
        codes = state[self._codes]
        return self.scheme, codes, state.get(self._scales), state.get(self._zero_points)

    def _adopt(self, state: dict[str, Any], parameter: Tensor, first: float) -> None:
        shape, home = parameter.shape, _engine.home(parameter)
        if is_stored(state, self.name):
            self.store(state, decoded(state, self.name, shape))
        elif self._is_plain:
            state[self.name] = torch.full(shape, first, dtype=torch.float32, device=home)
        else:
            self._put(state, _engine.new_state(self._nearest, shape.numel(), first))
        state.update(at_home(state, parameter))

    def store(self, state: dict[str, Any], values: Tensor) -> None:
        """Replace the moment by contiguous float32 `values`, which this may keep or change."""
        if self._is_plain:
            self._remove(state)
            state[self.name] = values
            return
        flat = values.view(-1)
        stored = _engine.encode(self._nearest, flat)
        if self.is_second:
            # As in a step, a positive divisor must not become zero.
            lost = (_engine.decode(stored, len(flat)) == 0) & (flat > 0)
            if lost.any():
                upward = _engine.encode(resolve(self._nearest, "up"), flat)
                torch.where(lost, _engine.decode(upward, len(flat)), flat, out=flat)
                stored = _engine.encode(self._nearest, flat)
        self._put(state, stored)

    def _remove(self, state: dict[str, Any]) -> None:
        for key in keys_of(self.name):
            state.pop(key, None)

    def _put(self, state: dict[str, Any], stored: _engine.State) -> None:
        self._remove(state)
        state[self._scheme_key] = self._text
        for key, part in zip(keys_of(self.name)[2:], stored[1:], strict=True):
            if part is not None:
                state[key] = part


Moments: TypeAlias = tuple[Moment | None, ...]


def moments(names: Names, given: object, rounding: object) -> Moments:
    """The moments of `names` under a group's `state` and `state_rounding`."""
    pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(isinstance(scheme, str | Scheme) for scheme in pair):
        raise TypeError(
            f"state is {given!r:.60}, but must be {', '.join(map(repr, FORMATS))}, a scheme, or a "
            "pair of these for the momentum and the second moment"
        )
    if not isinstance(rounding, str | None):
        raise TypeError(f"state_rounding is {rounding!r:.60}, but must be a rounding mode or None")
    return _moments(names, pair, rounding)


@functools.lru_cache(maxsize=256)
def _moments(names: Names, pair: tuple[str | Scheme, ...], rounding: str | None) -> Moments:
    schemes = [_scheme(given, which, rounding) for which, given in enumerate(pair)]
    made = tuple(
        None if name is None else Moment(name, schemes[role == 1], role == 1)
        for role, name in enumerate(names)
    )
    for moment in filter(None, made):
        _check(moment)
    return made


def _scheme(given: str | Scheme, which: int, rounding: str | None) -> Scheme:
    text = FORMATS[given][which] if isinstance(given, str) and given in FORMATS else given
    scheme = Scheme(text)
    # An integer has one scale for the whole tensor unless it is given a group.
    ungrouped = scheme.scale is None or (scheme.scale_format and scheme.group == "tensor")
    if scheme.bits < 16 and ungrouped and not sets(text, "group"):
        scheme = derive(scheme, group=Grouping("flat", 256))
    return resolve(scheme, rounding)


def _check(moment: Moment) -> None:
    """Have the library judge the scheme now, by a step on no values."""
    nothing = torch.empty(0, dtype=torch.float32, device="cpu")
    parameter = _engine.Parameter(nothing, nothing, step=1, key=0)
    try:
        state = _engine.new_state(moment.scheme, 0)
        if moment.is_second:
            _engine.step(_engine.Settings("adagrad"), [parameter._replace(second_moment=state)])
        else:
            _engine.step(_engine.Settings("lion"), [parameter._replace(momentum=state)])
    except ValueError as error:
        raise ValueError(f"state: {str(error).removeprefix('parameter 0: ')}") from None


def saved_tensor(
    saved: Mapping[str, Any], key: str, dtype: torch.dtype, count: int | None
) -> Tensor:
    """A saved tensor, flat and on the host."""
    tensor = saved.get(key)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"it has no tensor {key}")
    if tensor.dtype != dtype or count not in (None, tensor.numel()):
        raise ValueError(
            f"{key} has {tensor.numel()} values of {tensor.dtype}, but must have "
            f"{tensor.numel() if count is None else count} of {dtype}"
        )
    return tensor.detach().cpu().contiguous().view(-1)
