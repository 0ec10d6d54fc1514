"""Linear layers on 4-bit and int8 codes, with bitsandbytes' state dicts."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.types import Device

from roundel.compat.bitsandbytes import _four_bit, _int8
from roundel.compat.bitsandbytes._matmul import MatmulLtState, matmul
from roundel.compat.bitsandbytes._quant_state import QuantState
from roundel.compat.bitsandbytes.nn._parameters import Int8Params, Params4bit
from roundel.torch._operators.packed import linear


class _PackedLinear(torch.nn.Linear):
    """Saves and loads the entries that stand beside the weight in a checkpoint."""

    def _statistics(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _is_statistic(self, name: str) -> bool:
        raise NotImplementedError

    def _restore(self, codes: Tensor, statistics: dict[str, Any]) -> torch.nn.Parameter:
        """A weight from a checkpoint's entries, or a ValueError."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._statistics().items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *reports: Any
    ) -> None:
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        statistics = {name: state_dict[prefix + name] for name in names if self._is_statistic(name)}
        rest = {
            prefix + name: state_dict[prefix + name] for name in names if name not in statistics
        }
        codes = rest.get(prefix + "weight")
        if codes is None:
            rest = state_dict
        elif statistics or self._statistics() or not codes.is_floating_point():
            if not metadata.get("assign_to_params_buffers"):
                device = codes.device if self.weight.is_meta else self.weight.device
                codes = codes.detach().to(device, copy=True)
                statistics = {
                    name: value.clone() if isinstance(value, Tensor) else value
                    for name, value in statistics.items()
                }
            try:
                self.weight = rest[prefix + "weight"] = self._restore(codes, statistics)
            except ValueError as error:
                reports[-1].append(f"{prefix}weight: {error}")
                return
        super()._load_from_state_dict(rest, prefix, metadata, *reports)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != (own := (self.out_features, self.in_features)):
            raise ValueError(f"the codes stand for shape {shape}, but the layer has {own}")


class Linear4bit(_PackedLinear):
    """A linear layer whose weight is packed to 4 bits by the first `to(device)`."""

    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    weight: Params4bit

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        _four_bit.element_of(quant_type, 64)
        super().__init__(input_features, output_features, bias, device)
        options = compress_statistics, quant_type, quant_storage
        self.weight = Params4bit(self.weight.data, False, None, None, *options, self)
        self.compute_dtype, self.quant_storage = compute_dtype, quant_storage
        self.quant_state: QuantState | None = None

    def _state(self) -> QuantState | None:
        """The layer's own reference serves if a wrapper has swapped in a plain parameter."""
        return getattr(self.weight, "quant_state", self.quant_state)

    def forward(self, x: Tensor) -> Tensor:
        if (state := self._state()) is None:
            raise RuntimeError("the weight is not quantized yet: call to('cpu') on the layer")
        weights = _four_bit.weights_of(self.weight, state)
        if self.compute_dtype in (None, x.dtype):
            return linear(x, weights, self.bias)
        return linear(x.to(self.compute_dtype), weights, self.bias, None, x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes stored under a float dtype go through as bytes, so that no cast changes them."""
        storage = self.weight.dtype
        hide = storage.is_floating_point and self._state() is not None
        if hide:
            self.weight.data = self.weight.data.view(torch.uint8)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            if hide:
                self.weight.data = self.weight.data.view(storage)
        return self

    def _statistics(self) -> dict[str, Tensor]:
        state = self._state()
        entries = {} if state is None else state.as_dict(packed=True)
        return {f"weight.{name}": value for name, value in entries.items()}

    def _is_statistic(self, name: str) -> bool:
        return name.startswith("weight.")

    def _restore(self, codes: Tensor, statistics: dict[str, Any]) -> Params4bit:
        if not statistics:
            raise ValueError("a quantized layer needs weight.absmax and the entries beside it")
        weight = Params4bit.from_prequantized(codes, statistics)
        weights = _four_bit.weights_of(weight, weight.quant_state)
        self._check_shape(weights.shape)
        if not codes.is_meta:  # An empty matmul checks the size of every part.
            linear(codes.new_empty(0, self.in_features, dtype=torch.float32), weights)
        weight.module, self.quant_state, self.quant_storage = self, weight.quant_state, codes.dtype
        return weight


class LinearFP4(Linear4bit):
    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        options = compute_dtype, compress_statistics, "fp4", quant_storage, device
        super().__init__(input_features, output_features, bias, *options)


class LinearNF4(Linear4bit):
    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        options = compute_dtype, compress_statistics, "nf4", quant_storage, device
        super().__init__(input_features, output_features, bias, *options)


class Linear8bitLt(_PackedLinear):
    """LLM.int8's layer. Without `has_fp16_weights`, the first `to(device)` quantizes the weight."""

    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    weight: Int8Params

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: int | None = None,
        device: Device = None,
    ) -> None:
        if not threshold >= 0:
            raise ValueError(f"threshold is {threshold}, but must not be negative")
        super().__init__(input_features, output_features, bias, device)
        self.weight = Int8Params(self.weight.data, has_fp16_weights, has_fp16_weights)
        self.state, self.index = MatmulLtState(), index
        self.state.threshold, self.state.has_fp16_weights = threshold, has_fp16_weights

    def forward(self, x: Tensor) -> Tensor:
        state, weight = self.state, self.weight
        if isinstance(weight, Int8Params) and weight._awaits_codes():
            weight._quantize(weight.device)
        if weight.dtype == torch.int8:
            state.CB, state.SCB = weight.detach(), self._absmax()
        state.is_training = self.training
        return matmul(x, weight, state=state, bias=self.bias)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the state's view of the codes, which pickle would store as a second copy."""
        attributes: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        attributes["state"] = state = copy.copy(self.state)
        state.CB = None
        return attributes

    def _absmax(self) -> Tensor | None:
        """The state's reference serves if a wrapper has swapped in another parameter."""
        absmax = getattr(self.weight, "SCB", None)
        return self.state.SCB if absmax is None else absmax

    def _statistics(self) -> dict[str, Tensor]:
        if self.weight.dtype != torch.int8 or (absmax := self._absmax()) is None:
            return {}
        return {"SCB": absmax, "weight_format": torch.tensor(0, dtype=torch.uint8)}

    def _is_statistic(self, name: str) -> bool:
        return name in ("SCB", "weight_format")

    def _restore(self, codes: Tensor, statistics: dict[str, Any]) -> Int8Params:
        if (order := statistics.get("weight_format", 0)) not in (0, "row"):
            raise ValueError(f"weight_format is {order}, but must be 0, for row-major codes")
        if (absmax := statistics.get("SCB")) is None:
            raise ValueError("a quantized layer needs int8 codes with their SCB")
        self._check_shape(_int8.weights_of(codes, absmax).shape)
        self.state.has_fp16_weights = False
        return Int8Params(codes, False, SCB=absmax.to(codes.device, torch.float32))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if getattr(self.weight, "SCB", None) is not None or self.weight.is_floating_point():
            self.state.reset_grads()
