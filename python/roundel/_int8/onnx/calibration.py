"""The ranges of a model's tensors, from sample inputs that onnxruntime runs a few at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from roundel._arrays import Array
from roundel._context import get_num_threads
from roundel._int8.graph import Node, Observer
from roundel._int8.onnx.runtime import Session
from roundel._int8.onnx.values import Translation
from roundel._int8.samples import Batch, shape_text

_RUN_BYTES = 64 << 20  # Of watched tensors in one run, unless a single sample takes more.
_KEPT_BYTES = 32 << 20  # Of the inputs and outputs on which conversions are judged.
_KEPT_SAMPLES = 4096


class FloatModel:
    """The ONNX model as it is written, with the values behind a prepared graph's nodes."""

    def __init__(
        self, model: onnx.ModelProto, translation: Translation, nodes: Sequence[Node]
    ) -> None:
        """Adds to the nodes of `model`, and replaces its outputs."""
        self.nodes = nodes
        self.shapes = {name: translation.shapes[at] for name, at in translation.inputs.items()}
        self.outputs = [value.name for value in model.graph.output]
        self.tensors = {
            index: translation.tensors[node.origin]
            for index, node in enumerate(nodes)
            if node.op != "output" and node.origin in translation.tensors
        }
        self._fixed = translation.batches[0] if len(translation.batches) == 1 else 0
        sample_bytes = sum(4 * math.prod(nodes[index].shape) for index in self.tensors)
        self._size = max(_RUN_BYTES // max(sample_bytes, 1), 1)
        self._names = sorted({*self.tensors.values(), *self.outputs} - set(self.shapes))
        model.graph.node.extend(translation.derived)
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._names)
        self._session = Session(model, get_num_threads()) if self._names else None

    def pieces(self, batch: Batch) -> Iterator[Batch]:
        """A batch as float32, in parts that are small enough to run."""
        for name, x in batch.items():
            if x.shape[1:] != self.shapes[name][1:]:
                advice = ": add the batch axis" if x.shape == self.shapes[name][1:] else ""
                raise ValueError(
                    f"the calibration data for {name!r} has shape {x.shape}, "
                    f"but must have {shape_text(self.shapes[name])}{advice}"
                )
        size = max(self._size - self._size % (self._fixed or 1), self._fixed)
        for start in range(0, _count(batch), size):
            with np.errstate(over="ignore"):
                piece = {
                    name: x[start : start + size].astype("f4", "C") for name, x in batch.items()
                }
            for name, x in piece.items():
                if not np.isfinite(x).all():
                    raise ValueError(f"the calibration data for {name!r} holds NaN or an infinity")
            yield piece

    def run(self, piece: Batch) -> Batch:
        """The inputs, the outputs and all of `tensors`, by name."""
        if self._session is None:
            return piece
        count, runs = _count(piece), []
        size = self._fixed or count
        for start in range(0, count, size):
            # A model with a fixed batch gets repeats to fill it, which are dropped again.
            feeds = {
                name: np.resize(x[start : start + size], (size, *x.shape[1:]))
                for name, x in piece.items()
            }
            runs.append(self._session.run(self._names, feeds))
        joined = runs[0] if len(runs) == 1 else map(np.concatenate, zip(*runs, strict=True))
        return piece | {name: x[:count] for name, x in zip(self._names, joined, strict=True)}


def _count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


class Calibration(NamedTuple):
    """What is left of the data."""

    ranges: dict[int, tuple[float, float]]
    """By node of the prepared graph."""
    input_means: dict[int, Array]
    """By convolution or linear node: the mean of what each weight of a channel multiplies."""
    inputs: Batch
    """All samples or, if they are many, some at even distances."""
    outputs: list[Array]
    """The float model's for those."""


class _Sampler:
    """Keeps every n-th sample of a stream, and doubles n whenever they are too many."""

    def __init__(self) -> None:
        self.rows: list[list[Array]] = []
        self._seen, self._stride = 0, 1

    def add(self, arrays: Sequence[Array]) -> None:
        most = max(min(_KEPT_BYTES // sum(x[0].nbytes for x in arrays), _KEPT_SAMPLES), 1)
        end = self._seen + len(arrays[0])
        while (at := len(self.rows) * self._stride) < end:
            self.rows.append([x[at - self._seen].copy() for x in arrays])
            if len(self.rows) > most:
                self.rows, self._stride = self.rows[::2], 2 * self._stride
        self._seen = end


def _channel_sums(x: Array, node: Node, source: Node) -> Array:
    """Over the samples of a weighted layer's input, each of which counts with its mean."""
    x = x.reshape(-1, *source.shape[1:])
    channels = x.ndim - 1 if node.op == "linear" else 1
    others = tuple(axis for axis in range(x.ndim) if axis != channels)
    return np.asarray(len(x) * x.mean(others, np.float64))


def _by_tap(means: Array, node: Node, source: Node) -> Array:
    """A tap of a window reads zeros for as long as it lies in the padding."""
    for axis, size in enumerate(source.shape[2:] if node.op == "convolution" else ()):
        starts = np.arange(node.shape[2 + axis]) * node.stride[axis] - node.pad_before[axis]
        places = starts + node.dilation[axis] * np.arange(node.window[axis])[:, None]
        means = np.multiply.outer(means, ((places >= 0) & (places < size)).mean(1))
    return means


def _ranges(nodes: Sequence[Node], seen: Mapping[int, Observer]) -> dict[int, tuple[float, float]]:
    ranges = {index: each.range(nodes[index].non_negative) for index, each in seen.items()}
    # Samples that are all of one class must not leave a logit without its other sign.
    for index in {node.inputs[0] for node in nodes if node.op == "output"} & ranges.keys():
        low, high = ranges[index]
        if not (low < 0 < high or nodes[index].non_negative):
            ranges[index] = -(size := max(-low, high)), size
    return ranges


def calibrate(model: FloatModel, data: Iterable[Batch], method: str) -> Calibration:
    """Run all the data once."""
    nodes, sampler = model.nodes, _Sampler()
    observers = {index: Observer(method) for index in model.tensors if nodes[index].grid is None}
    read = {index for node in nodes for index in node.inputs}
    blank = {model.tensors[at] for at in read if nodes[at].op == "input"}
    sources = {
        index: node.inputs[0]
        for index, node in enumerate(nodes)
        if node.op in ("convolution", "linear") and node.inputs[0] in model.tensors
    }
    sums, count = {index: np.zeros(()) for index in sources}, 0
    for batch in data:
        for piece in model.pieces(batch):
            blank = {name for name in blank if not piece[name].any()}
            values = model.run(piece)
            for index, observer in observers.items():
                try:
                    observer.observe(values[model.tensors[index]])
                except ValueError as error:
                    raise ValueError(f"tensor {model.tensors[index]!r}: {error}") from error
            for index, source in sources.items():
                x = values[model.tensors[source]]
                sums[index] = sums[index] + _channel_sums(x, nodes[index], nodes[source])
            count += _count(piece)
            sampler.add([values[name] for name in (*model.shapes, *model.outputs)])
    if blank:
        raise ValueError(
            f"the calibration data for {min(blank)!r} is all zeros, which sets no range; "
            "calibrate on inputs like those that the model will get"
        )
    kept = [np.stack(rows) for rows in zip(*sampler.rows, strict=True)]
    return Calibration(
        _ranges(nodes, observers),
        {at: _by_tap(sums[at] / count, nodes[at], nodes[source]) for at, source in sources.items()},
        dict(zip(model.shapes, kept, strict=False)),
        kept[len(model.shapes) :],
    )
