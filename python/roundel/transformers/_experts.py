"""The operator that transformers compiles in place of a grouped matmul that is not in bfloat16."""

import torch
import transformers.integrations.moe  # noqa: F401  It defines the operator.

from roundel.torch._inference.experts import grouped_mm
from roundel.torch._inference.tensor import implements

implements(torch.ops.transformers.grouped_mm_fallback.default)(grouped_mm)
