"""Between a checkpoint's tensors and the model's, which transformers renames, joins and splits."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import conversion_mapping, core_model_loading

from roundel._fold import Fold
from roundel._storage import Packed
from roundel._text import naming
from roundel.io.entries import Entry
from roundel.torch._inference import entries as tensors
from roundel.torch._inference.storage import cut, join
from roundel.torch._inference.tensor import QuantizedTensor, as_weight
from roundel.torch._survey import slots_of

_loading: Any = core_model_loading
_mapping: Any = conversion_mapping

Run = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Converted(NamedTuple):
    """One of the model's tensors, and the checkpoint's that it comes from."""

    entry: Entry
    sources: tuple[str, ...]
    is_rebuilt: bool = False  # Else it is only renamed.


def transforms_of(model: Any, *, legacy: bool = True) -> list[Any]:
    """What transformers does to a checkpoint as it loads it."""
    transforms: list[Any] = _mapping.get_model_conversion_mapping(model, add_legacy=legacy)
    return transforms


def targets(
    model: Any, names: Iterable[str], transforms: Sequence[Any]
) -> dict[str, tuple[str, str | None]]:
    """Each tensor's name in the model, and the pattern of the converter that takes it, if any."""
    renamings = [each for each in transforms if isinstance(each, _loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, _loading.WeightConverter)]
    own = {slot.name: slot for slot in slots_of(model)}
    found = {}
    for name in sorted(names, key=_loading.dot_natural_key):
        for rules in (renamings, converters), ([], []):
            target, pattern = _loading.rename_source_key(name, *rules, model.base_model_prefix, own)
            if target in own:
                found[name] = target, pattern
                break
        else:
            found[name] = name, None
    return found


def to_model(model: Any, entries: Sequence[Entry], transforms: Sequence[Any]) -> list[Converted]:
    """The entries under the model's names, and in its shapes. Nothing is read yet."""
    by_name = {entry.name: entry for entry in entries}
    converters = {
        pattern: each
        for each in transforms
        if isinstance(each, _loading.WeightConverter)
        for pattern in each.source_patterns
    }
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    result = []
    for name, (target, pattern) in targets(model, by_name, transforms).items():
        if pattern is None:
            result.append(Converted(replace(by_name[name], name=target), (name,)))
        else:
            groups[target][name] = pattern
    for target, patterns in groups.items():
        converter = converters[next(iter(patterns.values()))]
        run = partial(_convert, model, converter, target, patterns)
        made = _lazily(run, [by_name[name] for name in patterns])
        result += [Converted(entry, tuple(patterns), True) for entry in made]
    return result


def to_checkpoint(model: Any, entries: Sequence[Entry]) -> list[Converted]:
    """The inverse of `to_model`, for floats. It holds one block of the model at a time."""
    blocks: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        block = re.match(r".*?\.\d+\.|.*\.", entry.name)
        blocks[block[0] if block else ""].append(entry)
    run = partial(_loading.revert_weight_conversion, model)
    return [
        Converted(entry, tuple(source.name for source in block), True)
        for block in blocks.values()
        for entry in _lazily(run, block)
    ]


def _convert(
    model: Any, converter: Any, target: str, patterns: Mapping[str, str], given: Any
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for name, pattern in patterns.items():
        converter.add_tensor(target, name, pattern, given.pop(name))
    with _JoiningPacked():
        made = converter.convert(target, model=model, config=model.config)
    return {
        name: _whole(each[0] if isinstance(each, list) else each) for name, each in made.items()
    }


def _lazily(run: Run, sources: Sequence[Entry]) -> list[Entry]:
    """A run on the meta device gives the names and shapes. Each real result is held until read."""
    waiting: dict[str, Tensor] = {}

    def results(device: str) -> dict[str, Tensor]:
        with naming(f"tensor {sources[0].name!r}"):
            given = {entry.name: tensors.read(entry, device) for entry in sources}
            try:
                return run(given)
            except RuntimeError as error:
                raise ValueError(f"transformers cannot convert it: {error}") from error

    def take(name: str) -> Tensor:
        if name not in waiting:
            waiting.update(results("cpu"))
        return waiting.pop(name)

    return [tensors.describe(n, like, partial(take, n)) for n, like in results("meta").items()]


def _rows(tensor: Tensor) -> Packed[Tensor] | None:
    """The stored rows that a dense view shows."""
    if not (isinstance(tensor, QuantizedTensor) and tensor.ndim > 1 and tensor.is_contiguous()):
        return None
    width = tensor._storage.held.shape[1]
    if tensor.shape[-1] != width or tensor._offset % width:
        return None
    return cut(tensor._storage.weights, tensor._offset // width, tensor.numel() // width)


def _stacked(weights: Packed[Tensor], shape: Sequence[int], dtype: torch.dtype) -> QuantizedTensor:
    return as_weight(weights, dtype, Fold(tuple(shape), (len(shape) - 1,)))


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, QuantizedTensor) or tensor._fold() is not None:
        return tensor
    rows = _rows(tensor)
    return tensor.dequantize() if rows is None else _stacked(rows, tensor.shape, tensor.dtype)


class _JoiningPacked(TorchFunctionMode):
    """Keeps experts packed while they are stacked, where their bytes can be laid end to end."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.stack):
            axis = kwargs.get("dim", args[1] if len(args) > 1 else 0)
            pieces = [each.unsqueeze(axis) if func is torch.stack else each for each in args[0]]
            if (joined := _concatenate(pieces, axis % pieces[0].ndim)) is not None:
                return joined
        return func(*args, **kwargs)


def _concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor | None:
    if axis == pieces[0].ndim - 1 or any(_rows(piece) is None for piece in pieces):
        return None
    shape = torch.cat([torch.empty(piece.shape, device="meta") for piece in pieces], axis).shape
    outer = math.prod(shape[:axis])
    runs = [_rows(p.view(outer, -1, shape[-1])[at]) for at in range(outer) for p in pieces]
    joined = join([run for run in runs if run is not None]) if all(runs) else None
    return None if joined is None else _stacked(joined, shape, pieces[0].dtype)
