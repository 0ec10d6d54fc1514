"""One trace stands for every path of a model, so it is compared with the others."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from roundel.torch._int8.capture import Capture, Example, capture, copy_of
from roundel.torch._int8.program import Call, fill
from roundel.torch._int8.training_path import Diverges, add_training

# Far above what another order of float32 sums changes, and below one step of int8.
_TOLERANCE = 1e-3


class Modes(NamedTuple):
    """Which modules train, by their paths."""

    owners: tuple[str, ...] = ()  # Those that do anything else in training.
    resting: frozenset[str] = frozenset()  # Those that `train()` leaves in eval mode.
    refusal: str | None = None  # Why the trace cannot follow the model in training.

    def lay_out(self, layers: nn.Module, model: nn.Module) -> None:
        """Give `layers` a module for each owner, and all its modules the modes of the model's."""
        for path in filter(None, self.owners):
            module = layers
            for name in path.split("."):
                if not hasattr(module, name):
                    module.add_module(name, nn.Module())
                module = getattr(module, name)
        originals = dict(model.named_modules(remove_duplicate=False))
        for path, module in layers.named_modules():
            module.training = originals.get(path, model).training

    def rest(self, layers: nn.Module) -> None:
        for path, module in layers.named_modules():
            module.training &= path not in self.resting

    def training(self, layers: nn.Module) -> frozenset[str]:
        """The modules that are in training mode."""
        found = frozenset(path for path, module in layers.named_modules() if module.training)
        if found and self.refusal is not None:
            raise RuntimeError(
                f"the prepared model cannot follow the model in training mode: {self.refusal}. To "
                "train such a module as it runs in eval mode, give prepare a training model with "
                "that module in eval mode; or for all modules, call prepared.train().layers.eval()"
            )
        return found


def capture_paths(model: nn.Module, example_inputs: object) -> tuple[Capture, Modes]:
    example = Example(model, example_inputs)
    traced = capture(copy_of(model), example)
    _check_single(model, example, traced)
    return traced, _follow_training(model, example, traced)


def _follow_training(model: nn.Module, example: Example, traced: Capture) -> Modes:
    modules = dict(model.named_modules(remove_duplicate=False))
    left = {path for path, module in modules.items() if model.training and not module.training}
    # Code that freezes batch norms again after each train() finds none in a prepared model.
    frozen = {
        path
        for path in left
        if isinstance(modules[path], nn.modules.batchnorm._BatchNorm)
        and modules[path.rpartition(".")[0]].training
    }
    for resting in [set(), left] if left else [left]:
        twin = copy_of(model)
        twin.train()
        for path in resting:
            twin.get_submodule(path).training = False
        try:
            add_training(traced, capture(twin, example), modules)
        except (Diverges, ValueError) as error:
            refusal = str(error)
            continue
        calls = (Call.of(node) for node in traced.nodes if "training" in node.meta)
        owners = tuple(dict.fromkeys(call.training.module for call in calls if call.training))
        still = (path for path, m in twin.named_modules(remove_duplicate=False) if not m.training)
        return Modes(owners, frozenset({*frozen, *still}))
    return Modes(refusal=refusal)


def _check_single(model: nn.Module, example: Example, traced: Capture) -> None:
    """torch.export assumes two samples or more, and notes no test of that."""
    batched = {name for name, each in example.inputs.items() if None in each.shape}
    generator = torch.Generator().manual_seed(0)

    def samples(rows: list[int]) -> dict[str, Tensor]:
        found = {key: x[rows] if key in batched else x for key, x in example.tensors.items()}
        for key, x in found.items():
            if key in batched and x.is_floating_point() and not x.any():  # Zeros hide any factor.
                found[key] = torch.rand(x.shape, generator=generator).to(x.dtype)
        return found

    # If two samples differ as well, the cause is no branch on the batch size.
    if _differ(model, example, traced, samples([0])) and not _differ(
        model, example, traced, samples([0, -1])
    ):
        raise ValueError(
            "the model computes something else for a batch of one than for a larger batch, but "
            "must take one path for every batch size"
        )


def _differ(model: nn.Module, example: Example, traced: Capture, xs: dict[str, Tensor]) -> bool:
    expected = found = None
    # With gradients, as in the trace: some of torch's layers take a fused path without.
    with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.enable_grad():
        args, kwargs = example.arguments({key: x.clone() for key, x in xs.items()})
        expected = [pytree.tree_leaves(copy_of(model)(*args, **kwargs))]
    if expected is None:  # The model has no such path.
        return False
    with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
        found = pytree.tree_leaves(_run(traced, xs))
    if found is None or len(found) != len(expected[0]):
        return True
    return not all(map(_close, expected[0], found))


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
