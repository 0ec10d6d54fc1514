"""One trace stands for every path of a model, so it is compared with the others."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from roundel._bridge import private
from roundel.torch._int8.norms import count_batch, make_norm
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.program import Call, Mode
from roundel.torch._int8.tracing.capture import Capture, Example, capture, copy_of, is_added
from roundel.torch._int8.tracing.replay import check_batch_of_one, lost_gradient
from roundel.torch._int8.tracing.training_path import Diverges, add_training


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


def capture_paths(
    model: nn.Module, example_inputs: object, divide: Callable[[Capture], Partition]
) -> tuple[Capture, Partition, Modes]:
    """The trace, its partition by `divide`, and what training changes in that."""
    example = Example(model, example_inputs)
    traced = first = capture(copy_of(model), example)
    check_batch_of_one(model, example, traced)
    plain = divide(traced)
    modules = dict(model.named_modules(remove_duplicate=False))
    left = {path for path, module in modules.items() if model.training and not module.training}
    frozen = {
        path
        for path in left
        if isinstance(modules[path], private.BatchNorm)
        and modules[path.rpartition(".")[0]].training
    }
    for resting in [set(), left] if left else [left]:
        if any(map(is_added, traced.nodes)):  # By the attempt before.
            traced = capture(copy_of(model), example)
        trainee = copy_of(model)
        trainee.train()
        for path in resting:
            trainee.get_submodule(path).training = False
        try:
            other = capture(trainee, example)
            add_training(traced, other, modules)
            parts = _with_training(traced, plain, divide)
        except (Diverges, ValueError) as error:
            refusal = str(error)
            continue
        calls = (Call.of(node) for node in traced.nodes if "training" in node.meta)
        owners = tuple(dict.fromkeys(call.training.module for call in calls if call.training))
        still = [
            path for path, m in trainee.named_modules(remove_duplicate=False) if not m.training
        ]
        lost = lost_gradient(trainee, example, other)
        return traced, parts, Modes(owners, frozenset({*frozen, *still}), None, lost)
    return first, plain, Modes(refusal=refusal, lost=lost_gradient(copy_of(model), example, first))


def _with_training(
    traced: Capture, plain: Partition, divide: Callable[[Capture], Partition]
) -> Partition:
    """What only training does must not change the model that is deployed."""
    marked = [node for node in traced.nodes if "training" in node.meta]
    if not marked:
        return plain
    parts = divide(traced)
    calls = [*parts.calls]
    for op in (op for segment in parts.segments for op in segment.ops):
        calls += op.table.calls if op.table else [op.dropout] if op.dropout else []
    # Two tables with a copy of one step would draw different random numbers.
    copies = Counter(call.key for call in calls if isinstance(call, Call) and call.training)
    if parts.outline != plain.outline or max(copies.values(), default=0) > 1:
        paths = dict.fromkeys(node.meta["training"].module for node in filter(is_added, marked))
        where = " or ".join(repr(path) if path else "the model" for path in [*paths][:3])
        raise Diverges(f"a step that {where} takes only in training would split an int8 operator")
    return parts
