"""`roundel quantize` and `roundel dequantize`: rewrite a model, one tensor at a time."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import roundel
from roundel._text import abridged
from roundel.cli import arguments
from roundel.cli.failures import AlreadyReportedError, UsageError
from roundel.cli.selection import select, share, stream_of
from roundel.cli.terminal import byte_size, counted, progress_bar, say
from roundel.io import foreign, gguf_files, hub, ranks, writing
from roundel.io.entries import FLOAT_DTYPES, Entry, Model, naming, total_bytes, total_values
from roundel.io.foreign import fused
from roundel.io.notes import without_activations
from roundel.io.reading import open_path


def register(commands: arguments.Commands) -> None:
    """Add both commands."""
    parser = arguments.add_command(
        commands,
        "quantize",
        partial(_run, _plan_quantize),
        summary="store a model's weights packed under a scheme",
        details="By default this takes the float tensors of rank 2 or more. All other tensors "
        "and the metadata pass through untouched. Under torchrun, the ranks share out the files. "
        "An interrupted run to a directory resumes when it is given again.",
        examples=[
            "model.safetensors -s mxfp4 -o small.safetensors",
            "my-model -s int4:group=32 --exclude '*embed*' -o my-int4",
            "my-model -s nf4 --layout bitsandbytes -o my-nf4",
            "model-f16.gguf -s q4_0 -o model-q4_0.gguf",
        ],
    )
    arguments.add_model(parser)
    parser.add_argument(
        "-s", "--scheme", required=True, action="append", help="for example int8:group=row"
    )
    _add_output(parser)
    parser.add_argument(
        "--layout",
        choices=["native", *foreign.LAYOUTS, "gguf"],
        metavar="LAYOUT",
        help=f"native (default); or {' or '.join(foreign.LAYOUTS)}, for a model directory that "
        "transformers loads, with its linear layers quantized; or gguf, which an OUT that "
        "ends in .gguf implies",
    )
    arguments.add_patterns(parser)
    arguments.add_seed(parser)

    parser = arguments.add_command(
        commands,
        "dequantize",
        partial(_run, _plan_dequantize),
        summary="turn a quantized model back into plain floats",
        details="The result is ordinary safetensors, which any loader reads.",
        examples=["small.safetensors -o restored.safetensors", "my-int4 -o restored"],
    )
    arguments.add_model(parser)
    _add_output(parser)
    parser.add_argument(
        "--dtype",
        choices=FLOAT_DTYPES,
        help="for the dequantized tensors (default: the dtype that each one had)",
    )


def _add_output(parser: arguments.Parser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="a .safetensors file; a .gguf file, if MODEL is one; or, if MODEL is a directory or "
        "a hub name, a directory, which also gets the configuration and tokenizer files",
    )
    arguments.add_force(parser)


@dataclass(frozen=True)
class _Plan:
    """A model, and the entries that take the place of their namesakes in it."""

    title: str
    model: Model
    changed: Sequence[Entry]
    summary: str
    settings: object  # What decides the bytes, besides the source and the entries' own fields.
    encode: Callable[[Model], Model] | None = None


def _run(make_plan: Callable[[Namespace], _Plan], options: Namespace) -> None:
    team = ranks.join()
    if team.size > 1 and "ROUNDEL_NUM_THREADS" not in os.environ:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        roundel.set_num_threads(max(1, roundel.get_num_threads() // neighbours))
    try:
        with team.leader_first():
            plan = make_plan(options)
        lines = _write(plan, options, team)
    except ranks.RankLostError as error:
        if team.leads:
            raise
        raise AlreadyReportedError from error
    if team.leads:
        for line in lines:
            say(line)


def _plan_quantize(options: Namespace) -> _Plan:
    if len(options.scheme) > 1:  # `compare` takes several, so this slip is an easy one.
        raise UsageError(f"quantize takes one scheme, but -s was given {len(options.scheme)} times")
    scheme = roundel.Scheme(options.scheme[0])
    model = _open(options)
    if model.config is not None:
        raise ValueError(f"{options.model} is already quantized; dequantize it first")
    chosen = select(model, options.include, options.exclude)
    if gguf_files.is_named(Path(options.output)) and options.layout in (None, "gguf"):
        chosen = gguf_files.packable(model, chosen, scheme)
    elif options.layout == "gguf" or gguf_files.is_named(Path(options.output)):
        raise UsageError(
            f"--layout {options.layout} does not go with the output {options.output}; "
            "the gguf layout is for names that end in .gguf"
        )
    quantizer, encode = partial(_quantized, seed=options.seed), None
    if layout := foreign.LAYOUTS.get(options.layout):
        if writing.names_file(Path(options.output)):
            raise ValueError(f"the {layout.NAME} layout is a directory, not {options.output}")
        chosen = foreign.choose(model, chosen, layout)
        scheme = layout.complete(options.scheme[0], chosen)
        encode = partial(foreign.encode, layout=layout, scheme=scheme)
        changed = fused.quantize(chosen, scheme, quantizer)
    else:
        changed = [quantizer(entry, scheme) for entry in chosen]
    bits = 8 * total_bytes(changed) / total_values(changed)
    name = abridged(scheme)
    summary = f"Quantized {share(changed, model)} to {name}, at {bits:.2f} bits per weight."
    settings = scheme.expansion, options.seed, layout and layout.NAME
    return _Plan("Quantizing", model, changed, summary, settings, encode)


def _plan_dequantize(options: Namespace) -> _Plan:
    model = without_activations(_open(options))
    changed = [
        entry.decoded(FLOAT_DTYPES.get(options.dtype))
        for entry in model.entries
        if entry.quantized
    ]
    if not changed:
        raise ValueError(f"{options.model} holds no tensor that Roundel quantized")
    return _Plan("Dequantizing", model, changed, f"Dequantized {share(changed, model)}.", None)


def _open(options: Namespace) -> Model:
    one_file = writing.names_file(Path(options.output))
    model = open_path(hub.locate(options.model, companions=not one_file))
    # A Path drops the slash, and would name a file where the user asked for a directory.
    if options.output.endswith("/") and (one_file or not model.path.is_dir()):
        raise ValueError(f"{options.output} names a directory, but the output is one file")
    return model


def _quantized(entry: Entry, scheme: roundel.Scheme, seed: int) -> Entry:
    subject = f"tensor {entry.name!r}"

    def read() -> roundel.Quantized:
        with naming(subject):
            return roundel.quantize(entry.read(), scheme, seed=seed, stream=stream_of(entry.name))

    result = replace(entry, read=read, scheme=scheme)
    with naming(subject):
        _ = result.buffer_shapes  # Refuses a shape that the scheme cannot group, before any work.
    return result


def _write(plan: _Plan, options: Namespace, team: ranks.Ranks) -> list[str]:
    """Carry out `plan`, and return the lines that report it."""
    model = plan.model
    by_name = {entry.name: entry for entry in plan.changed}
    recipe = plan.settings, [(entry.name, entry.dtype.name) for entry in plan.changed]
    output = writing.Output(Path(options.output), options.force, recipe)
    sizes = {shard.file_name: total_bytes(shard.entries) for shard in model.shards}
    before = sum(sizes.values())
    with progress_bar(plan.title, before, shown=team.leads) as advance:

        def replacement(entry: Entry) -> Entry:
            new = by_name.get(entry.name, entry)
            if not gguf_files.is_named(Path(options.output)):  # Nothing else holds an encoding.
                new = replace(new, encoding=None)
            return _reporting(new, lambda: advance(entry.nbytes))

        shards = [
            replace(shard, entries=[replacement(entry) for entry in shard.entries])
            for shard in model.shards
        ]
        result = replace(model, shards=shards)
        if plan.encode is not None:
            result = plan.encode(result)
        resumed = writing.write_model(
            result, output, team, lambda shard: advance(skipped=sizes[shard.file_name])
        )
    after = total_bytes(result.entries)
    lines = [
        plan.summary,
        f"Wrote {options.output}: {byte_size(after)} of tensors, from {byte_size(before)}.",
    ]
    if resumed:
        lines.append(f"An earlier run had finished {resumed:,} of {counted(len(sizes), 'file')}.")
    return lines


def _reporting(entry: Entry, report: Callable[[], None]) -> Entry:
    def read() -> Any:
        tensor = entry.read()
        report()
        return tensor

    return replace(entry, read=read)
