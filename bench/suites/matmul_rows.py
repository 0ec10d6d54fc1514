"""The matmuls of suite `matmul` on a weight of 2048 x 2048, where the size is M."""

from bench.model import READ, Case, Setting, Suite, Target, Workload
from bench.suites.matmul import KINDS_WITH_PEERS, UNIT, Kind

SHAPE = (2048, 2048)
# Those that fill a tile of each kernel, and those that start the next.
ROWS = ("1", "2", "3", "4", "5", "7", "9", "13", "17", "24", "33", "64")


def _case(kind: Kind) -> Case:
    def build(setting: Setting) -> Workload:
        return kind.build(int(setting.size), SHAPE, setting, with_floats=False)

    leads = (kind.lead(int(rows), size=rows) for rows in ROWS)
    return Case(kind.name, kind.title(), build, (*leads, Target("speed-up", (READ,))))


SUITE = Suite(
    unit=UNIT,
    sizes=ROWS,
    target_sizes=ROWS,
    cases=tuple(map(_case, KINDS_WITH_PEERS)),
    only=(1, "warm"),
)
