"""Int8 graphs to and from ONNX. Needs onnx and onnxruntime, and never torch."""

try:
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ONNX models need two more packages: pip install onnx onnxruntime", name=error.name
    ) from error

from roundel._int8.onnx.exporting import export_onnx
from roundel._int8.onnx.importing import import_onnx

__all__ = ["export_onnx", "import_onnx"]
