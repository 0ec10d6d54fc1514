"""Where quantizing the activations is the default.

That is where it is faster, and has been measured to add under 5% to a model's KL divergence.
docs/reference/performance.md has the figures.
"""

from typing import Any

import torch

from roundel import _core
from roundel._plan import roles
from roundel._plan.plan import Choice, Plan
from roundel._scheme import Scheme

_FAST = Scheme("int8:group=32")
_MEASURED = ("llama",)


def activations(model: Any, plan: Plan, device_map: Any) -> Scheme | None:
    """For a model that is about to be loaded."""
    linears = [choice for choice in plan.quantized if choice.member.role is roles.LINEAR]
    devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
    on_cpu = all(_is_cpu(device) for device in devices)
    is_measured = model.config.model_type in _MEASURED and model.can_generate()
    is_fast = linears and all(map(_is_coarse_integer, linears))
    return _FAST if on_cpu and is_measured and is_fast else None


def _is_cpu(device: Any) -> bool:
    if device in ("auto", "balanced", "balanced_low_0", "sequential"):
        return not torch.accelerator.is_available()
    return str(device) in ("cpu", "disk")


def _is_coarse_integer(choice: Choice) -> bool:
    scheme: Any = choice.scheme
    is_coarse = scheme.bits == 4 and scheme.kind != "codebook"
    return is_coarse and _core.is_worth_preparing(scheme, "native", choice.member.shape, _FAST)
