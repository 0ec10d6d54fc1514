"""Answers imports of the original libraries with their layers.

With this folder on PYTHONPATH, Python runs the file as it starts. That is the one moment before a
spawned child imports its parent's script. So the file imports only the standard library: a process
that never asks for an original loads neither Roundel nor NumPy.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each original's import name, and the package that has the same submodules.
LAYERS = {"bitsandbytes": "roundel.compat.bitsandbytes", "qtorch": "roundel.compat.qtorch"}

FOLDER = os.path.dirname(os.path.abspath(__file__))


def _layer_name(name: str) -> str | None:
    original, dot, rest = name.partition(".")
    return LAYERS[original] + dot + rest if original in LAYERS else None


class RoundelRedirector:
    """A finder and loader that makes one module of both names, so that classes exist once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        layer = _layer_name(name)
        if layer is None or importlib.util.find_spec(layer) is None:
            return None
        return ModuleSpec(name, self, loader_state=layer)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def redirect_imports() -> None:
    # By name, because this file can be loaded twice: at startup, and as part of the package.
    if all(type(finder).__name__ != RoundelRedirector.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, RoundelRedirector())


def _step_aside() -> None:
    """Leave sys.path as it would have been, and run the sitecustomize that this one hides."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    redirect_imports()
    _step_aside()
