"""Packed keys and values of one layer, as rdl_packed_cache in <roundel/transformer.h> has them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel import _core
from roundel._bridge import cuda
from roundel._round import quantize
from roundel._scheme import Scheme
from roundel._storage import Packed
from roundel.transformers._growth import extend

BLOCK = 64
_GRAIN = 16  # Of a head that C takes.


class Blocks(NamedTuple):
    """Never changed once made. Each buffer of a `Packed` is [blocks, batch, heads, bytes]."""

    keys: Packed[Tensor]
    values: Packed[Tensor]
    key_means: Tensor
    key_scales: Tensor
    sink_keys: Tensor
    sink_values: Tensor
    sinks: Tensor  # Negative for a sequence that has none.

    @property
    def tokens(self) -> int:
        return self.keys.shape[0] * BLOCK

    def tensors(self) -> list[Tensor]:
        return [*self.keys.parts().values(), *self.values.parts().values(), *self[2:]]

    def cut(self, first: int, end: int) -> "Blocks | None":
        """Blocks [first, end), as views."""
        if first >= end:
            return None
        keys, values = (_changed(packed, lambda part: part[first:end]) for packed in self[:2])
        sinks = (self.sinks - first * BLOCK).where(self.sinks < end * BLOCK, -1)
        means = self.key_means[:, :, first:end]
        return self._replace(keys=keys, values=values, key_means=means, sinks=sinks)

    def select(self, sequences: Tensor) -> "Blocks":
        def take(x: Tensor, axis: int = 1) -> Tensor:
            return x.index_select(axis, sequences.to(x.device))

        rest = (take(x, 0) for x in self[2:])
        return Blocks(_changed(self.keys, take), _changed(self.values, take), *rest)

    def decode_into(self, keys: Tensor, values: Tensor) -> None:
        """Fill two tensors of [batch, heads, tokens, width]."""
        device = keys.device
        suits_c = keys.shape == values.shape and keys.shape[3] % _GRAIN == 0
        if (
            suits_c
            and keys.is_cpu
            and keys.dtype != torch.float64
            and _core.try_decode_cache(self, keys, values)
        ):
            return
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            rotated = cuda.decode(self.keys, torch.float32, device).mT
            basis = _hadamard(keys.shape[3], device) * self.key_scales
            means = self.key_means.float().permute(2, 0, 1, 3).unsqueeze(3)
            torch.add(rotated @ basis, means, out=_by_block(keys))
            rotated = cuda.decode(self.values, torch.float32, device)
            _by_block(values).copy_(rotated @ _hadamard(values.shape[3], device))
            for out, sink in ((keys, self.sink_keys), (values, self.sink_values)):
                places = self.sinks.view(-1, 1, 1, 1).expand_as(sink)
                index = places.clamp(min=0)
                out.scatter_(2, index, sink.where(places >= 0, out.gather(2, index)))


def append(
    held: Blocks | None,
    keys: Tensor,
    values: Tensor,
    schemes: tuple[Scheme, Scheme],
    firsts: Tensor,
) -> Blocks:
    """`held`, then whole blocks. `firsts` has where each sequence begins, counted in those."""
    device, count = keys.device, keys.shape[2]
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        blocks = _by_block(keys).float()
        means = blocks.mean(3, keepdim=True).bfloat16()
        centered = blocks - means
        scales = _key_scales(blocks, centered) if held is None else held.key_scales
        rotated = _hadamard(keys.shape[3], device) @ (centered / scales).mT
        packed_keys = _pack(rotated, schemes[0])
        rotated = _by_block(values).float() @ _hadamard(values.shape[3], device)
        packed_values = _pack(rotated, schemes[1])
        means = means.squeeze(3).permute(1, 2, 0, 3).contiguous()

        is_here = (firsts >= 0) & (firsts < count)
        index = firsts.clamp(0, count - 1).view(-1, 1, 1, 1)
        sink_keys, sink_values = (x.take_along_dim(index, 2).contiguous() for x in (keys, values))
        if held is None:
            sinks = firsts.where(is_here, -1)
            return Blocks(packed_keys, packed_values, means, scales, sink_keys, sink_values, sinks)
        is_new = is_here & (held.sinks < 0)
        return Blocks(
            _joined(held.keys, packed_keys),
            _joined(held.values, packed_values),
            _followed(held.key_means, means, 2),
            scales,
            sink_keys.where(is_new.view(-1, 1, 1, 1), held.sink_keys),
            sink_values.where(is_new.view(-1, 1, 1, 1), held.sink_values),
            (firsts + held.tokens).where(is_new, held.sinks),
        )


def _key_scales(blocks: Tensor, centered: Tensor) -> Tensor:
    """Shrinks a channel that varies by more than a typical one's size, before it is rotated.

    A model may have made the queries' channel as much smaller, or larger, so the root of the ratio
    is the safest. The typical size includes the mean, and so stays sound if all tokens are alike.
    """
    typical = blocks.square().mean((0, 3)).sort().values.narrow(-1, blocks.shape[4] // 2, 1)
    ratios = centered.square().mean((0, 3)) / typical
    return ratios.nan_to_num(1, 1).clamp(min=1).pow(0.25).unsqueeze(2).contiguous()


@functools.cache
def _hadamard(width: int, device: torch.device) -> Tensor:
    order = width & -width
    matrix = torch.eye(width // order, dtype=torch.float32, device=device)
    while len(matrix) < width:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    return matrix / math.sqrt(order)


def _by_block(x: Tensor) -> Tensor:
    """A view of [blocks, batch, heads, BLOCK, width]."""
    return torch.unflatten(x, 2, (-1, BLOCK)).permute(2, 0, 1, 3, 4)


def _pack(x: Tensor, scheme: Scheme) -> Packed[Tensor]:
    stored: Packed[Any] = quantize(x, scheme)._stored
    return stored.map(lambda part: _as_tensor(part).view(*x.shape[:3], -1))


def _as_tensor(part: Any) -> Tensor:
    return part if isinstance(part, Tensor) else torch.from_numpy(part)


def _changed(packed: Packed[Tensor], change: Callable[[Tensor], Tensor]) -> Packed[Tensor]:
    result = packed.map(change)
    return result._replace(shape=(*result.codes.shape[:3], *packed.shape[3:]))


def _joined(held: Packed[Tensor], new: Packed[Tensor]) -> Packed[Tensor]:
    parts = iter(new.parts().values())
    return _changed(held, lambda part: _followed(part, next(parts), 0))


def _followed(held: Tensor, new: Tensor, axis: int) -> Tensor:
    length, count = held.shape[axis], new.shape[axis]
    longer = extend(held, axis, count, length // 16)
    longer.narrow(axis, length, count).copy_(new)
    return longer
