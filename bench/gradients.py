"""Train a small GPT under DDP, with and without compressed gradients: the bytes sent, and the loss.

Every run has the same first weights and batches. The bytes are counted twice: by the hook, and by
Linux on the loopback interface, which adds the headers and whatever else the machine sends there.
"""

import argparse
import math
import os
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.small_gpt import Corpus, Gpt, read_corpus
from roundel.torch.distributed import CompressionState, compression_hook

VOCABULARY, CONTEXT, WIDTH, LAYERS = 1024, 32, 64, 2
BATCH, HELD_OUT = 4, 256  # Rows on each rank.
INTERVAL = 20  # The steps of a point on a curve.
LOOPBACK = Path("/sys/class/net/lo/statistics/tx_bytes")


class Run(NamedTuple):
    label: str
    losses: list[float]
    held_out: float
    counted: float | None  # Bytes of a step, over all ranks.
    on_loopback: float | None


def _windows(words: NDArray[np.int32], starts: NDArray[np.int64]) -> torch.Tensor:
    return torch.from_numpy(words[starts[:, None] + np.arange(CONTEXT + 1)]).long()


def _total(value: float) -> float:
    total = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item()


def _train(corpus: Corpus, scheme: str | None, feedback: bool, steps: int, seed: int) -> Run:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    model = DistributedDataParallel(Gpt(VOCABULARY, CONTEXT, WIDTH, LAYERS))
    state, label = None, "float32, plain DDP"
    if scheme is not None:
        state = CompressionState(model, scheme, error_feedback=feedback, seed=seed)
        model.register_comm_hook(state, compression_hook)
        label = f"{scheme}, {'error feedback' if feedback else 'stochastic'}"
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min(1, 20 * (i + 1) / steps) * (1 + math.cos(math.pi * i / steps)) / 2
    )
    size = steps // INTERVAL, INTERVAL, BATCH
    starts = np.random.default_rng([seed, rank]).integers(len(corpus.train) - CONTEXT, size=size)
    losses, readings = [], []
    for batches in starts:
        summed = 0.0
        for batch in batches:
            optimizer.zero_grad()
            loss = model(_windows(corpus.train, batch))
            loss.backward()
            optimizer.step()
            schedule.step()
            summed += loss.item()
        losses.append(_total(summed) / (ranks * INTERVAL))
        if LOOPBACK.exists():
            readings.append(int(LOOPBACK.read_text()))
    spread = np.linspace(0, len(corpus.held_out) - CONTEXT - 1, HELD_OUT * ranks, dtype=np.int64)
    with torch.no_grad():
        held_out = _total(model(_windows(corpus.held_out, spread[rank::ranks])).item()) / ranks
    counted = None if state is None else _total(state.bytes_sent) / steps
    # The median leaves out the bursts of other programs.
    on_loopback = statistics.median(np.diff(readings).tolist()) / INTERVAL if readings else None
    return Run(label, losses, held_out, counted, on_loopback)


def _print_table(runs: list[Run]) -> None:
    count = sum(each.numel() for each in Gpt(VOCABULARY, CONTEXT, WIDTH, LAYERS).parameters())
    ring = 2 * (dist.get_world_size() - 1) * 4 * count
    print(f"{count:,} parameters. A float32 ring all-reduce sends {ring:,} bytes a step.\n")
    print("| Gradients | Counted, of a ring's | On loopback, of plain DDP's | Held-out loss |")
    print("|---|--:|--:|--:|")
    for run in runs:
        sizes = (run.counted, ring), (run.on_loopback, runs[0].on_loopback)
        cells = [f"{own:,.0f} ({own / base:.1%})" if own and base else "" for own, base in sizes]
        print(f"| {run.label} | {' | '.join(cells)} | {run.held_out:.4f} |")


def _plot(runs: list[Run], path: Path) -> None:
    figure = Figure((10, 3.8), layout="constrained")
    curves, differences = figure.subplots(1, 2)
    steps = INTERVAL * np.arange(1, len(runs[0].losses) + 1)
    for index, run in enumerate(runs):
        curves.plot(
            steps, run.losses, "--" if index else "-", lw=1.3 if index else 4, label=run.label
        )
        differences.plot(steps, np.subtract(run.losses, runs[0].losses), lw=1.3)
    curves.set_title(f"Training loss on {dist.get_world_size()} ranks, mean of {INTERVAL} steps")
    curves.legend()
    differences.set_title("Less plain DDP's")
    for axes in figure.axes:
        axes.set(xlabel="step", ylabel="nats per word")
        axes.grid(alpha=0.3)
    figure.savefig(path, format="png", dpi=100)


def _parse() -> argparse.Namespace:
    command = "torchrun --nproc-per-node 4 --master-addr 127.0.0.1 -m bench.gradients"
    parser = argparse.ArgumentParser(prog=command, description=__doc__)
    add = parser.add_argument
    schemes = ["int8:group=128", "int4:group=128"]
    add("--schemes", nargs="+", default=schemes, metavar="SCHEME", help="default: %(default)s")
    add("--steps", type=int, default=300, metavar="N", help="default: %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--plot", type=Path, default="gradients.png", metavar="PNG", help="default: %(default)s")
    options = parser.parse_args()
    if options.steps < 2 * INTERVAL or options.steps % INTERVAL:
        parser.error(f"--steps is {options.steps}, but must be {INTERVAL} times 2 or more")
    if not options.plot.parent.is_dir() or options.plot.is_dir():
        parser.error(f"--plot is {options.plot}, but must be a file in a folder that exists")
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        parser.error("start this with torchrun, on two ranks or more")
    return options


def main() -> None:
    options = _parse()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    corpus = read_corpus(VOCABULARY)
    cases = [(None, False), *((each, way) for each in options.schemes for way in (False, True))]
    runs = [_train(corpus, *case, options.steps, options.seed) for case in cases]
    if dist.get_rank() == 0:
        _print_table(runs)
        _plot(runs, options.plot)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
