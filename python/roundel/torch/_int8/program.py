"""A traced model as plain data, which pickles without the model's class or torch's graphs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx, nn

from roundel._bridge import private

Values = dict[str, Any]


class Ref:
    """Stands for a value of the run. Not a tuple or a dataclass, so that pytrees stop at it."""

    def __init__(self, key: str) -> None:
        self.key = key


def fill(template: Any, values: Values) -> Any:
    """`template` with each Ref replaced by its value."""
    return private.tree_map_only(Ref, lambda ref: values[ref.key], template)


def keys_in(template: Any) -> list[str]:
    return [leaf.key for leaf in private.tree_leaves(template) if isinstance(leaf, Ref)]


class Mode(NamedTuple):
    """What training switches on. The model is traced in eval mode."""

    modules: frozenset[str] = frozenset()  # The paths of those in training mode.
    statistics: bool = False
    momenta: Mapping[str, float] = MappingProxyType({})  # Of the batch norms, by path.


EVAL = Mode()
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_MOMENTUM = 6  # Its position among the arguments of a batch norm.
_NORMS = ("aten.batch_norm", "aten.instance_norm")


@functools.cache
def _operator(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


class Step(Protocol):
    """What computes one value of a run, outside the int8 graphs."""

    @property
    def key(self) -> str: ...

    @property
    def reads(self) -> list[str]: ...

    def __call__(self, values: Values, mode: Mode = EVAL) -> Any: ...


RunStep = Callable[[Step, Values, Mode], Any]


def step_as_it_is(step: Step, values: Values, mode: Mode) -> Any:
    return step(values, mode)


@dataclass(frozen=True)
class Training:
    """What a call does while `module` trains: take other `arguments`, or else run `calls`."""

    INPUT = ":input"  # What `calls` know the call's first argument as.

    module: str
    arguments: tuple[tuple[int, str, Any], ...] = ()  # Each with its position and name.
    calls: tuple["Call", ...] = ()


@dataclass(frozen=True)
class Call:
    """One call of a torch operator, which `target` names, or of a Python function."""

    key: str
    target: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: Training | None = None

    @classmethod
    def of(cls, node: fx.Node) -> "Call":
        target = node.target
        if isinstance(target, private.HigherOrderOperator):
            target = f"higher_order.{target.__name__}"
        elif isinstance(target, private.OpOverload):
            target = str(target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: Ref(arg.name))  # type: ignore[arg-type,return-value]
        return cls(node.name, target, args, dict(kwargs), node.meta.get("training"))

    @property
    def reads(self) -> list[str]:
        return keys_in((self.args, self.kwargs))

    def trains(self, mode: Mode) -> bool:
        if self.training is None or self.training.module not in mode.modules:
            return False
        return mode.statistics or not str(self.target).startswith(_NORMS)

    def momentum(self, mode: Mode) -> float:
        """Of a batch norm."""
        traced: float = self.args[_MOMENTUM]
        return traced if self.training is None else mode.momenta.get(self.training.module, traced)

    def __call__(self, values: Values, mode: Mode = EVAL) -> Any:
        args, kwargs = fill((list(self.args), self.kwargs), values)
        if self.training is not None and self.trains(mode):
            local = {Training.INPUT: args[0]}
            for call in self.training.calls:
                local[call.key] = call(local)
            if self.training.calls:
                return local[self.training.calls[-1].key]
            if self.target == "aten.batch_norm.default":
                args[_MOMENTUM] = self.momentum(mode)
            for position, name, value in self.training.arguments:
                if position < len(args):
                    args[position] = value
                else:
                    kwargs[name] = value
        function = _operator(self.target) if isinstance(self.target, str) else self.target
        return function(*args, **kwargs)


@dataclass(frozen=True)
class Int8Call:
    """Runs the int8 graph number `index`. Its weights are made of the `constants`."""

    index: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.constants]


class Input(NamedTuple):
    name: str
    shape: tuple[int | None, ...]  # None is the batch.
    dtype: torch.dtype

    def check(self, value: object) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"input {self.name!r} must be a tensor, not {type(value).__name__}")
        if value.dtype != self.dtype:
            raise TypeError(f"input {self.name!r} is {value.dtype}, but must be {self.dtype}")
        sizes = zip(self.shape, value.shape, strict=False)
        if value.ndim != len(self.shape) or any(a is not None and a != b for a, b in sizes):
            shape = ", ".join("batch" if size is None else str(size) for size in self.shape)
            raise ValueError(
                f"input {self.name!r} has shape {tuple(value.shape)}, but the model was prepared "
                f"for ({shape})"
            )


@dataclass(frozen=True)
class Signature:
    """The example's arguments by name, in the order of `forward`, with a Ref for each tensor."""

    arguments: dict[str, Any]
    inputs: dict[str, Input]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        names = ", ".join(self.arguments)
        if len(args) > len(self.arguments):
            raise TypeError(f"got {len(args)} arguments, but the model was prepared for ({names})")
        given = dict(zip(self.arguments, args, strict=False))
        for name in kwargs:
            if name in given or name not in self.arguments:
                raise TypeError(f"got an extra {name!r}: the model was prepared for ({names})")
        given |= kwargs
        values: Values = {}
        for name, template in self.arguments.items():
            if name in given:
                self._match(name, template, given[name], values)
            elif keys_in(template):
                raise TypeError(f"{name!r} is missing: the model was prepared for ({names})")
        sizes = {
            each.name: len(values[key]) for key, each in self.inputs.items() if None in each.shape
        }
        if len(set(sizes.values())) > 1:
            raise ValueError(f"the inputs must have one batch size, but have {sizes}")
        return values

    def _match(self, name: str, template: Any, argument: Any, values: Values) -> None:
        if isinstance(template, Ref):
            self.inputs[template.key].check(argument)
            values[template.key] = argument
            return
        wanted = dict(private.tree_leaves_with_path(template))
        found = dict(private.tree_leaves_with_path(argument))
        if wanted.keys() != found.keys():
            raise TypeError(f"argument {name!r} is not laid out as it was in the example")
        for path, leaf in wanted.items():
            if isinstance(leaf, Ref):
                self._match(name, leaf, found[path], values)
            elif isinstance(found[path], Tensor) or found[path] != leaf:
                raise ValueError(f"{name!r} was prepared as {leaf!r}, not {found[path]!r:.60}")

    def batches(self, batches: Any) -> Iterator[Values]:
        """Bind each batch of a data set, leaving out what the model does not take: the labels."""
        for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
            if isinstance(batch, Mapping):
                yield self.bind((), {key: batch[key] for key in self.arguments if key in batch})
            elif isinstance(batch, tuple | list):
                last = max(i for i, each in enumerate(self.arguments.values()) if keys_in(each))
                yield self.bind(batch[: last + 1], {})
            else:
                yield self.bind((batch,), {})


