"""Running ONNX nodes and models in onnxruntime, with its failures as ValueError."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from roundel._arrays import Array

MAX_NEW_VALUES = 2**25

_SMALL = 64  # Values that may be sizes.
# onnx stamps its newest version on a model, which the installed onnxruntime may not know yet.
_IR_VERSION = 10
_FATAL_ONLY = 4


def serialized(model: onnx.ModelProto) -> bytes:
    """The model as one message."""
    try:
        content: bytes = model.SerializeToString()
    except Exception as error:  # The class depends on protobuf's version.
        raise ValueError(f"the model passes ONNX's limit of 2 GiB ({error})") from error
    return content


@contextmanager
def reporting(subject: str) -> Iterator[None]:
    """Turn the errors of onnx, protobuf and onnxruntime, which share no base, into ValueError."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{subject}: {' '.join(str(error).split())}") from error


class Session:
    """A model that runs as it is written, with nothing fused."""

    def __init__(self, model: onnx.ModelProto, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model.ir_version = min(model.ir_version, _IR_VERSION)
        content = serialized(model)
        with reporting("onnxruntime cannot load it"):
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(self, names: Sequence[str], feeds: Mapping[str, Array]) -> list[Array]:
        """The outputs with these names."""
        with reporting("onnxruntime cannot run it"):
            return list(self._session.run(names, feeds))


def run_node(node: onnx.NodeProto, feeds: Mapping[str, Array], opset: int) -> list[Array]:
    """The outputs of one node."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    names = [name for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=n) for n in names])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    if node.op_type != "Constant":
        _check_growth(model, feeds)
    return Session(model).run(names, feeds)


def _check_growth(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> None:
    """A few numbers can ask a node such as Range or Expand for any amount of memory."""
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    with reporting("its shapes cannot be worked out"):
        small = (numpy_helper.from_array(x, name) for name, x in feeds.items() if x.size <= _SMALL)
        trial.graph.initializer.extend(small)
        graph = onnx.shape_inference.infer_shapes(trial).graph
    for value in (*graph.output, *graph.value_info):
        count = math.prod(dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim)
        if count > MAX_NEW_VALUES + sum(x.size for x in feeds.values()):
            raise ValueError(
                f"it makes a constant of {count:,} values; the limit is {MAX_NEW_VALUES:,} more "
                "than its inputs hold"
            )
