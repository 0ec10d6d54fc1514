"""What the supported releases of torch do not all have."""

import pytest
import torch

TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not TORCHSCRIPT, reason="this torch has no TorchScript")
