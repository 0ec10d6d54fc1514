"""The modules that need torch, each imported when it is first named here.

Even a repeated import statement costs as much as a small call.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roundel._bridge import cuda, tensors

    __all__ = ["cuda", "tensors"]
else:

    def __getattr__(name: str) -> object:
        if name not in ("cuda", "tensors"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = globals()[name] = importlib.import_module(f"roundel._bridge.{name}")
        return module
