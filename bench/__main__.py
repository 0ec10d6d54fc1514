"""Measure Roundel beside its peers, and compare the ratios with their targets."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from bench import chart, record, report, runner, suites
from bench.model import BenchError, Memory


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="example: python -m bench elementwise --case mxfp8 --size 16M --threads 1 "
        "--memory warm --no-peers. GGML_LIBRARIES names the folder of ggml's shared libraries.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites.names())} (default: all)")
    add("--case", nargs="+", action="extend", default=[], help="only these cases")
    add("--size", nargs="+", action="extend", default=[], help="only these sizes")
    add("--threads", nargs="+", action="extend", type=int, help="default: 1 2")
    add(
        "--memory",
        choices=get_args(Memory),
        help="only warm outputs (no page faults), to which targets apply, or only new ones",
    )
    add(
        "--targets-only",
        action="store_true",
        help="only the sizes, thread counts and warm outputs to which targets apply, which is "
        "also all that the chart shows",
    )
    add("--no-peers", action="store_true", help="time only Roundel and the plain copy")
    add(
        "--json",
        type=Path,
        default=runner.OUTPUT / "results.json",
        metavar="FILE",
        help="written after each case, with the chart beside it as a .png at the end "
        "(default: build/bench/results.json)",
    )
    add(
        "--merge",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="measure nothing, but report and draw what these runs wrote; a later file's result "
        "replaces an earlier one's",
    )
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name not in suites.names():
            parser.error(f"there is no suite {name!r}: choose from {', '.join(suites.names())}")
    arguments.threads = sorted(set(arguments.threads or [1, 2]))
    if arguments.threads[0] < 1:
        parser.error(f"--threads is {arguments.threads[0]}, but must be at least 1")
    return arguments


def measure(arguments: argparse.Namespace) -> tuple[record.Record, list[str]]:
    """The results, and why any case gave none."""
    selection = runner.Selection(
        arguments.suites or suites.names(),
        arguments.case,
        arguments.size,
        peers=not arguments.no_peers,
        targets_only=arguments.targets_only,
    )
    found, failures = record.start(), []
    print(*found.notes, sep="\n", file=sys.stderr)
    for memory in [arguments.memory] if arguments.memory else get_args(Memory):
        for threads in arguments.threads:
            for outcome in runner.run(selection, threads, memory):
                if isinstance(outcome, str):
                    failures.append(outcome)
                else:
                    found.results.append(outcome)
                    record.write(arguments.json, found)
    return found, failures


def main() -> None:
    arguments = parse_arguments()
    try:
        found, failures = (
            (record.merge(arguments.merge), []) if arguments.merge else measure(arguments)
        )
    except BenchError as error:
        sys.exit(f"bench: {error}")
    record.write(arguments.json, found)
    report.print_tables(found)
    picture = arguments.json.with_suffix(".png")
    print(f"Wrote {arguments.json}" + (f" and {picture}" if chart.draw(picture, found) else ""))
    if failures:
        sys.exit("\n".join(f"bench: {failure}" for failure in failures))


if __name__ == "__main__":
    main()
