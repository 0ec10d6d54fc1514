"""Fine-tune a language model with torch's float32 AdamW and with Roundel's 8-bit AdamW.

Both runs start from the same weights, and see the same batches and dropout masks. Prints their
losses, the size of their state and the time of their steps, and plots both curves.
Needs transformers and matplotlib.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import language_model
import roundel.torch.optim

HELD_OUT_ROWS = 32
EVALUATIONS = 4
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch float32": functools.partial(torch.optim.AdamW, fused=True),
    "Roundel 8-bit": functools.partial(roundel.torch.optim.AdamW, seed=0),
}


@dataclass
class Run:
    name: str
    losses: list[float] = field(default_factory=list)
    held_out: dict[int, float] = field(default_factory=dict)
    """The loss after so many steps."""
    step_seconds: list[float] = field(default_factory=list)
    bytes_per_parameter: float = 0.0

    def figures(self) -> dict[str, float]:
        last = max(1, len(self.losses) // 10)
        return {
            f"training loss, last {last} steps": statistics.fmean(self.losses[-last:]),
            "held-out loss": self.held_out[len(self.losses)],
            "state, bytes per parameter": self.bytes_per_parameter,
            "optimizer step, ms": 1e3 * statistics.median(self.step_seconds),
        }


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    logits = model(rows[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    return sum(len(part) * loss_of(model, part).item() for part in rows.chunk(8)) / len(rows)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    if isinstance(optimizer, roundel.torch.optim.AdamW):
        return optimizer.state_bytes()
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())


def train(
    name: str, model: nn.Module, optimizer: torch.optim.Optimizer, batches: Tensor, held_out: Tensor
) -> Run:
    run = Run(name, held_out={0: evaluate(model, held_out)})
    steps = len(batches)
    stops = {steps * (part + 1) // EVALUATIONS for part in range(EVALUATIONS)}
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    torch.manual_seed(0)  # For the dropout masks.
    for step, batch in enumerate(batches, 1):
        loss = loss_of(model.train(), batch)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        started = time.perf_counter()
        optimizer.step()
        run.step_seconds.append(time.perf_counter() - started)
        schedule.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())
        if step in stops:
            run.held_out[step] = evaluate(model, held_out)
            print(f"{name}, step {step}: held-out loss {run.held_out[step]:.4f}", flush=True)
    count = sum(parameter.numel() for parameter in model.parameters())
    run.bytes_per_parameter = state_bytes(optimizer) / count
    return run


def fine_tune(name: str, options: argparse.Namespace) -> Run:
    model, rows = language_model.load(options)
    # The last tenth of the text is never trained on.
    training, rest = rows.tensor_split([len(rows) - len(rows) // 10])
    held_out = rest[:: max(1, len(rest) // HELD_OUT_ROWS)][:HELD_OUT_ROWS]
    generator = torch.Generator().manual_seed(0)
    order = torch.randint(len(training), (options.steps, options.batch), generator=generator)
    optimizer = OPTIMIZERS[name](model.parameters(), lr=options.lr)
    return train(name, model, optimizer, training[order], held_out)


def print_table(plain: Run, narrow: Run) -> None:
    print(f"\n{'':30}{plain.name:>15}{narrow.name:>15}{'difference':>12}")
    for (label, theirs), ours in zip(
        plain.figures().items(), narrow.figures().values(), strict=True
    ):
        digits = 4 if "loss" in label else 2
        print(f"{label:30}{theirs:15.{digits}f}{ours:15.{digits}f}{ours / theirs - 1:+12.2%}")


def _running_mean(values: Sequence[float], window: int) -> list[float]:
    ends = range(1, len(values) + 1)
    return [statistics.fmean(values[max(0, end - window) : end]) for end in ends]


def plot(plain: Run, narrow: Run, title: str) -> Figure:
    """The curves, and their difference, which is too small to see beside them."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(title)
    training, held_out, difference = figure.subplots(1, 3)
    steps = range(1, len(plain.losses) + 1)
    window = max(1, len(steps) // 10)
    for run, style, width in ((plain, "-", 3), (narrow, "--", 1.5)):
        training.plot(steps, _running_mean(run.losses, window), style, lw=width, label=run.name)
        held_out.plot(list(run.held_out), list(run.held_out.values()), f".{style}", lw=width)
    excess = [100 * (b / a - 1) for a, b in zip(plain.losses, narrow.losses, strict=True)]
    difference.plot(steps, excess, color="C2", lw=1)
    training.set(title=f"Training loss, mean of {window} steps", ylabel="nats per token")
    training.legend()
    held_out.set(title="Held-out loss", ylabel="nats per token")
    difference.set(title="8-bit against float32, loss of each batch", ylabel="difference, %")
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = language_model.argument_parser(__doc__, steps=200)
    parser.add_argument(
        "--plot", type=Path, default="finetune.png", metavar="PNG", help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    if not options.plot.parent.is_dir() or options.plot.is_dir():
        sys.exit(f"error: --plot is {options.plot}, but must be a file in a folder that exists")
    plain, narrow = (fine_tune(name, options) for name in OPTIMIZERS)
    print_table(plain, narrow)
    plot(plain, narrow, f"AdamW on {options.model}").savefig(options.plot, format="png", dpi=110)
    print(f"\nWrote {options.plot}")


if __name__ == "__main__":
    main()
