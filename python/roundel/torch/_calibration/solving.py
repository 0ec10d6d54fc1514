"""From a layer's inputs to its packed weights."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._fit import Feedback, fed_group, fit, order_of
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.torch._calibration.moments import Inputs, project

_FEWEST_TOKENS, _TOKENS_A_COLUMN = 64, 0.25
_OWN_DAMPING, _MEAN_DAMPING = 0.6, 0.02


def damping(diagonal: Tensor, tokens_a_column: float) -> Tensor:
    """What is added to a Hessian's diagonal. The fewer the tokens, the less of it is trusted."""
    return (_OWN_DAMPING * diagonal + _MEAN_DAMPING * diagonal.mean()) / math.sqrt(tokens_a_column)


class Problem:
    """Least squares on one set of inputs, which several weights may multiply."""

    def __init__(self, batches: Sequence[Tensor]) -> None:
        self._inputs = inputs = Inputs(batches)
        self.tokens = inputs.count
        self._hessian = inputs.hessian()
        diagonal = self._hessian.diagonal()
        self.mean_squares = (diagonal * (inputs.unit**2 / max(self.tokens, 1))).cpu().numpy()
        diagonal += damping(diagonal, max(self.tokens, 1) / inputs.width)
        self._factors: dict[int, tuple[Tensor, Tensor] | None] = {}
        self._drift: Tensor | None = None

    def obstacle(self, scheme: Scheme) -> str | None:
        """Why errors cannot be fed back, if they cannot."""
        if not self.tokens:
            return "no tokens"
        if self.tokens < max(_FEWEST_TOKENS, _TOKENS_A_COLUMN * self._inputs.width):
            return "too few tokens"
        return "a singular Hessian" if self._factor(scheme) is None else None

    def _factor(self, scheme: Scheme) -> Any:
        """The lower triangle and its order, or None."""
        group = fed_group(scheme, self._inputs.width)
        if group not in self._factors:
            columns = order_of(self._hessian.diagonal().cpu().numpy(), group)
            order = torch.from_numpy(columns).to(self._hessian.device)
            lower, failed = torch.linalg.cholesky_ex(self._hessian[order].index_select(1, order).T)
            self._factors[group] = None if failed else (lower, order)
        return self._factors[group]

    def _regress(self, outputs: Iterable[Tensor], width: int, scheme: Scheme) -> Tensor:
        """The small weights that come nearest to giving `outputs`, batch for batch."""
        lower, order = self._factor(scheme)
        best: Tensor = self._inputs.times(outputs, width).index_select(1, order)
        best = torch.linalg.solve_triangular(lower.T, best, upper=True, left=False)
        best = torch.linalg.solve_triangular(lower, best, upper=False, left=False)
        return best.index_select(1, order.argsort())

    def corrected(self, weight: Tensor, drifts: Iterable[Tensor], scheme: Scheme) -> Tensor:
        """Floats that give on these inputs what `weight` gives on the original model's.

        Those are these plus `drifts`, which must be the same in every call.
        """
        weight = weight.float()
        height, width = weight.shape
        if self._drift is None and 2 * height < width:
            return weight + self._regress(project(drifts, weight), height, scheme)
        if self._drift is None:
            self._drift = self._regress(drifts, width, scheme)
        return torch.addmm(weight, weight, self._drift)

    def solve(self, weight: Tensor, scheme: Scheme) -> Quantized:
        """With error feedback, or else by the weighted search."""
        if self.obstacle(scheme) is None:
            lower, order = self._factor(scheme)
            arrays = (each.contiguous().cpu().numpy() for each in (lower.T, order))
            return fit(weight, scheme, Feedback(*arrays))
        diagonal = self._hessian.diagonal().contiguous()
        return fit(weight, scheme, diagonal.cpu().numpy() if self.tokens else None)
