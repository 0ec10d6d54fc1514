"""Layers that hold their weights packed."""

import json
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from roundel import _cuda
from roundel._arrays import float_dtype
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._storage import LAYOUTS, PARTS, buffer_shapes
from roundel._tensors import check_floats, is_eager, refuse_script, to_array, torch_dtype
from roundel.torch._packed import Weights, embedding, linear, linear_directly, linear_transposed

STATE_VERSION = 1

# Other libraries tie layers, and find their device, through a tensor called `weight`.
BUFFERS = ("weight", *PARTS[1:])


def layer_weights(matrix: Quantized, device: str | None = None) -> Weights:
    """The buffers of a layer. Tied layers are given the same ones."""
    if not isinstance(matrix, Quantized):
        kind = type(matrix).__name__
        raise TypeError(f"weight must be a Quantized, not {kind}: see roundel.quantize")
    with torch.inference_mode(False):
        return _with_layer_codes(Weights.of(matrix, device or matrix._device or "cpu"))


def meta_weights(scheme: Scheme, shape: tuple[int, int]) -> Weights:
    """Buffers with no values, for a state_dict to replace."""
    parts = {
        name: torch.empty(size, dtype=torch.uint8, device="meta")
        for name, size in buffer_shapes(scheme, shape).items()
    }
    return _with_layer_codes(Weights(scheme, "native", shape, **parts))


