"""What each tensor of a module tree does: its role, and the axes that its layer sums over."""

import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from roundel._bridge import private
from roundel._bridge.tensors import Decodable, is_float_dtype
from roundel._fold import Fold
from roundel._plan import roles
from roundel._plan.plan import Member
from roundel._plan.roles import Role

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_ROUTER_CLASS = re.compile(r"Router$|(Moe|MoE|TopK|Topk)Gat(e|ing)$")


class Slot(NamedTuple):
    """One place where a model holds a tensor."""

    prefix: str
    module: Any
    key: str
    tensor: Tensor

    @property
    def name(self) -> str:
        """As in a state_dict."""
        return f"{self.prefix}.{self.key}" if self.prefix else self.key

    @property
    def is_optional(self) -> bool:
        """Whether a state_dict leaves it out."""
        return self.key in private.non_persistent_buffers(self.module)


def check_module(model: object) -> None:
    """Refuse anything else."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def slots_of(model: nn.Module) -> list[Slot]:
    """All parameters and buffers, under each of their names."""
    return [
        Slot(prefix, module, key, tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
    ]


def is_pretrained(module: nn.Module) -> bool:
    """Whether this is a model of transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(library, "PreTrainedModel", ()))


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' linear layer whose weight is [K, N]."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def survey(
    model: nn.Module, tied: Mapping[str, str] | None = None
) -> list[tuple[Member, list[Slot]]]:
    """Each distinct tensor, and its places. `tied` names ties that are still to be made."""
    slots = [slot for slot in slots_of(model) if not (slot.is_optional or is_lazy(slot.tensor))]
    tensors = {slot.name: slot.tensor for slot in slots}
    ties: dict[int, list[Slot]] = defaultdict(list)
    for slot in slots:
        ties[id(tensors.get((tied or {}).get(slot.name, ""), slot.tensor))].append(slot)
    declared, context = dict(_declared_roles(model)), roles.in_context(tensors)
    return [(_member(tie, declared, context), tie) for tie in ties.values()]


def _member(tie: list[Slot], declared: Mapping[str, Role], context: Mapping[Role, Role]) -> Member:
    tensor, found = tie[0].tensor, []
    for slot in tie:
        role, fold = use_of(slot.module, slot.key, slot.prefix)
        if role.is_weight:
            role = roles.of_layer(slot.prefix, tuple(tensor.shape), role)
        if role.is_weight and role is not roles.ADAPTER:
            role = declared.get(slot.name, role)
        found.append((role, fold))
    uses = [role for role, _ in found if role in roles.BY_CAUTION]
    role = max(uses, key=roles.BY_CAUTION.index, default=found[0][0])
    if role is roles.EMBEDDING and roles.LINEAR in uses:
        role = roles.HEAD
    fold = next((fold for _, fold in found if fold is not None), None)
    names, layers = (tuple(getattr(slot, part) for slot in tie) for part in ("name", "prefix"))
    return Member(names, tuple(tensor.shape), tensor.nbytes, context.get(role, role), fold, layers)


def use_of(module: nn.Module, key: str, prefix: str = "") -> tuple[Role, Fold | None]:
    """What a module's class tells of one of its parameters."""
    tensor = module._parameters.get(key)
    if tensor is None or tensor.ndim < 2 or not tensor.numel() or "bias" in key:
        return roles.OTHER, None
    role, summed = summed_axes(module, key, tuple(tensor.shape), prefix)
    fold = None if summed is None else Fold(tuple(tensor.shape), summed)
    if isinstance(tensor, Decodable):
        return roles.PACKED, fold
    is_plain = type(tensor) is nn.Parameter and is_float_dtype(tensor.dtype)
    if not is_plain or getattr(module, "max_norm", None) is not None:
        return roles.COMPUTED, fold
    return role, fold


def summed_axes(
    module: nn.Module, key: str, shape: tuple[int, ...], prefix: str = ""
) -> tuple[Role, tuple[int, ...] | None]:
    """The role of a weight by its layer's class, and the axes that the layer sums over."""
    kind, rest = type(module).__name__, tuple(range(1, len(shape)))
    if len(shape) < 2:
        return roles.OTHER, None
    if _ROUTER_CLASS.search(kind) and len(shape) == 2:
        return roles.ROUTER, rest
    if key == "weight":
        if isinstance(module, nn.Linear | nn.Bilinear):
            return roles.LINEAR, rest if isinstance(module, nn.Bilinear) else rest[-1:]
        if is_conv1d(module):
            return roles.LINEAR, (0,)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return roles.EMBEDDING, rest
        if isinstance(module, _CONVOLUTIONS):
            return roles.of_convolution(shape), rest
        if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
            inputs = shape[0] // module.groups
            return roles.of_convolution((shape[1], inputs, *shape[2:])), (0,)
    if key.startswith(("weight_orig", "weight_v", "weight_g", "original")):
        return roles.COMPUTED, None
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
        return roles.LINEAR, rest
    if "expert" in (kind + prefix).lower() and len(shape) <= 3:
        return roles.EXPERTS, (1,) if _is_transposed(module, shape) else rest[-1:]
    return roles.UNKNOWN, None


def _is_transposed(experts: Any, shape: tuple[int, ...]) -> bool:
    """Whether a stack is [experts, inputs, outputs]. A wrong answer costs only speed."""
    if len(shape) != 3:
        return False
    if isinstance(stated := getattr(experts, "is_transposed", None), bool):
        return stated
    up, down = (experts._parameters.get(key) for key in ("gate_up_proj", "down_proj"))
    if up is not None and down is not None:
        return bool(up.shape[1:] == (down.shape[2], 2 * down.shape[1]))
    return shape[1:] == tuple(getattr(experts, f"{side}_features", 0) for side in ("in", "out"))


def _declared_roles(root: nn.Module) -> Iterator[tuple[str, Role]]:
    """What the models of transformers say of their own weights. The last word on each counts."""
    models = [(f"{name}." * bool(name), m) for name, m in root.named_modules() if is_pretrained(m)]
    for prefix, model in models:
        yield from ((prefix + name, role) for name, role in _heads(model))
    for prefix, model in models:
        lists = (getattr(model, f"_keep_in_fp32_modules{end}", None) for end in ("", "_strict"))
        if kept := [re.escape(n).replace(r"\*", ".*") for names in lists for n in names or ()]:
            pattern = re.compile(rf"(^|\.)({'|'.join(kept)})(\.|$)")
            names = (name for name, _ in model.named_parameters(remove_duplicate=False))
            yield from ((prefix + name, roles.WIDE) for name in names if pattern.search(name))


def _heads(model: Any) -> Iterator[tuple[str, Role]]:
    """The head over the vocabulary, or else the layers that a task adds to a base model."""
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings()
    if isinstance(head, nn.Module):
        role = roles.GPT2_HEAD if any(map(is_conv1d, model.modules())) else roles.HEAD
        own = set(map(id, head.parameters()))
        named = model.named_parameters(remove_duplicate=False)
        yield from ((name, role) for name, parameter in named if id(parameter) in own)
    elif model.base_model is not model:
        for name, child in model.named_children():
            if not any(map(is_pretrained, child.modules())) and child is not model.base_model:
                yield from (
                    (f"{name}.{key}", roles.TASK_HEAD) for key, _ in child.named_parameters()
                )
