"""`roundel round`: what a scheme does to a few numbers."""

import math
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import roundel
from roundel.cli import arguments
from roundel.cli.terminal import code_text, print_table

_NEGATIVE = re.compile(r"-([\d.]|inf|nan)", re.IGNORECASE)
_POWER_OF_TWO = re.compile(r"([+-]?)2\^([+-]?\d+)")


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "round",
        _run,
        summary="round numbers to a scheme, and show each code, value and error",
        details="The numbers are read as float64 and form one row, so in a scheme with scales "
        "those of one group share a scale.",
        examples=["e4m3 3.14159 -1e-3 1000 -inf", "int4 0.1 -0.5 0.7"],
    )
    parser.add_argument("scheme", metavar="SCHEME", help="for example e4m3 or fixed:wl=8,fl=4")
    parser.add_argument(
        "values", metavar="VALUE", nargs="+", help="as in 0.1, -1e-3, 0x1.8p3, 2^-7, inf or nan"
    )
    arguments.add_seed(parser)


def shield_negative_values(argv: Sequence[str]) -> list[str]:
    """Put a space before this command's negative numbers: argparse takes -1e-3 for an option."""
    if not argv or argv[0] != "round":
        return list(argv)
    return [f" {word}" if _NEGATIVE.match(word) else word for word in argv]


def _run(options: Namespace) -> None:
    scheme = roundel.Scheme(options.scheme)
    texts = [text.strip() for text in options.values]
    values = np.array([_parse(text) for text in texts])
    rounded = roundel.round(values, scheme, seed=options.seed)
    codes = _codes(values, rounded, scheme, options.seed)
    rows = [
        (
            text,
            "none" if code is None else code_text(code, scheme.bits),
            "" if code is None else f"{code % 2**scheme.bits:0{scheme.bits}b}",
            repr(after),
            f"{after - before:.3g}" if math.isfinite(before) else "",
        )
        for text, code, before, after in zip(
            texts, codes, values.tolist(), rounded.tolist(), strict=True
        )
    ]
    print_table(("input", "code", "bits", "value", "error"), rows, "lrlrr")


def _parse(text: str) -> float:
    power = _POWER_OF_TWO.fullmatch(text)
    spelling = f"{power[1]}0x1p{power[2]}" if power else text.lower()
    try:
        value = float.fromhex(spelling) if "0x" in spelling else float(spelling)
    except OverflowError:
        value = math.inf
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 0.1, -1e-3, 2^-7 or inf") from None
    if math.isinf(value) and "inf" not in spelling:
        raise ValueError(f"{text} is beyond the range of float64")
    return value


def _codes(
    values: NDArray[Any], rounded: NDArray[Any], scheme: roundel.Scheme, seed: int
) -> list[int | None]:
    """Return each value's code, or None where the storage has none for it."""
    if math.isinf(scheme.max):  # The values of an unbounded scheme outgrow its codes.
        return [None] * len(values)
    if (scale := scheme.scale_format) is not None:  # A NaN scale stands for its whole group.
        lacking = ~(np.isfinite(values) & np.isfinite(rounded)) & (scale.nan_code is None)
    else:
        lacking = np.isnan(values) & (scheme.nan_code is None)
        lacking |= np.isinf(values) & np.isinf(rounded) & (scheme.inf_code is None)
    codes = roundel.quantize(np.where(lacking, 0, values), scheme, seed=seed).codes
    return [None if gone else code for code, gone in zip(codes.tolist(), lacking, strict=True)]
