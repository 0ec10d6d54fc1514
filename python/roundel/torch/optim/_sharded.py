"""The fused optimizers on DTensors: norms over all ranks, and state as one process would have it.

A rank keeps the state of its own values, in plain tensors, in blocks that start at its first value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._scheme import Scheme
from roundel.torch.optim import _engine, _moments, _ranks
from roundel.torch.optim._ranks import Shard

_LARGEST_BLOCK = 2048


def local_part(parameter: Any, key: int, shards: dict[int, Shard]) -> tuple[Tensor, Tensor, int]:
    """The weight, gradient and offset that this rank is about to step. Adds to `shards`."""
    shards[key] = shard = Shard(parameter)
    gradient = _ranks.settled_gradient(parameter)
    torch.autograd.graph.increment_version(parameter)
    return _ranks.local(parameter), _ranks.local(gradient), shard.offset


def with_whole_norms(group: _engine.Group, shards: Mapping[int, Shard]) -> _engine.Group:
    """Give each parameter whose key is in `shards` the sums of squares of the whole tensor."""
    settings, given = group
    if settings.rule not in ("lamb", "lars") and not settings.max_update_ratio:
        return group
    parameters = [_engine.Parameter(*fields) for fields in given]
    alike: dict[object, list[int]] = {}
    for index, parameter in enumerate(parameters):
        if (shard := shards.get(parameter.key)) is not None and shard.cuts:
            alike.setdefault((shard.mesh, *shard.cuts), []).append(index)
    for indices in alike.values():
        some = [parameters[index] for index in indices]
        totals = shards[some[0].key].total(_engine.measure(settings, some))
        for index, squares in zip(indices, totals, strict=True):
            parameters[index] = parameters[index]._replace(squares=squares)
    return settings, parameters


def _holds_whole_blocks(shard: Shard, scheme: Scheme) -> bool:
    """Whether the ranks' bytes, end to end, are those of one process."""
    borders, sizes = shard.borders(), _engine.buffer_sizes(scheme, _LARGEST_BLOCK)
    return borders is not None and all(
        before * _LARGEST_BLOCK == size * border
        for border in borders
        for before, size in zip(_engine.buffer_sizes(scheme, border), sizes, strict=True)
    )


def _byte_ranges(shard: Shard, scheme: Scheme, count: int) -> list[slice]:
    starts, sizes = (_engine.buffer_sizes(scheme, n) for n in (shard.offset, count))
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]


def _moment(state: Mapping[str, Any], name: str, names: _moments.Names) -> _moments.Moment:
    return _moments.Moment(name, Scheme(state[f"{name}_scheme"]), name == names.second_moment)


def _stored(state: Mapping[str, Any], names: _moments.Names) -> Sequence[str]:
    return [name for name in names if name is not None and _moments.is_stored(state, name)]


def saved(state: Mapping[str, Any], names: _moments.Names, parameter: Any) -> dict[str, Any]:
    """DTensors whose wholes do not depend on the ranks. One moment at a time is gathered."""
    shard, mine, result = Shard(parameter), _ranks.local(parameter), dict(state)
    for name in _stored(state, names):
        if state.get(name) is not None:
            result[name] = shard.spread(state[name])
            continue
        moment, keys = _moment(state, name, names), _moments.keys_of(name)[2:]
        gathered: dict[str, Any] = {}
        if _holds_whole_blocks(shard, moment.scheme):
            sizes = _engine.buffer_sizes(moment.scheme, parameter.numel())
            places = _byte_ranges(shard, moment.scheme, mine.numel())
            for key, size, place in zip(keys, sizes, places, strict=True):
                if size or key == keys[0]:
                    part = torch.zeros(size, dtype=torch.uint8, device=mine.device)
                    if mine.numel():
                        part[place] = state[key]
                    gathered[key] = shard.joined(part)
        else:
            values = shard.spread(_moments.decoded(state, name, mine.shape))
            moment.store(gathered, _ranks.whole(values).cpu().contiguous())
        result |= {key: shard.spread_flat(gathered[key]) for key in keys if key in gathered}
    # torch gathers the entries in turn, and an empty shard has had fewer of them.
    return dict(sorted(result.items()))


def loaded(state: Mapping[str, Any], names: _moments.Names, parameter: Any) -> dict[str, Any]:
    """This rank's part of the state of the whole parameter."""
    shard, count, result = Shard(parameter), _ranks.local(parameter).numel(), dict(state)
    for name in _stored(state, names):
        if state.get(name) is not None:
            result[name] = shard.part(state[name]).clone(memory_format=torch.contiguous_format)
            continue
        moment, keys = _moment(state, name, names), _moments.keys_of(name)[2:]
        if _holds_whole_blocks(shard, moment.scheme):
            places = zip(keys, _byte_ranges(shard, moment.scheme, count), strict=True)
            result |= {key: state[key][place].clone() for key, place in places if key in state}
        else:
            values: Tensor = shard.part(_moments.decoded(state, name, shard.shape))
            moment.store(result, values.contiguous())
    return result
