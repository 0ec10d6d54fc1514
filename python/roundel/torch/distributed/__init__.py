"""A communication hook for DistributedDataParallel that sends gradients in any scheme."""

# DDP compares a hook's annotations with its own types, so they must not become strings here.
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from roundel._bridge import cuda, private
from roundel._bridge.collectives import together
from roundel._scheme import Scheme, resolve
from roundel.torch import _grad_scaler_patch
from roundel.torch.distributed._all_reduce import GRAIN, Average, Keys
from roundel.torch.distributed._messages import Form, has_special

__all__ = ["CompressionState", "compression_hook"]

_STATE_VERSION = 1

# A stream is this bit, the step and the rank: far from the small numbers that other callers use.
_STREAMS, _RANK_BITS = 1 << 63, 24
_STEPS = _STREAMS >> _RANK_BITS


class _Pending(NamedTuple):
    """A bucket on its way. Its errors replace its residuals once they are known to count."""

    average: Average
    future: Future[Tensor]
    residual: Tensor | None
    errors: Tensor | None
    unused: list[tuple[Any, slice, Tensor]]  # Each with its place and the gradient that it had.


class CompressionState:
    """What `compression_hook` needs for one model. Every rank of its group makes one, together.

    Args:
        model: The model whose `register_comm_hook` gets this. Its process group is used.
        scheme: How gradients are sent. It sees a part of a bucket as a matrix of one row.
        rounding: Overrides the scheme's rounding mode. By default that is "stochastic", or the
            scheme's own under error feedback.
        error_feedback: Keep each rounding error, in 4 bytes a value, and add it to the next step.
        seed: Keys stochastic rounding. Each rank and step has its own stream of it.

    Attributes:
        step: The backward passes that have exchanged gradients.
        bytes_sent: The bytes that this rank has sent to others, without the transport's headers.

    Raises:
        TypeError, ValueError: An argument is bad, or differs between ranks. A rank whose own
            arguments are good raises RuntimeError when another's are bad.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        scheme: str | Scheme = "int8:group=128",
        *,
        rounding: str | None = None,
        error_feedback: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(f"model must be a DistributedDataParallel, not {type(model).__name__}")
        self._group: dist.ProcessGroup = model.process_group
        self._error_feedback = bool(error_feedback)
        if rounding is None and not error_feedback:
            rounding = "stochastic"
        with together(self._group) as settings:
            self._scheme = resolve(scheme, rounding)
            Form(self._scheme, GRAIN)  # Refuses a scheme that cannot be packed.
            self._seed = _whole(seed, "seed", 2**64)
            _check_model(model)
            settings |= {"scheme": str(self._scheme), "error_feedback": self._error_feedback}
        self.step = 0
        self.bytes_sent = 0
        self._rank = dist.get_rank()
        self._names = {p: name for name, p in model.module.named_parameters() if p.requires_grad}
        # By parameter, so that they outlast DDP's buckets; mostly views of `_joined`.
        self._residuals: dict[str, Tensor] = {}
        self._joined: dict[tuple[str, ...], Tensor] = {}
        self._pending: list[_Pending] = []
        self._reduced = self._offset = 0
        self._scale: Tensor | None = None  # The loss scale that the residuals have.
        self._used: set[Tensor] | None = None
        if self._error_feedback:
            _grad_scaler_patch.install()
            if model.find_unused_parameters:
                self._used = set()
                for parameter in self._names:
                    parameter.register_post_accumulate_grad_hook(self._used.add)

    @property
    def scheme(self) -> Scheme:
        """The scheme, with the rounding mode that is used."""
        return self._scheme

    def state_dict(self) -> dict[str, Any]:
        """The step, the seed and, under a key that names this rank, its residuals: not copies."""
        state: dict[str, Any] = {"version": _STATE_VERSION, "step": self.step, "seed": self._seed}
        if self._error_feedback:
            residuals = {name: self._residual(p) for p, name in self._names.items()}
            state[f"residuals of rank {self._rank}"] = residuals
        if self._scale is not None:
            state[f"loss scale of rank {self._rank}"] = float(self._scale)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. A rank that has no residuals in it starts with zeros.

        Raises:
            TypeError, ValueError: It is not the state of such a model. Nothing has changed.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError(f"expected what a CompressionState saved, not {state!r:.60}")
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"this state is in version {state['version']!r:.20} of the format, but this "
                f"Roundel reads version {_STATE_VERSION}: upgrade it"
            )
        step = _whole(state.get("step"), "step", _STEPS)
        seed = _whole(state.get("seed"), "seed", 2**64)
        saved = state.get(f"residuals of rank {self._rank}") if self._error_feedback else None
        residuals, scale = {}, state.get(f"loss scale of rank {self._rank}")
        if scale is not None and not (isinstance(scale, float) and 0 <= scale < math.inf):
            raise ValueError(f"the loss scale is {scale!r:.60}, but must be a finite float")
        if saved is not None:
            if odd := saved.keys() ^ set(self._names.values()):
                raise ValueError(f"{min(odd)!r} is in only one of the state and the model")
            for parameter, name in self._names.items():
                count, value = _count(parameter), saved[name]
                if not isinstance(value, Tensor) or value.shape != (count,):
                    found = tuple(value.shape) if isinstance(value, Tensor) else value
                    raise ValueError(
                        f"the residual of {name!r} must have shape ({count},), not {found!r:.60}"
                    )
                residuals[name] = value.detach().to(parameter.device, torch.float32, copy=True)
        self.step, self._seed, self._residuals, self._joined = step, seed, residuals, {}
        self._scale = torch.tensor(scale, device="cpu") if scale and residuals else None

    def __getstate__(self) -> object:
        raise TypeError("a CompressionState holds a process group: save its state_dict() instead")

    def _residual(self, parameter: Any) -> Tensor:
        name = self._names[parameter]
        if name not in self._residuals:
            self._residuals[name] = parameter.new_zeros(_count(parameter), dtype=torch.float32)
        return self._residuals[name]

    def _bucket_residual(self, parameters: list[Any]) -> Tensor:
        """The residuals of a bucket as one tensor, joined anew when DDP has rebuilt it."""
        if not all(parameter in self._names for parameter in parameters):
            raise ValueError("this CompressionState was made for another model")
        names = tuple(self._names[parameter] for parameter in parameters)
        if names not in self._joined:
            parts = [self._residual(parameter) for parameter in parameters]
            joined, moved = torch.cat(parts), set(names)
            views = joined.split_with_sizes([len(part) for part in parts])
            self._residuals.update(zip(names, views, strict=True))
            self._joined = {key: x for key, x in self._joined.items() if moved.isdisjoint(key)}
            self._joined[names] = joined
        return self._joined[names]

    def _submit(self, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        """Start this bucket's first exchange and the second of the one before; at last, end all.

        Collectives that callbacks started would come in a different order on each rank.
        """
        if bucket.index() == 0:
            self._pending, self._reduced, self._offset = [], 0, 0
            self._follow_scale()
        gradients = bucket.buffer()
        future: Future[Tensor] = Future(devices=None if gradients.is_cpu else [gradients.device])
        self._reduce()
        if gradients.is_sparse:
            dist.all_reduce(gradients.div_(self._group.size()), group=self._group)
            future.set_result(gradients)
        else:
            residual = self._bucket_residual(bucket.parameters()) if self._error_feedback else None
            stream = _STREAMS | self.step % _STEPS << _RANK_BITS | self._rank
            keys = Keys(self._seed, stream, self._offset)
            self._offset += gradients.numel()
            errors = None if residual is None else residual.clone()
            unused = self._unused_in(bucket.parameters(), gradients)
            average = Average(gradients, errors, self._scheme, keys, self._group)
            self.bytes_sent += average.scatter()
            self._pending.append(_Pending(average, future, residual, errors, unused))
        if bucket.is_last():
            self._finish()
        return future

    def _follow_scale(self) -> None:
        if (scale := _grad_scaler_patch.current_scale()) is None:
            return
        if self._scale is not None and self._residuals:
            factor = scale / self._scale
            if not factor.is_cpu or factor != 1:
                private.foreach_mul_(list(self._residuals.values()), factor)
        self._scale = scale

    def _unused_in(
        self, parameters: list[Any], gradients: Tensor
    ) -> list[tuple[Any, slice, Tensor]]:
        found, end = [], 0
        for parameter in parameters if self._used is not None else ():
            place = slice(end, end := end + _count(parameter))
            if parameter not in (self._used or ()):
                found.append((parameter, place, gradients[place].clone()))
        return found

    def _reduce(self) -> None:
        for each in self._pending[self._reduced :]:
            self.bytes_sent += each.average.reduce()
        self._reduced = len(self._pending)

    def _finish(self) -> None:
        self._reduce()
        pending, self._pending = self._pending, []
        for each in pending:
            each.average.finish()
        if self._error_feedback and pending:
            self._keep_errors(pending)
        for each in pending:
            each.future.set_result(each.average.gradients[0])
        self.step += 1

    def _keep_errors(self, pending: list[_Pending]) -> None:
        """The residuals stay as they were wherever the mean reaches no optimizer."""
        idle = self._unused_by_all()
        spoiled = torch.stack([has_special(each.average.gradients) for each in pending]).any()
        for average, _, residual, errors, unused in pending:
            assert residual is not None
            assert errors is not None
            for parameter, place, gradient in unused:
                if parameter in idle:
                    errors[place], average.gradients[0, place] = residual[place], gradient
            torch.where(spoiled, residual, errors, out=residual)

    def _unused_by_all(self) -> set[Any]:
        """DDP finds these too, but only after the hook, and then drops their mean."""
        if self._used is None:
            return set()
        device = next(iter(self._names)).device
        flags = [parameter in self._used for parameter in self._names]
        used = torch.tensor(flags, dtype=torch.uint8, device=device)
        dist.all_reduce(used, dist.ReduceOp.MAX, self._group)
        self._used.clear()
        return {p for p, flag in zip(self._names, used.tolist(), strict=True) if not flag}


def compression_hook(state: CompressionState, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    """Average a bucket over the ranks, packed: `model.register_comm_hook(state, compression_hook)`.

    Every rank gets the same bits. A NaN or an infinity on one rank makes its part of the bucket NaN
    on all of them.
    """
    if not isinstance(state, CompressionState):
        raise TypeError(f"the hook's state must be a CompressionState, not {state!r:.60}")
    with torch.no_grad():
        return state._submit(bucket)


def _count(parameter: Tensor) -> int:
    """The values that it has in a bucket."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def _whole(value: Any, name: str, limit: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r:.60}") from None
    if not 0 <= number < limit:
        raise ValueError(f"{name} is {number}, but must be from 0 to {limit - 1}")
    return number


def _check_model(model: DistributedDataParallel) -> None:
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError(
            "the model has skip_all_reduce_unused_params=True, but the hook must see every bucket"
        )
    devices = {parameter.device for parameter in model.parameters() if parameter.requires_grad}
    if len(devices) > 1 or not all(each.type == "cpu" or cuda.serves(each) for each in devices):
        raise ValueError(
            f"the model is on {', '.join(sorted(map(str, devices)))}, but must be on the CPU or on "
            "one GPU that Roundel has kernels for"
        )
