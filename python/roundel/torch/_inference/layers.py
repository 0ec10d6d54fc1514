"""Stock layers over a QuantizedTensor, which call the kernels without the dispatcher."""

from abc import ABCMeta
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from roundel._arrays import float_dtype
from roundel._bridge.tensors import check_floats, is_eager, refuse_script, torch_dtype
from roundel._plan.guard import activation_scheme
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.torch._inference import hosts, old_pickles, state
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._operators.packed import embedding, linear, linear_directly


def multiply(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias` for the matrix that `weight` stores."""
    storage = weight._storage
    if is_eager(x):
        if storage.is_pending:
            storage.settle()
        out = linear_directly(x, storage.held, bias, storage._activations, None)
        if out is not None:
            return out
    hosts.refuse_trace()
    return linear(x, storage.held, bias, storage.activations)


def is_direct(weight: Any) -> bool:
    """Whether a layer may go past the dispatcher, through which compilers must see the weight."""
    return not is_compiling() and type(weight) is QuantizedTensor and not weight.requires_grad


class PackedLayer(nn.Module):
    """It is an ordinary layer again if its weight is given a gradient, and so becomes floats."""

    weight: Any

    @property
    def scheme(self) -> Scheme:
        """That of the weight. Setting it requantizes the weight."""
        scheme: Scheme = self.weight.scheme
        return scheme

    @scheme.setter
    def scheme(self, scheme: str | Scheme) -> None:
        self.weight._requantize(Scheme(scheme))

    @property
    def quantized(self) -> Quantized:
        """The weights, which on the CPU or a GPU with kernels share the layer's storage."""
        matrix: Quantized = self.weight.quantized
        return matrix

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(value, "device_mesh") and isinstance(
            self._parameters.get(name), QuantizedTensor
        ):
            raise TypeError(
                "a packed weight cannot be sharded: give fully_shard those that are a "
                "QuantizedTensor as ignored_params, and each rank keeps its own"
            )
        super().__setattr__(name, value)
        if name == "_hf_hook":  # Other modules get a forward hook, which would slow these.
            hosts.serve_offload(self)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)  # type: ignore[no-untyped-call]
        old_pickles.upgrade(self)

    def reset_parameters(self) -> None:
        """Packed weights have no initial values to go back to, so this leaves them."""

    def get_extra_state(self) -> Tensor | None:
        """What the bytes mean, as JSON in a tensor, which any checkpoint format can hold."""
        is_packed = isinstance(self.weight, QuantizedTensor)
        return state.describe(self, self.weight) if is_packed else None

    def set_extra_state(self, state: Any) -> None:
        """There is nothing to set: it was checked before any bytes were copied."""

    def _shown(self) -> str:
        found = {name: getattr(self, name, None) for name in ("scheme", "activations")}
        return "".join(f", {name}={str(value)!r}" for name, value in found.items() if value)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script()


class PackedMatmul(PackedLayer):
    """A layer that multiplies by its weight."""

    @property
    def activations(self) -> Scheme | None:
        """The scheme that each input is quantized to, if any."""
        return getattr(self.weight, "activations", None)

    @activations.setter
    def activations(self, scheme: str | Scheme | None) -> None:
        storage = self.weight._storage
        storage.activations = activation_scheme(scheme, storage.held.shape[1])


class QuantizedLinear(PackedMatmul, nn.Linear, metaclass=ABCMeta):
    """A Linear layer on packed weights. Its input and its bias get gradients.

    Args:
        weight: A matrix [out_features, in_features], whose storage the layer shares.
        bias: A float tensor [out_features]. A Parameter is kept as it is.
        activations: A scheme that each input is quantized to, such as "int8:group=row".
    """

    __module__ = "roundel.torch"  # Pickles name the public path.

    def __init__(
        self, weight: Quantized, bias: Tensor | None = None, activations: str | Scheme | None = None
    ) -> None:
        nn.Module.__init__(self)
        self.weight = QuantizedTensor(weight)
        self.out_features, self.in_features = self.weight.shape
        if bias is not None:
            check_floats(bias, "bias")
            if bias.shape != (needed := (self.out_features,)):
                raise ValueError(f"bias has shape {tuple(bias.shape)}, but must have {needed}")
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())
        self.register_parameter("bias", bias)
        self.activations = activations
        state.track(self, "weight")

    def forward(self, input: Tensor) -> Tensor:
        """The matmul, in the dtype of `input` or of autocast."""
        own: Any = self._parameters  # Module.__getattr__ would cost as much as all the rest.
        if is_direct(weight := own.get("weight")) and weight._is_matrix:
            return multiply(input, weight, own["bias"] if "bias" in own else self.bias)  # noqa: SIM401
        return nn.functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        """The sizes and the schemes."""
        return super().extra_repr() + self._shown()


class QuantizedEmbedding(PackedLayer, nn.Embedding):
    """An Embedding that decodes only the rows asked for.

    Args:
        weight: A matrix [num_embeddings, embedding_dim], whose storage the layer shares.
        dtype: That of the results; by default that of `weight`. Casting the module changes it.
    """

    __module__ = "roundel.torch"

    def __init__(self, weight: Quantized, *, dtype: torch.dtype | None = None) -> None:
        nn.Module.__init__(self)
        self.weight = QuantizedTensor(weight)
        if dtype is not None:
            self.to(torch_dtype(float_dtype(dtype)))
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        state.track(self, "weight")

    def forward(self, input: Tensor) -> Tensor:
        """The rows that `input` names."""
        if is_direct(weight := self.weight) and weight._is_matrix:
            hosts.refuse_trace()
            return embedding(input, weight._storage.held, weight.dtype)
        return nn.Embedding.forward(self, input)

    def extra_repr(self) -> str:
        """The sizes and the scheme."""
        return super().extra_repr() + self._shown()
