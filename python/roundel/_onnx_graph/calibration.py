"""The ranges of a model's tensors, from sample inputs that onnxruntime runs a few at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx

import roundel
from roundel._arrays import Array, as_floats, is_tensor
from roundel._graph import Graph, Observer
from roundel._onnx_graph.runtime import Session
from roundel._onnx_graph.values import Translation

Batch = dict[str, Array]

_RUN_BYTES = 64 << 20  # Of watched tensors in one run, unless a single sample takes more.


def batches(calibration: Any, names: Sequence[str]) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, and all of them. An iterable is read once."""
    is_one = isinstance(calibration, np.ndarray | Mapping) or is_tensor(calibration)
    if is_one or (isinstance(calibration, tuple) and len(names) > 1):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(
            "calibration must be an array, a mapping of names to arrays, or an iterable of "
            f"those, not {type(calibration).__name__}"
        )
    filled = (batch for given in calibration if (batch := _named(given, names)))
    if (first := next(filled, None)) is None:
        raise ValueError("the calibration data holds no sample")
    return first, chain([first], filled)


def _named(given: Any, names: Sequence[str]) -> Batch:
    """A batch by input name, without the labels that may follow; empty if it has no samples."""
    if isinstance(given, Mapping):
        keys = list(given) if len(given) == len(names) == 1 else names
        if any(key not in given for key in keys):
            raise ValueError(
                f"the calibration data has {list(given)}, but the model's inputs are {list(names)}"
            )
        given = [given[key] for key in keys]
    elif not isinstance(given, tuple | list):
        given = [given]
    if len(given) < len(names):
        raise ValueError(
            f"a calibration batch has {len(given)} arrays, but the model's inputs are {list(names)}"
        )
    batch = {name: as_floats(x, "calibration") for name, x in zip(names, given, strict=False)}
    counts = {name: len(x) if x.ndim else None for name, x in batch.items()}
    if None in counts.values() or len(set(counts.values())) > 1:
        raise ValueError(f"calibration arrays must share axis 0, but its sizes are {counts}")
    return batch if any(counts.values()) else {}


def _pieces(batch: Batch, shapes: Mapping[str, tuple[int, ...]], size: int) -> Iterator[Batch]:
    for name, x in batch.items():
        if x.shape[1:] != shapes[name][1:]:
            raise ValueError(
                f"the calibration data for {name!r} has shape {x.shape}, "
                f"but must have (N, {', '.join(map(str, shapes[name][1:]))})"
            )
    for start in range(0, len(next(iter(batch.values()))), size):
        with np.errstate(over="ignore"):
            piece = {name: x[start : start + size].astype("f4", "C") for name, x in batch.items()}
        for name, x in piece.items():
            if not np.isfinite(x).all():
                raise ValueError(f"the calibration data for {name!r} holds NaN or an infinity")
        yield piece


def ranges(
    model: onnx.ModelProto,
    translation: Translation,
    prepared: Graph,
    data: Iterable[Batch],
    method: str,
) -> dict[int, tuple[float, float]]:
    """The range of each node of `prepared`. Replaces the outputs of `model`."""
    watched, sample_bytes = {}, 0
    for index in range(len(prepared)):
        node = prepared.outline(index)
        tensor = translation.tensors.get(node.origin)
        if node.op != "output" and node.grid is None and tensor is not None:
            watched[index] = tensor, Observer(method), node.non_negative
            sample_bytes += 4 * math.prod(node.shape)
    shapes = {name: translation.shapes[index] for name, index in translation.inputs.items()}
    names = sorted({tensor for tensor, _, _ in watched.values()} - set(shapes))
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = Session(model, roundel.get_num_threads()) if names else None
    fixed = translation.batches[0] if len(translation.batches) == 1 else 0
    for batch in data:
        for piece in _pieces(batch, shapes, fixed or max(_RUN_BYTES // max(sample_bytes, 1), 1)):
            count = len(next(iter(piece.values())))
            # A model with a fixed batch gets repeats to fill it, which are not observed.
            feeds = {
                name: np.resize(x, (fixed or count, *x.shape[1:])) for name, x in piece.items()
            }
            if session is not None:
                feeds.update(zip(names, session.run(names, feeds), strict=True))
            for tensor, observer, _ in watched.values():
                try:
                    observer.observe(feeds[tensor][:count])
                except ValueError as error:
                    raise ValueError(f"tensor {tensor!r}: {error}") from error
    return {index: seen.range(positive) for index, (_, seen, positive) in watched.items()}
