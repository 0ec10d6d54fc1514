"""Train a small GPT from scratch with AdamW under several formats of state, and compare the losses.

A seed gives every format the same first weights and batches, so the difference from the first
format, taken seed by seed, is more precise than the losses themselves. The text is the source of
this Python's standard library: compare figures only within one run.
"""

import argparse
import functools
import math
import multiprocessing
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import roundel.torch.optim
from bench.small_gpt import HEAD_WIDTH, Corpus, Gpt, read_corpus


class Candidate(NamedTuple):
    state: str | tuple[str, str]
    rounding: str = "stochastic"

    @property
    def label(self) -> str:
        schemes = [self.state] if isinstance(self.state, str) else self.state
        return ", ".join(f"`{scheme}`" for scheme in schemes)


FOUR_BITS = ("e2m1:group=flat128", "float:exp=3,man=1,specials=fnu,group=flat128")
_NARROW: tuple[str | tuple[str, str], ...] = (
    "bfloat16",
    "fp8_e6",
    "fp8_e5",
    "fp8",
    "dynamic8",
    FOUR_BITS,
)
CANDIDATES = (
    Candidate("float32", "nearest"),
    *(Candidate(state, rounding) for state in _NARROW for rounding in ("stochastic", "nearest")),
)


class Outcome(NamedTuple):
    candidate: int
    seed: int
    loss: float
    bytes_per_parameter: float
    seconds: float


def _optimizer(
    model: torch.nn.Module, candidate: Candidate, options: argparse.Namespace, seed: int
) -> roundel.torch.optim.AdamW:
    return roundel.torch.optim.AdamW(
        model.parameters(),
        lr=options.lr,
        betas=(0.9, options.beta2),
        state=candidate.state,
        state_rounding=candidate.rounding,
        seed=seed,
    )


def _model(options: argparse.Namespace) -> Gpt:
    return Gpt(options.vocabulary, options.context, options.width, options.layers)


def _windows(
    words: NDArray[np.int32], starts: NDArray[np.int64], options: argparse.Namespace
) -> torch.Tensor:
    rows = words[starts[:, None] + np.arange(options.context + 1)]
    return torch.from_numpy(rows).to(options.device, torch.int64)


def _rate(steps: int, step: int) -> float:
    """Rises for a twentieth of the run, and falls to 0 as a cosine."""
    return min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


@torch.no_grad()
def _held_out_loss(model: Gpt, words: NDArray[np.int32], options: argparse.Namespace) -> float:
    count = options.held_out * options.batch
    starts = np.linspace(0, len(words) - options.context - 1, count, dtype=np.int64)
    batches = starts.reshape(-1, options.batch)
    return float(np.mean([model(_windows(words, batch, options)).item() for batch in batches]))


