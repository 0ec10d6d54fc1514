"""`roundel inspect` on an int8 model: its nodes and their grids."""

from roundel import Int8Model
from roundel._int8.graph import Node
from roundel._int8.model import shape_text
from roundel._text import byte_size, counted
from roundel.cli.terminal import print_json, print_table, say


def show(name: str, model: Int8Model, file_size: int, *, json: bool) -> None:
    """Print a row for each node, or JSON."""
    weights = [_weight_count(node) for node in model._graph]
    if json:
        print_json(
            {
                "model": name,
                "bytes": file_size,
                "inputs": list(model.input_names),
                "outputs": list(model.output_names),
                "nodes": [_report(model, index, count) for index, count in enumerate(weights)],
            }
        )
        return
    print_table(
        ("node", "operator", "shape", "codes", "scale", "zero point", "weights"),
        map(_row, model._names, model._nodes, weights),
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


def _row(name: str, node: Node, weights: int) -> tuple[str, ...]:
    work = "+".join(filter(None, (node.op, "add" * _has_residual(node), node.function)))
    grid = ("float32", "", "")
    if node.grid:
        grid = (node.grid.dtype.name, f"{node.grid.scale:.4g}", str(node.grid.zero_point))
    return (name, work, shape_text(node), *grid, f"{weights:,}" if weights else "")


def _report(model: Int8Model, index: int, weights: int) -> dict[str, object]:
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
