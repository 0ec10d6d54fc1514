"""Rewriting a model one tensor at a time, with a progress bar and a report."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import roundel
from roundel._text import byte_size, counted, printable
from roundel.cli.failures import AlreadyReportedError
from roundel.cli.rewriting import torchrun
from roundel.cli.terminal import say
from roundel.io import hub
from roundel.io.entries import Entry, Model, total_bytes
from roundel.io.formats import gguf
from roundel.io.llama_cpp import families, imatrix, importing
from roundel.io.output import ranks, replacing, writing
from roundel.io.progress import progress_bar
from roundel.io.reading import open_path


@dataclass(frozen=True)
class Job:
    """A model, and the entries that take the place of their namesakes in it."""

    title: str
    model: Model
    changed: Sequence[Entry]
    summary: Sequence[str]
    bytes_before: int
    settings: object  # What decides the bytes, besides the source and the entries' own fields.
    encode: Callable[[Model], Model] | None = None


def run(make_job: Callable[[Namespace], Job], options: Namespace) -> None:
    """Write the job's model, with the other ranks if torchrun started this process, and report."""
    team = torchrun.join()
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


def writes_gguf(options: Namespace) -> bool:
    """Whether OUT's name or --layout asks for a GGUF file."""
    return vars(options).get("layout") == "gguf" or gguf.is_named(Path(options.output or ""))


def name_of(options: Namespace) -> str:
    """What MODEL is called, without its folder or owner."""
    return printable(Path(os.path.abspath(options.model)).name)


def open_source(options: Namespace, *, needs_model: bool = False) -> Model:
    """Open MODEL. A download includes the tokenizer only if OUT holds it or a model is to run."""
    one_file = options.output is None or writing.names_file(Path(options.output))
    check = families.of_config if writes_gguf(options) else None
    companions = bool(check) or needs_model or not one_file
    path, listed = hub.find(options.model, companions=companions, check=check)
    model = open_path(path)
    # A Path drops the slash, and would name a file where the user asked for a directory.
    has_slash = (options.output or "").endswith("/")
    is_wanted = importing.is_language_model if has_slash else importing.is_of_known_family
    if not (one_file or check) and is_wanted(model):
        try:
            model, _ = importing.as_transformers(model)
        except ValueError as error:
            error.add_note("an output that ends in .safetensors keeps ggml's tensors")
            raise
    if has_slash and (one_file or not model.is_directory):
        raise ValueError(f"{options.output} names a directory, but the output is one file")
    return replace(model, on_hub=listed)


def check_output(model: Model, options: Namespace) -> None:
    """Refuse now, before hours of work, an OUT that could not be written."""
    writing.check(model, writing.Output(Path(options.output), options.force, None))


def check_importance_output(options: Namespace) -> None:
    """Likewise for --save-importance."""
    if (path := options.save_importance).resolve().is_relative_to(Path(options.output).resolve()):
        raise ValueError(f"{path} is OUT or lies in it, but --save-importance needs another place")
    replacing.check_file(path, imatrix.is_importance, force=options.force, inputs=[])


def _write(job: Job, options: Namespace, team: ranks.Ranks) -> list[str]:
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
