"""`roundel eval`: what each scheme does to a language model's size, predictions and speed."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import roundel
from roundel._plan.rules import for_models
from roundel._text import abridged, byte_size, counted
from roundel.cli import arguments
from roundel.cli.measuring.text_files import read_text
from roundel.cli.terminal import print_json, print_table, say
from roundel.io import hub
from roundel.io.transformers_logs import quietly

if TYPE_CHECKING:
    from roundel.cli.measuring.scoring import Score

DEFAULT_SCHEMES = ("int8:group=row", "q4_0", "nf4")
DEFAULT_TOKENS = 4096
DEFAULT_CONTEXT = 512

_CHARACTERS_A_TOKEN = 32  # Several times any tokenizer's mean, so the rest need not be read.


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "eval",
        _run,
        summary="measure a language model's size, perplexity and speed with each scheme",
        details="The model is quantized with each scheme, as 'roundel quantize' would do it, and "
        "compared with the float32 model on a text. Lower perplexity and lower KL divergence are "
        "better. Needs torch and transformers.",
        examples=[
            "HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt -s nf4 -s mxfp4",
            "./model --text book.txt -s q4_0 --activations int8:group=32 --exclude lm_head",
        ],
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a causal language model's directory or hub name")
    add(
        "--text",
        type=Path,
        required=True,
        metavar="FILE",
        help="the text to predict, in UTF-8, UTF-16 or UTF-32",
    )
    add(
        "-s",
        "--scheme",
        action="append",
        help=f"a scheme for the weights (repeatable; default: {' '.join(DEFAULT_SCHEMES)})",
    )
    add(
        "--activations",
        metavar="SCHEME",
        help="also quantize the input of each quantized linear layer",
    )
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep in float32 the layers whose full name matches this glob (repeatable)",
    )
    add(
        "--tokens",
        type=_count,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="use at most the first N tokens of the text (default: %(default)s)",
    )
    add(
        "--context",
        type=_count,
        metavar="N",
        help=f"context length (default: {DEFAULT_CONTEXT}, or the model's limit if that is lower)",
    )
    arguments.add_seed(parser)
    arguments.add_json(parser)


def _count(text: str) -> int:
    text = text.strip()
    if not (text.isdecimal() and len(text) <= 9 and int(text) >= 2):
        raise ArgumentTypeError(f"{text!r} is not an integer from 2 to 999999999")
    return int(text)


def _run(options: Namespace) -> None:
    texts = options.scheme or DEFAULT_SCHEMES
    schemes = [for_models(text) for text in texts]
    activations = None if options.activations is None else roundel.Scheme(options.activations)
    text = read_text(options.text, _CHARACTERS_A_TOKEN * options.tokens)
    for package in ("torch", "transformers"):
        if find_spec(package) is None:
            raise ValueError(f"eval needs {package}: pip install 'roundel[transformers]'")
    from roundel.cli.measuring import language_models, scoring  # They take seconds to import.

    with quietly():
        source = language_models.Source(hub.locate(options.model, companions=True))
        context = source.choose_context(options.context, DEFAULT_CONTEXT)
        tokens = source.tokenize(text)[: options.tokens]
        if len(tokens) < 2:
            count = counted(len(tokens), "token")
            raise ValueError(f"{options.text} holds {count}, but a prediction needs 2")
        model = source.load()
        packed = language_models.pack(model, texts, activations, options.exclude, options.seed)
        windows = scoring.Windows(tokens, source.opening(), context)
        scores = scoring.score(model, packed, len(schemes), windows)

    setting = {
        "model": options.model,
        "text": str(options.text),
        "tokens": len(tokens),
        "context": context,
        "activations": None if activations is None else str(activations),
        "exclude": options.exclude,
        "seed": options.seed,
        "threads": scoring.threads(),
    }
    if options.json:
        names = [None, *map(str, schemes)]
        rows = [{"scheme": n, **dataclasses.asdict(s)} for n, s in zip(names, scores, strict=True)]
        print_json({**setting, "results": rows})
        return
    say(options.model)
    extent = "the first " if len(tokens) == options.tokens else ""
    say(f"{options.text}: {extent}{len(tokens):,} tokens, in windows of {context:,}")
    if activations is not None:
        say(f"Activations: {abridged(activations)}")
    if options.exclude:
        say(f"Left in float32: {' '.join(options.exclude)}")
    _print_scores(["float32", *map(abridged, schemes)], scores, scoring.threads())


def _print_scores(names: Sequence[str], scores: Sequence[Score], threads: int) -> None:
    reference = scores[0]
    rows = [
        (
            name,
            byte_size(score.bytes),
            f"{score.perplexity:.3f}" if score.perplexity < 1e6 else f"{score.perplexity:.3g}",
            "" if score is reference else _change(score.perplexity / reference.perplexity),
            "" if score is reference else f"{score.kl_divergence:.4f}",
            f"{score.prompt_tokens_per_second:.0f}",
            f"{score.generated_tokens_per_second:.1f}",
        )
        for name, score in zip(names, scores, strict=True)
    ]
    say()
    headings = ("scheme", "size", "perplexity", "change", "KL", "prompt", "generated")
    print_table(headings, rows, "lrrrrrr")
    say()
    say("KL is the divergence from float32's predictions, in nats a token.")
    say(f"Prompt and generated are tokens a second, on {counted(threads, 'thread')}.")


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.2%}" if ratio < 10 else f"{ratio:.3g}x"
