"""What each way of storing a weight would add to a language model's KL divergence.

To second order, an error d in a layer's outputs adds half the mean of (g . d)^2, where g is the
gradient of the loss of tokens that the model itself draws.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from roundel._fit import fit
from roundel._round import quantize, round
from roundel._scheme import Scheme
from roundel.io.progress import progress_bar
from roundel.torch._calibration import rows, text
from roundel.torch._calibration.solving import damping
from roundel.torch._calibration.subject import Subject

_WINDOWS, _LENGTH = 8, 256
_BLOCK = 256  # Columns whose correlations are kept.
_SAMPLE_ROWS = 64
_PROBE = Scheme("q4_0")
_DAMPED_AS_IF = 16  # Tokens a column.
_LEFT_BY_FEEDBACK = 0.7  # Of a probe's loss.


@dataclass
class _Use:
    """A weight's error E adds the sum of rows[n] * E[n] H E[n]', over the sum of `rows`."""

    rows: Any = 0.0
    blocks: Any = 0.0  # Those on the diagonal of H, or for a table that diagonal itself.

    def importance(self, width: int) -> Tensor:
        """What is left of each column's weight, once later columns make up for its error."""
        if self.blocks.ndim == 1:
            return self.blocks  # type: ignore[no-any-return]
        diagonal = self.blocks.diagonal(dim1=1, dim2=2)
        added = damping(diagonal, _DAMPED_AS_IF)
        order = diagonal.argsort(1)
        damped = (self.blocks + added.diag_embed()).take_along_dim(order[:, :, None], 1)
        lower, failed = torch.linalg.cholesky_ex(damped.take_along_dim(order[:, None], 2))
        pivots = lower.diagonal(dim1=1, dim2=2).square().take_along_dim(order.argsort(1), 1)
        return torch.where(failed[:, None] > 0, diagonal, pivots).flatten()[:width]


