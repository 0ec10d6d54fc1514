"""Files that hold a converted int8 graph."""

from pathlib import Path

from roundel._int8.graph import Graph
from roundel.io.entries import naming
from roundel.io.output import atomic
from roundel.io.placeholders import first_bytes


def read(path: Path) -> Graph:
    """Read a whole file and check it."""
    with naming(path):
        first_bytes(path)
        return Graph.from_bytes(path.read_bytes())


def write(path: Path, graph: Graph, *, replace: bool) -> None:
    """Write a file that appears whole or not at all."""
    with atomic.new_file(path, replace=replace) as file:
        file.write(graph.to_bytes())
