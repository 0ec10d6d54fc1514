"""Parameters that quantize themselves when they are first sent to a device."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.types import Device

from roundel._bridge import private
from roundel.compat.bitsandbytes.functional import QuantState, int8_vectorwise_quant, quantize_4bit

# The keys of a checkpoint are attributes too, since torch's distributed checkpoints walk them.
_STATE_PATHS = {
    "absmax": ("absmax",),
    "code": ("code",),
    "quant_map": ("code",),
    "offset": ("offset",),
    "state2": ("state2",),
    "nested_offset": ("offset",),
    "nested_absmax": ("state2", "absmax"),
    "nested_blocksize": ("state2", "blocksize"),
    "nested_quant_map": ("state2", "code"),
    "nested_dtype": ("state2", "dtype"),
}


class _Quantizing(torch.nn.Parameter):
    """transformers and peft pass `vars(parameter)` to the constructor, so the two must agree."""

    def _awaits_codes(self) -> bool:
        raise NotImplementedError

    def _quantize(self, device: torch.device) -> None:
        raise NotImplementedError

    def _move_statistics(self, device: torch.device) -> None:
        raise NotImplementedError

    def _like(self, data: Tensor) -> Self:
        other: Self = private.make_subclass(type(self), data, self.requires_grad)
        vars(other).update(vars(self))
        return other

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        device = private.parse_to(*arguments, **keywords)[0]
        if device is not None and device.type != "meta" and not self.is_meta:
            # In place, since a module keeps its parameter and takes only the data of the result.
            if self._awaits_codes():
                self._quantize(device)
                return self
            self._move_statistics(device)
        return self._like(self.data.to(*arguments, **keywords))

    def cpu(self) -> Self:  # type: ignore[override]
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Self:  # type: ignore[override]
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def __copy__(self) -> Self:
        return self._like(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = self._like(copy.deepcopy(self.data, memo))
        for name, value in vars(self).items():
            # The owner is copied only if the copy began with it.
            owner = name == "module"
            vars(other)[name] = memo.get(id(value)) if owner else copy.deepcopy(value, memo)
        return other

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.data, self.requires_grad), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Params4bit(_Quantizing):
    """A float matrix until `to(device)`, and then its packed codes, with a `quant_state`."""

    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    quant_state: QuantState | None
    blocksize: int | None
    compress_statistics: bool
    quant_type: str
    quant_storage: torch.dtype
    module: Any
    bnb_quantized: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: torch.nn.Module | None = None,
        bnb_quantized: bool = False,
        **kwargs: Any,
    ) -> Self:
        self: Self = private.make_subclass(
            cls, torch.empty(0) if data is None else data, requires_grad
        )
        self.quant_state, self.blocksize = quant_state, 64 if blocksize is None else blocksize
        self.compress_statistics, self.quant_type = compress_statistics, quant_type
        self.quant_storage, self.module, self.bnb_quantized = quant_storage, module, bnb_quantized
        return self

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: Device = None,
        module: torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> Self:
        """From a checkpoint's codes and the entries beside them. The device defaults to theirs."""
        device = data.device if device is None else device
        state = QuantState.from_dict(quantized_stats, device)
        self = cls(data.to(device), requires_grad, quant_storage=data.dtype, module=module)
        self._adopt(state)
        return self

    def _adopt(self, state: QuantState) -> None:
        self.quant_state, self.blocksize, self.bnb_quantized = state, state.blocksize, True
        self.compress_statistics, self.quant_type = state.nested, str(state.quant_type)
        if self.module is not None:
            self.module.quant_state = state

    def _awaits_codes(self) -> bool:
        return not self.bnb_quantized

    def _quantize(self, device: torch.device) -> None:
        options = self.blocksize, self.compress_statistics, self.quant_type, self.quant_storage
        codes, state = quantize_4bit(self.data, None, None, *options)
        state.to(device)
        self.requires_grad_(False).data = codes.to(device)
        self._adopt(state)

    def _move_statistics(self, device: torch.device) -> None:
        if self.quant_state is not None:
            self.quant_state.to(device)


def _from_state(path: tuple[str, ...]) -> property:
    def read(self: Params4bit) -> Any:
        value = self.quant_state
        for name in path:
            value = getattr(value, name)
        return value

    return property(read)


for _name, _path in _STATE_PATHS.items():
    setattr(Params4bit, _name, _from_state(_path))


class Int8Params(_Quantizing):
    """A float matrix until `to(device)`, and then its int8 codes, with each row's absmax in `SCB`.

    With `has_fp16_weights` it stays a float matrix, and can be trained.
    """

    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    has_fp16_weights: bool
    SCB: Tensor | None

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = True,
        has_fp16_weights: bool = False,
        CB: Tensor | None = None,
        SCB: Tensor | None = None,
        **kwargs: Any,
    ) -> Self:
        data = torch.empty(0) if data is None else data
        self: Self = private.make_subclass(cls, data, requires_grad and data.is_floating_point())
        self.has_fp16_weights, self.CB, self.SCB = has_fp16_weights, CB, SCB
        return self

    @property
    def CB(self) -> Tensor | None:
        """The codes, which are the data itself."""
        return self.data if self.dtype == torch.int8 else None

    @CB.setter
    def CB(self, codes: Tensor | None) -> None:
        if codes is not None:
            self.requires_grad_(False).data = codes

    def _awaits_codes(self) -> bool:
        return self.is_floating_point() and not self.has_fp16_weights

    def _quantize(self, device: torch.device) -> None:
        codes, absmax, _ = int8_vectorwise_quant(self.data.half())
        self.CB, self.SCB = codes.to(device), absmax.to(device)

    def _move_statistics(self, device: torch.device) -> None:
        if self.SCB is not None and not self.SCB.is_meta:
            self.SCB = self.SCB.to(device)
