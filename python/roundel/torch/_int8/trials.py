"""Runs of the float model and of its conversions on the same data."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from roundel._arrays import Array
from roundel._int8.agreement import Agreement, Comparison
from roundel.torch._int8.deployed import deploy, run_deployed
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.program import Program, Ref, RunStep, Values, keys_in, step_as_it_is
from roundel.torch._int8.splitting import split

_FEW = 4


@contextlib.contextmanager
def repeatable(gradients: bool = False) -> Iterator[None]:
    """Whatever the caller's modes are. A model that draws random numbers gets the same ones."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        yield


class Trials:
    """They run on the CPU, and leave the model's state as it is."""

    def __init__(
        self,
        base: Partition,
        layers: nn.Module,
        thresholds: Sequence[float],
        batches: Iterable[Values],
    ) -> None:
        self.base, self.thresholds, self._batches = base, thresholds, batches
        state = base.program.read_state(layers)
        self._buffers = {key for key, x in state.items() if not isinstance(x, nn.Parameter)}
        self._state = {key: _on_cpu(x) for key, x in state.items()}
        # A model that an older Roundel pickled lists none.
        self._outputs = dict(base.outputs) or {key: key for key in keys_in(base.program.result)}
        # Each op is a step of its own here, so that every tensor can be looked at.
        self.floats = self._judged(
            split(base, [True] * base.grid_count, base.dynamic_layers).program
        )

    def _judged(self, program: Program) -> Program:
        return replace(program, result=[Ref(key) for key in self._outputs.values()])

    def batches(self) -> Iterator[Values]:
        """The inputs and the state for each of a few runs, which are enough for estimates."""
        for inputs in itertools.islice(self._batches, _FEW):
            yield self._values(inputs, self._state)

    def _values(self, inputs: Values, state: Values) -> Values:
        with torch.inference_mode(False):
            copied = {key: _on_cpu(x).clone() for key, x in inputs.items()}
            buffers = (key for key in self._buffers if isinstance(state.get(key), Tensor))
            return state | copied | {key: state[key].clone() for key in buffers}

    def run_floats(self, values: Values, run_step: RunStep = step_as_it_is) -> list[Tensor]:
        results: list[Tensor] = self.floats.run(values, _no_graph, run_step=run_step)
        return results

    def agreement(self, parts: Partition) -> Agreement:
        """That of the model which `parts` converts to."""
        program, graphs, state = deploy(parts, self._state, self.thresholds)
        program, comparison = self._judged(program), Comparison(list(self._outputs))
        for inputs in self._batches:
            with repeatable():
                wanted = self.run_floats(self._values(inputs, self._state))
            with repeatable():
                try:
                    found = run_deployed(program, graphs, self._values(inputs, state))
                except ValueError:  # Rounding has led to a NaN, which a graph refuses.
                    found = [torch.as_tensor(x) * math.nan for x in wanted]
            comparison.add(*([*map(_as_array, each)] for each in (wanted, found)))
        return comparison.result()


def _no_graph(*arguments: object) -> Sequence[Tensor]:
    raise AssertionError("the float program has no graph")


def _as_array(value: object) -> Array:
    return torch.as_tensor(value).detach().double().numpy()


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value
