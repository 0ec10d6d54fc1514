"""A parameter's state under bitsandbytes' keys, and in the form that the engine takes."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from roundel._scheme import Scheme
from roundel.compat.bitsandbytes import _blocks
from roundel.compat.bitsandbytes._maps import SIZE, create_dynamic_map
from roundel.torch.optim import _ranks
from roundel.torch.optim._engine import StateFields

State: TypeAlias = dict[str, Any]
_Kept: TypeAlias = StateFields | None

BLOCK = 256
WRAPPED = "__bnb_optimizer_quant_state__"

_FLOAT32 = Scheme("fp32")


def _forms(
    rule: str, parameter: Tensor, narrow: bool
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype under each key."""
    forms: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    for number in (1, 2) if rule in ("adam", "ademamix") else (1,):
        stack = (2,) if (rule, number) == ("ademamix", 1) else ()
        forms[f"state{number}"] = (
            (*stack, *parameter.shape),
            torch.uint8 if narrow else torch.float32,
        )
        if narrow:
            forms[f"qmap{number}"] = (SIZE,), torch.float32
            forms[f"absmax{number}"] = (*stack, -(-parameter.numel() // BLOCK)), torch.float32
    return forms


def new(rule: str, parameter: Tensor, whole_size: int, config: Mapping[str, Any]) -> State:
    """The state of a parameter, or of a shard of one that has `whole_size` values."""
    narrow = config["optim_bits"] == 8 and whole_size >= config["min_8bit_size"]
    state: State = {"step": 0}
    for key, (shape, dtype) in _forms(rule, parameter, narrow).items():
        if key.startswith("qmap"):
            state[key] = create_dynamic_map(signed=key == "qmap1").to(parameter.device)
        else:
            state[key] = torch.zeros(shape, dtype=dtype, device=parameter.device)
    if config["max_unorm"] > 0:  # bitsandbytes expects this scratch space in a checkpoint.
        state["unorm_vec"] = torch.zeros(1, dtype=torch.float32, device=parameter.device)
    return state


def saved(state: State) -> State:
    tensors = {key: value for key, value in state.items() if key != "step"}
    return {"step": state["step"], WRAPPED: tensors} if state else {}


def loaded(rule: str, parameter: Tensor, given: Mapping[str, Any], name: str, move: bool) -> State:
    """A checked copy of a saved state, wrapped or flat."""
    state = {**given, **given.get(WRAPPED, {})}
    state = {key: _ranks.whole(state[key]) for key in sorted(state, key=str) if key != WRAPPED}
    if not state:
        return state
    forms = _forms(rule, parameter, getattr(state.get("state1"), "dtype", None) == torch.uint8)
    if state.keys() - {"unorm_vec"} != {"step", *forms}:
        raise ValueError(f"{name} has the keys {list(state)}, but needs {['step', *forms]}")
    for key, (shape, dtype) in forms.items():
        value = state[key]
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, dtype):
            found = (
                f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else value
            )
            raise ValueError(
                f"{key} of {name} is {found!s:.80}, but must be {dtype} of shape {shape}"
            )
        if key.startswith("qmap"):
            _blocks.scheme_of(_blocks.element_of(value, key, for_encoding=True), BLOCK)
    step = int(state.pop("step"))
    if step < 0:
        raise ValueError(f"step of {name} is {step}, but must not be negative")
    device = parameter.device if move else None
    options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
    return {"step": step} | {key: value.to(device, **options) for key, value in state.items()}


class Schemes:
    """The scheme of each stored map. Reading a map on every step would cost more than the step."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Scheme]] = {}  # The tensor keeps its id in use.

    def _part(self, state: State, codes: str, qmap: str, absmax: str) -> StateFields:
        table = state.get(qmap)
        if table is None:
            return _FLOAT32, state[codes], None, None
        if id(table) not in self._known:
            element = _blocks.element_of(table, qmap, for_encoding=True)
            self._known[id(table)] = table, _blocks.scheme_of(element, BLOCK)
        return self._known[id(table)][1], state[codes], state[absmax], None

    def moments(self, rule: str, state: State) -> tuple[_Kept, _Kept, _Kept]:
        """The momentum, the second moment and the slow momentum."""
        first = self._part(state, "state1", "qmap1", "absmax1")
        if rule in ("rmsprop", "adagrad"):
            return None, first, None
        if rule in ("sgd", "lion"):
            return first, None, None
        second = self._part(state, "state2", "qmap2", "absmax2")
        if rule == "adam":
            return first, second, None
        scheme, codes, scales, _ = first
        fast, slow = (
            (scheme, codes[i], None if scales is None else scales[i], None) for i in (0, 1)
        )
        return fast, second, slow
