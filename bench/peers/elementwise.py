"""The peers of the elementwise suite, each written as its most careful user would."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import roundel
from bench.agreement import (
    Check,
    nearest_entries,
    same_but_for_ties,
    same_distribution,
    same_storage,
    same_values,
)
from bench.model import Call
from bench.peers import ggml, inductor, qtorch_builds

TORCH = "torch"
COMPILED = "torch.compile"
FAKE_QUANTIZE = "fake_quantize"
QTORCH = "qtorch"
QTORCH_O3 = "qtorch -O3"
TORCHAO = "torchao"
BITSANDBYTES = "bitsandbytes"


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[Tensor], Call]
    check: Check


def _eager(name: str, function: Callable[[Tensor], Any], check: Check = same_values) -> Peer:
    return Peer(name, lambda x: functools.partial(function, x), check)


def _compiled(name: str, function: Callable[[Tensor], Any], check: Check = same_values) -> Peer:
    return Peer(name, functools.partial(inductor.compiled, function), check)


def _qtorch(function: str, *arguments: object, check: Check = same_but_for_ties) -> list[Peer]:
    """Both builds, called directly, without the package's Python wrappers."""

    def prepare(build: Callable[[], Any], x: Tensor) -> Call:
        return functools.partial(getattr(build(), function), x, *arguments)

    return [
        Peer(QTORCH, functools.partial(prepare, qtorch_builds.as_shipped), check),
        Peer(QTORCH_O3, functools.partial(prepare, qtorch_builds.optimised), check),
    ]


def _ggml(kind: str) -> list[Peer]:
    peer = Peer(ggml.NAME, functools.partial(ggml.encoder, kind), ggml.same_blocks(kind))
    return [peer] if ggml.is_present() else []


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _e4m3_by_cast(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).float()


def _e4m3_by_adding(x: Tensor) -> Tensor:
    """The sum drops the low bits. Compiled, this is many times faster than a cast."""
    x = x.clamp(-448, 448)
    shifter = _power_of_two_below(x).clamp(min=2**-6) * (1.5 * 2**20)
    return (x + shifter) - shifter


def _e4m3_stochastic(x: Tensor) -> Tensor:
    x = x.clamp(-448, 448)
    step = _power_of_two_below(x).clamp(min=2**-6) * 2**-3
    steps = x / step
    below = steps.floor()
    return (below + (torch.rand_like(x) < steps - below)) * step


def _fixed(x: Tensor) -> Tensor:
    return (x * 16).round().clamp(-128, 127) * 2**-4


def _fixed_by_fake_quantize(x: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, 2**-4, 0, -128, 127)


def _bfp(x: Tensor) -> Tensor:
    step = _power_of_two_below(x.abs().amax(-1, keepdim=True)) * 2**-6
    return (x / step).round().clamp(-127, 127) * step


def _mxfp8(x: Tensor) -> Tensor:
    blocks = x.view(-1, 32)
    scales = _power_of_two_below(blocks.abs().amax(-1, keepdim=True)) * 2**-8
    return (_e4m3_by_adding(blocks / scales) * scales).view(x.shape)


def _int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales).round_().to(torch.int8), scales


def _torchao_mxfp8(x: Tensor) -> Any:
    from torchao.prototype.mx_formats import mx_tensor

    scales, codes = mx_tensor.to_mx(x, torch.float8_e4m3fn, 32)
    return mx_tensor.to_dtype(codes, scales, torch.float8_e4m3fn, 32, x.dtype)


def _torchao_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    from torchao.prototype.mx_formats import mx_tensor

    scales, codes = mx_tensor.to_mx(x, torch.float4_e2m1fn_x2, 32)
    return codes, scales


def _torchao_nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from torchao.prototype.mx_formats import nvfp4_tensor

    least, greatest = torch.aminmax(x)
    outer = nvfp4_tensor.per_tensor_amax_to_scale(torch.maximum(-least, greatest))
    scales, codes = nvfp4_tensor.nvfp4_quantize(x, 16, outer)
    return codes, scales, outer


def _bitsandbytes() -> Any:
    return importlib.import_module("bitsandbytes.functional")


def _bitsandbytes_dynamic8(x: Tensor) -> Callable[[], Any]:
    return functools.partial(_bitsandbytes().quantize_blockwise, x, blocksize=256)


def _bitsandbytes_nf4(x: Tensor) -> Callable[[], Any]:
    return functools.partial(_bitsandbytes().quantize_4bit, x, blocksize=64, quant_type="nf4")


def _high_nibble_first(packed: Tensor) -> Tensor:
    return torch.cat([packed >> 4, packed & 15], 1)


def _bitsandbytes_from_dynamic8(x: Tensor) -> Call:
    """It decodes Roundel's codes, here and for nf4, so that the values must be equal."""
    _, state = _bitsandbytes_dynamic8(x)()
    codes = roundel.quantize(x, "dynamic8").codes
    return functools.partial(_bitsandbytes().dequantize_blockwise, codes, state)


def _bitsandbytes_from_nf4(x: Tensor) -> Call:
    _, state = _bitsandbytes_nf4(x)()
    data = roundel.quantize(x, "nf4").data.view(-1, 1)
    return functools.partial(_bitsandbytes().dequantize_4bit, data << 4 | data >> 4, state)


E4M3 = [
    _compiled(COMPILED, _e4m3_by_adding),
    _eager(TORCH, _e4m3_by_cast),
    *_qtorch("float_quantize_nearest", 3, 4),
]
E4M3_STOCHASTIC = [
    _compiled(COMPILED, _e4m3_stochastic, same_distribution("e4m3")),
    *_qtorch("float_quantize_stochastic", 3, 4, check=same_distribution("e4m3")),
]
FIXED = [
    _compiled(COMPILED, _fixed),
    _eager(FAKE_QUANTIZE, _fixed_by_fake_quantize),
    *_qtorch("fixed_point_quantize_nearest", 8, 4, True, False),
]
BFP = [_compiled(COMPILED, _bfp), *_qtorch("block_quantize_nearest", 8, 0)]
MXFP8 = [_compiled(COMPILED, _mxfp8), _eager(TORCHAO, _torchao_mxfp8)]
MXFP4 = [_eager(TORCHAO, _torchao_mxfp4, same_storage), *_ggml("mxfp4")]
Q8_0, Q4_0 = _ggml("q8_0"), _ggml("q4_0")
NVFP4 = [_eager(TORCHAO, _torchao_nvfp4, same_storage)]
INT8 = [_compiled(COMPILED, _int8, same_storage), _eager(TORCH, _int8, same_storage)]
# Its native encoder first moves a quotient to one of 65,536 points of [-1, 1], by up to 1/65535. So
# it may choose an entry that is twice that much further away than the nearest.
DYNAMIC8 = [Peer(BITSANDBYTES, _bitsandbytes_dynamic8, nearest_entries(2 / 65535, Tensor.ravel))]
# It multiplies by the reciprocal where Roundel divides.
NF4 = [Peer(BITSANDBYTES, _bitsandbytes_nf4, nearest_entries(0, _high_nibble_first))]
FROM_DYNAMIC8 = [Peer(BITSANDBYTES, _bitsandbytes_from_dynamic8, same_values)]
FROM_NF4 = [Peer(BITSANDBYTES, _bitsandbytes_from_nf4, same_values)]
