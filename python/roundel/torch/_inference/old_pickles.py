"""Packed layers as the first release pickled them, with the bytes in buffers of the module."""

from typing import Any

from roundel._fold import Fold
from roundel._storage import Packed
from roundel.torch._inference import state, transformers_plugin
from roundel.torch._inference.storage import flat_bytes
from roundel.torch._inference.tensor import as_weight

_BUFFERS = "weight", "scales", "zero_points", "outer_scales"
_LAYOUTS = "native", "gguf", "bitsandbytes"


def upgrade(layer: Any) -> None:
    """Give such a layer a QuantizedTensor over the same bytes. Any other stays as it is."""
    own = vars(layer)
    if "_layout" not in own:
        return
    buffers = [layer._buffers.pop(name) for name in _BUFFERS]
    stored = Packed(own.pop("scheme"), _LAYOUTS[own.pop("_layout")], own.pop("_shape"), *buffers)
    # A transposed layer stored [in, out], which is how a Conv1D and no other shows its weight.
    is_conv1d, is_transposed = own.pop("_was_conv1d", False), own.pop("_transposed", False)
    fold = Fold.transposing(stored.shape) if is_conv1d != is_transposed else None
    new = as_weight(stored.map(flat_bytes), own.pop("_dtype"), fold)
    # Tied layers have one tensor of codes, so they find one weight on it.
    weight = vars(stored.codes).setdefault("upgraded", new)
    if (activations := own.pop("activations", None)) is not None and not is_transposed:
        weight._storage.activations = activations
    others = dict(layer._parameters)
    layer._parameters.clear()
    layer._parameters.update(weight=weight, **others)
    if is_conv1d:
        layer.__class__ = transformers_plugin.load().packed_conv1d
        del own["in_features"], own["out_features"]
    state.track(layer, "weight")
