"""Commands whose time and memory count. The figures stay beside the output."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    """Seconds on the clock and of the processors, and the highest resident memory in bytes."""

    seconds: float
    processor_seconds: float
    memory: int


def add_options(parser: argparse.ArgumentParser) -> None:
    """Those that both comparisons take."""
    add = parser.add_argument
    add("--test", type=Path, required=True, help="WikiText-2's test set")
    add("--calibration", type=Path, required=True, help="WikiText-2's validation set")
    add("--folder", type=Path, default=Path("build/quality"), help="where files stay; about 15 GB")
    add("--threads", type=int, default=os.cpu_count())


def measured(command: Sequence[object], output: Path, threads: int) -> Cost:
    """Run `command`, which writes `output`, unless that was done."""
    record = output.with_name(output.name + ".json")
    if not record.exists():
        limits = dict.fromkeys(("OMP_NUM_THREADS", "ROUNDEL_NUM_THREADS"), str(threads))
        with output.with_name(output.name + ".log").open("wb") as log:
            started = time.perf_counter()
            words = list(map(str, command))
            child = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | limits)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise RuntimeError(f"{' '.join(words)} failed; see {log.name}")
        seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        record.write_text(json.dumps([*seconds, 1024 * usage.ru_maxrss]))
    return Cost(*json.loads(record.read_text()))


def quantize(model: Path, options: Sequence[object], output: Path, threads: int) -> Cost:
    """`roundel quantize`."""
    command = sys.executable, "-m", "roundel", "quantize", model, *options, "-f", "-o", output
    return measured(command, output, threads)
