"""What torch.export leaves out without a word, found by running a trace beside its model."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from roundel._bridge import private
from roundel.torch._int8.program import Call, fill
from roundel.torch._int8.tracing.capture import Capture, Example, copy_of

# Far above what another order of float32 sums changes, and below one step of int8.
_TOLERANCE = 1e-3


def check_batch_of_one(model: nn.Module, example: Example, traced: Capture) -> None:
    """A trace assumes two samples or more, and notes no test of that."""

    def differs(rows: list[int]) -> bool:
        xs = _samples(example, rows)
        expected = _try(lambda: _call(copy_of(model), example, xs))
        if expected is None:  # The model has no such path.
            return False
        found = _try(lambda: _run(traced, xs))
        return found is None or len(found) != len(expected) or not all(map(_close, expected, found))

    # If two samples differ as well, the cause is no branch on the batch size.
    if differs([0]) and not differs([0, -1]):
        raise ValueError(
            "the model computes something else for a batch of one than for a larger batch, but "
            "must take one path for every batch size"
        )


def lost_gradient(model: nn.Module, example: Example, traced: Capture) -> str | None:
    """A parameter whose gradient needs a hook or an autograd.Function, which no trace holds.

    `model` is a copy in the modes of the trace, and is used up.
    """
    xs = _samples(example, [0, -1])
    with _Hooks() as hooks:
        results = _try(lambda: _call(model, example, xs))
    if results is None or not (hooks.seen or _has_function(results)):
        return None
    parameters = dict(model.named_parameters(remove_duplicate=False))
    expected = _gradients(results, parameters)
    found = _gradients(_try(lambda: _run(traced, xs)) or [], traced.tensors)
    # A gradient that is zero but for rounding, as of attention's key bias, is all noise.
    floor = _TOLERANCE * max((each.norm() for each in expected.values()), default=0)
    for name, gradient in expected.items():
        error = (gradient - found.get(name, 0)).norm()
        if error > 10 * _TOLERANCE * (gradient.norm() + floor):
            return name
    return None


class _Hooks(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func is Tensor.register_hook
        return func(*args, **(kwargs or {}))


def _has_function(results: list[Any]) -> bool:
    waiting = [each.grad_fn for each in results if isinstance(each, Tensor)]
    seen = {None}
    while waiting:
        if isinstance(node := waiting.pop(), BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)  # type: ignore[arg-type]
            waiting += [source for source, _ in node.next_functions]
    return False


def _gradients(results: list[Any], tensors: dict[str, Any]) -> dict[str, Tensor]:
    parameters = {name: each for name, each in tensors.items() if isinstance(each, nn.Parameter)}
    for each in parameters.values():
        each.grad = None
    generator = torch.Generator()
    roots, directions = [], []
    for place, each in enumerate(results):
        if isinstance(each, Tensor) and each.requires_grad:
            roots.append(each)
            directions.append(torch.randn(each.shape, generator=generator.manual_seed(place)))
    _try(lambda: torch.autograd.backward(roots, [*map(Tensor.to, directions, roots)]))
    found = {name: p.grad.to_dense() for name, p in parameters.items() if p.grad is not None}
    for each in parameters.values():
        each.grad = None
    return found


def _samples(example: Example, rows: list[int]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    found = dict(example.tensors)
    for key, each in example.inputs.items():
        if None in each.shape:
            found[key] = x = found[key][rows]
            if x.is_floating_point() and not x.any():  # Zeros hide any factor.
                found[key] = torch.rand(x.shape, generator=generator).to(x.dtype)
    return found


def _try(function: Callable[[], Any]) -> list[Any] | None:
    """The leaves of its result. Each call draws the same random numbers."""
    # With gradients, as in a trace: some of torch's layers take a fused path without.
    with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.enable_grad():
        return private.tree_leaves(function())
    return None


def _call(model: nn.Module, example: Example, xs: dict[str, Tensor]) -> Any:
    args, kwargs = example.arguments({key: x.clone() for key, x in xs.items()})
    return model(*args, **kwargs)


def _run(traced: Capture, xs: dict[str, Tensor]) -> Any:
    values = {key: xs[each.name].clone() for key, each in traced.signature.inputs.items()}
    written = {source for node in traced.in_place for source in node.all_input_nodes}
    for node in traced.nodes:
        if node.name in traced.state:
            value = traced.tensors[traced.state[node.name]]
            shared = node not in written and isinstance(value, nn.Parameter | nn.Module)
            values[node.name] = value if shared or not isinstance(value, Tensor) else value.clone()
        elif node.op == "call_function":
            values[node.name] = Call.of(node)(values)
    return fill(traced.result, values)


def _close(expected: object, found: object) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        return type(expected) is type(found) and expected == found
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, found)
    largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, 0, _TOLERANCE * largest, equal_nan=True)
