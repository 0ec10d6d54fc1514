"""What a suite declares, and what a run of it yields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

ROUNDEL = "Roundel"
READ = "reading the bytes"  # A limit of the machine, and no peer.

Call: TypeAlias = Callable[[], object]

# "warm": Roundel writes to out=, and whatever a peer allocates is recycled, so nothing faults.
# "fresh": both sides allocate their outputs, from an allocator left as users have it.
Memory: TypeAlias = Literal["warm", "fresh"]


class BenchError(Exception):
    """The run cannot give honest figures. The message is one line."""


@dataclass(frozen=True)
class Setting:
    """The conditions under which a case is measured."""

    size: str
    threads: int
    memory: Memory
    peers: bool


@dataclass(frozen=True)
class Workload:
    """Calls that do the same work, by name, with their answers already checked."""

    work: int
    """The elements or operations in one call."""
    calls: Mapping[str, Call]
    """`ROUNDEL` and the others."""


@dataclass(frozen=True)
class Target:
    """A ratio of warm times, which is only reported if it has no bound.

    "speed-up" is the fastest of `against` over Roundel, on `threads`, and must reach the bound.
    Those of `against` that the workload lacks are ignored.
    "time" is its inverse, and must stay within the bound.
    "threads" is Roundel on one thread over Roundel on two, and must reach the bound.
    "scratch" is no ratio, but the MB of temporaries in Roundel's call for each thread, at the worst
    thread count, and must stay within the bound.
    "growth" and "peak" are for a `Measured` case, and must stay within the bound. The first is the
    time for each unit of work over that at the first size, and the second the peak memory over what
    is allowed.
    "slowdown" is Roundel's time over that of the first of `against`, or over half that of the
    second if that is longer, with any kind of memory. It must stay within the bound.
    """

    kind: Literal["speed-up", "time", "threads", "scratch", "growth", "peak", "slowdown"]
    against: tuple[str, ...] = ()
    bound: float | None = None
    beyond: str | None = None
    """A call whose time is first taken off both sides, so that added times are compared."""
    threads: int = 1
    size: str | None = None
    """The only size that it is for, if not for all."""
    or_reading: float | None = None
    """A "speed-up" is also met at this fraction of the speed of `READ`."""

    @property
    def is_ceiling(self) -> bool:
        return self.kind not in ("speed-up", "threads")


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    build: Callable[[Setting], "Workload | Measured"]
    targets: tuple[Target, ...] = ()


@dataclass(frozen=True)
class Unit:
    """How times are shown: seconds per unit of work times `factor`, or the inverse for a rate."""

    label: str
    factor: float
    rate: bool = False

    def express(self, seconds: float, work: int) -> float:
        value = seconds / work * self.factor
        return 1 / value if self.rate else value


@dataclass(frozen=True)
class Suite:
    unit: Unit
    sizes: tuple[str, ...]
    """Labels, which only the suite's own cases interpret."""
    target_sizes: tuple[str, ...]
    """Where the targets must hold."""
    cases: tuple[Case, ...]
    only: tuple[int, Memory] | None = None
    """The one thread count and kind of memory that it runs with, if not with all."""
    warm_only: bool = False
    heading: str = ""
    """For the chart, which leaves out a suite without one. `{size}` stands for the size."""


@dataclass(frozen=True)
class Timing:
    """One call, in the fastest sample."""

    seconds: float
    page_faults: float
    samples: int

    @property
    def faulted(self) -> bool:
        """Whether page faults, at up to 2 microseconds each, may be over 1% of the time."""
        return self.page_faults * 2e-6 > 0.01 * self.seconds


@dataclass(frozen=True)
class Measured:
    """What a case gives in place of a `Workload` if it takes its own measurements."""

    work: int
    timing: Timing
    peak: int
    allowed: int
    """Bytes of resident memory, like `peak`."""


@dataclass(frozen=True)
class Result:
    """One case in one setting, with all that a report needs, so that it imports no suite."""

    suite: str
    heading: str
    case: str
    title: str
    setting: Setting
    unit: Unit
    work: int
    timings: Mapping[str, Timing]
    targets: tuple[Target, ...]
    targets_apply: bool
    scratch: int | None
    """The bytes of temporaries in Roundel's call, if a target asks and the memory is warm."""
    measured: Measured | None = None
