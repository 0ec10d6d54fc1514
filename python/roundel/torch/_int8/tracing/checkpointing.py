"""Tracing through a reentrant `torch.utils.checkpoint` as if it were a plain call.

The checkpoint is an autograd.Function whose forward runs under `no_grad`. torch.export traces
through a Function, and sees that block but not the backward pass that makes up for it. So the trace
would have no gradient from there on.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from roundel._bridge import private


class ThroughCheckpoints(TorchFunctionMode):
    """Keeps gradients on in a Function's outermost `no_grad`, where autograd had them off anyway.

    A `no_grad` inside the checkpointed function then finds them on, and is traced as it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self._outside = True  # Whether gradients are on around the Function that is running.
        self._traced = True  # Whether they are on as far as the trace knows.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() and not self._traced:
            # A Function has returned, and autograd has turned them on where no trace sees it.
            self._traced = True
            torch.set_grad_enabled(True)
        if func is private.set_grad_enabled:
            if private.is_forward_grad_enabled():  # It is off in the forward of a Function.
                self._outside = args[0]
            elif self._outside and not torch.is_grad_enabled():
                args = (True,)
            self._traced = args[0]
        return func(*args, **(kwargs or {}))
