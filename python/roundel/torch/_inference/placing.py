"""Putting packed weights into a model, and taking them out."""

from typing import Any

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel._plan.guard import quantize_weight
from roundel._plan.plan import Choice
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._text import naming
from roundel.torch._inference import hosts, state, transformers_plugin
from roundel.torch._inference.layers import (
    PackedLayer,
    QuantizedEmbedding,
    QuantizedLinear,
)
from roundel.torch._inference.storage import empty_weights, weights_of
from roundel.torch._inference.tensor import QuantizedTensor, as_weight
from roundel.torch._survey import is_conv1d, slots_of

_PACKED_CLASSES = {nn.Linear: QuantizedLinear, nn.Embedding: QuantizedEmbedding}
_FUSED = "_fused_unless_packed"


def pack(
    weight: Tensor, choice: Choice, activations: str | Scheme | None, made: Quantized | None = None
) -> QuantizedTensor:
    """Carry out one choice of a plan, with the matrix that calibration `made` if there is one."""
    scheme, fold = choice.scheme, choice.member.fold
    assert scheme is not None
    assert fold is not None
    with naming(f"layer {choice.name.removesuffix('.weight')!r}"):
        if tuple(weight.shape) != fold.shape:
            raise ValueError(f"it has shape {tuple(weight.shape)}, but must have {fold.shape}")
        inputs = choice.activations(activations)
        if weight.is_meta:
            weights = empty_weights(scheme, fold.matrix)
        else:
            weights = weights_of(made or quantize_weight(fold.to_matrix(weight.detach()), scheme))
    return as_weight(weights, weight.dtype, fold, inputs)


def adopt(model: nn.Module) -> None:
    """Fit the modules to the packed weights that they now hold. Each keeps its identity."""
    for slot in slots_of(model):
        if isinstance(slot.tensor, QuantizedTensor):
            state.track(slot.module, slot.key)
            storage, count = slot.tensor._storage, len(slot.tensor) if slot.tensor.ndim == 3 else 1
            storage.prepare(pieces=count)
            _set_class(module := slot.module, _packed_class(module))
            if not (
                isinstance(module, PackedLayer)
                or private.pre_hook_keys(module, hosts.before_forward)
            ):
                module.register_forward_pre_hook(hosts.before_forward)
    hosts.serve_peft()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            private.refresh_flat_weights(module)  # It would keep the floats alive.
        elif isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            _leave_fused_path(module)


def release(model: nn.Module) -> None:
    """Replace each packed weight by floats, which stay tied, and undo `adopt`."""
    refuse_offloaded(model, "load it with a device_map that offloads nothing")
    done: dict[int, tuple[Tensor, nn.Parameter]] = {}
    for slot in slots_of(model):
        if isinstance(packed := slot.tensor, QuantizedTensor):
            if id(packed) not in done:
                with torch.inference_mode(False):
                    done[id(packed)] = packed, nn.Parameter(packed.dequantize())
            setattr(slot.module, slot.key, done[id(packed)][1])
    for module in model.modules():
        state.untrack(module)
        for key in private.pre_hook_keys(module, hosts.before_forward):
            private.remove_forward_pre_hook(module, key)
        vars(module).update(vars(module).pop(_FUSED, {}))
        if isinstance(module, PackedLayer):
            _set_class(module, type(module).__bases__[-1])
        elif isinstance(module, nn.RNNBase):
            private.refresh_flat_weights(module)


def _packed_class(module: nn.Module) -> type:
    """Any other class runs its own forward on the tensor."""
    if is_conv1d(module) and type(module).__name__ == "Conv1D":
        return transformers_plugin.load().packed_conv1d
    return _PACKED_CLASSES.get(type(module), type(module))


def _set_class(module: Any, kind: Any) -> None:
    # accelerate's hook calls the forward that it found.
    hooked = getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward
    module.__class__ = kind
    if hooked:
        module._old_forward = kind.forward.__get__(module)


def _leave_fused_path(module: nn.Module) -> None:
    """torch's fused encoder would decode every weight, and not quantize the inputs."""
    whole = isinstance(module, nn.TransformerEncoder)
    switch = "use_nested_tensor" if whole else "activation_relu_or_gelu"
    if any(isinstance(parameter, QuantizedTensor) for parameter in module.parameters()):
        vars(module).setdefault(_FUSED, {switch: getattr(module, switch)})
        vars(module)[switch] = False


def refuse_offloaded(model: nn.Module, advice: str) -> None:
    """Refuse a model whose weights accelerate fetches for each call."""
    for name, module in model.named_modules():
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise ValueError(
                f"device_map has offloaded {name!r}, so the model does not hold its weights: "
                f"{advice}"
            )
