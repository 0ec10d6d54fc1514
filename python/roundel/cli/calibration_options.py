"""The options that ask for calibration, or for a size."""

import math
import re
from argparse import ArgumentTypeError, Namespace
from decimal import Decimal
from functools import partial
from pathlib import Path

from roundel._fit import CALIBRATION_TOKENS
from roundel.cli import arguments, text_files
from roundel.cli.failures import UsageError

_MOST_TOKENS = 1 << 24
_CHARACTERS_READ = 128  # For each token.
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,12})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def add_calibrate(parser: arguments.Parser) -> None:
    """Add --calibrate and --calibration-tokens."""
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help="choose the weights for the least error on a text: FILE, or by default one that the "
        "model writes",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=partial(arguments.token_count, most=_MOST_TOKENS),
        metavar="N",
        help=f"how much text to use; time and memory grow with it (default: {CALIBRATION_TOKENS})",
    )


def add(parser: arguments.Parser) -> None:
    """Add them all, and --scheme, whose place a size takes."""
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "-s", "--scheme", action="append", help="the scheme for the weights, such as q4_0 or nf4"
    )
    choice.add_argument(
        "--size",
        type=_size,
        metavar="BYTES",
        help="calibrate, and choose each weight's scheme for the best output of at most this size, "
        "such as 90MB",
    )
    choice.add_argument(
        "--bits",
        type=_bits,
        metavar="N",
        help="the same for at most N bits a parameter, on average",
    )
    add_calibrate(parser)
    parser.add_argument(
        "--device", help="where calibration runs the model, such as cuda (default: cpu)"
    )
    parser.add_argument(
        "--imatrix",
        "--importance",
        dest="importance",
        type=Path,
        metavar="FILE",
        help="search scales under this importance matrix of llama.cpp, without calibrating",
    )
    parser.add_argument(
        "--save-importance",
        type=Path,
        metavar="FILE",
        help="also write the importance matrix that calibration finds, for llama.cpp",
    )


def has_budget(options: Namespace) -> bool:
    """Whether they give a size in place of a scheme."""
    return options.scheme is None


def calibrates(options: Namespace) -> bool:
    """Whether they ask for it. Options that would then be ignored are refused."""
    if has_budget(options) or options.calibrate is not None:
        if options.importance is not None:
            raise UsageError("--importance does not go with calibration, which measures its own")
        return True
    for name in ("calibration_tokens", "device", "save_importance"):
        if getattr(options, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} needs --calibrate, --size or --bits")
    return False


def read_text(options: Namespace) -> str | None:
    """The start of the user's text, with room to take tokens from many places in it."""
    if not isinstance(options.calibrate, Path):
        return None
    if options.calibrate.suffix in (".gguf", ".dat"):
        raise UsageError(f"--calibrate takes a text, not {options.calibrate}; see --importance")
    count = options.calibration_tokens or CALIBRATION_TOKENS
    return text_files.read_text(options.calibrate, _CHARACTERS_READ * count)


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ArgumentTypeError(f"{text!r} is not a size such as 90000000, 90MB or 1.5GiB")
    number, unit, is_binary = match.groups()
    power = 1 + "kmgt".index(unit.lower()) if unit else 0
    return int(Decimal(number) * (1024 if is_binary else 1000) ** power)


def _bits(text: str) -> float:
    try:
        bits = float(text)
    except ValueError:
        bits = math.nan
    if not 0 < bits <= 64:
        raise ArgumentTypeError(f"{text!r} is not a number above 0 and at most 64")
    return bits
