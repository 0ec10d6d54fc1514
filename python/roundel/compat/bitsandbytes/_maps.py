"""The tables that bitsandbytes calls maps. All but the 4-bit ones are padded to 256 entries."""

import functools
from statistics import NormalDist

import torch
from torch import Tensor
from torch.types import Device

from roundel._scheme import Scheme
from roundel.io.foreign.bitsandbytes_state import ELEMENTS

SIZE = 256

# The AbnormalFloat quantiles for blocks of 64 (Yoshida, 2023), in code order.
_AF4 = (
    *(1.0, 0.72424863, 0.55496234, 0.42563882, 0.31675666, 0.21961274, 0.12934483, 0.04273164),
    *(0.0, -0.04934812, -0.14982478, -0.25607552, -0.3736951, -0.51243739, -0.69441008, -1.0),
)


@functools.cache
def named_table(name: str) -> tuple[float, ...]:
    table = Scheme(name).table
    assert table is not None
    return tuple(table.tolist())


def _tensor(values: "list[float] | tuple[float, ...]") -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _spaced(start: float, end: float, count: int) -> Tensor:
    return torch.linspace(start, end, count, dtype=torch.float32, device="cpu")


def _ascending(values: list[float]) -> Tensor:
    """Padded with zeros, sorted, and scaled so that the last is 1."""
    table = _tensor(sorted(values + [0.0] * (SIZE - len(values))))
    return table / table[-1]


def _check_bits(total_bits: int) -> None:
    if total_bits not in range(1, 9):
        raise ValueError(f"total_bits is {total_bits!r}, but must be 1 to 8")


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> Tensor:
    """Evenly spaced values up to 1, from -1 or 0, with the padding in the middle."""
    _check_bits(total_bits)
    count = 2**total_bits - (signed and (add_zero or total_bits < 8))
    values = _spaced(-1.0 if signed else 0.0, 1.0, count).tolist()
    values[count // 2 : count // 2] = [0.0] * (SIZE - count)
    return _tensor(values)


def create_normal_map(offset: float = 0.9677083, use_extra_value: bool = True) -> Tensor:
    """Normal quantiles up to `offset`: 7 negative ones, and 7 or 8 positive ones."""
    if not 0.5 < offset < 1:
        raise ValueError(f"offset is {offset!r}, but must lie between 0.5 and 1")

    def quantiles(count: int) -> list[float]:
        return [NormalDist().inv_cdf(p) for p in _spaced(offset, 0.5, count + 1).tolist()[:count]]

    return _ascending(quantiles(8 if use_extra_value else 7) + [-q for q in quantiles(7)])


def create_fp8_map(
    signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8
) -> Tensor:
    """The values of bitsandbytes' small floats, whose magnitude falls as the exponent rises."""
    _check_bits(total_bits)
    if (
        exponent_bits < 1
        or precision_bits < 0
        or signed + exponent_bits + precision_bits != total_bits
    ):
        raise ValueError(
            f"signed={signed}, exponent_bits={exponent_bits} and precision_bits={precision_bits} "
            f"must add up to total_bits={total_bits}, with one exponent bit or more"
        )
    bias, steps = 2 ** (exponent_bits - 1), 2**precision_bits
    if bias > 64:
        raise ValueError(f"exponent_bits is {exponent_bits}, but float32 has room for 7 at most")
    values = [step / steps * 2.0**-bias for step in range(steps)]
    for power in range(2 - bias, bias + 1):
        values += [(1 + step / steps) * 2.0**power for step in range(steps)]
    return _ascending(values + [-value for value in values] if signed else values)


def create_dynamic_map(
    signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8
) -> Tensor:
    """0, 1, and the centres of equal cells of each decade, twice as many as in the one below."""
    if (max_exponent_bits, total_bits) == (7, 8):
        return _tensor(named_table("dynamic8" if signed else "udynamic8"))
    _check_bits(total_bits)
    spare = total_bits - 1 - max_exponent_bits
    if max_exponent_bits < 1 or spare < 0 or (spare and not signed):
        raise ValueError(
            f"max_exponent_bits is {max_exponent_bits}, but must be {'1 to ' if signed else ''}"
            f"{total_bits - 1} for a{' ' if signed else 'n un'}signed map of {total_bits} bits"
        )

    def centres(cells: int, power: int) -> list[float]:
        edges = _spaced(0.1, 1.0, cells + 1)
        values: list[float] = ((edges[1:] + edges[:-1]) / 2 * 10**power).tolist()
        return values

    values = centres(2**spare - 1, 0)
    for decade in range(max_exponent_bits):
        values += centres(2 ** (decade + spare + (not signed)), decade + 1 - max_exponent_bits)
    return _ascending([1.0, *values, *(-value for value in values if signed)])


def get_4bit_type(typename: str, device: Device = None, blocksize: int = 64) -> Tensor:
    """The 16 values of "nf4", "fp4", "int4" or "af4", in code order."""
    if typename in ELEMENTS:
        table = _tensor(named_table(ELEMENTS[typename]))
    elif typename == "int4":
        table = _tensor([*range(7, -1, -1), *range(0, -8, -1)]) / 7
    elif typename == "af4" and blocksize == 64:
        table = _tensor(_AF4)
    else:
        raise NotImplementedError(
            f"typename is {typename!r} and blocksize {blocksize!r}, but the types are 'nf4', "
            "'fp4', 'int4', and 'af4' for blocks of 64"
        )
    return table.to(torch.get_default_device() if device is None else device)
