"""Stored pickles name their classes by module, so such a module answers to its old name too."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Only the modules that a release has named in a pickle.
MOVED = {
    "roundel._graph": "roundel._int8.graph",
    "roundel._int8_model": "roundel._int8.model",
    "roundel._tensors": "roundel._bridge.tensors",
    "roundel.compat.bitsandbytes._products": "roundel.compat.bitsandbytes._matmul",
    "roundel.torch._lowered": "roundel.torch._simulate.forward",
    "roundel.torch._matmul_layers": "roundel.torch._accumulate.layers",
    "roundel.torch._report": "roundel.torch._simulate.report",
}


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.append(Finder())
