"""`roundel quantize`: a model with its weights packed."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import roundel
from roundel._plan import rules
from roundel._plan.guard import quantize_weight
from roundel._text import counted
from roundel.cli import arguments
from roundel.cli.failures import UsageError
from roundel.cli.rewriting import gguf_planning, jobs, layout_planning, planning
from roundel.cli.selection import stream_of
from roundel.cli.terminal import say
from roundel.io.entries import Entry, naming, total_bytes, total_values
from roundel.io.foreign import fused, writers
from roundel.io.formats import gguf, gguf_types
from roundel.io.output import writing


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "quantize",
        _run,
        summary="quantize a model's weights and save them packed",
        details="By default, the weights of the model that config.json describes are quantized. "
        "Output heads and embeddings get at least 8 bits. Expert routers, norms, constants and "
        "metadata are copied unchanged. Under torchrun, the shards are divided among the ranks. "
        "If a run that writes a directory is interrupted, the same command resumes it.",
        examples=[
            "model.safetensors -s mxfp4 -o small.safetensors",
            "my-model -s int4:group=32 --exclude '*embed*' -o my-int4",
            "my-model -s q4_0 --activations int8:group=32 -o my-fast",
            "my-model -s nf4 --layout bitsandbytes -o my-nf4",
            "my-model -s q4_0 -o my-model.gguf",
            "model-f16.gguf -s q4_0 -o model-q4_0.gguf",
        ],
    )
    arguments.add_model(parser)
    parser.add_argument(
        "-s",
        "--scheme",
        required=True,
        action="append",
        help="the scheme for the weights, such as int8:group=row",
    )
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
    if len(options.scheme) > 1:  # `compare` takes several, so this slip is an easy one.
        raise UsageError(f"quantize takes one scheme, but -s was given {len(options.scheme)} times")
    if options.plan:
        planned = _plan(options)
        print(planned.plan)
        if jobs.writes_gguf(options):
            say(f"The GGUF file will take {gguf_planning.file_size(planned):,} bytes.")
        for line in planned.remarks:
            say(line)
    elif options.output is None:
        raise UsageError("quantize needs -o OUT, or else --plan")
    else:
        jobs.run(_job, options)


def _plan(options: Namespace) -> planning.Planned:
    text, output = options.scheme[0], Path(options.output or "")
    scheme = rules.for_models(text)
    if jobs.writes_gguf(options):
        gguf_types.type_of(scheme)  # Before a download.
    if options.activations and (options.layout not in (None, "native") or gguf.is_named(output)):
        raise UsageError("--activations is for the native layout; other runtimes choose their own")
    model = jobs.open_source(options)
    patterns = options.include, options.exclude
    if jobs.writes_gguf(options):
        if options.layout not in (None, "gguf") or not (options.plan or gguf.is_named(output)):
            raise UsageError(
                f"--layout {options.layout} does not go with the output {options.output}; "
                "the gguf layout is for names that end in .gguf"
            )
        return gguf_planning.for_gguf(model, jobs.name_of(options), text, *patterns)
    if layout := writers.LAYOUTS.get(options.layout):
        if writing.names_file(output):
            raise ValueError(f"the {layout.NAME} layout is a directory, not {options.output}")
        return layout_planning.for_layout(model, text, *patterns, layout)
    return planning.for_roundel(model, text, *patterns, options.activations)


def _job(options: Namespace) -> jobs.Job:
    planned = _plan(options)
    model, plan = planned.model, planned.plan
    entries = {entry.name: entry for entry in model.entries}
    matrices = [planning.folded(entries[choice.name], choice) for choice in plan.quantized]
    schemes = [choice.scheme for choice in plan.quantized if choice.scheme is not None]
    quantizer, encode = partial(_quantized, seed=options.seed), planned.encode
    if layout := writers.LAYOUTS.get(options.layout):
        changed = fused.quantize(matrices, schemes[0], quantizer)
    else:
        changed = list(map(quantizer, matrices, schemes))
    bits = 8 * total_bytes(changed) / total_values(changed)
    count = f"{len(changed):,} of {counted(len(entries), 'tensor')}"
    summary = [
        *planned.remarks,
        f"Quantized {count}, at {bits:.2f} bits per weight:",
        *(f"  {line}" for line in plan.summary()),
    ]
    forms = [(entry.scheme and entry.scheme.expansion, str(entry.fold)) for entry in changed]
    settings = forms, options.seed, layout and layout.NAME, options.activations
    return jobs.Job("Quantizing", model, changed, summary, planned.bytes_before, settings, encode)


def _quantized(entry: Entry, scheme: roundel.Scheme, seed: int) -> Entry:
    def read() -> roundel.Quantized:
        with naming(f"tensor {entry.name!r}"):
            return quantize_weight(entry.read(), scheme, seed=seed, stream=stream_of(entry.name))

    return replace(entry, read=read, scheme=scheme)
