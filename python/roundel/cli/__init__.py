"""The `roundel` command. To add a subcommand, give it a module in `commands` and list it here."""

import argparse
import sys
from collections.abc import Sequence

import roundel
from roundel.cli.arguments import Parser
from roundel.cli.commands import (
    compare,
    convert,
    dequantize,
    eval,
    formats,
    inspect,
    quantize,
    round,
    run,
    selftest,
)
from roundel.cli.failures import run_guarded

__all__ = ["main"]

# In the order of `roundel --help`.
_COMMANDS = (formats, round, compare, eval, quantize, dequantize, convert, run, inspect, selftest)

_EPILOG = """\
examples:
  roundel round e4m3 0.3 1000
  roundel compare sentence-transformers/all-MiniLM-L6-v2
  roundel quantize model.safetensors -s mxfp4 -o small.safetensors

'roundel COMMAND --help' gives a command's options and examples."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    return run_guarded(lambda: _run(sys.argv[1:] if argv is None else argv))


def _parser() -> Parser:
    parser = Parser(
        prog="roundel",
        description="Round tensors to narrow number formats, and store them packed.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"roundel {roundel.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.register(commands)
    return parser


def _run(argv: Sequence[str]) -> None:
    options = _parser().parse_args(round.shield_negative_values(argv) or ["--help"])
    options.run(options)
