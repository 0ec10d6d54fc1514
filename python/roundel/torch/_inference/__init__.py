"""Models whose weights are packed: the tensor that stands for one, the layers, and their files."""

from roundel.torch._inference import matmuls as matmuls  # It fills the tensor's table of operators.
