"""The moment at which torch's default ONNX exporter can be given translations.

It copies a global table before it runs the model, so a rounding that it meets is too late to add to
the table. Nor can that be done up front: the table's module imports onnxscript, which is optional
and slow to import. So the import is watched for. This module does not import torch.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# What fills the table with torch's own translations, just before the first copy is made.
TRANSLATIONS = "torch.onnx._internal.exporter._torchlib.ops"

_waiting: list[Callable[[], object]] = []


class _Watcher(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != TRANSLATIONS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader  # Made for this one import.
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            while _waiting:
                _waiting.pop()()

        loader.exec_module = execute_and_call
        return spec


def when_loaded(function: Callable[[], object]) -> None:
    """Call `function` once the table can be added to, which may be now."""
    if TRANSLATIONS in sys.modules:
        function()
        return
    if not _waiting:
        sys.meta_path.insert(0, _Watcher())
    _waiting.append(function)