def _train(options: argparse.Namespace, corpus: Corpus, job: tuple[int, int]) -> Outcome:
    candidate, seed = job
    started = time.perf_counter()
    torch.set_num_threads(options.threads)
    torch.manual_seed(seed)
    model = _model(options).to(options.device)
    optimizer = _optimizer(model, options.candidates[candidate], options, seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(_rate, options.steps))
    batches = np.random.default_rng(seed).integers(
        len(corpus.train) - options.context, size=(options.steps, options.batch)
    )
    for starts in batches:
        optimizer.zero_grad()
        model(_windows(corpus.train, starts, options)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    loss = _held_out_loss(model, corpus.held_out, options)
    size = optimizer.state_bytes() / sum(parameter.numel() for parameter in model.parameters())
    return Outcome(candidate, seed, loss, size, time.perf_counter() - started)


def _outcomes(options: argparse.Namespace, corpus: Corpus) -> Iterator[Outcome]:
    candidates = range(len(options.candidates))
    jobs = [(candidate, seed) for seed in range(options.seeds) for candidate in candidates]
    work = functools.partial(_train, options, corpus)
    if options.jobs == 1:
        yield from map(work, jobs)
        return
    # The workers leave Ctrl-C to this process, which ends them as it leaves the block.
    with multiprocessing.get_context("spawn").Pool(
        min(options.jobs, len(jobs)), signal.signal, (signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        yield from pool.imap_unordered(work, jobs)


def _mean_and_spread(values: NDArray[np.float64], sign: str = "") -> str:
    spread = f" ± {values.std(ddof=1):.4f}" if len(values) > 1 else ""
    return f"{values.mean():{sign}.4f}{spread}"


def _print_table(candidates: Sequence[Candidate], outcomes: Sequence[Outcome]) -> None:
    rows = [sorted(o for o in outcomes if o.candidate == i) for i in range(len(candidates))]
    losses = np.array([[outcome.loss for outcome in row] for row in rows])
    print("| State | Rounding | Bytes per parameter | Held-out loss | Less the first row's |")
    print("|---|---|--:|--:|--:|")
    for index, candidate in enumerate(candidates):
        cells = [
            candidate.label,
            candidate.rounding,
            f"{rows[index][0].bytes_per_parameter:.2f}",
            _mean_and_spread(losses[index]),
            _mean_and_spread(losses[index] - losses[0], "+") if index else "",
        ]
        print(f"| {' | '.join(cells)} |")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.state_formats",
        description=__doc__,
        epilog="example: python -m bench.state_formats --try float32 nearest --try fp8 stochastic "
        "--try e4m3 e5m2 stochastic --device cuda --jobs 8",
    )
    add = parser.add_argument
    add(
        "--try",
        dest="tried",
        nargs="+",
        action="append",
        metavar="WORD",
        help="a format, in place of the default list: STATE ROUNDING, or MOMENTUM SECOND_MOMENT "
        "ROUNDING; give it once for each",
    )
    add("--device", default="cpu", help="where the model runs (default: %(default)s)")
    add("--lr", type=float, default=2e-3, help="the peak learning rate (default: %(default)s)")
    add("--beta2", type=float, default=0.999, help="default: %(default)s")
    for name, default, meaning in (
        ("seeds", 3, "train with seeds 0 to N - 1"),
        ("jobs", 1, "trainings at a time"),
        ("threads", 1, "threads of each training"),
        ("steps", 2000, "steps of each training"),
        ("batch", 16, "rows of a batch"),
        ("context", 128, "words of a row"),
        ("held-out", 64, "batches that the final loss is taken on"),
        ("vocabulary", 4096, "distinct words"),
        ("width", 128, f"width of the model, a multiple of {HEAD_WIDTH}"),
        ("layers", 4, "transformer blocks"),
    ):
        meaning += " (default: %(default)s)"
        add(f"--{name}", type=positive, default=default, metavar="N", help=meaning)
    return parser


def _candidate(words: list[str], options: argparse.Namespace) -> Candidate:
    """Takes a step with it, so that a bad one is refused before any training."""
    if len(words) not in (2, 3):
        raise ValueError("give one state or two, and then the rounding")
    candidate = Candidate(words[0] if len(words) == 2 else (words[0], words[1]), words[-1])
    layer = torch.nn.Linear(128, 128)
    layer(torch.ones(128)).sum().backward()
    _optimizer(layer, candidate, options, 0).step()
    return candidate


def _parse() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    if options.width % HEAD_WIDTH:
        parser.error(f"--width is {options.width}, but must be a multiple of {HEAD_WIDTH}")
    options.candidates = [] if options.tried else CANDIDATES
    for words in options.tried or ():
        try:
            options.candidates.append(_candidate(words, options))
        except ValueError as error:
            parser.error(f"--try {' '.join(words)}: {error}")
    return options


def main() -> None:
    options = _parse()
    corpus = read_corpus(options.vocabulary)
    count = sum(parameter.numel() for parameter in _model(options).parameters())
    print(
        f"{count / 1e6:.1f}M parameters, {options.steps} steps of {options.batch} x "
        f"{options.context} words, drawn from {len(corpus.train) / 1e6:.1f}M. "
        f"Mean and standard deviation over seeds: {options.seeds}.\n",
        flush=True,
    )
    outcomes = []
    for outcome in _outcomes(options, corpus):
        outcomes.append(outcome)
        candidate = options.candidates[outcome.candidate]
        where = f"seed {outcome.seed}, {candidate.label}, {candidate.rounding}"
        print(f"{where}: {outcome.loss:.4f} ({outcome.seconds:.0f} s)", file=sys.stderr, flush=True)
    _print_table(options.candidates, outcomes)


if __name__ == "__main__":
    main()
