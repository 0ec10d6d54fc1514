"""How well and how fast language models predict a text, beside the float model."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from roundel.io.progress import progress_bar
from roundel.torch._calibration.scoring import ROWS_AT_ONCE, summed_divergence

TIMED_STEPS = 16


@dataclass(frozen=True)
class Score:
    """One model's figures."""

    bytes: int
    perplexity: float
    kl_divergence: float
    prompt_tokens_per_second: float
    generated_tokens_per_second: float


@dataclass(frozen=True)
class Windows:
    """A text cut so that each token but the first is predicted once, from those in its window."""

    tokens: list[int]
    opening: list[int]
    context: int

    @property
    def predictions(self) -> int:
        """How many tokens are predicted."""
        return len(self.tokens) - 1

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each input, and the tokens that should follow its last positions."""
        step = self.context - len(self.opening)
        for start in range(0, self.predictions, step):
            part = self.tokens[start : start + step + 1]
            yield torch.tensor([self.opening + part[:-1]]), torch.tensor(part[1:])


@dataclass
class _Tally:
    model: nn.Module
    loss: float = 0.0
    divergence: float = 0.0
    best_rate: float = 0.0

    def predict(self, inputs: Tensor, count: int) -> Tensor:
        started = time.perf_counter()
        logits: Tensor = self.model(inputs, use_cache=False).logits
        self.best_rate = max(self.best_rate, inputs.numel() / (time.perf_counter() - started))
        return logits[0, -count:]

    def add(self, logits: Tensor, reference: Tensor, targets: Tensor) -> None:
        parts = (torch.split(tensor, ROWS_AT_ONCE) for tensor in (logits, reference, targets))
        for own, theirs, following in zip(*parts, strict=True):
            found = own.log_softmax(-1)
            self.loss -= float(found.gather(1, following[:, None]).sum())
            if logits is not reference:
                self.divergence += summed_divergence(theirs.log_softmax(-1), found)

    def finish(self, windows: Windows) -> Score:
        loss = self.loss / windows.predictions
        return Score(
            bytes=size_of(self.model),
            perplexity=math.inf if loss > 700 else math.exp(loss),
            kl_divergence=max(self.divergence / windows.predictions, 0.0),
            prompt_tokens_per_second=self.best_rate,
            generated_tokens_per_second=_generation_rate(self.model, windows),
        )


def threads() -> int:
    """Return the number of threads that the models run on."""
    return torch.get_num_threads()


def size_of(model: nn.Module) -> int:
    """Return the bytes of a model's weights, with tied ones counted once."""
    tensors = [value for key, value in model.state_dict().items() if "_extra_state" not in key]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


@torch.no_grad()
def score(
    model: nn.Module, others: Iterable[nn.Module], count: int, windows: Windows
) -> list[Score]:
    """Score `model`, then each of the `count` others against it.

    No prediction outlives its window, so the float model runs again for each batch of the others.
    A batch is closed once it is as large as that model.
    """
    scores: list[Score] = []
    remaining = iter(others)
    with progress_bar("Predicting", count * windows.predictions) as advance:
        while batch := _take(remaining, size_of(model)):
            reference = _Tally(model)
            _read_text(reference, batch, windows, advance)
            scores = scores or [reference.finish(windows)]
            scores += [tally.finish(windows) for tally in batch]
            batch.clear()
    return scores


def _take(models: Iterator[nn.Module], budget: int) -> list[_Tally]:
    batch = []
    while budget > 0 and (model := next(models, None)) is not None:
        batch.append(_Tally(model))
        budget -= size_of(model)
    return batch


def _read_text(
    reference: _Tally, others: Sequence[_Tally], windows: Windows, advance: Callable[[int], None]
) -> None:
    for inputs, targets in windows:
        expected = reference.predict(inputs, len(targets))
        reference.add(expected, expected, targets)
        for tally in others:
            tally.add(tally.predict(inputs, len(targets)), expected, targets)
            advance(len(targets))
        del expected


def _generation_rate(model: Any, windows: Windows) -> float:
    """The median over steps of greedy generation, which adds one token at a time to its cache."""
    times = []

    def note_time(_tokens: Tensor, logits: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return logits

    prompt = torch.tensor([(windows.opening + windows.tokens)[:1]])
    count = min(TIMED_STEPS + 1, windows.context)
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        num_beams=1,
        max_new_tokens=count,
        eos_token_id=None,
        use_cache=True,
        logits_processor=[note_time],
    )
    return 1 / statistics.median(after - before for before, after in itertools.pairwise(times))
