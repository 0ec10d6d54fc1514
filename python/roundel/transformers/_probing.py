"""Which layers a model on the meta device could not do without as plain floats.

Both probes run the model's own code, and leave the model unfit for anything else.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import initialization

from roundel._bridge import private
from roundel.torch._survey import is_conv1d, is_pretrained

_initialization: Any = initialization
_tensor: Any = Tensor

_LENGTH = 4
# A meta tensor has no values. These answers pass most checks, and enter most branches.
_ANSWERS = {_tensor.__bool__: True, _tensor.item: 1, _tensor.__int__: 1, _tensor.__index__: 1}


def initialized_by_weight(model: Any, layers: Mapping[str, nn.Module]) -> set[str]:
    """Those of `layers` whose `weight` must exist when transformers initializes a loaded model."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    names = {id(layer): name for name, layer in layers.items()}
    taken = {id(layer): layer._parameters.pop("weight") for layer in layers.values()}
    needed = set()
    with torch.no_grad(), torch.device("meta"), _initialization.guard_torch_init_functions():
        for owner, module in _with_owners(model, model):
            while (layer := _lacks_weight(owner, module)) is not None and id(layer) in taken:
                layer._parameters["weight"] = taken.pop(id(layer))
                needed.add(names[id(layer)])
    for key, weight in taken.items():
        layers[names[key]]._parameters["weight"] = weight
    return needed


def _with_owners(module: nn.Module, owner: Any) -> Iterator[tuple[Any, nn.Module]]:
    owner = module if is_pretrained(module) else owner
    for child in module.children():
        yield from _with_owners(child, owner)
    yield owner, module


def _lacks_weight(owner: Any, module: nn.Module) -> Any:
    # Any other failure comes of the meta device, where the reader has real tensors.
    with contextlib.suppress(Exception):
        try:
            owner._init_weights(module)
        except AttributeError as error:
            return error.obj if error.name == "weight" else None
    return None


class Trace(NamedTuple):
    """What a run shows of some layers."""

    read_from_outside: set[str]  # Those whose weight another module takes for floats.
    ranks: dict[str, set[int]]  # Of each one's inputs.


def trace(model: Any, layers: Mapping[str, nn.Module], codes: torch.dtype) -> Trace:
    """Run the model as if the weights of `layers` were of the dtype `codes`.

    The whole model runs first. Then each part that holds a layer not yet seen runs by itself.
    """
    watcher = _Watcher({id(layer.weight): name for name, layer in layers.items()}, codes)
    called: dict[str, set[int]] = {}
    parts = [(n, m, inspect.signature(m.forward).parameters) for n, m in model.named_modules()]
    sizes = {name: _sizes(layer) for name, layer in layers.items()}
    for name, module, _ in parts:
        if name in layers:
            module.forward = partial(_stand_in, called, name, sizes[name][1])
        else:
            module.forward = partial(_persevering, module.forward)
    below: dict[str, list[str]] = {}
    for name in layers:
        steps = name.split(".")
        for depth in range(len(steps)):
            below.setdefault(".".join(steps[:depth]), []).append(name)
    dtype = model.dtype
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.device("meta"), watcher:
        for name, module, parameters in parts:
            unseen = (n for n in below.get(name, ()) if n not in called and n not in watcher.found)
            if (first := next(unseen, None)) is not None:
                with contextlib.suppress(Exception):  # The inputs are only a guess.
                    module(**_inputs(module, parameters, sizes[first][0], dtype))
    return _with_kin(model, layers, Trace(watcher.found, called))


def _with_kin(model: Any, layers: Iterable[str], seen: Trace) -> Trace:
    """A layer that no run reached is used as its namesakes are, in parents of the same class."""
    kin: dict[tuple[type, str], list[str]] = {}
    for name in layers:
        parent, _, leaf = name.rpartition(".")
        kin.setdefault((type(model.get_submodule(parent)), leaf), []).append(name)
    for names in kin.values():
        unseen = [name for name in names if name not in seen.ranks]
        if seen.read_from_outside.intersection(names):
            seen.read_from_outside.update(unseen)
        ranks = {rank for name in names for rank in seen.ranks.get(name, ())}
        seen.ranks.update(dict.fromkeys(unseen, ranks))
    return seen


def _sizes(layer: Any) -> tuple[int, int]:
    rows, columns = layer.weight.shape
    return (rows, columns) if is_conv1d(layer) else (columns, rows)


def _stand_in(ranks: dict[str, set[int]], name: str, outputs: int, x: Tensor) -> Tensor:
    ranks.setdefault(name, set()).add(x.ndim)
    return x.new_empty((*x.shape[:-1], outputs))


def _persevering(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Most modules give what they take, so one that needs real values need not end the run."""
    try:
        return forward(*args, **kwargs)
    except Exception:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and value.is_floating_point():
                return value
        raise


def _inputs(
    module: Any, parameters: Mapping[str, inspect.Parameter], width: int, dtype: torch.dtype
) -> dict[str, Any]:
    """A model takes its main input. Any other module takes hidden states, and no more."""
    main = module.main_input_name if is_pretrained(module) else None
    if main == "input_ids" and main in parameters:
        names = {"input_ids", "decoder_input_ids"} & parameters.keys()
        return dict.fromkeys(names, torch.zeros((1, _LENGTH), dtype=torch.long))
    shape = [1, _LENGTH, width]
    if main == "pixel_values" and isinstance(side := getattr(module.config, "image_size", 0), int):
        shape = [1, getattr(module.config, "num_channels", 3), side, side]
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    others = {p.name: None for p in named if p.default is p.empty}
    return {**others, named[0].name: torch.empty(shape, dtype=dtype)}


class _Watcher(TorchFunctionMode):
    """Says that the watched weights hold codes, and notes who takes them for floats even so."""

    def __init__(self, names: Mapping[int, str], codes: torch.dtype) -> None:
        super().__init__()
        self.found: set[str] = set()
        self._names, self._codes = names, codes
        self._asked: tuple[str, torch.dtype] | None = None  # The last weight to tell its dtype.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = private.tree_leaves((args, kwargs := kwargs or {}))
        watched = [self._names[id(leaf)] for leaf in leaves if id(leaf) in self._names]
        if watched and func == _tensor.dtype.__get__:
            self._asked = watched[0], func(*args)
            return self._codes
        if watched and func in (_tensor.is_floating_point, torch.is_floating_point):
            return False
        if self._asked is not None and any(leaf is self._codes for leaf in leaves):
            name, real = self._asked
            self.found.add(name)
            args, kwargs = private.tree_map(
                lambda x: real if x is self._codes else x, (args, kwargs)
            )
        if func in _ANSWERS and args[0].is_meta:
            return _ANSWERS[func]
        result = None
        try:
            result = func(*args, **kwargs)
        finally:
            if not isinstance(result, bool | torch.device):  # Such a question is harmless.
                self.found.update(watched)
        return result
