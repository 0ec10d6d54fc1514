"""Calibration text that a causal language model writes for itself."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._fit import CALIBRATION_TOKENS
from roundel.io.progress import progress_bar
from roundel.torch._calibration.batches import Batch
from roundel.torch._calibration.openings import openings

WINDOW = 512

_LENGTH, _MOST_ROWS, _CACHE_BYTES = 256, 64, 2 << 30
_BATCH_TOKENS, _PROBE_TOKENS = 2048, 64


def choose(
    model: Any, tokenizer: Any, given: Sequence[int] | None, count: int | None, seed: int
) -> Tensor:
    """The tokens to calibrate on: some of those `given`, or else the model's own."""
    widths = (getattr(each, "in_features", 0) for each in model.modules())
    count = count or max(CALIBRATION_TOKENS, *widths)  # A Hessian needs one for each input.
    return (
        write(model, tokenizer, count, seed)
        if given is None
        else _spread(torch.tensor(given), count)
    )


def probe(model: Any) -> Batch:
    """A few tokens, to see which layers a text reaches."""
    words = model.config.get_text_config().vocab_size
    return as_batches(model, torch.linspace(0, words - 1, _PROBE_TOKENS).long())[0]


def window_of(model: Any) -> int:
    """The tokens in a row of a batch."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(WINDOW, limit) if limit and limit > 1 else WINDOW


def as_batches(model: Any, tokens: Tensor, opening: Sequence[int] = ()) -> list[Batch]:
    """A text, cut into windows that each begin with `opening`."""
    window, first = window_of(model) - len(opening), torch.tensor(opening, dtype=tokens.dtype)
    whole = len(tokens) // window * window
    rows = torch.split(tokens[:whole].view(-1, window), max(1, _BATCH_TOKENS // window))
    return [
        Batch((), {"input_ids": torch.cat([first.expand(len(x), -1), x], 1).to(model.device)})
        for x in (*rows, tokens[None, whole:])
        if x.numel()
    ]


def _spread(tokens: Tensor, count: int) -> Tensor:
    """At most `count` tokens of a text, in whole windows from all over it."""
    if len(tokens) <= count:
        return tokens
    pieces = -(-count // WINDOW)
    step = max(len(tokens) // pieces, WINDOW)
    return torch.cat([tokens[at * step :][:WINDOW] for at in range(pieces)])[:count]


def opening_of(tokenizer: Any) -> list[int]:
    """The token with which a tokenizer begins every text, if there is one."""
    first: list[int] = [] if tokenizer is None else tokenizer.encode("a")[:1]
    return first if first and first[0] == tokenizer.bos_token_id else []


@torch.no_grad()
def write(model: Any, tokenizer: Any, count: int, seed: int) -> Tensor:
    """`count` tokens of short texts, end to end. With no tokenizer, each starts at random."""
    config = model.config.get_text_config()
    length = min(_LENGTH, window_of(model), count)
    heads = getattr(config, "num_attention_heads", None) or 1
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    per_row = 2 * config.num_hidden_layers * config.hidden_size * share * 4
    needed = -(-count // length)
    most = max(1, min(_MOST_ROWS, int(_CACHE_BYTES // (per_row * length))))
    rows = -(-needed // -(-needed // most))
    prompts = _prompts(tokenizer, config.vocab_size, seed)
    generator = torch.Generator().manual_seed(seed)
    with progress_bar("Writing calibration text", needed * length) as advance:
        texts = [
            _write_rows(model, prompts, (min(rows, needed - first), length), generator, advance)
            for first in range(0, needed, rows)
        ]
    return torch.cat(texts).flatten()[:count]


def _prompts(tokenizer: Any, words: int, seed: int) -> Iterator[list[int]]:
    rng = random.Random(seed)
    for text, is_request in openings(seed):
        if tokenizer is None:
            yield [rng.randrange(words)]
        elif is_request and tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            yield tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        else:
            yield tokenizer.encode(text) or [rng.randrange(words)]


def _write_rows(
    model: Any,
    prompts: Iterator[list[int]],
    shape: tuple[int, int],
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> Tensor:
    """Prompts are fed a token at a time, so no row needs padding, and one that ends starts anew."""
    rows, length = shape
    ends = model.generation_config.eos_token_id
    ends = set(ends) if isinstance(ends, list) else {ends}
    pending = [next(prompts)[::-1] for _ in range(rows)]

    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        cumulative = logits.float().softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise ValueError("the model's outputs are not finite, so it cannot write any text")
        draws = torch.rand(rows, 1, generator=generator).to(logits.device) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, draws).flatten().tolist()
        for row, forced in enumerate(pending):
            if forced:
                tokens[row] = forced.pop()
            elif tokens[row] in ends:
                forced += next(prompts)[::-1]
        advance(rows)
        chosen = torch.tensor(tokens, device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1.0)

    first = torch.tensor([[forced.pop()] for forced in pending], device=model.device)
    advance(rows)
    # The model's own settings, such as a penalty on repeats, would make the text less like its own.
    model.generation_config, own = type(model.generation_config)(), model.generation_config
    try:
        written: Tensor = model.generate(
            first,
            attention_mask=torch.ones_like(first),
            max_new_tokens=max(length - 1, 1),
            logits_processor=[choose],
            use_cache=True,
        )
    finally:
        model.generation_config = own
    return written[:, :length].cpu()
