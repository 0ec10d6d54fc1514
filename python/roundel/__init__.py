"""Round tensors to narrow number formats and store them packed.

>>> import roundel
>>> roundel.round([0.3, 1000.0], "e4m3").tolist()
[0.3125, 448.0]
>>> roundel.quantize([0.5] * 32, "mxfp4").nbytes
17
"""

from roundel import _core, _interop, _moved  # noqa: F401
from roundel._bridge import onnx_exporter as _onnx_exporter
from roundel._context import backends, get_num_threads, set_num_threads
from roundel._int8.model import Int8Model
from roundel._matmul import matmul
from roundel._quantized import Quantized
from roundel._round import quantize, round
from roundel._scheme import Scheme
from roundel.io import load, load_importance, save, save_importance

__all__ = [
    "Int8Model",
    "Quantized",
    "Scheme",
    "backends",
    "get_num_threads",
    "load",
    "load_importance",
    "matmul",
    "quantize",
    "round",
    "save",
    "save_importance",
    "set_num_threads",
]

__version__ = _core.version()

_interop.register("torch", "roundel.torch._operators.adapter")
# An export may be the first thing to round a tensor.
_onnx_exporter.when_loaded(_interop.load_adapter)
