"""What users give as calibration data."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_OF_TOKENS = {"input_ids", "attention_mask", "token_type_ids"}


class Batch(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def mask(self) -> Tensor | None:
        """False for padding."""
        mask = self.kwargs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None

    @property
    def size(self) -> int:
        """The values in its tensors."""
        return sum(x.numel() for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor))

    def run(self, model: nn.Module) -> None:
        """On copies, since a model may write to its input."""
        args = (_copied(each) for each in self.args)
        model(*args, **{key: _copied(each) for key, each in self.kwargs.items()})


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def read(model: nn.Module, given: object, device: torch.device) -> list[Batch]:
    """A tensor or a dictionary by itself is one batch."""
    if isinstance(given, Tensor | Mapping):
        given = [given]
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(
            "calibration must be batches of the model's inputs, or True for text that the model "
            f"writes, not {given!r:.60}"
        )
    parameters = inspect.signature(model.forward).parameters
    # An encoder-decoder makes its decoder's inputs from the labels.
    needs_labels = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    left_out = () if needs_labels else ("labels",)
    if not (batches := [_read_one(each, parameters, left_out, device) for each in given]):
        raise ValueError("calibration is empty, but must have a batch")
    return batches


def _read_one(
    batch: object,
    parameters: Mapping[str, inspect.Parameter],
    left_out: tuple[str, ...],
    device: torch.device,
) -> Batch:
    """What the model does not need, such as labels, is left out."""

    def moved(value: Any) -> Any:
        """A copy, since a loader may use its buffers again."""
        return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value

    kinds = {each.kind for each in parameters.values()}
    if isinstance(batch, Mapping):
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        kept = (key for key in batch if key not in left_out and (takes_any or key in parameters))
        kwargs = {key: batch[key] for key in kept}
        for key in kwargs.keys() & _OF_TOKENS:  # A tokenizer gives lists unless told otherwise.
            kwargs[key] = torch.atleast_2d(torch.as_tensor(kwargs[key]))  # type: ignore[no-untyped-call]
        return Batch((), {key: moved(value) for key, value in kwargs.items()})
    if isinstance(batch, Tensor):
        return Batch((moved(batch),), {})
    if not (isinstance(batch, tuple | list) and any(isinstance(each, Tensor) for each in batch)):
        raise TypeError(
            "a calibration batch must be a tensor, a tuple or list of tensors, or a dict of "
            f"keyword arguments such as a tokenizer gives, not {batch!r:.60}"
        )
    by_place = (each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    needed = max(1, sum(each.default is each.empty for each in by_place))
    count = len(batch) if inspect.Parameter.VAR_POSITIONAL in kinds else needed
    has_mask = list(parameters)[count : count + 1] == ["attention_mask"] and _is_mask(batch, count)
    kwargs = {"attention_mask": moved(batch[count])} if has_mask else {}
    return Batch(tuple(map(moved, batch[:count])), kwargs)


def _is_mask(batch: Sequence[Any], at: int) -> bool:
    """Labels may stand in the same place."""
    if len(batch) <= at or not (isinstance(batch[0], Tensor) and isinstance(batch[at], Tensor)):
        return False
    return batch[at].shape == batch[0].shape and bool(((batch[at] == 0) | (batch[at] == 1)).all())
