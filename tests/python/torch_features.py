"""What the supported releases of torch do not all have."""

import functools
import io
import pickle

import pytest
import torch

TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not TORCHSCRIPT, reason="this torch has no TorchScript")


@functools.cache
def reads_old_checkpoints():
    """Whether the format from before 1.6 loads under weights_only."""
    torch.save(torch.ones(1), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
