"""What accelerate, peft and torch.jit need of a module with packed weights, and cannot be told."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from roundel._bridge import private
from roundel.torch._inference import state
from roundel.torch._inference.storage import Storage, flat_bytes
from roundel.torch._inference.tensor import QuantizedTensor

_TRAINED_COPIES = "_roundel_trained_copies"


class _Offloaded(Mapping[str, Tensor]):
    """accelerate offloads a state_dict, and expects a parameter under each name in it."""

    def __init__(self, module: nn.Module, inner: Mapping[str, Tensor]) -> None:
        self.module, self.inner = module, inner

    def __getitem__(self, key: str) -> Tensor:
        value, like = self.inner[key], self.module._parameters.get(key)
        if not isinstance(like, QuantizedTensor) or isinstance(value, QuantizedTensor):
            return value
        weights, names = like._storage.weights, state.names_of(self.module, key)
        parts: Any = {part: flat_bytes(self.inner[names[part]]) for part in weights.parts()}
        return like._like(Storage(weights._replace(**parts), like.activations))

    def __iter__(self) -> Iterator[str]:
        return iter(self.inner)

    def __len__(self) -> int:
        return len(self.inner)


def serve_offload(module: nn.Module) -> None:
    """Let accelerate's hook, if the module has one that offloads, fetch packed weights."""
    hook: Any = vars(module).get("_hf_hook")
    if getattr(hook, "offload", False) and not isinstance(hook.weights_map, _Offloaded):
        hook.weights_map = _Offloaded(module, hook.weights_map)


def refuse_trace() -> None:
    """torch.jit.save would read a packed weight's floats, which do not exist, and crash."""
    is_traced = not torch.compiler.is_dynamo_compiling() and private.is_tracing()
    if is_traced and not torch.onnx.is_in_onnx_export():  # ONNX has its own refusal.
        raise TypeError("torch.jit.trace cannot keep a quantized weight: use torch.export")


def before_forward(module: nn.Module, *_: object) -> None:
    """The hook of a module that has packed weights, but is no layer of ours."""
    refuse_trace()
    serve_offload(module)


@functools.cache
def serve_peft() -> None:
    """peft trains copies of its `modules_to_save`, and loads floats into them.

    It asks for the gradients of the active adapter's copy only, so all are decoded as it adds them.
    """
    register_module_module_registration_hook(_decode_trained_copy)


def _decode_trained_copy(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        vars(child)[_TRAINED_COPIES] = True
    elif child is not None and _TRAINED_COPIES in vars(parent):
        for parameter in child.parameters():
            if isinstance(parameter, QuantizedTensor):
                parameter.requires_grad_()
