"""`roundel inspect`: what a model holds, from its headers alone."""

from argparse import Namespace

from roundel import Int8Model
from roundel._text import abridged, byte_size, counted
from roundel.cli import arguments, int8_inspection
from roundel.cli.terminal import print_json, print_table, say
from roundel.io import hub
from roundel.io.entries import Entry, Model, total_bytes, total_values
from roundel.io.reading import is_int8_model, open_path


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "inspect",
        _run,
        summary="list a model's tensors, schemes and metadata",
        details="This checks the headers and reads no tensor. An int8 model is checked whole, and "
        "its nodes are listed.",
        examples=["small.safetensors", "my-model --json"],
    )
    arguments.add_model(parser)
    arguments.add_json(parser)


def _run(options: Namespace) -> None:
    path = hub.locate(options.model)
    if is_int8_model(path):
        size = path.stat().st_size
        int8_inspection.show(options.model, Int8Model.load(path), size, json=options.json)
        return
    model = open_path(path)
    if options.json:
        print_json(_report(options.model, model))
        return
    entries = model.entries
    print_table(("tensor", "shape", "stored as", "bits", "size"), map(_row, entries), "lrlrr")
    say()
    quantized = sum(entry.quantized for entry in entries)
    say(
        f"{counted(len(entries), 'tensor')} ({quantized:,} quantized) in "
        f"{counted(len(model.shards), 'file')}: "
        f"{counted(total_values(entries), 'value')}, "
        f"{byte_size(total_bytes(entries))}"
    )
    for key, value in sorted({item for shard in model.shards for item in shard.metadata.items()}):
        say(f"metadata {key}: {value}")
    if others := [name for shard in model.shards for name in shard.left_out]:
        say(f"not read: {', '.join(others)}")


def _row(entry: Entry) -> tuple[str, ...]:
    return (
        entry.name,
        "x".join(map(str, entry.shape)) or "scalar",
        _stored_as(entry),
        f"{8 * entry.nbytes / entry.size:.2f}" if entry.size else "",
        byte_size(entry.nbytes),
    )


def _stored_as(entry: Entry) -> str:
    if entry.encoding is not None:
        return entry.encoding.name
    return entry.dtype.name if entry.scheme is None else abridged(entry.scheme)


def _report(name: str, model: Model) -> dict[str, object]:
    return {
        "model": name,
        "files": [
            {"name": shard.file_name, "metadata": dict(shard.metadata)} for shard in model.shards
        ],
        "tensors": [
            {
                "name": entry.name,
                "file": shard.file_name,
                "shape": list(entry.shape),
                "dtype": entry.dtype.name,
                "scheme": None if entry.scheme is None else str(entry.scheme),
                "layout": None if entry.scheme is None else entry.layout,
                "bytes": entry.nbytes,
                **({} if entry.encoding is None else {"encoding": entry.encoding.name}),
            }
            for shard in model.shards
            for entry in shard.entries
        ],
    }
