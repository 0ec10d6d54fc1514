"""A matmul whose products and partial sums are rounded."""

import math
from typing import SupportsIndex

import torch
from torch import Tensor

from roundel._bridge.tensors import check_floats
from roundel._scheme import Scheme
from roundel.torch._accumulate.operators import Sums, check_accumulation, multiply, start_sums


def checks_sizes() -> bool:
    """Not under jit.trace, where comparing sizes warns. The kernel still refuses a mismatch."""
    return not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def result_dtype(**operands: Tensor) -> torch.dtype:
    """Check two named operands, and give the dtype of their matmul."""
    for name, operand in operands.items():
        dtype = operand.dtype if isinstance(operand, Tensor) else None
        if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"{name} has dtype {dtype}, but must be float32, float16 or bfloat16")
        check_floats(operand, name)
    (first, a), (second, b) = operands.items()
    if a.device != b.device:
        raise ValueError(f"{first} is on {a.device} and {second} on {b.device}; move one of them")
    return torch.promote_types(a.dtype, b.dtype)


def matmul_rows(a: Tensor, b: Tensor, sums: Sums) -> Tensor:
    """A float32 matrix with a row for each vector along the last axis of `a`."""
    return multiply(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]).float(), b.float(), *sums)


def rounded_matmul(
    a: Tensor,
    b: Tensor,
    accumulator: str | Scheme,
    *,
    product: str | Scheme | None = None,
    chunk: SupportsIndex | None = None,
    total: str | Scheme | None = None,
    seed: SupportsIndex | None = None,
) -> Tensor:
    """`a @ b` as hardware with a narrow accumulator would compute it, and its gradients likewise.

    Args:
        a: A float32, float16 or bfloat16 tensor of shape [..., K]. Its leading axes count as rows,
            in row-major order.
        b: One of shape [K, N]. The result is [..., N], in the promoted dtype of the two.
        accumulator: The unscaled scheme that rounds each partial sum.
        product: Rounds each product before it is added. None keeps products exact.
        chunk: Sum this many products at a time, and then those sums. None makes one chunk.
        total: Rounds the running sum of the chunks. None means `accumulator`.
        seed: The seed of stochastic rounding. None draws one from torch's generator.

    Raises:
        TypeError, ValueError: An argument is bad.
    """
    dtype = result_dtype(a=a, b=b)
    if a.dim() == 0 or b.dim() != 2 or (checks_sizes() and a.shape[-1] != b.shape[0]):
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}, "
            "but they must be (..., K) and (K, N)"
        )
    sums = start_sums(check_accumulation(accumulator, product, chunk, total), seed)
    return matmul_rows(a, b, sums).view(*a.shape[:-1], b.shape[1]).to(dtype)
