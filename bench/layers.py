"""The time of each layer of an int8 network at batch 1: the least of several runs."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import roundel
from bench import classifiers
from roundel._int8.graph import Node

RUNS = 20


def _kind(node: Node) -> str:
    if node.op != "convolution":
        return node.op.replace("_", " ")
    name = "depthwise" if node.groups == node.channels > 1 else "convolution"
    stride = f" /{max(node.stride)}" * (max(node.stride) > 1)
    return f"{name} {'x'.join(map(str, node.window))}{stride}"


def _figures(seconds: float, operations: int, total: float) -> str:
    rate = f"{operations / seconds / 1e9:8.1f}" if operations else ""
    return f"{seconds * 1e3:9.3f}{seconds / total:7.1%}{rate}"


def print_profile(model: roundel.Int8Model) -> None:
    nodes = list(model._graph)
    generator = np.random.default_rng(0)
    inputs = [generator.standard_normal(n.shape, np.float32) for n in nodes if n.op == "input"]
    runs = [model.profile(*inputs) for _ in range(RUNS)]
    seconds = {name: min(run[name] for run in runs) for name in runs[0]}
    total, width = sum(seconds.values()), max(map(len, seconds))
    by_name = dict(zip(model._names, nodes, strict=True))
    headings = f"{'ms':>9}{'share':>7}{'GOP/s':>8}"

    kinds: dict[str, float] = {}
    work: Counter[str] = Counter()
    print(f"{'Layer':{width}}  {'Kind':22}{'Shapes':32}{headings}")
    for name, time in seconds.items():
        node = by_name[name]
        kind, operations = _kind(node), classifiers.operations(node)
        kinds[kind] = kinds.get(kind, 0) + time
        work[kind] += operations
        shapes = " > ".join("x".join(map(str, n.shape[1:])) for n in (nodes[node.inputs[0]], node))
        print(f"{name:{width}}  {kind:22}{shapes:32}{_figures(time, operations, total)}")

    print(f"\n{'Kind':22}{headings}")
    for kind in sorted(kinds, key=kinds.__getitem__, reverse=True):
        print(f"{kind:22}{_figures(kinds[kind], work[kind], total)}")
    print(f"{'all':22}{_figures(total, work.total(), total)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.layers", description=__doc__)
    names = ", ".join(classifiers.NETWORKS)
    parser.add_argument("network", help=f"{names}, or the file of a saved Int8Model")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for a quicker start next time")
    options = parser.parse_args()
    if options.network not in classifiers.NETWORKS and not Path(options.network).exists():
        parser.error(f"{options.network!r} is neither a file nor one of {names}")
    try:
        roundel.set_num_threads(options.threads)
        if options.network in classifiers.NETWORKS:
            model = classifiers.to_int8(*classifiers.seeded(options.network))
        else:
            model = roundel.Int8Model.load(options.network)
        if options.save:
            model.save(options.save)
    except (ValueError, OSError) as error:
        sys.exit(f"bench: {error}")
    print_profile(model)


if __name__ == "__main__":
    main()
