"""What the fine-tuning examples share: their arguments, and the loading of a model and a text."""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

HELD_OUT_ROWS = 16


def argument_parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name or folder (default: %(default)s)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 (default: Python's language reference)")
    add("--lr", type=float, default=5e-5, help="the first learning rate (default: %(default)s)")
    add_count(parser, "--steps", steps, "optimizer steps")
    add_count(parser, "--batch", 1, "rows of a batch")
    add_count(parser, "--length", 64, "tokens of a row")
    return parser


def add_count(parser: argparse.ArgumentParser, flag: str, default: int, meaning: str) -> None:
    meaning += " (default: %(default)s)"
    parser.add_argument(flag, type=_count, default=default, metavar="N", help=meaning)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def load(options: argparse.Namespace, **settings: Any) -> tuple[nn.Module, Tensor]:
    """The model in float32, and the text as rows of tokens. Exits if either cannot be had."""
    try:
        text = options.text.read_text("utf-8") if options.text else _language_reference()
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype="float32", **settings
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    longest = getattr(model.config, "max_position_embeddings", options.length)
    if not 2 <= options.length <= longest:
        sys.exit(f"error: --length is {options.length}, but this model takes 2 to {longest}")
    tokens = tokenizer(text, verbose=False)["input_ids"]
    if len(tokens) < (least := 10 * options.batch * options.length):
        sys.exit(f"error: the text has {len(tokens)} tokens, but needs {least}, for ten batches")
    return model, torch.tensor(tokens).unfold(0, options.length, options.length)


def split(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to train on, and a few from the last tenth to score."""
    training, rest = rows.tensor_split([len(rows) - len(rows) // 10])
    return training, rest[:: max(1, len(rest) // HELD_OUT_ROWS)][:HELD_OUT_ROWS]


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    logits = model(rows[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def report(label: str, model: nn.Module, rows: Tensor) -> None:
    print(f"held-out loss, {label}: {loss_of(model.eval(), rows):.4f}", flush=True)


def _language_reference() -> str:
    """The pages of help(). They overlap, and a held-out paragraph must not be trained on too."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
