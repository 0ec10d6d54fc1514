"""The differentiable matmuls of bitsandbytes."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from roundel._bridge import tensors
from roundel.compat.bitsandbytes import _blocks, _four_bit, _int8
from roundel.compat.bitsandbytes._quant_state import QuantState
from roundel.torch._operators.packed import linear, linear_transposed


@dataclasses.dataclass(eq=False)
class MatmulLtState:
    """The settings of `matmul`, and the weight's codes `CB` with each row's absmax `SCB`."""

    __module__ = "roundel.compat.bitsandbytes"  # Pickles name the public path.

    force_no_igemmlt: bool = False
    CB: Tensor | None = None
    SB: Tensor | None = None
    SCB: Tensor | None = None
    SBt: Tensor | None = None
    CBt: Tensor | None = None
    subB: Tensor | None = None
    outlier_pool: object = None
    idx: Tensor | None = None

    has_accumulated_gradients = False
    threshold = 0.0
    is_training = True
    has_fp16_weights = True
    use_pool = False
    # Codes made in training are out of date after the optimizer's next step.
    _stale = False

    def reset_grads(self) -> None:
        """Forget the codes, so that the next matmul makes them again."""
        self.CB = self.SB = self.SCB = self.SBt = self.CBt = None


def matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    state: MatmulLtState | None = None,
    threshold: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """LLM.int8's A[..., K] B[N, K]^T. While `state.is_training`, `A` is not quantized."""
    tensors.check_floats(A, "A")
    state = MatmulLtState() if state is None else state
    if threshold > 0:
        state.threshold = threshold
    weights = _int8.weights_of(*_codes(B, state))
    if state.is_training or A.numel() == 0 or A.ndim == 0:
        y = linear(A, weights, bias)
    else:
        y, state.idx = _int8.mixed_matmul(A, weights, state.threshold)
        y = (y if bias is None else y + bias).to(A.dtype)
    if B.requires_grad and torch.is_grad_enabled():
        y = _WeightGradient.apply(y, A.detach(), B)  # type: ignore[no-untyped-call]
    return _blocks.deliver(y, out)


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState | None,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A[..., K] times the transpose of the [N, K] matrix that `B` packs, plus the bias."""
    weights = _four_bit.weights_of(B, quant_state)
    if A.ndim and weights.shape[0] == A.shape[-1] != weights.shape[1]:
        # bitsandbytes still takes a matrix that was quantized as [K, N].
        return _blocks.deliver(linear_transposed(A, weights, bias), out)
    return _blocks.deliver(linear(A, weights, bias), out)


def _codes(B: Tensor, state: MatmulLtState) -> tuple[Tensor, Tensor]:
    changes = state.has_fp16_weights and B.is_floating_point()
    if state.CB is None or state.SCB is None or (changes and (state.is_training or state._stale)):
        if B.is_floating_point():
            state.CB, state.SCB, _ = _int8.int8_vectorwise_quant(B.detach().half())
            state._stale = state.is_training
        elif (absmax := getattr(B, "SCB", None)) is not None:
            state.CB, state.SCB = B.detach(), absmax
        else:
            raise ValueError(f"B has dtype {B.dtype}, so the state must hold CB and SCB")
    assert state.CB is not None
    assert state.SCB is not None
    return state.CB, state.SCB


class _WeightGradient(torch.autograd.Function):
    """Gives a float weight the gradient that it would have if nothing were quantized."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        (x,) = ctx.saved_tensors
        return gradient, None, torch.einsum("...n,...k->nk", gradient, x)
