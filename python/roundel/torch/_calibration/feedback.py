"""Quantizing each layer in turn, on the inputs that the quantized layers before it give."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from roundel._arrays import Array, float_dtype
from roundel._bridge import private
from roundel._fit import fit
from roundel._plan import roles
from roundel._quantized import Quantized
from roundel._round import quantize
from roundel._scheme import Scheme
from roundel._text import counted
from roundel.io.progress import progress_bar
from roundel.torch._calibration import heap, lockstep, reuse, rows
from roundel.torch._calibration.batches import Batch
from roundel.torch._calibration.solving import Problem
from roundel.torch._calibration.subject import STAND_IN, Subject
from roundel.torch._inference.storage import as_quantized, join, weights_of

# From here on, the original model's 8 bits are no better a guide than the quantized one.
_FINE_BITS = 7
_TRIM_EVERY = 1 << 24  # Values of weights.


class Part(NamedTuple):
    """What a weight is stored as: all of its matrix, or some rows that a file keeps apart."""

    name: str
    scheme: Scheme
    rows: Tensor | None = None


@dataclass
class Calibrated:
    """`weights` and `importance` are by the model's names, and the rest by those of the parts."""

    parts: dict[str, Quantized] = field(default_factory=dict)
    weights: dict[str, Quantized] = field(default_factory=dict)
    importance: dict[str, Array] = field(default_factory=dict)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)  # By the reason.

    def report(self) -> list[str]:
        """A line for each reason that kept some weights from error feedback."""
        return [
            f"{counted(len(names), 'weight')} got only a search for scales ({reason}): "
            f"{', '.join(names[:3])}{', ...' * (len(names) > 3)}"
            for reason, names in self.fallbacks.items()
        ]


@torch.no_grad()
def calibrate(
    subject: Subject,
    parts: Mapping[str, Sequence[Part]],
    batches: Sequence[Batch],
    calls: Mapping[nn.Module, int],
) -> Calibrated:
    """`parts` has each chosen weight, and `calls` is how often a batch calls each layer."""
    sizes = {name: np.prod(choice.member.shape) for name, choice in subject.choices.items()}
    bits = sum(sizes[name] * own[0].scheme.bits for name, own in parts.items())
    streams = (False, True) if bits < _FINE_BITS * sum(sizes.values()) else (False,)
    runs = [lockstep.Run(subject.model, b, is_original=each) for each in streams for b in batches]
    pairs = [runs[at :: len(batches)] for at in range(len(batches))]
    kinds = rows.is_linear, rows.is_convolution, rows.is_experts
    watched = [layer for layer in subject.layers if any(is_kind(layer) for is_kind in kinds)]
    with progress_bar("Calibrating", int(sum(sizes.values()))) as advance:
        work = _Work(subject, parts, lambda name: advance(int(sizes[name])))
        seen: Counter[str] = Counter()
        for layer in watched:
            seen.update(dict.fromkeys(subject.layers[layer].values(), calls.get(layer, 0)))
        for name in (name for name in parts if name not in seen):
            is_table = subject.choices[name].member.role in (roles.EMBEDDING, roles.POSITIONS)
            work.search(name, None if is_table else "inputs that cannot be watched")
        repeated = {name: count for name, count in seen.items() if count > 1}
        gathered = reuse.inputs(subject, batches, repeated)
        for name in repeated:
            work.reused(name, gathered.pop(name, []))
        for layer in lockstep.layers(subject, runs, watched, work.result.weights):
            waiting = [pair for pair in pairs if pair[0].layer is layer]
            if rows.is_experts(layer):
                work.experts(layer, [pair[0].arguments for pair in waiting])
            else:
                work.layer(layer, waiting)
        for name in (name for name in parts if name not in work.result.weights):
            work.search(name, "never called")
    return work.result


def _version(x: Tensor) -> object:
    """Equal only if `x` has not been written to since. An inference tensor does not say."""
    return object() if x.is_inference() else private.version(x)


