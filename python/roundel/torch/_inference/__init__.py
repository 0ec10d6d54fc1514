"""Models whose weights are packed: the tensor that stands for one, the layers, and their files."""

# These fill the tensor's table of operators.
from roundel.torch._inference import experts as experts
from roundel.torch._inference import matmuls as matmuls
