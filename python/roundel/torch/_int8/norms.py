"""The batch norms among a prepared model's layers, which torch's tools find by their class.

They are never called. Each training pass reads their mode and their momentum.
"""

import torch
from torch import distributed as dist
from torch import nn

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SETTINGS = ("num_features", "eps", "momentum", "affine", "track_running_stats")


def make_norm(holder: nn.Module, original: nn.Module) -> None:
    """Turn the bare module that holds a batch norm's statistics into one of torch's."""
    kind = next((each for each in _KINDS if isinstance(original, each)), None)
    if kind is None or "running_mean" not in holder._buffers:
        return
    holder.__class__ = kind
    vars(holder).update({name: getattr(original, name) for name in _SETTINGS})
    for name in ("weight", "bias"):
        if not hasattr(holder, name):
            holder.register_parameter(name, None)
    count = original.num_batches_tracked
    count = count.detach().cpu().clone() if isinstance(count, torch.Tensor) else torch.tensor(0)
    holder.register_buffer("num_batches_tracked", count)


def count_batch(layers: nn.Module) -> dict[str, float]:
    """Count a batch in each norm that trains, and give its weight in their averages, by path."""
    momenta = {}
    for path, norm in layers.named_modules():
        if not isinstance(norm, _KINDS) or not norm.training:
            continue
        shares = isinstance(norm, nn.SyncBatchNorm) and dist.is_available()
        if shares and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                f"{path!r} is a SyncBatchNorm, but a prepared model cannot share statistics "
                "between ranks: use a plain batch norm, or call freeze()"
            )
        assert norm.num_batches_tracked is not None
        count = norm.num_batches_tracked.add_(1)
        momenta[path] = 1 / int(count) if norm.momentum is None else norm.momentum
    return momenta
