"""Chooses a plan by measuring a few, each with more in floats than the last."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from roundel._int8.agreement import MIN_SQNR
from roundel._int8.graph import Node
from roundel.torch._int8.dynamic_layers import DynamicLayer, Scales, is_int8
from roundel.torch._int8.ops.op import Op
from roundel.torch._int8.partition import Partition, key_of
from roundel.torch._int8.plan import Plan
from roundel.torch._int8.sensitivity import Sensitivity, sensitivity
from roundel.torch._int8.trials import Trials

# Scores in decibels. docs/reference/int8-conversion.md explains each.
_FINE = 30.0
_GOOD = 25.0
_FAIR = 14.0
# Noise, as a share of the outputs' power.
_NEGLIGIBLE = 1e-4
_TOLERABLE = 1e-2
_MOST_OF_A_LAYER = 3e-3
_FOR_SPEED = 3e-3
_WORTH_SHIFTS = 1.25
_MOST_OPS_OF_A_CALL = 4
_FINENESS = (Scales.ROWS, Scales.BLOCKS)


def decide(trials: Trials, all_integer: bool) -> Plan:
    base = trials.base
    best = _measured(trials, Plan(base))
    unseen = set() if all_integer or not base.floats else _unseen(base, trials.thresholds)
    enough = _FINE if base.floats else _GOOD
    if best.score >= enough and not base.loose and not unseen:
        return best
    to_beat = float(best.score)
    if not base.floats:
        # An all-integer model runs without torch. To give that up, a plan must be twice as far
        # above the least acceptable score.
        to_beat += max(to_beat - MIN_SQNR, 0)
    elif unseen or not base.segments:
        to_beat = math.nan  # The unchanged plan will not do, whatever its score.
    elif base.loose:  # The score is that of layers still in float, which no int8 plan can reach.
        to_beat = min(to_beat, _FAIR)
    noise, costly = sensitivity(trials), _costly(base)
    for plan in () if all_integer else _plans(base, noise, unseen, costly):
        if _measured(trials, plan).score > to_beat or math.isnan(to_beat):
            best, to_beat = plan, float(plan.score)
        if best.score >= (_FAIR if costly else _GOOD):
            break
    best.blamed.fill_(blame(best, noise))
    return best


def _measured(trials: Trials, plan: Plan) -> Plan:
    plan.score.fill_(trials.agreement(plan.parts).score)
    return plan


def _unseen(base: Partition, thresholds: Sequence[float]) -> set[int]:
    """The grids of inputs that were all zeros, as an idle mask is, and of their readers."""
    grids = set()
    for segment in base.segments:
        for node in segment.nodes:
            for source in (segment.nodes[each] for each in node.inputs):
                if source.op == "input" and not thresholds[source.leader]:
                    grids |= {source.leader, node.leader}
    return grids


def _plans(
    base: Partition, noise: Sensitivity, unseen: set[int], costly: set[int]
) -> Iterator[Plan]:
    grids = [0.0] * base.grid_count
    for number, segment in enumerate(base.segments):
        for index, node in segment.quantizers.items():
            grids[node.leader] += noise.tensors[key_of(number, index)]
    cheap = unseen | _noisiest(grids, set(range(len(grids))) - costly, _NEGLIGIBLE)
    layers, seen = _choose_scales(noise), {Plan(base).changes}
    for wide in (cheap, cheap | _noisiest(grids, costly, _TOLERABLE), set(range(len(grids)))):
        plan = Plan(base)
        plan.choose([grid in wide for grid in range(len(grids))], layers)
        if plan.changes not in seen:
            seen.add(plan.changes)
            yield plan


def _costly(base: Partition) -> set[int]:
    """The convolutions' grids, if those do most of the work: outside a graph they are slower."""
    grids, balance = set(), 0
    for segment in base.segments:
        for node in segment.nodes:
            kind = segment.ops[node.fused[0]].kind
            if kind in ("convolution", "linear"):
                source = segment.nodes[node.inputs[0]]
                work = _work(node, source)
                balance += work if kind == "convolution" else -work
            if kind == "convolution":
                grids |= {node.leader, *(segment.nodes[each].leader for each in node.inputs)}
    return grids if balance > 0 else set()


