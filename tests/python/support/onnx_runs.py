"""What the tests of ONNX export share."""

import ctypes

import numpy as np
import onnx
import onnxruntime


def sessions(model):
    """A serialized model on the CPU, without graph optimisations and with all of them."""
    levels = onnxruntime.GraphOptimizationLevel
    for level in levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        yield onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run(session, *inputs):
    """Arrays go in and out as raw bytes, since onnxruntime does not know NumPy's bfloat16."""
    feed = {
        port.name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            x.view(f"u{x.itemsize}"), onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        )
        for port, x in zip(session.get_inputs(), inputs, strict=True)
    }
    return [
        np.frombuffer(
            ctypes.string_at(y.data_ptr(), y.tensor_size_in_bytes()),
            onnx.helper.tensor_dtype_to_np_dtype(y.element_type()),
        ).reshape(y.shape())
        for y in session.run_with_ort_values(None, feed)
    ]


def deterministic(draw, *arguments):
    """The first scheme that `draw` gives whose rounding is not stochastic."""
    while (recipe := draw(*arguments)).rounding == "stochastic":
        pass
    return recipe
