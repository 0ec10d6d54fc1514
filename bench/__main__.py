"""Measure Roundel beside its peers, and hold the ratios against their targets."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from bench import report, runner, suites
from bench.model import BenchError, Memory, Result
from bench.targets import judge


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="example: python -m bench elementwise --case mxfp8 --size 16M --threads 1 "
        "--memory warm --no-peers. torch runs its best kernels, which the report names; set "
        "ATEN_CPU_CAPABILITY=avx2 to hold it to the instructions that Roundel uses.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites.names())} (default: all)")
    add("--case", nargs="+", action="extend", default=[], help="only these cases")
    add("--size", nargs="+", action="extend", default=[], help="only these sizes")
    add("--threads", nargs="+", action="extend", type=int, help="default: 1 2")
    add(
        "--memory",
        choices=get_args(Memory),
        help="only warm outputs (no page faults; targets bind here) or only newly allocated ones",
    )
    add("--no-peers", action="store_true", help="time only Roundel and the plain copy")
    add(
        "--json",
        type=Path,
        default=runner.OUTPUT / "results.json",
        metavar="FILE",
        help="default: build/bench/results.json",
    )
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name not in suites.names():
            parser.error(f"there is no suite {name!r}: choose from {', '.join(suites.names())}")
    arguments.threads = sorted(set(arguments.threads or [1, 2]))
    if arguments.threads[0] < 1:
        parser.error(f"--threads is {arguments.threads[0]}, but must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    selection = runner.Selection(
        arguments.suites or suites.names(), arguments.case, arguments.size, not arguments.no_peers
    )
    results: list[Result] = []
    try:
        for memory in [arguments.memory] if arguments.memory else get_args(Memory):
            for threads in arguments.threads:
                results += runner.run(selection, threads, memory)
    except BenchError as error:
        sys.exit(f"bench: {error}")
    verdicts = list(judge(results))
    report.print_tables(results, verdicts)
    report.write_json(arguments.json, results, verdicts)
    print(f"Wrote {arguments.json}")


if __name__ == "__main__":
    main()
