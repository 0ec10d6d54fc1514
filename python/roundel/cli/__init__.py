"""The `roundel` command. Each module that has a `register` function adds its subcommands."""

import argparse
import sys
from collections.abc import Sequence

import roundel
from roundel.cli import (
    compare,
    convert,
    evaluate,
    formats,
    inspection,
    quantize,
    rounding,
    running,
    selftest,
)
from roundel.cli.arguments import Parser
from roundel.cli.failures import run_guarded

__all__ = ["main"]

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
    tools = (formats, rounding, compare, evaluate, quantize, convert, running, inspection)
    for module in (*tools, selftest):
        module.register(commands)
    return parser


def _run(argv: Sequence[str]) -> None:
    options = _parser().parse_args(rounding.shield_negative_values(argv) or ["--help"])
    options.run(options)
