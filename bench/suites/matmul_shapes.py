"""The matmuls of suite `matmul` on the feed-forward layers of real models. The size is N x K."""

from bench.model import READ, Case, Setting, Suite, Target, Workload
from bench.suites.matmul import KINDS_WITH_PEERS, UNIT, Kind

SHAPES = {
    "1536x576": (1536, 576),  # SmolLM2-135M
    "2560x960": (2560, 960),  # SmolLM2-360M
    "2048x8192": (2048, 8192),  # SmolLM2-1.7B
    "3072x768": (3072, 768),  # BERT
    "768x3072": (768, 3072),
}
ROWS = (1, 16, 128)


def _case(kind: Kind, rows: int) -> Case:
    def build(setting: Setting) -> Workload:
        return kind.build(rows, SHAPES[setting.size], setting, with_floats=False)

    targets = kind.lead(rows), Target("speed-up", (READ,))
    return Case(f"{kind.name}-m{rows}", kind.title(rows), build, targets)


SUITE = Suite(
    unit=UNIT,
    sizes=tuple(SHAPES),
    target_sizes=tuple(SHAPES),
    cases=tuple(_case(kind, rows) for kind in KINDS_WITH_PEERS for rows in ROWS),
    only=(1, "warm"),
)
