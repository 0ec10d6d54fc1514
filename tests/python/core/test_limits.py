"""Both sides of each limit in docs/reference/limits.md, in a process with little memory and time.

That process runs `try_all`, which tries every case and prints a line of JSON for each. Four limits
are tested with their features instead: the group of an optimizer's state, the nodes of a prepared
graph, and the nesting and the views of a PyTorch checkpoint.
"""

import functools
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import roundel
from roundel import Quantized, Scheme
from roundel._int8.graph import Graph, Observer
from support import children, file_limits

MEMORY_CAP = 512 << 20  # Beyond what the imports have mapped.
SECONDS_CAP = 10  # Of processor time, for each case.
LONGEST_MESSAGE = 400


class Limit(NamedTuple):
    """`use(size)` works for `most`, and for each of `past` raises a ValueError holding `words`.

    It runs in an empty directory, where it may write files.
    """

    use: Callable[[int], object]
    most: int | None  # None if input at the limit would not fit under the caps.
    past: tuple[int, ...]
    words: str


def repeated(*shape):
    """Any number of values in two bytes."""
    return np.broadcast_to(np.float16(1), shape)


def far_apart(span):
    """Never read: `out` is refused for overlapping itself, unless `x` is refused first."""
    x = as_strided(np.ones(1, np.float16), (2,), (span // 2,))
    roundel.round(x, "e4m3", out=as_strided(np.ones(1, np.float16), (2,), (0,)))


def codebook(entries):
    return Scheme(f"codebook:table=({','.join(map(str, range(entries)))})")


def nested(levels):
    return Scheme("int8:scale_format=(" * levels + "e4m3" + ")" * levels)


def graph_of(shape, *nodes):
    graph = Graph()
    graph.add("input", shape=shape)
    for op, inputs, fields in nodes:
        graph.add(op, inputs, **fields)
    return graph


@functools.cache
def longest_chain():
    graph = graph_of((1, 4))
    for index in range(65534):
        graph.add("scale", [index], factor=1.0)
    graph.add("output", [65534])
    return graph


def chain(count):
    """Runs too, so that a pass whose time grows faster than the graph meets the cap."""
    graph = longest_chain()
    while len(graph) < count:
        graph.add("output", [0])
    prepared = graph.prepare()
    converted = prepared.convert(dict.fromkeys(range(len(prepared)), (-127.0, 127.0)))
    handle = roundel._core.runner_create(Graph.from_bytes(converted.to_bytes())._handle, False)
    x, y = np.float32([[1, -2, 3, 127]]), np.zeros((1, 4), np.float32)
    roundel._core.runner_run(handle, 1, (x,), (y,), (), ())
    assert (x == y).all()


def widening(channels):
    graph_of((1, 2**16), ("linear", [0], {"channels": channels, "name": "long" * 2**18}))


LIMITS = {
    "axes": Limit(
        lambda n: Quantized.from_parts("e4m3", (1,) * n, b"\0"), 64, (65, 10**5), "at most 64 axes"
    ),
    "values of an empty tensor": Limit(
        lambda n: roundel.round(repeated(n, 0), "int8:group=row"), 2**56 - 1, (2**56,), "2^56"
    ),
    "values to pack": Limit(
        lambda n: roundel.quantize(repeated(n), "mxfp4"), None, (2**56, 2**61), "fewer than 2^56"
    ),
    "values to observe": Limit(
        lambda n: Observer().observe(repeated(n)), None, (2**56,), "fewer than 2^56"
    ),
    "values whose count overflows": Limit(
        lambda n: Quantized.from_parts("e4m3", (n, n), b""), None, (2**32, 2**63 - 1), "2^56"
    ),
    "bytes of an axis": Limit(far_apart, None, (2**56 + 4, 2**63 - 4), "at most 2^56 bytes"),
    "scheme's text": Limit(
        lambda n: Scheme("e4m3".ljust(n)), 32768, (32769, 2**20), "longer than 32768 bytes"
    ),
    "rounding's text": Limit(
        lambda n: roundel.round(1.0, "e4m3", rounding="up".ljust(n)), 32768, (2**20,), "32768"
    ),
    "exponent bits": Limit(lambda n: Scheme(f"float:exp={n},man=2"), 8, (9, 10**30), "..8"),
    "mantissa bits": Limit(lambda n: Scheme(f"float:exp=8,man={n}"), 23, (24,), "..23"),
    "exponent bits in a name": Limit(lambda n: Scheme(f"e{n}m0"), 8, (9, 11), "at most 8"),
    "mantissa bits in a name": Limit(lambda n: Scheme(f"e8m{n}"), None, (24, 52), "and 23"),
    "integer bits": Limit(lambda n: Scheme(f"int{n}"), 32, (33, 10**30), "2..32 bits"),
    "listed bits": Limit(lambda n: Scheme(f"int{n}").values(), 24, (25, 32), "at most 24 bits"),
    "codebook entries": Limit(codebook, 256, (257, 5000), "more than 256 entries"),
    "levels of scales": Limit(nested, 2, (3, 1600), "at most two"),
    **{
        f"group={form}": Limit(
            lambda n, form=form: roundel.round(repeated(2, 2), f"int8:group={form.format(n)}"),
            2**31 - 1,
            (2**31, 2**64 + 1),
            "1..2147483647",
        )
        for form in ("{}", "flat{}", "{0}x{0}")
    },
    **{
        key: Limit(
            lambda n, key=key: roundel.round(1.0, "e4m3:rounding=stochastic", **{key: n}),
            2**64 - 1,
            (2**64, 10**1000),
            f"0..{2**64 - 1}",
        )
        for key in ("seed", "stream", "offset")
    },
    "threads": Limit(roundel.set_num_threads, 1024, (1025, 2**32 + 1), "1..1024"),
    "nodes": Limit(chain, 65536, (65537,), "at most 65536 nodes"),
    "inputs of a concat": Limit(
        lambda n: graph_of((1, 4), ("concat", [0] * n, {"axis": 1})), 65536, (65537,), "to 65536"
    ),
    "axes in a graph": Limit(lambda n: graph_of((1,) * n), 6, (7, 10**5), "at most 6"),
    "values in a sample": Limit(
        lambda n: graph_of((1, n)), 2**31 - 1, (2**31, 2**63 - 1), "at most 2147483647 values"
    ),
    "values in a weight": Limit(widening, None, (2**15, 2**30), "2147483647"),
    "values in a window": Limit(
        lambda n: graph_of((1, 1, n), ("global_pool", [0], {})), 2**23, (2**23 + 1,), "8388608"
    ),
    **{name: Limit(*fields) for name, fields in file_limits.LIMITS.items()},
}

# Within the limits, but not within the memory.
TOO_BIG = {
    "round": lambda: roundel.round(repeated(2**40), "e4m3"),
    "quantize": lambda: roundel.quantize(repeated(2**40), "mxfp4"),
    "scales of empty rows": lambda: roundel.quantize(repeated(2**40, 0), "int8:group=row"),
    "table of scales": lambda: roundel.quantize(repeated(2**27, 2), "int2:group=2x1,scale=minmax"),
    "matmul": lambda: roundel.matmul(repeated(2**40, 1), roundel.quantize([[1.0]], "int8")),
}


def cases():
    for name, limit in LIMITS.items():
        for size in (limit.most, *limit.past):
            if size is not None:
                yield f"{name} {size}", lambda limit=limit, size=size: limit.use(size)
    yield from TOO_BIG.items()


def try_all():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_CAP,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_CPU)
    for name, case in cases():
        roundel.set_num_threads(1)
        deadline = math.ceil(time.process_time()) + SECONDS_CAP
        resource.setrlimit(resource.RLIMIT_CPU, (deadline, hard))
        try:
            case()
            outcome = ["accepted", ""]
        except Exception as error:
            kinds = [kind.__name__ for kind in (ValueError, MemoryError) if isinstance(error, kind)]
            outcome = [kinds[0] if kinds else type(error).__name__, str(error)]
        print(json.dumps([name, outcome]), flush=True)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on address space")
    folder = tmp_path_factory.mktemp("limits")
    child = children.call(try_all, check=False, cwd=folder, OPENBLAS_NUM_THREADS="1")
    outcomes = dict(map(json.loads, child.stdout.splitlines()))
    fatal = next((name for name, _ in cases() if name not in outcomes), None)
    ending = ["killed", f"status {child.returncode} in {fatal!r}: {child.stderr[-2000:]}"]
    return lambda name: outcomes.get(name, ending)


@pytest.mark.parametrize("name", LIMITS)
def test_input_at_a_limit_is_accepted_and_past_it_refused_by_name(outcome, name):
    limit = LIMITS[name]
    if limit.most is not None:
        assert outcome(f"{name} {limit.most}") == ["accepted", ""]
    for size in limit.past:
        kind, message = outcome(f"{name} {size}")
        assert kind == "ValueError", message
        assert limit.words in message
        assert len(message) <= LONGEST_MESSAGE


@pytest.mark.parametrize("name", TOO_BIG)
def test_what_does_not_fit_in_memory_raises_memory_error(outcome, name):
    kind, message = outcome(name)
    assert kind == "MemoryError", message
