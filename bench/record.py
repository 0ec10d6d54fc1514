"""All that a run found, as JSON. The tables and the chart need nothing else."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.model import BenchError, Measured, Result, Setting, Target, Timing, Unit
from bench.targets import judge

PACKAGES = ("numpy", "torch", "torchao", "qtorch", "bitsandbytes", "onnxruntime", "transformers")


@dataclass
class Record:
    machine: dict[str, str]
    notes: list[str]
    """What a reader of the figures must know."""
    results: list[Result] = field(default_factory=list)


def backend() -> str:
    import roundel

    return os.environ.get("ROUNDEL_BACKEND") or roundel.backends()[-1]


def start() -> Record:
    """A record of this machine, with no results yet."""
    import torch

    import roundel
    from bench.peers import ggml

    machine = {
        "processor": _processor(),
        "cores": str(os.cpu_count()),
        "backend": backend(),
        # The best that the processor has, unless ATEN_CPU_CAPABILITY names other kernels.
        "torch kernels": torch.backends.cpu.get_cpu_capability(),
        "roundel": roundel.__version__,
        "python": platform.python_version(),
    }
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return Record(machine | {"ggml": ggml.describe()}, list(filter(None, [ggml.caveat()])))


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def write(path: Path, record: Record) -> None:
    verdicts = [dataclasses.asdict(verdict) for verdict in judge(record.results)]
    text = json.dumps(dataclasses.asdict(record) | {"verdicts": verdicts}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text + "\n")
    partial.replace(path)


def merge(paths: Sequence[Path]) -> Record:
    """The results of runs on one machine. Of a case measured twice, the later file's stands."""
    first, *others = records = [_read(path) for path in paths]
    for path, other in zip(paths[1:], others, strict=True):
        if differences := {key for key, _ in first.machine.items() ^ other.machine.items()}:
            raise BenchError(
                f"{paths[0]} and {path} differ in {', '.join(sorted(differences))}, "
                "but must be from one machine and the same versions"
            )
    results = {
        (each.suite, each.case, each.setting.size, each.setting.threads, each.setting.memory): each
        for record in records
        for each in record.results
    }
    return Record(first.machine, first.notes, list(results.values()))


def _read(path: Path) -> Record:
    try:
        document = json.loads(path.read_text())
        results = [_result(fields) for fields in document["results"]]
        return Record(document["machine"], document["notes"], results)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BenchError(f"{path} must be JSON that this bench wrote: {error!r}") from error


def _result(fields: dict[str, Any]) -> Result:
    targets = (each | {"against": tuple(each["against"])} for each in fields["targets"])
    parts: dict[str, Any] = {
        "setting": Setting(**fields["setting"]),
        "unit": Unit(**fields["unit"]),
        "timings": {name: Timing(**each) for name, each in fields["timings"].items()},
        "targets": tuple(Target(**each) for each in targets),
    }
    if measured := fields["measured"]:
        parts["measured"] = Measured(**measured | {"timing": Timing(**measured["timing"])})
    return Result(**fields | parts)