def losses(
    subject: Subject,
    tokens: Tensor,
    schemes: Mapping[str, Sequence[Scheme]],
    inputs_of: Callable[[Scheme], Scheme | None],
    seed: int,
) -> dict[str, list[float] | None]:
    """For each weight, the loss under each of its schemes, or None if the text does not use it.

    `inputs_of` tells how the runtime rounds a layer's inputs, which may depend on its weight's
    scheme and lose more than that does.
    """
    length = min(_LENGTH, len(tokens), text.window_of(subject.model))
    starts = range(0, len(tokens) - length + 1, max(length, len(tokens) // _WINDOWS))[:_WINDOWS]
    generator = torch.Generator().manual_seed(seed)
    roundings = {name: list(map(inputs_of, own)) for name, own in schemes.items()}
    watcher = _Watcher(subject, roundings)
    with progress_bar("Measuring each weight's effect", 2 * len(starts) * len(schemes)) as advance:
        with contextlib.ExitStack() as hooks:
            for layer in subject.layers:
                hooks.enter_context(layer.register_forward_pre_hook(watcher.before))
                hooks.enter_context(layer.register_forward_hook(watcher.after, with_kwargs=True))
            table = subject.model.get_input_embeddings()
            hooks.enter_context(table.register_forward_hook(_needing_gradient, prepend=True))
            for start in starts:
                _backward(
                    subject.model, tokens[start : start + length].to(subject.device), generator
                )
                advance(len(schemes))
        found: dict[str, list[float] | None] = {}
        for name, own in schemes.items():
            with subject.naming(name):
                sums = watcher.losses(name, own, generator)
            found[name] = sums and [each / (2 * length * len(starts)) for each in sums]
            advance(len(starts))
    return found


def _needing_gradient(_layer: nn.Module, _args: object, output: Tensor) -> Tensor:
    return output.detach().requires_grad_().clone()


@torch.enable_grad()
def _backward(model: Any, tokens: Tensor, generator: torch.Generator) -> None:
    logits = model(input_ids=tokens[None]).logits[0]
    gradient = logits.detach().float().softmax(-1)
    if not gradient.isfinite().all():
        raise ValueError("the model's outputs are not finite on the calibration text")
    drawn = _draw(gradient, torch.rand(len(tokens), 1, generator=generator))
    logits.backward(gradient.scatter_add_(1, drawn, -torch.ones_like(gradient[:, :1])))


def _draw(weights: Tensor, places: Tensor) -> Tensor:
    """The indices at `places`, from 0 to 1, along the last axis's cumulative sum."""
    cumulative = weights.cumsum(-1)
    return torch.searchsorted(cumulative, places.to(weights.device) * cumulative[..., -1:])


class _Watcher:
    def __init__(self, subject: Subject, roundings: Mapping[str, Sequence[Scheme | None]]) -> None:
        self._subject, self._roundings = subject, roundings
        self._of_inputs: dict[tuple[str, Scheme | None], float] = defaultdict(float)
        self._uses: dict[str, dict[nn.Module, _Use]] = defaultdict(lambda: defaultdict(_Use))
        self._probed: dict[str, float] = defaultdict(float)

    def before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give a linear layer a view of its input, whose gradient is that layer's alone."""
        if not (args and rows.is_linear(layer) and args[0].requires_grad):
            return args
        name, x = self._subject.layers[layer]["weight"], args[0].view_as(args[0])
        x.register_hook(partial(self._count_inputs, name, x.detach()))
        return x, *args[1:]

    def _count_inputs(self, name: str, x: Tensor, gradient: Tensor) -> None:
        for scheme in filter(None, set(self._roundings[name])):
            effects = (round(x, scheme) - x).float() * gradient
            self._of_inputs[name, scheme] += float(effects.square().sum())

    def after(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """Have the gradient of a layer's output counted."""
        if not (isinstance(output, Tensor) and output.requires_grad):
            return
        for key, name in self._subject.layers[layer].items():
            count: Callable[[Tensor], None]
            if args and rows.is_linear(layer):
                count = partial(_count_linear, self._uses[name][layer], args[0].detach())
            elif args and isinstance(layer, nn.Embedding):
                count = partial(_count_table, self._uses[name][layer], args[0], len(layer.weight))
            else:
                change = self._probe(layer, key, name, partial(layer.forward, *args, **kwargs))
                count = partial(self._count_probe, name, change - output.detach())
            output.register_hook(count)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def _probe(self, layer: Any, key: str, name: str, forward: Callable[[], Tensor]) -> Tensor:
        """Any other layer runs again with a rounded weight."""
        own, rounded = layer._parameters[key], quantize(self._subject.matrix(name), _PROBE)
        layer._parameters[key] = self._subject.as_weight(name, rounded)
        try:
            return forward()
        finally:
            layer._parameters[key] = own

    def _count_probe(self, name: str, change: Tensor, gradient: Tensor) -> None:
        self._probed[name] += float((change.float() * gradient).square().sum()) * _LEFT_BY_FEEDBACK

    def losses(
        self, name: str, schemes: Sequence[Scheme], generator: torch.Generator
    ) -> list[float] | None:
        """Summed over the tokens. A sample of the rows is quantized, drawn by their effect."""
        matrix = self._subject.matrix(name)
        uses = [use for use in self._uses.pop(name, {}).values() if torch.as_tensor(use.rows).any()]
        energies = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square()
        if probed := self._probed[name]:
            ones = energies.new_ones(matrix.shape[1])
            error = (round(matrix, _PROBE) - matrix).float().square().sum() / len(matrix)
            uses.append(_Use(torch.ones_like(energies), ones * probed / error.clamp(min=1e-30)))
        totals = [self._of_inputs[name, each] for each in self._roundings[name]]
        for use in uses:
            effects = use.rows / use.rows.sum() * energies
            importance = use.importance(matrix.shape[1])
            places = torch.arange(_SAMPLE_ROWS) + torch.rand(1, generator=generator)
            drawn = _draw(effects, places / _SAMPLE_ROWS).clamp(max=len(matrix) - 1)
            sample = matrix[drawn].float()
            share = effects.sum() / energies[drawn].clamp(min=1e-30) / _SAMPLE_ROWS
            for at, scheme in enumerate(schemes):
                error = fit(sample, scheme, importance.cpu().numpy()).dequantize() - sample
                totals[at] += float(share @ (error.square() @ importance))
        return totals if uses else None


def _count_linear(use: _Use, x: Tensor, gradient: Tensor) -> None:
    squares = gradient.float().flatten(0, -2).square()
    x = x.float().flatten(0, -2) * squares.sum(1, keepdim=True).sqrt()
    blocks = functional.pad(x, (0, -x.shape[1] % _BLOCK)).view(len(x), -1, _BLOCK).transpose(0, 1)
    use.rows += squares.sum(0)
    use.blocks += blocks.mT @ blocks


def _count_table(use: _Use, indices: Tensor, height: int, gradient: Tensor) -> None:
    squares = gradient.float().flatten(0, -2).square()
    use.rows += squares.new_zeros(height).index_add_(0, indices.flatten(), squares.sum(1))
    use.blocks += squares.sum(0)
