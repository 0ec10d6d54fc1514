"""`roundel quantize`: a model with its weights packed."""

from __future__ import annotations

import os
import zlib
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundel._plan import rules
from roundel._plan.roles import EIGHT_BITS
from roundel._quantized import Quantized
from roundel._scheme import Scheme, sets
from roundel._text import counted
from roundel.cli import arguments, calibration_options
from roundel.cli.failures import UsageError
from roundel.cli.rewriting import gguf_planning, jobs, layout_planning, planning, searching
from roundel.cli.terminal import say
from roundel.io import directory
from roundel.io.entries import Entry, total_bytes, total_values
from roundel.io.foreign import bitsandbytes, fused, writers
from roundel.io.formats import gguf, gguf_types
from roundel.io.output import writing

if TYPE_CHECKING:
    from roundel.cli.rewriting.calibrating import Calibration


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "quantize",
        _run,
        summary="quantize a model's weights and save them packed",
        details="By default, the weights of the model that config.json describes are quantized. "
        "Under -s, output heads and embeddings get at least 8 bits. Routers, norms, constants and "
        "metadata are copied unchanged. Under torchrun, the shards are divided among the ranks. "
        "If a run that writes a directory is interrupted, the same command resumes it.",
        examples=[
            "model.safetensors -s mxfp4 -o small.safetensors",
            "my-model -s int4:group=32 --exclude '*embed*' -o my-int4",
            "my-model -s q4_0 --activations int8:group=32 -o my-fast",
            "my-model -s nf4 --layout bitsandbytes -o my-nf4",
            "my-model -s q4_0 --calibrate -o my-model.gguf",
            "HuggingFaceTB/SmolLM2-360M-Instruct --size 220MB --calibrate -o model.gguf",
            "model-f16.gguf -s q4_0 -o model-q4_0.gguf",
        ],
    )
    arguments.add_model(parser)
    calibration_options.add(parser)
    parser.add_argument(
        "--activations",
        metavar="SCHEME",
        help="a scheme that the inputs of linear layers are quantized to when the model runs, such "
        "as int8:group=32; for the native layout",
    )
    arguments.add_output(parser, required=False)
    parser.add_argument(
        "--plan",
        action="store_true",
        help="print the scheme chosen for each tensor, and write nothing",
    )
    parser.add_argument(
        "--layout",
        choices=["native", *writers.LAYOUTS, "gguf"],
        metavar="LAYOUT",
        help=f"the checkpoint format: native (default); {' or '.join(writers.LAYOUTS)}, for a "
        "directory with quantized linear layers that transformers loads without Roundel; or "
        "gguf, the default if OUT ends in .gguf",
    )
    arguments.add_patterns(parser, "the weights")
    arguments.add_seed(parser)


def _run(options: Namespace) -> None:
    if len(options.scheme or ()) > 1:  # `compare` takes several, so this slip is an easy one.
        raise UsageError(f"quantize takes one scheme, but -s was given {len(options.scheme)} times")
    if options.plan:
        planned = _plan(options)
        if calibration_options.has_budget(options):
            planned = _calibration(planned, options).planned
        print(planned.plan)
        if jobs.writes_gguf(options):
            say(f"The GGUF file will take {gguf_planning.file_size(planned):,} bytes.")
        for line in planned.remarks:
            say(line)
    elif options.output is None:
        raise UsageError("quantize needs -o OUT, or else --plan")
    elif calibration_options.calibrates(options) and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("calibration takes one layer after another, so run it without torchrun")
    else:
        jobs.run(_job, options)


def _plan(options: Namespace) -> planning.Planned:
    """Under a budget, it tells only which tensors get a scheme."""
    calibrates = calibration_options.calibrates(options)
    layout, output = writers.LAYOUTS.get(options.layout), Path(options.output or "")
    (text,) = options.scheme or ["int4" if layout else str(EIGHT_BITS)]
    scheme = rules.for_models(text)
    is_searched = calibrates or options.importance is not None
    if (
        layout
        and is_searched
        and (scheme.kind, scheme.bits) == ("int", 4)
        and not sets(text, "symmetric")
    ):
        text += f"{',' if ':' in text else ':'}symmetric=false"  # Its readers take the code -8.
    if jobs.writes_gguf(options):
        gguf_types.type_of(scheme)  # Before a download.
    if options.activations and (options.layout not in (None, "native") or gguf.is_named(output)):
        raise UsageError("--activations is for the native layout; other runtimes choose their own")
    if layout is bitsandbytes and calibration_options.has_budget(options):
        raise UsageError(
            f"the {layout.NAME} layout holds all weights in one scheme, so give -s and --calibrate "
            "in place of a size"
        )
    model = jobs.open_source(options, needs_model=calibrates)
    patterns = options.include, options.exclude
    if jobs.writes_gguf(options):
        if options.layout not in (None, "gguf") or not (options.plan or gguf.is_named(output)):
            raise UsageError(
                f"--layout {options.layout} does not go with the output {options.output}; "
                "the gguf layout is for names that end in .gguf"
            )
        name = jobs.name_of(options)
        return gguf_planning.for_gguf(model, name, text, *patterns, needs_model=calibrates)
    if layout:
        if writing.names_file(output):
            raise ValueError(f"the {layout.NAME} layout is a directory, not {options.output}")
        return layout_planning.for_layout(model, text, *patterns, layout)
    return planning.for_roundel(model, text, *patterns, options.activations)


