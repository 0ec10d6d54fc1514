"""GPT-2's linear layer on a packed weight."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from roundel.torch._inference.layers import PackedMatmul, QuantizedLinear, is_direct, multiply


@QuantizedLinear.register
class QuantizedConv1D(PackedMatmul, Conv1D):
    """It has the members of a QuantizedLinear, and counts as one.

    It is no nn.Linear, since peft tells by that which way round a weight lies.
    """

    @property
    def in_features(self) -> int:
        """The width of an input."""
        return self.nx  # type: ignore[no-any-return]

    @property
    def out_features(self) -> int:
        """The width of a result."""
        return self.nf  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        """The matmul, in the dtype of `x` or of autocast."""
        own = self._parameters
        if is_direct(weight := own.get("weight")) and weight._is_transpose:  # type: ignore[union-attr]
            return multiply(x, weight, own["bias"] if "bias" in own else self.bias)  # noqa: SIM401
        return Conv1D.forward(self, x)  # type: ignore[no-untyped-call, no-any-return]

    def __repr__(self) -> str:
        return f"QuantizedConv1D(nf={self.nf}, nx={self.nx}{self._shown()})"
