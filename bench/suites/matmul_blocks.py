"""The matmuls of suite `matmul` on GGUF's other block types, on one thread.

With float activations ggml is no rival, as it would quantize them; it is shown for scale.
"""

import functools

from bench.model import READ, Case, Setting, Suite, Target, Workload
from bench.peers import ggml
from bench.suites.matmul import UNIT, Kind, ggml_peers

TYPES = ("q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q4_1", "q5_0", "q5_k", "q5_1", "q6_k")
SIZES = ("768", "4096")


def _case(weights: str, activations: str | None, rows: int) -> Case:
    name = f"{weights}-a8" if activations else weights
    kind = Kind(name, weights, activations, functools.partial(ggml_peers, weights))

    def build(setting: Setting) -> Workload:
        return kind.build(rows, (int(setting.size),) * 2, setting, with_floats=False)

    level = Target("speed-up", ggml.NAMES, 1.0 if activations else None)
    return Case(f"{name}-m{rows}", kind.title(rows), build, (level, Target("speed-up", (READ,))))


SUITE = Suite(
    heading="Matmuls on GGUF's block types, N = K = {size}",
    unit=UNIT,
    sizes=SIZES,
    target_sizes=SIZES,
    cases=tuple(
        _case(weights, activations, rows)
        for weights in TYPES
        for activations, rows in (("int8:group=32", 1), ("int8:group=32", 64), (None, 1))
    ),
    only=(1, "warm"),
)