@dataclass(frozen=True)
class Program:
    signature: Signature
    state: dict[str, str]  # The path in the module of each parameter, buffer and constant.
    steps: tuple[Step | Int8Call, ...]
    result: Any

    @functools.cached_property
    def _spent(self) -> list[list[str]]:
        """The values that each step is the last to read."""
        last = {key: index for index, step in enumerate(self.steps) for key in step.reads}
        kept = set(keys_in(self.result))
        spent: list[list[str]] = [[] for _ in self.steps]
        for key in last.keys() - kept:
            spent[last[key]].append(key)
        return spent

    def read_state(self, layers: nn.Module) -> Values:
        paths = self.state.items()
        return {key: functools.reduce(getattr, path.split("."), layers) for key, path in paths}

    def run(
        self,
        values: Values,
        run_int8: Callable[[Int8Call, Values], Sequence[Tensor]],
        mode: Mode = EVAL,
        run_step: RunStep = step_as_it_is,
    ) -> Any:
        """The model's result. `values` holds the inputs and the state, and is used up."""
        for step, spent in zip(self.steps, self._spent, strict=True):
            if isinstance(step, Int8Call):
                values.update(zip(step.outputs, run_int8(step, values), strict=True))
            else:
                values[step.key] = run_step(step, values, mode)
            for key in spent:
                del values[key]
        return fill(self.result, values)


def detached(values: Values) -> Values:
    """Some of torch's operators sum in another order when an operand requires a gradient."""
    return {key: x.detach() if isinstance(x, Tensor) else x for key, x in values.items()}


def hold(state: Mapping[str, Any]) -> nn.Module:
    """A tree of bare modules with each value at its dotted path."""
    root = nn.Module()
    for path, value in state.items():
        *parents, name = path.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        if isinstance(value, nn.Parameter | nn.Module):
            setattr(module, name, value)
        else:
            module.register_buffer(name, value)
    return root
