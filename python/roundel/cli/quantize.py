"""`roundel quantize` and `roundel dequantize`: rewrite a model, one tensor at a time."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import roundel
from roundel._plan import rules
from roundel._plan.guard import quantize_weight
from roundel._plan.plan import Choice
from roundel._text import byte_size, counted
from roundel.cli import arguments, layout_planning, planning
from roundel.cli.failures import AlreadyReportedError, UsageError
from roundel.cli.selection import stream_of
from roundel.cli.terminal import progress_bar, say
from roundel.io import foreign, hub
from roundel.io.entries import FLOAT_DTYPES, Entry, Model, naming, total_bytes, total_values
from roundel.io.foreign import fused
from roundel.io.formats import gguf
from roundel.io.formats.notes import without_activations
from roundel.io.output import ranks, writing
from roundel.io.reading import open_path


def register(commands: arguments.Commands) -> None:
    """Add both commands."""
    parser = arguments.add_command(
        commands,
        "quantize",
        _quantize,
        summary="store a model's weights packed under a scheme",
        details="By default this takes the weights of the model that config.json describes. "
        "Heads and embeddings get at least 8 bits; routers, norms and constants pass through "
        "untouched, as does the metadata. Under torchrun, the ranks share out the files. "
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
    _add_output(parser, required=False)
    parser.add_argument(
        "--plan", action="store_true", help="print what each tensor would get, and write nothing"
    )
    parser.add_argument(
        "--layout",
        choices=["native", *foreign.LAYOUTS, "gguf"],
        metavar="LAYOUT",
        help=f"native (default); or {' or '.join(foreign.LAYOUTS)}, for a model directory that "
        "transformers loads, with its linear layers quantized; or gguf, which an OUT that "
        "ends in .gguf implies",
    )
    arguments.add_patterns(parser, "the weights")
    arguments.add_seed(parser)

    parser = arguments.add_command(
        commands,
        "dequantize",
        partial(_run, _dequantizing),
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


def _add_output(parser: arguments.Parser, *, required: bool = True) -> None:
    parser.add_argument(
        "-o",
        "--output",
        required=required,
        metavar="OUT",
        help="a .safetensors file; a .gguf file, if MODEL is one; or, if MODEL is a directory or "
        "a hub name, a directory, which also gets the configuration and tokenizer files",
    )
    arguments.add_force(parser)


@dataclass(frozen=True)
class _Job:
    """A model, and the entries that take the place of their namesakes in it."""

    title: str
    model: Model
    changed: Sequence[Entry]
    summary: Sequence[str]
    bytes_before: int
    settings: object  # What decides the bytes, besides the source and the entries' own fields.
    encode: Callable[[Model], Model] | None = None


def _run(make_job: Callable[[Namespace], _Job], options: Namespace) -> None:
    team = ranks.join()
    if team.size > 1 and "ROUNDEL_NUM_THREADS" not in os.environ:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        roundel.set_num_threads(max(1, roundel.get_num_threads() // neighbours))
    try:
        with team.leader_first():
            job = make_job(options)
        lines = _write(job, options, team)
    except ranks.RankLostError as error:
        if team.leads:
            raise
        raise AlreadyReportedError from error
    if team.leads:
        for line in lines:
            say(line)


def _quantize(options: Namespace) -> None:
    if len(options.scheme) > 1:  # `compare` takes several, so this slip is an easy one.
        raise UsageError(f"quantize takes one scheme, but -s was given {len(options.scheme)} times")
    if options.plan:
        planned = _plan(options)
        print(planned.plan)
        for line in planned.remarks:
            say(line)
    elif options.output is None:
        raise UsageError("quantize needs -o OUT, or else --plan")
    else:
        _run(_quantizing, options)


def _plan(options: Namespace) -> planning.Planned:
    text, output = options.scheme[0], Path(options.output or "")
    scheme = rules.for_models(text)
    model = _open(options)
    patterns = options.include, options.exclude
    if options.layout == "gguf" or gguf.is_named(output):
        gguf.source_of(model)
        if options.layout not in (None, "gguf") or not (options.plan or gguf.is_named(output)):
            raise UsageError(
                f"--layout {options.layout} does not go with the output {options.output}; "
                "the gguf layout is for names that end in .gguf"
            )
        allowed = partial(gguf.packable, model, scheme=scheme)
        return planning.by_names(model, text, *patterns, allowed=allowed)
    if layout := foreign.LAYOUTS.get(options.layout):
        if writing.names_file(output):
            raise ValueError(f"the {layout.NAME} layout is a directory, not {options.output}")
        return layout_planning.for_layout(model, text, *patterns, layout)
    return planning.for_roundel(model, text, *patterns)


def _quantizing(options: Namespace) -> _Job:
    planned = _plan(options)
    model, plan = planned.model, planned.plan
    entries = {entry.name: entry for entry in model.entries}
    matrices = [_folded(entries[choice.name], choice) for choice in plan.quantized]
    schemes = [choice.scheme for choice in plan.quantized if choice.scheme is not None]
    quantizer, encode = partial(_quantized, seed=options.seed), planned.encode
    if layout := foreign.LAYOUTS.get(options.layout):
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
    settings = forms, options.seed, layout and layout.NAME
    return _Job("Quantizing", model, changed, summary, planned.bytes_before, settings, encode)


def _dequantizing(options: Namespace) -> _Job:
    model = without_activations(_open(options))
    dtype = FLOAT_DTYPES.get(options.dtype)
    if not (packed := [entry for entry in model.entries if entry.quantized]):
        raise ValueError(f"{options.model} holds no tensor that Roundel quantized")
    summary = [f"Dequantized {len(packed):,} of {counted(len(model.entries), 'tensor')}."]
    floats = planning.as_checkpoint(planning.decoded(model, dtype))
    return _Job("Dequantizing", floats, [], summary, total_bytes(model.entries), options.dtype)


def _open(options: Namespace) -> Model:
    one_file = options.output is None or writing.names_file(Path(options.output))
    path, listed = hub.find(options.model, companions=not one_file)
    model = open_path(path)
    # A Path drops the slash, and would name a file where the user asked for a directory.
    if (options.output or "").endswith("/") and (one_file or not model.path.is_dir()):
        raise ValueError(f"{options.output} names a directory, but the output is one file")
    return replace(model, on_hub=listed)


def _folded(entry: Entry, choice: Choice) -> Entry:
    """The matrix that a weight is quantized as."""
    if (fold := choice.member.fold) is None or fold.is_plain:
        return entry
    return replace(entry, shape=fold.matrix, read=lambda: fold.to_matrix(entry.read()), fold=fold)


def _quantized(entry: Entry, scheme: roundel.Scheme, seed: int) -> Entry:
    def read() -> roundel.Quantized:
        with naming(f"tensor {entry.name!r}"):
            return quantize_weight(entry.read(), scheme, seed=seed, stream=stream_of(entry.name))

    return replace(entry, read=read, scheme=scheme)


def _write(job: _Job, options: Namespace, team: ranks.Ranks) -> list[str]:
    """Carry out `job`, and return the lines that report it."""
    model = job.model
    by_name = {entry.name: entry for entry in job.changed}
    recipe = job.settings, [(entry.name, entry.dtype.name) for entry in job.changed]
    output = writing.Output(Path(options.output), options.force, recipe)
    sizes = {shard.file_name: total_bytes(shard.entries) for shard in model.shards}
    with progress_bar(job.title, sum(sizes.values()), shown=team.leads) as advance:

        def replacement(entry: Entry) -> Entry:
            new = by_name.get(entry.name, entry)
            if not gguf.is_named(Path(options.output)):  # Nothing else holds an encoding.
                new = replace(new, encoding=None)
            return _reporting(new, lambda: advance(entry.nbytes))

        shards = [
            replace(shard, entries=[replacement(entry) for entry in shard.entries])
            for shard in model.shards
        ]
        result = replace(model, shards=shards)
        if job.encode is not None:
            result = job.encode(result)
        resumed = writing.write_model(
            result, output, team, lambda shard: advance(skipped=sizes[shard.file_name])
        )
    after, before = byte_size(total_bytes(result.entries)), byte_size(job.bytes_before)
    lines = [
        *job.summary,
        f"Wrote {options.output}: {after} of tensors, from {before}.",
    ]
    if resumed:
        lines.append(f"An earlier run had finished {resumed:,} of {counted(len(sizes), 'file')}.")
    if lacking := writing.left_out(model, output.path):
        lines.append(f"Left out: {', '.join(lacking)}")
    return lines


def _reporting(entry: Entry, report: Callable[[], None]) -> Entry:
    def read() -> Any:
        tensor = entry.read()
        report()
        return tensor

    return replace(entry, read=read)
