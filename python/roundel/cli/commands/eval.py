"""`roundel eval`: what each scheme does to a language model's size, predictions and speed."""

from __future__ import annotations

import dataclasses
import itertools
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import roundel
from roundel._plan.rules import for_models
from roundel._text import abridged, byte_size, counted
from roundel.cli import arguments, calibration_options
from roundel.cli.failures import UsageError
from roundel.cli.measuring import plot
from roundel.cli.terminal import print_json, print_table, say
from roundel.cli.text_files import read_text
from roundel.io import hub
from roundel.io.entries import total_bytes
from roundel.io.output import replacing
from roundel.io.reading import open_path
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
            "./model --text book.txt -s q4_0 -s q5_0 --also my-q4_0.gguf --plot kl.png",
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
        type=arguments.token_count,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="use at most the first N tokens of the text (default: %(default)s)",
    )
    add(
        "--context",
        type=arguments.token_count,
        metavar="N",
        help=f"context length (default: {DEFAULT_CONTEXT}, or the model's limit if that is lower)",
    )
    add(
        "--also",
        action="append",
        default=[],
        metavar="PATH",
        help="a quantized copy of MODEL to score too, such as a GGUF file (repeatable)",
    )
    calibration_options.add_calibrate(parser)
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="plot KL against size in a .png, .svg or .pdf file (needs matplotlib)",
    )
    arguments.add_force(parser)
    arguments.add_seed(parser)
    arguments.add_json(parser)


def _run(options: Namespace) -> None:
    texts = options.scheme or (() if options.also else DEFAULT_SCHEMES)
    schemes = [for_models(text) for text in texts]
    activations = None if options.activations is None else roundel.Scheme(options.activations)
    if options.calibration_tokens and options.calibrate is None:
        raise UsageError("--calibration-tokens needs --calibrate")
    if not texts and (activations or options.exclude or options.calibrate):
        raise UsageError("--activations, --exclude and --calibrate apply to -s, and not to --also")
    shown = ["float32", *map(abridged, schemes), *options.also]
    with ExitStack() as stack:
        if options.plot:  # One that cannot be written is refused before the long part.
            image_format = plot.choose_format(options.plot)
            drawing = replacing.new_file(options.plot, replacing.is_plot, force=options.force)
            image = stack.enter_context(drawing)
        scores, tokens, context, threads = _measure(options, texts, activations)
        if options.plot:
            points = [(n, s.bytes, s.kl_divergence) for n, s in zip(shown, scores, strict=True)]
            plot.draw_divergences(points[1:], options.model, image, image_format)

    setting = {
        "model": options.model,
        "text": str(options.text),
        "tokens": tokens,
        "context": context,
        "activations": None if activations is None else str(activations),
        "exclude": options.exclude,
        "calibrate": options.calibrate and (options.calibrate is True or str(options.calibrate)),
        "seed": options.seed,
        "threads": threads,
    }
    if options.json:
        heads: list[dict[str, str | None]] = [{"scheme": n} for n in (None, *map(str, schemes))]
        heads += [{"scheme": None, "path": path} for path in options.also]
        rows = [head | dataclasses.asdict(s) for head, s in zip(heads, scores, strict=True)]
        print_json({**setting, "results": rows})
        return
    say(options.model)
    extent = "the first " if tokens == options.tokens else ""
    say(f"{options.text}: {extent}{tokens:,} tokens, in windows of {context:,}")
    if activations is not None:
        say(f"Activations: {abridged(activations)}")
    if options.exclude:
        say(f"Left in float32: {' '.join(options.exclude)}")
    if options.calibrate:
        say(f"Calibrated on {'its own text' if options.calibrate is True else options.calibrate}")
    _print_scores(shown, scores, threads)


def _measure(
    options: Namespace, texts: Sequence[str], activations: roundel.Scheme | None
) -> tuple[list[Score], int, int, int]:
    """The scores, and the numbers of tokens, of those in a window, and of threads."""
    text = read_text(options.text, _CHARACTERS_A_TOKEN * options.tokens)
    given = calibration_options.read_text(options)
    for package in ("torch", "transformers"):
        if find_spec(package) is None:
            raise ValueError(f"eval needs {package}: pip install 'roundel[transformers]'")
    from roundel.cli import language_models  # They take seconds to import.
    from roundel.cli.measuring import scoring

    with quietly():
        source = language_models.Source(hub.locate(options.model, companions=True))
        context = source.choose_context(options.context, DEFAULT_CONTEXT)
        tokens = source.tokenize(text)[: options.tokens]
        if len(tokens) < 2:
            count = counted(len(tokens), "token")
            raise ValueError(f"{options.text} holds {count}, but a prediction needs 2")
        sizes = [total_bytes(open_path(hub.locate(path)).entries) for path in options.also]
        model, batches = source.load(), None
        if options.calibrate:
            batches = source.batches(model, given, options.calibration_tokens, options.seed)
        packed = itertools.chain(
            language_models.pack(model, texts, activations, options.exclude, options.seed, batches),
            map(source.load_relative, options.also),
        )
        windows = scoring.Windows(tokens, source.opening(), context)
        scores = scoring.score(model, packed, len(texts) + len(sizes), windows)
    for at, size in enumerate(sizes, 1 + len(texts)):
        scores[at] = dataclasses.replace(scores[at], bytes=size)
    return scores, len(tokens), context, scoring.threads()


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