class _Work:
    def __init__(
        self, subject: Subject, parts: Mapping[str, Sequence[Part]], count: Callable[[str], None]
    ) -> None:
        self.result = Calibrated()
        self._subject, self._parts, self._count = subject, parts, count
        self._inputs: list[tuple[Tensor, object]] = []  # Of the last problem, with their versions.
        self._problem: Any = None
        self._since_trim = _TRIM_EVERY  # Writing the text has left holes too.

    def _fall_back(self, name: str, reason: str | None) -> None:
        if reason is not None:
            self.result.fallbacks.setdefault(reason, []).append(name)

    def _store(self, name: str, matrix: Tensor, solve: Callable[[Tensor, Part], Quantized]) -> None:
        """`matrix` may be wider than the weight is stored."""
        dtype, own = self._subject.stored_dtypes[name], self._parts[name]
        assembled = matrix if own[0].rows is None else matrix.clone()
        for part in own:
            result = solve(matrix if part.rows is None else matrix[part.rows], part)
            result._dtype = float_dtype(dtype)
            self.result.parts[part.name] = result
            if part.rows is not None:
                assembled[part.rows] = result.dequantize(matrix.dtype)
        is_whole = own[0].rows is None
        self.result.weights[name] = result if is_whole else quantize(assembled, STAND_IN)
        self._count(name)
        self._since_trim += matrix.numel()
        if self._since_trim >= _TRIM_EVERY:
            self._since_trim = 0
            heap.trim()

    def search(self, name: str, reason: str | None) -> None:
        """With nothing known of the inputs."""
        self._fall_back(name, reason)
        with self._subject.naming(name):
            self._store(name, self._subject.matrix(name), lambda x, part: fit(x, part.scheme))

    def _solve(self, problem: Problem, matrix: Tensor, part: Part) -> Quantized:
        self._fall_back(part.name, problem.obstacle(part.scheme))
        return problem.solve(matrix, part.scheme)

    def reused(self, name: str, inputs: Sequence[Tensor]) -> None:
        """On the inputs of all its uses."""
        if not inputs:
            return self.search(name, "inputs that cannot be watched")
        with self._subject.naming(name):
            problem = Problem(inputs)
            self._store(name, self._subject.matrix(name), partial(self._solve, problem))
        self.result.importance[name] = problem.mean_squares
        return None

    def layer(self, layer: nn.Module, pairs: Sequence[Sequence[lockstep.Run]]) -> None:
        """A pair has a batch's run through the quantized model, and perhaps the original's."""
        subject, name = self._subject, self._subject.layers[layer]["weight"]
        if not pairs:
            return self.search(name, "called only by the original model")

        def inputs(run: lockstep.Run) -> Tensor:
            return rows.of_layer(layer, run.arguments[0], run.mask, len(pairs))

        with subject.naming(name):
            given = [pair[0].arguments[0] for pair in pairs]
            if not (rows.is_linear(layer) and self._were_last(given)):
                self._problem, self._inputs = None, []  # Their memory is needed.
                self._problem = Problem([inputs(pair[0]) for pair in pairs])
            problem, matrix = self._problem, subject.matrix(name)
            scheme = self._parts[name][0].scheme
            self._inputs = [(x, _version(x)) for x in given if rows.is_linear(layer)]
            if problem.obstacle(scheme) is None and self._can_follow(layer, name, pairs):
                drifts = (inputs(original) - inputs(own) for own, original in pairs)
                matrix = problem.corrected(matrix, drifts, scheme)
            self._store(name, matrix, partial(self._solve, problem))
        self.result.importance[name] = problem.mean_squares
        return None

    def _were_last(self, given: Sequence[Tensor]) -> bool:
        """As for queries, keys and values."""
        found = [(id(x), _version(x)) for x in given]
        return found == [(id(x), version) for x, version in self._inputs]

    def _can_follow(
        self, layer: nn.Module, name: str, pairs: Sequence[Sequence[lockstep.Run]]
    ) -> bool:
        """Whether the original model has the same tokens here, and the weight no other use."""
        member = self._subject.choices[name].member
        is_routed = member.role is roles.EXPERTS or "expert" in name
        return not (is_routed or len(member.names) > 1) and all(
            pair[-1].is_original
            and pair[-1].layer is layer
            and pair[-1].arguments[0].shape == pair[0].arguments[0].shape
            for pair in pairs
        )

    def experts(self, layer: Any, calls: Sequence[tuple[Any, ...]]) -> None:
        """Each expert of a stack has its own tokens."""
        self._problem, self._inputs = None, []
        names = self._subject.layers[layer]
        first_key = "gate_up_proj" if layer.has_gate else "up_proj"
        count = len(layer.down_proj)

        def first_inputs(expert: int) -> Tensor:
            return rows.routed(calls, expert)

        def second_inputs(expert: int) -> Tensor:
            return rows.activated(layer, first_inputs(expert), expert, firsts[expert])

        if first_key in names:
            self._stack(names[first_key], count, first_inputs if calls else None)
            firsts = self.result.weights[names[first_key]].dequantize().chunk(count)
        else:
            firsts = [each.T if layer.is_transposed else each for each in getattr(layer, first_key)]
        if "down_proj" in names:
            self._stack(names["down_proj"], count, second_inputs if calls else None)
        for name in (name for name in names.values() if name not in self.result.weights):
            self.search(name, "inputs that cannot be watched")

    def _stack(self, name: str, count: int, inputs: Callable[[int], Tensor] | None) -> None:
        if name in self.result.weights or inputs is None:
            return
        matrix = self._subject.matrix(name)
        height = len(matrix) // count
        importance = np.ones((count, matrix.shape[1]), np.float32)

        def problem_of(expert: int) -> Problem:
            problem = Problem([inputs(expert)])
            if problem.tokens:
                importance[expert] = problem.mean_squares
            return problem

        def solve(floats: Tensor, part: Part) -> Quantized:
            if part.rows is not None:
                return self._solve(problem_of(int(part.rows[0]) // height), floats, part)
            if join([weights_of(quantize(floats[:height], part.scheme))]) is None:
                # The experts share scales, so they share a Hessian too.
                return self._solve(Problem([*map(inputs, range(count))]), floats, part)
            pieces = (
                self._solve(problem_of(at), own, part._replace(name=f"{part.name}[{at}]"))
                for at, own in enumerate(torch.split(floats, height))
            )
            joined: Any = join(list(map(weights_of, pieces)))
            return as_quantized(joined, floats.dtype)

        with self._subject.naming(name):
            self._store(name, matrix, solve)
        self.result.importance[name] = importance
