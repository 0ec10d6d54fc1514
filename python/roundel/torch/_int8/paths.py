"""One trace stands for every path of a model, so it is compared with the others."""

from typing import NamedTuple

from torch import nn

from roundel.torch._int8.capture import Capture, Example, capture, copy_of
from roundel.torch._int8.norms import count_batch, make_norm
from roundel.torch._int8.program import Call, Mode
from roundel.torch._int8.replay import check_batch_of_one, lost_gradient
from roundel.torch._int8.training_path import Diverges, add_training


class Modes(NamedTuple):
    """Which modules train, by their paths."""

    owners: tuple[str, ...] = ()  # Those that do anything else in training.
    resting: frozenset[str] = frozenset()  # Those that `train()` leaves in eval mode.
    refusal: str | None = None  # Why the trace cannot follow the model in training.
    lost: str | None = None  # A parameter to which the trace would give another gradient.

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
            if path in originals:
                make_norm(module, originals[path])

    def rest(self, layers: nn.Module) -> None:
        for path, module in layers.named_modules():
            module.training &= path not in self.resting

    def begin_pass(self, layers: nn.Module, statistics: bool) -> Mode:
        if self.lost is not None:
            raise RuntimeError(
                f"the prepared model cannot train, as the gradient of {self.lost!r} needs a "
                "backward hook or an autograd.Function, which torch.export drops. Write that step "
                "with operators, as in x + (f(x) - x).detach()"
            )
        found = frozenset(path for path, module in layers.named_modules() if module.training)
        if found and self.refusal is not None:
            raise RuntimeError(
                f"the prepared model cannot follow the model in training mode: {self.refusal}. To "
                "train such a module as it runs in eval mode, give prepare a training model with "
                "that module in eval mode; or for all modules, call prepared.train().layers.eval()"
            )
        return Mode(found, statistics, count_batch(layers) if statistics else {})


def capture_paths(model: nn.Module, example_inputs: object) -> tuple[Capture, Modes]:
    example = Example(model, example_inputs)
    traced = capture(copy_of(model), example)
    check_batch_of_one(model, example, traced)
    return traced, _follow_training(model, example, traced)


def _follow_training(model: nn.Module, example: Example, traced: Capture) -> Modes:
    modules = dict(model.named_modules(remove_duplicate=False))
    left = {path for path, module in modules.items() if model.training and not module.training}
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
            other = capture(twin, example)
            add_training(traced, other, modules)
        except (Diverges, ValueError) as error:
            refusal = str(error)
            continue
        calls = (Call.of(node) for node in traced.nodes if "training" in node.meta)
        owners = tuple(dict.fromkeys(call.training.module for call in calls if call.training))
        still = [path for path, m in twin.named_modules(remove_duplicate=False) if not m.training]
        return Modes(
            owners, frozenset({*frozen, *still}), None, lost_gradient(twin, example, other)
        )
    return Modes(refusal=refusal, lost=lost_gradient(copy_of(model), example, traced))
