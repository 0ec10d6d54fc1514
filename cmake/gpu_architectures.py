"""Print the architectures of this machine's GPUs as a CMake list, or say why there are none."""

import sys

try:
    import torch
except ImportError:
    sys.exit(f"{sys.executable} has no PyTorch: name one that has, with PYTHON=")
if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} of {sys.executable} finds no GPU")
found = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
print(";".join(f"{major}{minor}" for major, minor in sorted(found)))
