"""A model that is being calibrated."""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from roundel._compare import mean
from roundel._fit import fit
from roundel._plan.guard import check_unspoiled
from roundel._plan.plan import Choice
from roundel._quantized import Quantized
from roundel._round import quantize
from roundel._scheme import Scheme
from roundel._text import naming
from roundel.torch._inference import placing, transformers_plugin
from roundel.torch._inference.storage import weights_of
from roundel.torch._inference.tensor import as_weight
from roundel.torch._survey import is_pretrained, slots_of

STAND_IN = Scheme("int8:group=32")


class Subject:
    """A copy of a model's modules that runs in its place, and a way to read its exact weights.

    On the CPU the copy holds the chosen weights in 8 bits, which run faster than floats in a
    fraction of the memory. So it does anywhere if `read` has them from a file. The original is
    never changed.
    """

    def __init__(
        self,
        original: nn.Module,
        choices: Iterable[Choice],
        read: Callable[[str], Tensor] | None = None,
    ) -> None:
        held = dict(original.named_parameters(remove_duplicate=False))
        self._read = read or held.__getitem__
        self.choices = {choice.name: choice for choice in choices}
        self._dtypes = {name: held[name].dtype for name in self.choices}
        self.stored_dtypes: dict[str, torch.dtype] = {}
        shared = {
            id(each): nn.Parameter(each, False) if type(each) is nn.Parameter else each
            for each in itertools.chain(original.parameters(), original.buffers())
        }
        for module in original.modules():  # What weight_norm computed cannot be copied.
            shared |= {id(x): x.detach() for x in vars(module).values() if isinstance(x, Tensor)}
        names = {id(shared[id(held[name])]): name for name in self.choices}
        self.model: Any = copy.deepcopy(original, shared).eval()
        self.layers: dict[Any, dict[str, str]] = defaultdict(dict)
        """The modules that hold a chosen weight, with the name of each by its key."""
        stand_ins = {name: self._stand_in(name, read is not None) for name in self.choices}
        for slot in slots_of(self.model):
            if name := names.get(id(slot.tensor)):
                self.layers[slot.module][slot.key] = name
                setattr(slot.module, slot.key, stand_ins[name])
        self.layers = dict(self.layers)
        self.device: torch.device = next(iter(stand_ins.values())).device
        placing.adopt(self.model)
        if plugin := transformers_plugin.load_for(self.model):
            plugin.mark_loaded(self.model, None)
        self._held = {layer: dict(layer._parameters) for layer in self.layers}
        # A cache would hold the keys and values of every layer for every batch.
        for each in self.model.modules():
            if is_pretrained(each):
                vars(each.config)["use_cache"] = False

    def _stand_in(self, name: str, is_from_file: bool) -> Tensor:
        """What would fail hours from now fails here."""
        matrix, scheme = self.matrix(name), self.choices[name].scheme
        assert scheme is not None
        self.stored_dtypes[name] = matrix.dtype
        with self.naming(name):
            if not math.isfinite(mean(matrix)):
                raise ValueError("it holds a NaN or an infinity, so it cannot be calibrated")
            fit(matrix[:1, :1], scheme)
            check_unspoiled(matrix, scheme)
            if is_from_file or matrix.is_cpu:
                return self.as_weight(name, quantize(matrix, STAND_IN))
        return nn.Parameter(self._read(name), False)

    def naming(self, name: str) -> Any:
        """A context in which errors name the weight's layer."""
        return naming(f"layer {name.removesuffix('.weight')!r}")

    def floats(self, name: str) -> Tensor:
        """A weight, exact, in the dtype that the model runs in."""
        return self._read(name).detach().to(self._dtypes[name])

    def matrix(self, name: str) -> Tensor:
        """The matrix that is quantized, in the dtype that it is stored in."""
        fold: Any = self.choices[name].member.fold
        matrix: Tensor = fold.to_matrix(self._read(name).detach())
        return matrix

    def as_weight(
        self, name: str, matrix: Quantized, activations: str | Scheme | None = STAND_IN
    ) -> Tensor:
        """A packed matrix as the model's parameter, ready to run fast."""
        choice, weights = self.choices[name], weights_of(matrix)
        is_wanted = weights.codes.is_cpu or activations is not STAND_IN
        inputs = choice.activations(activations) if is_wanted else None
        weight = as_weight(weights, self._dtypes[name], choice.member.fold, inputs)
        weight._storage.prepare(pieces=len(weight) if weight.ndim == 3 else 1)
        return weight

    def retire(self, layer: Any, done: Mapping[str, Quantized]) -> None:
        """Free the stand-ins of a layer that has run for the last time. It keeps the results."""
        for key, name in self.layers[layer].items():
            fold, dtype = self.choices[name].member.fold, self._dtypes[name]
            self._held[layer][key] = as_weight(weights_of(done[name]), dtype, fold)
        layer._parameters.update(self._held[layer])

    @contextlib.contextmanager
    def swapping(
        self,
        weight_of: Callable[[str], Tensor | None],
        before: Callable[[nn.Module, tuple[Any, ...]], None] | None = None,
    ) -> Iterator[None]:
        """Each call of a layer takes its weights from `weight_of`, unless that gives None.

        `before` is first told of the layer and its arguments.
        """
        own = self._held

        def swap(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if before is not None:
                before(layer, (*args, *kwargs.values()))
            for key, name in self.layers[layer].items():
                weight = weight_of(name)
                layer._parameters[key] = own[layer][key] if weight is None else weight

        def restore(layer: Any, *_: object) -> None:
            layer._parameters.update(own[layer])

        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(swap, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(restore, always_call=True))
            yield
