"""What from_pretrained and save_pretrained call."""

import ctypes
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device, load_offloaded_parameter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from roundel._bridge.tensors import PLAIN_TYPES, to_array
from roundel._plan import roles, rules
from roundel._plan.guard import activation_scheme
from roundel._plan.plan import Choice, Plan, plan_weights
from roundel._storage import PARTS
from roundel._text import naming
from roundel.io import own_config
from roundel.io.entries import Entry, Model
from roundel.io.foreign import readers
from roundel.io.formats import checksums, container, native
from roundel.io.formats.notes import Notes
from roundel.io.reading import open_files
from roundel.torch._inference import entries, hosts, placing, saving
from roundel.torch._inference.tensor import QuantizedTensor, view_of
from roundel.torch._survey import slots_of, survey
from roundel.transformers import _conversion, _defaults, _marks, _offload
from roundel.transformers._config import RoundelConfig

# glibc would keep the pages of most of the floats that pass through, between the packed weights.
_return_free_pages = getattr(ctypes.pythonapi, "malloc_trim", lambda _: 0)
_BYTES_BETWEEN_RETURNS = 4 << 20  # Each return walks the whole heap.


class _Loading:
    """What one call of from_pretrained needs to know, and drops when it is done."""

    def __init__(self, model: Any, files: list[str] | None, settings: RoundelConfig | None) -> None:
        """Without `settings`, the model is loaded as its files have it."""
        self.model = model
        self.activations = None if settings is None else settings.activations or None
        self.device_map: object = None
        self.refusal: ValueError | None = None
        self.homes: dict[str, tuple[str | None, QuantizedTensor]] = {}
        self.entries: dict[str, Entry] = {}
        self.notes: Notes | None = None
        if paths := [Path(name) for name in files or () if name.endswith(".safetensors")]:
            stored = Model(paths[0].parent, open_files(paths))
            readers.check_not_foreign(stored)
            for path in paths:
                container.verify(path)
            self.entries = {entry.name: entry for entry in stored.entries}
            self.notes = Notes.of(stored)
        self.aliases: dict[str, list[str]] = defaultdict(list)
        for alias, first in self.notes.aliases.items() if self.notes else ():
            self.aliases[first].append(alias)
        self.is_packed = any(entry.scheme is not None for entry in self.entries.values())
        self.members = [member for member, _ in survey(model, model.all_tied_weights_keys)]
        self.ties = {name: member for member in self.members for name in member.names}
        self.plan = Plan([])
        self.floats_passed = 0
        self.misshapen: set[str] = set()
        self.sources: dict[str, Entry] = {}  # By the model's names.
        if self.is_packed or settings is None:
            self._match([])
        else:
            self.plan = plan_weights(self.members, rules.parse(settings.weights, settings.skip))

    def _match(self, transforms: list[Any]) -> dict[str, tuple[str, str | None]]:
        found = _conversion.targets(self.model, self.entries, transforms)
        self.sources = {target: self.entries[name] for name, (target, _) in found.items()}
        return found

    def transforms(self, usual: list[Any]) -> list[Any]:
        """Those that gather the parts of each weight under its name in the model."""
        names: dict[str, str] = {}
        for name, (target, pattern) in self._match([] if self.notes else usual).items():
            if pattern is not None:
                raise ValueError(
                    f"transformers would have to rebuild the quantized tensor {name!r}: read the "
                    "model with roundel.torch.load_model, and save it again"
                )
            parts = self.entries[name].buffer_shapes
            names |= {native.part_name(name, p): native.part_name(target, p) for p in parts}
            names[name] = target
        patterns = [rf"\.{part}$" for part in PARTS]
        return [_Renaming(names), WeightConverter(patterns, "", [_Step(self, self.assemble)])]

    def assemble(self, name: str, given: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """The tensor whose parts transformers has read."""
        entry, own = self.sources[name], self.model.get_parameter_or_buffer(name)
        parts = {key.strip("\\.$"): each[0] for key, each in given.items()}
        device = parts["codes"].device
        with naming(f"tensor {entry.name!r}"):
            if entry.model_shape != tuple(own.shape):
                return {name: own.new_empty(entry.model_shape)}  # For transformers to report.
            if not (entries.is_packed(entry) and self.ties[name].role.is_weight):
                return {name: entries.read(entry.decoded()).to(device, own.dtype)}
            weight: Any = entries.read(entry, "meta").to(own.dtype)
            # A copy is aligned, and outlives the file.
            copies = {key: part.flatten().clone() for key, part in parts.items()}
            storage = weight._storage
            storage.hold(storage.weights._replace(**copies))
            storage.activations = activation_scheme(self._activations(name), entry.shape[1])
        form = weight.dtype, weight.shape, weight.stride()
        return self._place(name, QuantizedTensor(view_of(storage, *form)))

    def _activations(self, name: str) -> str | None:
        if self.notes is None:
            return None
        stored = self.sources[name].name
        layers = map(Notes.layer_of, [stored, *self.aliases[stored]])
        return next(filter(None, map(self.notes.activations.get, layers)), None)

    def quantize(self, _: str, given: dict[str, Any]) -> dict[str, Tensor]:
        """Pack what transformers has read, and made into the model's tensors."""
        if self.floats_passed >= _BYTES_BETWEEN_RETURNS:
            self.floats_passed = 0
            _return_free_pages(0)
        result: dict[str, Tensor] = {}
        for name, value in given.items():
            value = value[0] if isinstance(value, list) else value
            self.floats_passed += value.nbytes
            if value.shape != self.model.get_parameter_or_buffer(name).shape:
                self.misshapen.add(name)
            if (choice := self.choice(name)) is not None and choice.scheme is not None:
                result |= self._place(name, placing.pack(value, choice, self.activations))
            else:
                result[name] = value
        return result

    def choice(self, name: str) -> Choice | None:
        """None for a tensor of the wrong shape, which transformers checks only in floats."""
        return None if name in self.misshapen else self.plan.get(name)

    def _place(self, name: str, weight: QuantizedTensor) -> dict[str, Tensor]:
        on_disk = isinstance(self.device_map, dict) and get_device(self.device_map, name) == "disk"
        like = QuantizedTensor(weight.to("meta")) if on_disk else weight  # type: ignore[arg-type]
        self.homes[name] = home = name if on_disk else None, like
        for alias in self.ties[name].names:
            self.homes.setdefault(alias, home)
        if not on_disk:
            return {name: weight}
        vars(like)["_is_hf_initialized"] = True
        layer, _, key = name.rpartition(".")
        setattr(self.model.get_submodule(layer), key, like)
        return _offload.spread(name, weight)

    def finish(self) -> None:
        """Make the ties that only the file knows of, and connect what is on the disk."""
        if self.refusal is not None:
            raise self.refusal
        slots = {slot.name: slot for slot in slots_of(self.model)}
        for alias, first in self.notes.aliases.items() if self.notes else ():
            if alias in slots and first in slots and not slots[alias].tensor.is_meta:
                setattr(slots[alias].module, slots[alias].key, slots[first].tensor)
        _offload.connect(self.model, self.homes)
        # One view of a checkpoint, such as a norm's weight, would keep all that was read mapped.
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if type(tensor) in PLAIN_TYPES and tensor.is_cpu:
                tensor.data = tensor.data.clone()


class _Renaming(WeightRenaming):
    """By a table, where a pattern for each tensor would take quadratic time."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__("unused", "unused")
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.names.get(source_key, source_key), None


class _Step(ConversionOps):
    def __init__(self, loading: _Loading, work: Any) -> None:
        self.loading, self.work = loading, work

    def __deepcopy__(self, memo: object) -> "_Step":
        return self  # transformers copies a converter for each tensor.

    def convert(self, input_dict: dict[str, Any], *_: Any, **kwargs: Any) -> Any:
        name = kwargs["full_layer_name"]
        try:
            made = self.work(name, input_dict)
        except ValueError as error:
            # transformers would only log it, and then raise an error that names no cause.
            self.loading.refusal = self.loading.refusal or error
            made = {name: torch.empty_like(self.loading.model.get_parameter(name), device="cpu")}
        if (missing := kwargs.get("missing_keys")) is not None:
            missing -= {name.removesuffix(".codes") for name in made}
        return made


@register_quantizer(own_config.METHOD)
class RoundelQuantizer(HfQuantizer):
    """Quantizes a float checkpoint as it is read, and loads and saves a packed one."""

    quantization_config: RoundelConfig
    _loading: Any = None

    is_trainable = True
    is_compileable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def validate_environment(self, *_: object, **kwargs: Any) -> None:
        """This is called again once "auto" has become a map."""
        if self._loading is not None:
            self._loading.device_map = kwargs.get("device_map")

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the configuration before the files are looked for."""
        own_config.remove_guard(vars(config))
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        asked = None if self.pre_quantized else self.quantization_config
        self._loading = _Loading(model, kwargs.get("checkpoint_files"), asked)
        self._loading.device_map = kwargs.get("device_map")
        self.pre_quantized = self._loading.is_packed
        if asked is not None and asked.activations is None:
            self._choose_activations(model)
        computed = {rf"{re.escape(slot.name)}$" for slot in slots_of(model) if slot.is_optional}
        if self._loading.notes is not None:  # save_model stores these too.
            known = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*known, *computed}

    def _choose_activations(self, model: Any) -> None:
        loading, asked = self._loading, self.quantization_config
        loading.activations = _defaults.activations(model, loading.plan, loading.device_map)
        self.quantization_config = RoundelConfig(asked.weights, loading.activations, asked.skip)

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        if self._loading is None or not self.pre_quantized:
            return weight_conversions
        return self._loading.transforms(weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """transformers asks only about the first of the layers that it splits a tensor into."""
        choice = None if self._loading is None else self._loading.choice(param_name)
        return choice is not None and (bool(choice.scheme) or choice.member.role is roles.LINEAR)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        loading = self._loading
        stored = loading and (loading.plan.get(param_name) or loading.sources.get(param_name))
        if stored and stored.scheme is not None:
            return float(stored.nbytes / param.numel())
        return float(param.nbytes / max(1, param.numel()))

    def get_quantize_ops(self) -> ConversionOps:
        return _Step(self._loading, self._loading.quantize)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._loading.finish()
        self._loading = None
        placing.adopt(model)
        _return_free_pages(0)  # Of the stored bytes that prepared weights have replaced.
        _marks.mark(model, self)
        if not _marks.is_packed(model):  # Its config.json was that of a quantized model.
            _marks.unmark(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        if not _marks.is_packed(model):  # Every weight has been unfrozen.
            _marks.unmark(model)
            return None, {}
        saving.refuse_adapters(model)
        _marks.declare(model, self.quantization_config)
        own_config.add_guard(vars(model.config))
        state = model.state_dict(keep_vars=True)
        slots = [slot for slot in slots_of(model) if isinstance(slot.tensor, QuantizedTensor)]
        is_offloaded = any(slot.tensor.is_meta for slot in slots)
        for slot in slots:
            hosts.serve_offload(slot.module)
        tied = model.all_tied_weights_keys if is_offloaded else None
        described, notes = saving.describe(slots, tied)
        packed = {slot.name: state.pop(slot.name) for slot in slots}
        for entry in described:
            if (weight := packed[entry.name]).is_meta:
                weight = load_offloaded_parameter(model, entry.name)
            for key, part in weight._storage.weights.parts().items():
                # safetensors refuses tensors that overlap, as the slices of a fused weight do.
                is_own = part.nbytes == part.untyped_storage().nbytes()
                part = (part if is_own else part.clone()).view(entry.buffer_shapes[key])
                state[native.part_name(entry.name, key)] = part
        metadata = native.describe(described, scattered=True) | notes.as_metadata()
        state = {name: tensor.detach() for name, tensor in state.items()}
        return state, metadata | {checksums.KEY: _checksums(model, state).as_text()}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        placing.release(model)
        _marks.unmark(model)
        return model if dtype is None else model.to(dtype)


def _checksums(model: Any, state: dict[str, Tensor]) -> checksums.Checksums:
    sums = checksums.Checksums()
    for name, held in state.items():
        tensor = load_offloaded_parameter(model, name) if held.is_meta else held
        if type(tensor.data) is Tensor:  # No rank has all of a sharded one.
            sums.crc32[name] = checksums.of_array(to_array(tensor, f"tensor {name!r}"))
    return sums
