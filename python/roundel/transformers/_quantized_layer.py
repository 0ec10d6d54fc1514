"""One layer of a QuantizedCache: blocks of packed tokens, and then the latest ones in floats."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from roundel._scheme import Scheme
from roundel.transformers import _blocks
from roundel.transformers._blocks import BLOCK, Blocks
from roundel.transformers._growth import extend

RECENT = 32  # A block is packed once this many tokens follow it.
_PICKLE_VERSION = 1


class Floats(NamedTuple):
    """Both are [batch, heads, tokens, width]."""

    keys: Tensor
    values: Tensor

    @property
    def tokens(self) -> int:
        return self.keys.shape[2]

    def cut(self, first: int, end: int | None = None) -> "Floats":
        return Floats(self.keys[:, :, first:end], self.values[:, :, first:end])

    def then(self, later: "Floats") -> "Floats":
        return Floats(*(torch.cat(pair, 2) for pair in zip(self, later, strict=True)))

    def clone(self) -> "Floats":
        return Floats(*(x.clone(memory_format=torch.contiguous_format) for x in self))

    def select(self, sequences: Tensor) -> "Floats":
        return Floats(*(x.index_select(0, sequences.to(x.device)) for x in self))


class QuantizedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """A layer that attends to all earlier tokens."""

    is_sliding = False
    is_croppable = True
    recent: Floats  # Once it is initialized.

    def __init__(self, schemes: tuple[Scheme, Scheme]) -> None:
        self.schemes = schemes
        QuantizedLayer.reset(self)

    def reset(self) -> None:
        self.is_initialized = False
        vars(self).pop("recent", None)
        self.blocks: Blocks | None = None
        self.forgotten = 0  # Tokens before the blocks.
        # Where the last block that was cropped began, and its tokens as they were first decoded.
        self.reopened: tuple[int, Floats] | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        for scheme, states in zip(self.schemes, (key_states, value_states), strict=True):
            _check_fits(scheme, states)
        self.recent = Floats(key_states.detach(), value_states.detach()).cut(0, 0).clone()
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Store new tokens, and give all that they may attend to. They themselves are exact."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        first = self.get_mask_sizes(0)[1]
        recent = self.recent.then(Floats(key_states, value_states))
        keys, values = self._decode(first, recent)
        given = options.get("kwargs")
        self.commit(*recent, given.get("position_ids") if isinstance(given, Mapping) else None)
        return keys, values

    def make_room(self, x: Tensor, heads: int, width: int) -> tuple[Tensor, Tensor, int]:
        """The recent keys and values, longer by the tokens of `x`, and the position of those."""
        batch, tokens, _ = x.shape
        if not self.is_initialized:
            nothing = x.new_empty(batch, heads, 0, width)
            self.lazy_initialization(nothing, nothing)
        keys, values = self.recent
        position = keys.shape[2]
        spare = max(0, RECENT + BLOCK - position - tokens)
        return extend(keys, 2, tokens, spare), extend(values, 2, tokens, spare), position

    def commit(self, keys: Tensor, values: Tensor, positions: object) -> None:
        """Take these as the recent tokens, and pack the older ones."""
        recent = Floats(keys, values)
        if (count := (keys.shape[2] - RECENT) // BLOCK * BLOCK) <= 0:
            self.recent = recent
            return
        start = self._packed_end()
        length = start + recent.tokens
        needed = max(self.forgotten, self._first_needed(length) // BLOCK * BLOCK)
        blocks, skipped = self._blocks_from(needed), min(max(needed - start, 0), count)
        if skipped < count:
            firsts = _first_tokens(positions, length, keys) - start - skipped
            blocks = _blocks.append(blocks, *recent.cut(skipped, count), self.schemes, firsts)
        self.blocks, self.forgotten = blocks, min(needed, start + count)
        self.recent = recent.cut(count).clone()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop was given {tokens_to_remove}, but takes a negative number of tokens"
            )
        if not tokens_to_remove or not self.is_initialized:
            return
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        if self._window_start(length) < self.forgotten:
            raise RuntimeError(
                f"cannot crop to {length} tokens, as the first {self.forgotten} have left the "
                "sliding window: call activate_past_recording before adding those to be cropped"
            )
        if self.reopened is not None:
            start, kept = self.reopened
            self.reopened = (start, kept.cut(0, length - start)) if length > start else None
        if length >= self._packed_end():
            self.recent = self.recent.cut(0, length - self._packed_end())
        else:
            self._reopen(length)

    def _reopen(self, length: int) -> None:
        """A key's scale is shared along its block, so a part of a block must go back to floats.

        Going back to one prefix again and again must not round its last tokens more each time.
        """
        assert self.blocks is not None
        start, whole = length // BLOCK * BLOCK, (length - self.forgotten) // BLOCK
        nothing = self.recent.cut(0, 0)
        recent = _decoded(self.blocks.cut(whole, whole + 1), nothing).cut(0, length - start)
        if self.reopened is not None and self.reopened[0] == start:
            kept = self.reopened[1]
            recent = kept.then(recent.cut(kept.tokens))
        self.blocks, self.recent = self.blocks.cut(0, whole), recent.clone()
        self.reopened = start, self.recent

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self.is_initialized:
            return
        self.recent = self.recent.select(beam_idx)
        if self.blocks is not None:
            self.blocks = self.blocks.select(beam_idx)
        if self.reopened is not None:
            self.reopened = self.reopened[0], self.reopened[1].select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self.reorder_cache(self._sequences()[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.reorder_cache(self._sequences().repeat_interleave(repeats))

    def get_seq_length(self) -> int:
        return self._packed_end() + self.recent.tokens if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = QuantizedLayer.get_seq_length(self)
        first = self._window_start(length)
        return length - first + query_length, first

    def get_max_length(self) -> int:
        return -1

    @property
    def keys(self) -> Tensor | None:
        """A decoded copy, like `values`. Some models read their cross-attention's this way."""
        return self._decode(self.forgotten, self.recent).keys if self.is_initialized else None

    @keys.setter
    def keys(self, _: object) -> None:
        _refuse_assignment()

    @property
    def values(self) -> Tensor | None:
        return self._decode(self.forgotten, self.recent).values if self.is_initialized else None

    @values.setter
    def values(self, _: object) -> None:
        _refuse_assignment()

    def tensors(self) -> list[Tensor]:
        """All that hold its keys and values."""
        floats = [*self.recent] if self.is_initialized else []
        floats += self.reopened[1] if self.reopened is not None else ()
        return floats + (self.blocks.tensors() if self.blocks is not None else [])

    def _window_start(self, length: int) -> int:
        """The first token that the one after `length` attends to."""
        return 0

    def _first_needed(self, length: int) -> int:
        return 0

    def _packed_end(self) -> int:
        return self.forgotten + (0 if self.blocks is None else self.blocks.tokens)

    def _sequences(self) -> Tensor:
        return torch.arange(len(self.recent.keys), device=self.recent.keys.device)

    def _blocks_from(self, token: int) -> Blocks | None:
        if self.blocks is None or (first := (token - self.forgotten) // BLOCK) == 0:
            return self.blocks
        return self.blocks.cut(first, self.blocks.tokens // BLOCK)

    def _decode(self, first: int, recent: Floats) -> Floats:
        """From token `first` on."""
        start = min(first // BLOCK * BLOCK, self._packed_end())
        return _decoded(self._blocks_from(start), recent).cut(first - start)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version", None)) != _PICKLE_VERSION:
            raise ValueError(
                f"this QuantizedCache was pickled in version {version!r:.20} of the format, but "
                f"this Roundel reads version {_PICKLE_VERSION}: upgrade it"
            )
        vars(self).update(state)


class SlidingQuantizedLayer(QuantizedLayer):  # type: ignore[no-untyped-call]
    """A layer that attends to a window, and forgets whole blocks once they have left it."""

    is_sliding = True

    def __init__(self, schemes: tuple[Scheme, Scheme], sliding_window: int) -> None:
        QuantizedLayer.__init__(self, schemes)
        self.sliding_window, self.record_past = sliding_window, False

    def activate_past_recording(self, *_: Any, **__: Any) -> None:
        """From now on, only `crop` forgets."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        first = min(self.get_mask_sizes(0)[1] // BLOCK * BLOCK, self._packed_end())
        self.blocks, self.forgotten = self._blocks_from(first), first

    def get_max_length(self) -> int:
        return self.sliding_window

    def _window_start(self, length: int) -> int:
        return max(length - self.sliding_window + 1, 0)

    def _first_needed(self, length: int) -> int:
        return 0 if self.record_past else self._window_start(length)


def _decoded(blocks: Blocks | None, recent: Floats) -> Floats:
    if blocks is None:
        return recent
    count = blocks.tokens
    whole = Floats(*(x.new_empty(*x.shape[:2], count + x.shape[2], x.shape[3]) for x in recent))
    blocks.decode_into(*whole.cut(0, count))
    for target, source in zip(whole, recent, strict=True):
        target[:, :, count:] = source
    return whole


def _first_tokens(positions: object, length: int, keys: Tensor) -> Tensor:
    """Where each sequence begins, after any padding. Most heads attend heavily to that token."""
    batch = len(keys)
    if isinstance(positions, Tensor) and positions.ndim == 2 and len(positions) in (1, batch):
        last = positions[:, -1].to(keys.device, torch.int64)
        return (length - 1 - last).clamp(min=0).expand(batch)
    return keys.new_zeros(batch, dtype=torch.int64)


def _check_fits(scheme: Scheme, states: Tensor) -> None:
    if (
        states.ndim != 4
        or not states.is_floating_point()
        or not all(states.shape[:2])
        or not states.shape[3]
    ):
        raise ValueError(
            f"this model caches {states.dtype} of shape {tuple(states.shape)}, but QuantizedCache "
            "holds floats of [batch, heads, tokens, width]"
        )
    group, width = scheme._fields.grouping, states.shape[3]
    if group.length > width or (group.kind == "flat" and width % group.length):
        raise ValueError(
            f"{scheme} has groups of {group.length} values, which do not suit this model's heads "
            f"of {width}: give it a group that divides {width}"
        )


def _refuse_assignment() -> NoReturn:
    raise TypeError("a QuantizedCache's keys and values cannot be assigned: use its update or crop")