def _with_layer_codes(weights: Weights) -> Weights:
    """Present the codes as int8 [N, bytes in a row, 1].

    Models take an int8 weight as a sign not to cast to its dtype, and read N off its shape. The
    last axis makes code that would take 8-bit codes for the float matrix fail.
    """
    codes, rows = weights.codes.view(torch.int8), weights.shape[0]
    if rows and codes.numel() % rows == 0:
        codes = codes.view(rows, codes.numel() // rows, 1)
    return weights._replace(codes=codes.detach())


def activation_scheme(activations: str | Scheme | None, width: int) -> Scheme | None:
    """Refuse now what every call of the layer would."""
    if activations is None:
        return None
    scheme = Scheme(activations)
    if scheme._stochastic:
        raise ValueError(f"activations is {scheme}, but must not round stochastically")
    buffer_shapes(scheme, (1, width))
    return scheme


class PackedLayer(nn.Module):
    """The buffers, and how they are moved, saved and loaded."""

    scheme: Scheme
    _dtype: torch.dtype
    _layout: int
    _shape: tuple[int, int]

    def _hold(self, weights: Weights, dtype: torch.dtype) -> None:
        self._parameters.pop("weight", None)
        self.scheme, self._shape, self._dtype = weights.scheme, weights.shape, dtype
        self._layout = LAYOUTS.index(weights.layout)
        for name, part in zip(BUFFERS, weights[3:], strict=True):
            self.register_buffer(name, part)

    def _weights(self) -> Weights:
        parts: list[Any] = [getattr(self, name) for name in BUFFERS]
        return Weights(self.scheme, LAYOUTS[self._layout], self._shape, *parts)

    @property
    def quantized(self) -> Quantized:
        """The weights, which on the CPU or a GPU with kernels share the layer's storage."""
        weights = self._weights()
        shapes = buffer_shapes(self.scheme, self._shape, weights.layout)
        dtype, device = float_dtype(self._dtype), weights.codes.device
        if _cuda.reaches((None, self._layout, *weights[2:]), device):
            parts = {
                name: getattr(weights, name).detach().view(torch.uint8).reshape(shape)
                for name, shape in shapes.items()
            }
            return Quantized._new(
                self.scheme, self._shape, dtype, weights.layout, parts, str(device)
            )
        buffers = {
            name: to_array(getattr(weights, name), "the weight").view("uint8").reshape(shape)
            for name, shape in shapes.items()
        }
        result = Quantized._from_buffers(self.scheme, self._shape, dtype, weights.layout, buffers)
        result._device = str(device)
        return result

    def reset_parameters(self) -> None:
        """Packed weights have no initial values to go back to, so this leaves them."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move but not a cast, and stay tied."""
        parts = {name: part for name in BUFFERS if (part := self._buffers[name]) is not None}
        probe = fn(torch.empty(0, dtype=self._dtype, device=parts["weight"].device))
        check_floats(probe, "a quantized layer")
        self._buffers.update(dict.fromkeys(parts))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            for name, part in parts.items():
                moved = fn(part)
                if moved.dtype != part.dtype:  # Module.type casts integers too.
                    moved = part.to(moved.device)
                if moved is not part and torch._has_compatible_shallow_copy_type(part, moved):
                    part.data = moved
                else:
                    parts[name] = moved
        finally:
            self._buffers.update(parts)
        self._dtype = probe.dtype
        return self

    def _description(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "scheme": self.scheme.expansion,
            "layout": LAYOUTS[self._layout],
            "shape": list(self._shape),
        }

    def get_extra_state(self) -> Tensor:
        """What the bytes mean, as JSON in a tensor, which any checkpoint format can hold."""
        text = json.dumps(self._description())
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """There is nothing to set: it was checked before any bytes were copied."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        keys = [prefix + name for name in BUFFERS if self._buffers[name] is not None]
        if any(key in state_dict for key in keys):
            problem = self._mismatch(state_dict.get(prefix + "_extra_state"))
            for key in keys:
                own = self.get_buffer(key.removeprefix(prefix))
                if problem is None and getattr(state_dict.get(key), "dtype", None) != own.dtype:
                    problem = f"{key} must be there too, as {own.dtype}"
            if problem is not None:
                arguments[-1].append(f"{prefix}weight: {problem}")
                return
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _mismatch(self, state: Tensor | None) -> str | None:
        if state is None:
            return f"the layer holds {self.scheme}, but the state is not a quantized layer's"
        try:
            saved = dict(json.loads(bytes(state.tolist())))
        except (AttributeError, TypeError, ValueError):
            return "its _extra_state is damaged"
        for key, own in self._description().items():
            if saved.get(key) != own:
                return f"the state has {key} {saved.get(key)!r:.300}, but the layer has {own!r}"
        return None

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script()


class QuantizedLinear(PackedLayer, nn.Linear):
    """A Linear layer on packed weights. Its input and its bias get gradients.

    Args:
        weight: A matrix [out_features, in_features], whose storage the layer shares.
        bias: A float tensor [out_features]. A Parameter is kept as it is.
        activations: A scheme that each input is quantized to, such as "int8:group=row".
    """

    __module__ = "roundel.torch"  # Pickles name the public path.

    activations: Scheme | None
    _transposed: bool  # The weights are [in_features, out_features], as a Conv1D's are in a file.
    _was_conv1d = False

    def __init__(
        self, weight: Quantized, bias: Tensor | None = None, activations: str | Scheme | None = None
    ) -> None:
        nn.Module.__init__(self)
        weights = layer_weights(weight)
        rows, width = weights.shape
        if bias is not None:
            check_floats(bias, "bias")
            if bias.shape != (rows,):
                raise ValueError(f"bias has shape {tuple(bias.shape)}, but must have {(rows,)}")
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())
        self.register_parameter("bias", bias)
        self._set_up(weights, torch_dtype(weight._dtype), activation_scheme(activations, width))

    def _set_up(
        self,
        weights: Weights,
        dtype: torch.dtype,
        activations: Scheme | None,
        transposed: bool = False,
    ) -> None:
        self._hold(weights, dtype)
        self.activations, self._transposed = activations, transposed
        self.out_features, self.in_features = weights.shape[::-1] if transposed else weights.shape

    def forward(self, input: Tensor) -> Tensor:
        """The product, in the dtype of `input` or of autocast."""
        if self._transposed:
            return linear_transposed(input, self._weights(), self.bias)
        if is_eager(input):
            # Module.__getattr__ would cost as much as all the rest.
            own, parameters = self._buffers, self._parameters
            packed = (
                self.scheme._handle,
                self._layout,
                self._shape,
                own["weight"],
                own["scales"],
                own["zero_points"],
                own["outer_scales"],
            )
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
            if (out := linear_directly(input, packed, bias, self.activations, None)) is not None:
                return out
        return linear(input, self._weights(), self.bias, self.activations)

    def _description(self) -> dict[str, Any]:
        activations = None if self.activations is None else self.activations.expansion
        own = {"activations": activations, "transposed": self._transposed}
        return super()._description() | own

    def extra_repr(self) -> str:
        """The sizes and the schemes."""
        text = f"{super().extra_repr()}, scheme={str(self.scheme)!r}"
        return text + (f", activations={str(self.activations)!r}" if self.activations else "")


class QuantizedEmbedding(PackedLayer, nn.Embedding):
    """An Embedding that decodes only the rows asked for.

    Args:
        weight: A matrix [num_embeddings, embedding_dim], whose storage the layer shares.
        dtype: That of the results; by default that of `weight`. Casting the module changes it.
    """

    __module__ = "roundel.torch"

    def __init__(self, weight: Quantized, *, dtype: torch.dtype | None = None) -> None:
        nn.Module.__init__(self)
        weights = layer_weights(weight)
        self._hold(weights, torch_dtype(weight._dtype if dtype is None else float_dtype(dtype)))
        self.num_embeddings, self.embedding_dim = weights.shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    def forward(self, input: Tensor) -> Tensor:
        """The rows that `input` names."""
        return embedding(input, self._weights(), self._dtype)

    def extra_repr(self) -> str:
        """The sizes and the scheme."""
        return f"{super().extra_repr()}, scheme={str(self.scheme)!r}"
