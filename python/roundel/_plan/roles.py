"""What a tensor does in its model, and what follows from that by default."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from roundel._scheme import Scheme


@dataclass(frozen=True)
class Role:
    """A pattern that names a weight overrides `stays` and `floor`."""

    description: str
    stays: bool = False  # In floats.
    floor: Scheme | None = None  # What it gets in place of a scheme of under 8 bits.
    is_weight: bool = True  # Whether a layer can compute with it packed.


EIGHT_BITS = Scheme("q8_0")

LINEAR = Role("linear layer")
EXPERTS = Role("experts")
CONVOLUTION = Role("convolution")
THIN_CONVOLUTION = Role("stem or depthwise convolution", floor=EIGHT_BITS)
# A batch norm's stored statistics do not follow the rounded weights, and it magnifies the gap. In
# nf4, ResNet-50 loses its labels.
NORMED_CONVOLUTION = Role("convolution among batch norms", floor=EIGHT_BITS)
EMBEDDING = Role("embedding", floor=EIGHT_BITS)
HEAD = Role("head", floor=EIGHT_BITS)
# GPT-2's last norm gives a few channels values in the hundreds, which multiply the head's error.
# At 8 bits that adds 5% to the KL of distilgpt2 in nf4.
GPT2_HEAD = Role("GPT-2's head", floor=Scheme("int16:group=row"))
TASK_HEAD = Role("task head", stays=True)
POSITIONS = Role("table of positions or types", stays=True)
FILTER = Role("depthwise filter", stays=True)
ROUTER = Role("router", stays=True)
WIDE = Role("kept in float32 by the model", stays=True)
ADAPTER = Role("adapter", stays=True)
ONLY = Role("the file's only tensor")
FORMAT = Role("not packed in this format", stays=True, is_weight=False)
OTHER = Role("norm, bias or constant", stays=True, is_weight=False)
UNKNOWN = Role("not known to be a weight", stays=True, is_weight=False)
UNUSED = Role("not used by the model", stays=True, is_weight=False)
COMPUTED = Role("rewritten or owned by its layer", stays=True, is_weight=False)
PACKED = Role("quantized already", stays=True, is_weight=False)

# Of the roles of a tied weight, the last in this order counts.
BY_CAUTION = (
    *(LINEAR, EXPERTS, CONVOLUTION, THIN_CONVOLUTION, EMBEDDING, HEAD, GPT2_HEAD, TASK_HEAD),
    *(POSITIONS, FILTER, ROUTER, WIDE, ADAPTER, COMPUTED, PACKED),
)

# Old checkpoints hold these, which transformers now computes.
COMPUTED_NAMES = (r"\.(attn|attention)\.(masked_)?bias$", r"\.position_ids$", r"\.inv_freq$")

_FEW_CHANNELS = 8

_ADAPTER = re.compile(r"(^|\.)(lora_\w+|modules_to_save|prompt_encoder)(\.|$)")
_ROUTER = re.compile(r"(^|[._])router(\.|$)")
_GATE = re.compile(r"(mlp|moe|ffn|mixer|feed_forward)\.(\w*expert_)?gate$")
_POSITIONS = re.compile(r"(^|\.)(wpe|[^.]*(position|pos_emb|pos_enc|_bias|token_type)[^.]*)$")
_HEAD = re.compile(r"(^|[._])(head|classifier|score|embed_out)$|^output$")
_EMBEDDING = re.compile(r"(^|\.)([^.]*emb[^.]*(\.\d+)?|wte|shared)$")
_NORM = re.compile(r"(^|\.)([^.]*norm[^.]*|ln(_\w+|\d*))$", re.IGNORECASE)


def of_layer(layer: str, shape: tuple[int, ...], role: Role) -> Role:
    """Refine `role`, which a layer's class gives, by what only its name tells."""
    if _ADAPTER.search(layer):
        return ADAPTER
    if role is EMBEDDING:
        return POSITIONS if _POSITIONS.search(layer) else role
    # The gate of a gated MLP has the same name, but no fewer outputs than inputs.
    if role is LINEAR and (_ROUTER.search(layer) or (_GATE.search(layer) and shape[0] < shape[1])):
        return ROUTER
    return HEAD if role is LINEAR and _HEAD.search(layer) else role


def of_convolution(shape: tuple[int, ...]) -> Role:
    """Of a kernel [outputs, inputs of a group, ...]."""
    if shape[1] == 1 and len(shape) == 3:
        return FILTER  # State-space models hand these to CUDA kernels of their own.
    return THIN_CONVOLUTION if shape[1] < _FEW_CHANNELS else CONVOLUTION


def in_context(names: Iterable[str]) -> dict[Role, Role]:
    """The roles that change in a model with these tensors."""
    has_batch_norm = any(name.endswith("running_var") for name in names)
    return {CONVOLUTION: NORMED_CONVOLUTION} if has_batch_norm else {}


def of_name(name: str, shape: tuple[int, ...]) -> Role:
    """Of a tensor in a file whose model cannot be built, by torch's habits of naming."""
    layer, _, key = name.rpartition(".")
    if len(shape) < 2 or _NORM.search(layer):
        return OTHER
    if not key.endswith("weight") or len(shape) > 5:
        return UNKNOWN
    if layer.endswith("_exps"):  # ggml's stacks are [experts, outputs, inputs].
        return EXPERTS
    if len(shape) > 2:  # The axes of a stack of experts may be in either order.
        return UNKNOWN if "expert" in layer else of_layer(layer, shape, of_convolution(shape))
    if layer.endswith("DenseReluDense.wo"):
        return WIDE
    is_table = _EMBEDDING.search(layer) or _POSITIONS.search(layer)
    return of_layer(layer, shape, EMBEDDING if is_table else LINEAR)
