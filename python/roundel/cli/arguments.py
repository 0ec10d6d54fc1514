"""The parser, and the options that several commands share."""

import argparse
import textwrap
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

from roundel.cli.failures import UsageError

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    """A parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        """Raise instead of printing the usage."""
        if message.endswith("required: MODEL") and "--calibrate [FILE]" in self.format_usage():
            message += "; a name right after --calibrate is taken as its FILE"
        raise UsageError(f"{message} (see '{self.prog} --help')")


def add_command(
    commands: Commands,
    name: str,
    run: Callable[[argparse.Namespace], None],
    *,
    summary: str,
    details: str,
    examples: Sequence[str],
) -> Parser:
    """Add a subcommand. Each example is what follows its name on the command line."""
    lines = [f"  roundel {name} {example}".rstrip() for example in examples]
    parser = commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}", 78),
        epilog="\n".join(["examples:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    return parser


def add_model(parser: Parser) -> None:
    """Add the MODEL argument."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .safetensors, .gguf, .pt, .npy or .npz file, a model directory, or a model's name "
        "on the Hugging Face hub",
    )


def add_patterns(parser: Parser, default: str) -> None:
    """Add --include and --exclude."""
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="select the float tensors, of any rank, whose full name matches this glob "
        f"(repeatable; default: {default})",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="skip the tensors whose full name matches this glob (repeatable)",
    )


def add_seed(parser: Parser) -> None:
    """Add --seed."""
    parser.add_argument(
        "--seed",
        type=_seed,
        default=0,
        metavar="N",
        help="seed for stochastic rounding and calibration (default: 0)",
    )


def add_force(parser: Parser) -> None:
    """Add --force."""
    parser.add_argument(
        "-f", "--force", action="store_true", help="overwrite the output, if this command wrote it"
    )


def add_output(parser: Parser, *, required: bool = True) -> None:
    """Add the --output and --force of a command that writes a model."""
    parser.add_argument(
        "-o",
        "--output",
        required=required,
        metavar="OUT",
        help="a .safetensors file; a .gguf file, for llama.cpp; or, if MODEL is a directory, a "
        "hub name or a GGUF model, a directory, which also gets the configuration and tokenizer",
    )
    add_force(parser)


def add_json(parser: Parser) -> None:
    """Add --json."""
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def token_count(text: str, most: int = 999_999_999) -> int:
    """The type of an option that counts tokens."""
    text = text.strip()
    if not (text.isdecimal() and len(text) <= 9 and 2 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 2 to {most}")
    return int(text)


def _seed(text: str) -> int:
    text = text.strip()
    if not (text.isdecimal() and len(text) <= 20 and int(text) < 2**64):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2^64 - 1")
    return int(text)