def _work(node: Node, source: Node) -> int:
    """The number of multiplications in a layer, for one sample."""
    terms = source.shape[1] // node.groups if node.op == "convolution" else source.shape[-1]
    return math.prod((*node.shape, *node.window, terms))


def _noisiest(noise: Sequence[float], among: set[int], allowed: float) -> set[int]:
    """The fewest of `among` to remove, so that the noise of the rest is at most `allowed`."""
    order = sorted(among, key=lambda index: (noise[index], index))
    totals = itertools.accumulate(noise[index] for index in order)
    return {index for index, total in zip(order, totals, strict=True) if total > allowed}


def _choose_scales(noise: Sensitivity) -> list[DynamicLayer]:
    """Per-token scales, which are the fastest, where they are good enough; or else per-block.

    A layer for which both are too coarse stays in float, unless that leaves none in int8.
    """
    rows, blocks = ([_best(ways, each) for ways in noise.layers] for each in _FINENESS)
    gains = [row[1] - block[1] for row, block in zip(rows, blocks, strict=True)]
    finer = _noisiest(gains, {i for i, gain in enumerate(gains) if gain > 0}, _FOR_SPEED)
    chosen = [(blocks if index in finer else rows)[index] for index in range(len(rows))]
    if all(each > _MOST_OF_A_LAYER for _, each in chosen):
        return [layer for layer, _ in chosen]
    return [
        layer if each <= _MOST_OF_A_LAYER else replace(layer, scales=Scales.NONE, shifts=None)
        for layer, each in chosen
    ]


def _best(ways: list[tuple[DynamicLayer, float]], finest: Scales) -> tuple[DynamicLayer, float]:
    """The least noisy. Shifts cost a pass over the input, so they must be clearly better."""
    allowed = (way for way in ways if way[0].scales <= finest)
    return min(allowed, key=lambda way: way[1] * (1 if way[0].shifts is None else _WORTH_SHIFTS))


def suspects(base: Partition) -> dict[str, str]:
    """By key, the layer to blame for each tensor and matmul. For an input, that is its reader."""
    names = {}
    for number, segment in enumerate(base.segments):
        readers = {each: node for node in reversed(segment.nodes) for each in node.inputs}
        for index, node in enumerate(segment.nodes):
            if node.origin in segment.quantizers and node.op != "output":
                layer = readers[index] if node.op == "input" else node
                names[key_of(number, node.origin)] = _call_of(segment.ops, layer.fused[0])
    return names | {f"{layer.key} matmul": layer.op.name for layer in base.dynamic_layers}


def _call_of(ops: Sequence[Op], index: int) -> str:
    """The name that `skip` knows. Of a call's several ops, only the last has it."""
    op = ops[index]
    later = (each.name for each in ops[index + 1 : index + _MOST_OPS_OF_A_CALL])
    return next((name for name in later if op.name == f"{name}.{op.kind}"), op.name)


def blame(plan: Plan, noise: Sensitivity) -> int:
    """Which of the `suspects` adds the most noise under `plan`."""
    base, wide = plan.base, plan.wide.tolist()
    shares = {
        key_of(number, index): noise.tensors[key_of(number, index)]
        for number, segment in enumerate(base.segments)
        for index, node in segment.quantizers.items()
        if not wide[node.leader]
    }
    outside = {step.key: step for step in plan.parts.calls}
    for layer, ways in zip(base.dynamic_layers, noise.layers, strict=True):
        if layer.key not in outside or is_int8(outside[layer.key]):
            least = min(each for _, each in ways)
            shares[f"{layer.key} matmul"] = least if layer.key in outside else ways[0][1]
    keys = list(suspects(base))
    return max(range(len(keys)), key=lambda index: shares.get(keys[index], -1.0))