def _calibration(planned: planning.Planned, options: Namespace) -> Calibration:
    if not directory.config_of(planned.model):
        raise ValueError(
            f"{planned.model.path} has no config.json, but calibration must run the model: give "
            "its directory or its hub name"
        )
    given = calibration_options.read_text(options)
    if not (find_spec("torch") and find_spec("transformers")):
        raise ValueError("calibration needs pip install 'roundel[transformers]'")
    from roundel.cli.rewriting.calibrating import Calibration  # It takes seconds to import.

    return Calibration(planned, options, given)


def _matrices(planned: planning.Planned) -> list[tuple[Entry, Any]]:
    """Each with its scheme."""
    entries = {entry.name: entry for entry in planned.model.entries}
    return [(planning.folded(entries[c.name], c), c.scheme) for c in planned.plan.quantized]


def _calibrated(
    planned: planning.Planned, options: Namespace
) -> tuple[planning.Planned, list[Entry], list[str], object]:
    """Also what stands for the bytes, which differ a little from one machine to another."""
    jobs.check_output(planned.model, options)
    if options.save_importance is not None:
        jobs.check_importance_output(options)
    calibration = _calibration(planned, options)
    pairs, shared = _matrices(calibration.planned), {}
    if options.layout in writers.LAYOUTS:
        by_rule = partial(searching.by_rule, seed=options.seed)
        shared = fused.shared_schemes([entry for entry, _ in pairs], pairs[0][1], by_rule)
    outcome = calibration.run(shared)

    def finished(entry: Entry, scheme: Scheme) -> Entry:
        own = shared.get(entry.name, scheme)
        made = outcome.matrices.get(entry.name)
        read = searching.by_search(entry, own).read if made is None else partial(_on_host, made)
        return replace(entry, scheme=scheme, read=lambda: fused.restored(read(), scheme))

    sums = [zlib.crc32(made._buffers["codes"].data) for made in outcome.matrices.values()]
    return calibration.planned, [finished(*pair) for pair in pairs], outcome.report, sums


def _on_host(made: Quantized) -> Quantized:
    return Quantized._from_buffers(made.scheme, made.shape, made._dtype, made.layout, made._buffers)


def _one_by_one(
    planned: planning.Planned, options: Namespace
) -> tuple[planning.Planned, list[Entry], list[str], object]:
    importance: Mapping[str, Any] = {}
    report = []
    if options.importance is not None:
        importance, line = searching.read_importance(options.importance, planned.plan)
        report.append(line)

    def quantizer(entry: Entry, scheme: Scheme) -> Entry:
        if importance or (jobs.writes_gguf(options) and searching.is_searched_by_ggml(scheme)):
            return searching.by_search(entry, scheme, importance.get(entry.name))
        return searching.by_rule(entry, scheme, options.seed)

    pairs = _matrices(planned)
    if options.layout in writers.LAYOUTS:
        changed = fused.quantize([entry for entry, _ in pairs], pairs[0][1], quantizer)
    else:
        changed = [quantizer(*pair) for pair in pairs]
    return planned, changed, report, [zlib.crc32(each.data) for each in importance.values()]


def _job(options: Namespace) -> jobs.Job:
    method = _calibrated if calibration_options.calibrates(options) else _one_by_one
    planned, changed, report, guide = method(_plan(options), options)
    bits = 8 * total_bytes(changed) / total_values(changed)
    count = f"{len(changed):,} of {counted(len(planned.model.entries), 'tensor')}"
    summary = [
        *planned.remarks,
        f"Quantized {count}, at {bits:.2f} bits per weight:",
        *(f"  {line}" for line in planned.plan.summary()),
        *report,
    ]
    forms = [(entry.scheme and entry.scheme.expansion, str(entry.fold)) for entry in changed]
    layout = options.layout if options.layout in writers.LAYOUTS else None
    settings = forms, options.seed, layout, options.activations, guide
    before = planned.bytes_before
    return jobs.Job("Quantizing", planned.model, changed, summary, before, settings, planned.encode)
