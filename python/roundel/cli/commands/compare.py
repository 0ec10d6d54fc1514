"""`roundel compare`: what each scheme costs and saves on a model."""

import math
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import roundel
from roundel._text import abridged, byte_size, counted
from roundel.cli import arguments
from roundel.cli.measuring import plot
from roundel.cli.measuring.measure import TIMED_RUNS, Result, measure
from roundel.cli.selection import select, share
from roundel.cli.terminal import print_json, print_table, say
from roundel.io import hub
from roundel.io.entries import Entry, Model, total_bytes, total_values
from roundel.io.output import replacing
from roundel.io.reading import open_path

DEFAULT_SCHEMES = (
    "bf16",
    "q8_0",
    "int8:group=row",
    "mxint8",
    "mxfp8",
    "e4m3:group=row",
    "mxfp6",
    "uint4:group=64",
    "q4_0",
    "nvfp4",
    "mxfp4",
)


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "compare",
        _run,
        summary="measure the size, error and speed of schemes on a model",
        details="By default, every float tensor of rank 2 or more is measured. Bits per weight "
        "include scales and zero points. SQNR is the signal-to-quantization-noise ratio in dB; "
        "higher is better. GB/s is the rate at which source bytes are quantized into a reused "
        f"buffer, in the best of {TIMED_RUNS} runs on each tensor.",
        examples=[
            "sentence-transformers/all-MiniLM-L6-v2",
            "model.safetensors -s mxfp4 -s int4:group=32 --plot error.png",
        ],
    )
    arguments.add_model(parser)
    parser.add_argument(
        "-s",
        "--scheme",
        action="append",
        help=f"a scheme to try (repeatable; default: {' '.join(DEFAULT_SCHEMES)})",
    )
    arguments.add_patterns(parser, "those of rank 2 or more")
    arguments.add_seed(parser)
    arguments.add_json(parser)
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="plot SQNR against bits per weight in a .png, .svg or .pdf file (needs matplotlib)",
    )
    arguments.add_force(parser)


def _run(options: Namespace) -> None:
    schemes = [roundel.Scheme(text) for text in options.scheme or DEFAULT_SCHEMES]
    with ExitStack() as stack:
        # A plot that cannot be written is refused before the long part.
        if options.plot:
            image_format = plot.choose_format(options.plot)
            drawing = replacing.new_file(options.plot, replacing.is_plot, force=options.force)
            image = stack.enter_context(drawing)
        model = open_path(hub.locate(options.model))
        entries = select(model, options.include, options.exclude)
        results = measure(entries, schemes, options.seed)
        if options.plot:
            plot.draw(results, options.model, image, image_format)

    if options.json:
        print_json(_report(options, entries, results))
        return
    say(options.model)
    print_results(model, results)


def print_results(model: Model, results: Sequence[Result]) -> None:
    """Print the table, and what a reader needs to know about its figures."""
    entries = [trial.entry for trial in results[0].trials]
    weights = counted(total_values(entries), "weight")
    say(f"{share(entries, model)}: {weights}, {byte_size(total_bytes(entries))}")
    say()
    rows = [
        (
            abridged(result.scheme),
            f"{result.bits_per_weight:.2f}",
            _decibels(result.sqnr),
            f"{result.gigabytes_per_second:.2f}",
            _decibels(result.worst.sqnr),
            "" if result.worst.sqnr == math.inf else result.worst.entry.name,
        )
        for result in results
    ]
    print_table(("scheme", "bits", "SQNR", "GB/s", "worst", "worst tensor"), rows, "lrrrrl")
    say()
    threads = counted(roundel.get_num_threads(), "thread")
    say("Bits are per weight, with scales. SQNR, overall and worst, is in dB.")
    say(f"GB/s is source bytes quantized a second, on {threads}.")
    for result in results:
        if result.not_finite:
            count = counted(result.not_finite, "value")
            name = abridged(result.scheme)
            say(f"{name}: the SQNR leaves out {count} that came out NaN or infinite.")


def _decibels(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else f"{sqnr:.1f}"


def _report(
    options: Namespace, entries: Sequence[Entry], results: Sequence[Result]
) -> dict[str, object]:
    return {
        "model": options.model,
        "tensors": len(entries),
        "weights": total_values(entries),
        "bytes": total_bytes(entries),
        "seed": options.seed,
        "threads": roundel.get_num_threads(),
        "results": [
            {
                "scheme": str(result.scheme),
                "bytes": result.packed_bytes,
                "bits_per_weight": result.bits_per_weight,
                "sqnr_db": result.sqnr,
                "max_error": result.max_error,
                "not_finite": result.not_finite,
                "worst_tensor": result.worst.entry.name,
                "worst_sqnr_db": result.worst.sqnr,
                "gb_per_second": result.gigabytes_per_second,
            }
            for result in results
        ],
    }
