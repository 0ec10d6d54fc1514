"""`roundel inspect`: a model's tensors, from its headers alone, or an int8 model's nodes."""

from argparse import Namespace

from roundel import Int8Model
from roundel._int8.graph import Node
from roundel._int8.network import shape_text
from roundel._text import abridged, byte_size, counted
from roundel.cli import arguments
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
        details="Only the headers are read and checked, not the tensor data. For an int8 model, "
        "the whole file is checked and its nodes are listed.",
        examples=["small.safetensors", "my-model --json"],
    )
    arguments.add_model(parser)
    arguments.add_json(parser)


def _run(options: Namespace) -> None:
    path = hub.locate(options.model)
    if is_int8_model(path):
        size = path.stat().st_size
        _show_int8(options.model, Int8Model.load(path), size, json=options.json)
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


def _show_int8(name: str, model: Int8Model, file_size: int, *, json: bool) -> None:
    """Print a row for each node, or JSON."""
    weights = [_weight_count(node) for node in model._graph]
    if json:
        print_json(
            {
                "model": name,
                "bytes": file_size,
                "inputs": list(model.input_names),
                "outputs": list(model.output_names),
                "nodes": [_node_report(model, index, count) for index, count in enumerate(weights)],
            }
        )
        return
    print_table(
        ("node", "operator", "shape", "codes", "scale", "zero point", "weights"),
        map(_node_row, model._names, model._nodes, weights),
        "llllrrr",
    )
    say()
    say(
        f"An int8 model of {counted(len(weights), 'node')}: "
        f"{counted(sum(weights), 'weight')}, {byte_size(file_size)}"
    )


def _weight_count(node: Node) -> int:
    return sum(array.size for array in (node.weight_codes, node.weights) if array is not None)


def _has_residual(node: Node) -> bool:
    return node.op in ("convolution", "linear") and len(node.inputs) > 1


def _node_row(name: str, node: Node, weights: int) -> tuple[str, ...]:
    work = "+".join(filter(None, (node.op, "add" * _has_residual(node), node.function)))
    grid = ("float32", "", "")
    if node.grid:
        grid = (node.grid.dtype.name, f"{node.grid.scale:.4g}", str(node.grid.zero_point))
    return (name, work, shape_text(node), *grid, f"{weights:,}" if weights else "")


def _node_report(model: Int8Model, index: int, weights: int) -> dict[str, object]:
    node = model._nodes[index]
    return {
        "name": model._names[index],
        "operator": node.op,
        "function": node.function,
        "inputs": [model._names[source] for source in node.inputs],
        "shape": [None, *node.shape[1:]],
        "dtype": node.grid.dtype.name if node.grid else "float32",
        "scale": node.grid and node.grid.scale,
        "zero_point": node.grid and node.grid.zero_point,
        "weights": weights,
    }
