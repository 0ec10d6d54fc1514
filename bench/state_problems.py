"""Train small problems under each optimizer state format, and print the error that is left.

Every problem fits a weight to a known one. Its error is a share of the error at the start, so 1 is
untrained. A seed gives every format the same data.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from bench.state_formats import positive
from roundel.compat.bitsandbytes import optim as bitsandbytes
from roundel.torch import optim

Maker: TypeAlias = Callable[..., Any]
"""Makes an optimizer of a list of weights and `lr`."""

SIDE = 128


class Task(NamedTuple):
    """`gradient` takes the weight's distance from `goal`, as does `error`."""

    start: Tensor
    goal: Tensor
    gradient: Callable[[Tensor], Tensor]
    error: Callable[[Tensor], Tensor] = lambda miss: miss.square().mean()
    rate: float = 1e-3


def _regression(miss: Tensor, noise: float, scales: Tensor | float = 1.0) -> Tensor:
    x = torch.randn(32, miss.shape[1]) * scales
    return (x @ miss.T + noise * torch.randn(32, len(miss))).T @ x / 32


def _from_zero(gradient: Callable[[Tensor], Tensor], rows: int = SIDE) -> Task:
    goal = 0.03 * torch.randn(rows, SIDE * SIDE // rows)
    return Task(torch.zeros_like(goal), goal, gradient)


def noisy() -> Task:
    """Nothing is badly scaled, and noise sets the error: this one measures precision."""
    return _from_zero(lambda miss: _regression(miss, 0.5))


def raw_feature() -> Task:
    """One input column is up to a million, and the error is that of the others."""
    x = torch.randn(256, SIDE // 2)
    x[:, 0] = 1e6 * torch.rand(256)
    moments = x.T @ x / 256
    task = _from_zero(lambda miss: miss @ moments, 2 * SIDE)
    task.goal[:, 0] = 0
    return task._replace(error=lambda miss: miss[:, 1:].square().mean())


def spread(decades: int) -> Task:
    """Badly scaled outputs: 16 rows share a block, and their gradients span 10^decades."""
    scales = torch.logspace(-5, decades - 5, 16).repeat(SIDE * SIDE // 256)[:, None]
    return _from_zero(lambda miss: scales * _regression(miss, 0.5), len(scales))


def embedding() -> Task:
    """Rows of 16 are drawn by Zipf's law, so most have no gradient at most steps."""
    odds = 1 / (1 + torch.randperm(SIDE * SIDE // 16))

    def gradient(miss: Tensor) -> Tensor:
        rows = torch.multinomial(odds, 256, replacement=True)
        errors = miss[rows] + 0.03 * torch.randn(256, 16)
        return torch.zeros_like(miss).index_add_(0, rows, errors / 16)

    return _from_zero(gradient, len(odds))


def fine_tune() -> Task:
    """bfloat16 weights, of which few can move by 2e-5 when rounded to nearest."""
    start = (0.02 * torch.randn(SIDE, SIDE)).bfloat16()
    goal = start + 0.003 * torch.randn(SIDE, SIDE)
    return Task(start, goal, lambda miss: _regression(miss, 0.01), rate=2e-5)


PROBLEMS: dict[str, Callable[[], Task]] = {
    "Noisy": noisy,
    "Raw feature": raw_feature,
    "Range 1e8": functools.partial(spread, 8),
    "Range 1e14": functools.partial(spread, 14),
    "Embedding": embedding,
    "Fine-tune": fine_tune,
}

# Each rule, with the factor on a problem's learning rate that suits the size of its direction.
RULES: dict[str, tuple[Maker, float]] = {
    "Adam": (optim.Adam, 1),
    "AdEMAMix": (optim.AdEMAMix, 1),
    "LAMB": (optim.LAMB, 30),
    "RMSprop": (optim.RMSprop, 1),
    "Adagrad": (optim.Adagrad, 20),
    "Lion": (optim.Lion, 0.5),
    "SGD": (functools.partial(optim.SGD, momentum=0.9), 1),
    "LARS": (optim.LARS, 3000),
}


def error_left(make: Maker, factor: float, problem: str, seed: int, steps: int = 1000) -> float:
    """The learning rate falls evenly to 0."""
    torch.manual_seed(seed)
    task = PROBLEMS[problem]()
    weight = task.start.clone()
    optimizer = make([weight], lr=factor * task.rate)
    torch.manual_seed(seed + 1)  # Some optimizers have drawn a seed.
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = factor * task.rate * (1 - step / steps)
        weight.grad = task.gradient(weight - task.goal).to(weight.dtype)
        optimizer.step()
    return float(task.error(weight - task.goal) / task.error(task.start - task.goal))


def _rows(rules: Iterable[str]) -> Iterable[tuple[str, str, Maker]]:
    for rule in rules:
        make = RULES[rule][0]
        if rule == "Adam":
            yield rule, "torch's", torch.optim.Adam
            yield rule, "The bitsandbytes drop-in", bitsandbytes.Adam8bit
        others = ("bfloat16", "dynamic8") if rule == "Adam" else ()
        for state in ("float32", *others, "fp8", "fp8_e5", "fp8_e6"):
            yield rule, f"`{state}`", functools.partial(make, state=state)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.state_problems", description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES, help="default: all")
    for name, default in ("seeds", 3), ("steps", 1000):
        parser.add_argument(
            f"--{name}", type=positive, default=default, help="default: %(default)s"
        )
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Rule | State | {' | '.join(PROBLEMS)} |\n|---|---|{'--:|' * len(PROBLEMS)}")
    for rule, label, make in _rows(options.rules):
        errors = [
            statistics.fmean(
                error_left(make, RULES[rule][1], problem, seed, options.steps)
                for seed in range(options.seeds)
            )
            for problem in PROBLEMS
        ]
        cells = (f"{error:.4f}" if error < 10 else "diverges" for error in errors)
        print(f"| {rule} | {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
