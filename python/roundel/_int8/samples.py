"""Finding a model's inputs in data that may come in batches and beside labels."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from roundel._arrays import Array, as_floats
from roundel._interop import is_tensor

Batch = dict[str, Array]
Shapes = Mapping[str, Sequence[int]]
"""Each input's declared shape, with 0 for a free size. It is empty if the rank is free too."""


def batches(calibration: Any, shapes: Shapes) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, and all of them. An iterable is read once."""
    if _is_array(calibration) or _is_one_batch(calibration, shapes):
        calibration = [calibration]
    elif isinstance(calibration, Mapping):
        calibration = in_mapping(calibration, shapes)
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(
            "calibration must be an array, a mapping of names to arrays, or an iterable of "
            f"those, not {type(calibration).__name__}"
        )
    found = chain.from_iterable(
        in_mapping(given, shapes) if isinstance(given, Mapping) else [given]
        for given in calibration
    )
    filled = (batch for given in found if (batch := _checked(given, shapes)))
    if (first := next(filled, None)) is None:
        raise ValueError("the calibration data holds no sample")
    return first, chain([first], filled)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _has_shape(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(
        size == (fixed or size) for size, fixed in zip(shape[1:], declared[1:], strict=True)
    )


def _fits(value: Any, declared: Sequence[int]) -> bool:
    """Whether this could be a batch of an input, or a stack of such batches."""
    if not hasattr(value, "shape"):
        return False
    if not declared:
        return len(value.shape) > 1
    return _has_shape(value.shape, declared) or _has_shape(value.shape[1:], declared)


def _is_one_batch(given: object, shapes: Shapes) -> bool:
    """Whether this is an array for each input, then perhaps labels, and not a list of batches."""
    if not isinstance(given, tuple | list) or not given:
        return False
    if len(shapes) > 1:
        return isinstance(given, tuple) or _is_array(given[0])
    (declared,) = shapes.values()
    first, *others = given
    if not _fits(first, declared):
        return False
    # In a list, an array of the same rank is more likely a batch of the wrong shape.
    ranks = () if isinstance(given, tuple) else (first.ndim,)
    return all(
        x.shape[:1] == first.shape[:1] and not _fits(x, declared) and x.ndim not in ranks
        for x in (x if _is_array(x) else np.asarray(x, object) for x in others)
    )


def in_mapping(given: Mapping[Any, Any], shapes: Shapes) -> Iterator[tuple[Any, ...]]:
    """The batches among named things that have a shape: each is one of them for each input."""
    keys = [_keys_for(name, given, shapes) for name in shapes]
    if len({len(series) for series in keys}) > 1:
        counts = dict(zip(shapes, map(len, keys), strict=True))
        raise ValueError(f"each input must have as many batches, but they have {counts}")
    return (tuple(given[key] for key in batch) for batch in zip(*keys, strict=True))


def _keys_for(name: str, given: Mapping[Any, Any], shapes: Shapes) -> list[Any]:
    """Those of an input's batches: by its name, with or without a number, or else by its shape."""
    if name in given:
        return [name]
    numbered = re.compile(rf"\d+[._/]{re.escape(name)}|{re.escape(name)}[._/]\d+")
    keys = [key for key in given if key not in shapes and numbered.fullmatch(str(key))]
    if not keys and len(shapes) == 1:
        keys = [key for key in given if len(given) == 1 or _fits(given[key], shapes[name])]
    if not keys:
        held = ", ".join(f"{key!r} {tuple(getattr(given[key], 'shape', ()))}" for key in given)
        raise ValueError(
            f"the data has {held or 'nothing':.300}, but the model's inputs are "
            f"{list(shapes)}: store an array of shape {shape_text(shapes[name])} as {name!r}"
        )
    # Two that differ only in a number may as well be inputs and their targets.
    is_pair = len(keys) == 2 and not numbered.fullmatch(str(keys[0])) and len(given) == 2
    is_pair = is_pair and given[keys[0]].shape == given[keys[1]].shape
    parts = {key: re.split(r"(\d+)", str(key)) for key in keys}
    texts = {tuple(split[::2]) for split in parts.values()}
    if is_pair or len(texts) > 1 or _varying(parts.values()) > 1:
        raise ValueError(
            f"the data is ambiguous: {', '.join(map(repr, keys)):.300} all have the "
            f"shape of the input {name!r}; store the right one under that name, or all of them "
            "joined if they are batches"
        )
    return sorted(keys, key=lambda key: [int(digits) for digits in parts[key][1::2]])


def _varying(rows: Iterable[Sequence[str]]) -> int:
    return sum(len(set(column)) > 1 for column in zip(*rows, strict=True))


def shape_text(declared: Sequence[int]) -> str:
    """An input's shape for a message."""
    return f"(N, {', '.join(str(size or 'any') for size in declared[1:]) or '...'})"


def _checked(given: Any, shapes: Shapes) -> Batch:
    """A batch by input name, without the labels that may follow; empty if it has no samples."""
    if not isinstance(given, tuple | list):
        given = [given]
    if len(given) < len(shapes):
        raise ValueError(
            f"a calibration batch has {len(given)} arrays, "
            f"but the model's inputs are {list(shapes)}"
        )
    batch = {}
    for (name, declared), value in zip(shapes.items(), given, strict=False):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
            raise ValueError(
                f"the calibration data for {name!r} is {value.dtype}, but must be floats, scaled "
                "as the model expects them"
            )
        x = as_floats(value, "calibration")
        is_stack = declared and _has_shape(x.shape[1:], declared)
        batch[name] = x.reshape(len(x) * x.shape[1], *x.shape[2:]) if is_stack else x
    counts = {name: len(x) if x.ndim else None for name, x in batch.items()}
    if None in counts.values() or len(set(counts.values())) > 1:
        raise ValueError(f"calibration arrays must share axis 0, but its sizes are {counts}")
    return batch if any(counts.values()) else {}
