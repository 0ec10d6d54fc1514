"""The interface of bitsandbytes over Roundel. See docs/migrating/bitsandbytes.md."""

from roundel.compat.bitsandbytes import functional, nn, optim
from roundel.compat.bitsandbytes._matmul import MatmulLtState, matmul, matmul_4bit

__all__ = ["MatmulLtState", "functional", "matmul", "matmul_4bit", "nn", "optim"]

# The release whose interface this is. Libraries such as transformers read it before they import.
__version__ = "0.50.2"

# transformers reads these too. Devices without kernels are served through the host.
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda", "mps", "xpu"}
