"""Small ONNX models, written node by node, and onnxruntime's answers for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class Net:
    """`net.Conv(x, weights, pads=...)` adds a node. Anything but a name becomes an initializer."""

    def __init__(self, rng, shape=(4, 9, 8), batch="N", opset=20):
        self.rng, self.shape, self.batch, self.opset = rng, shape, batch, opset
        self.nodes, self.constants = [], []

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.float32(value) if isinstance(value, float) else value
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, name=None, **attributes):
            name = name or f"{op}{len(self.nodes)}"
            made = [f"{name}:{at}" for at in range(outputs)]
            inputs = [self._name(value) for value in inputs]
            self.nodes.append(helper.make_node(op, inputs, made, name, **attributes))
            return made if outputs > 1 else made[0]

        return add

    def pair(self, x, scale, zero_point, **attributes):
        codes = self.QuantizeLinear(x, scale, zero_point, **attributes)
        return self.DequantizeLinear(codes, scale, zero_point, **attributes)

    def save(self, path, *outputs, inputs=("x",), **options):
        shape = [self.batch, *self.shape]
        graph = helper.make_graph(
            self.nodes,
            "net",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in inputs],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self.constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path, **options)
        return path


def run(path, *inputs, fused_path=None):
    """The first output: as the model is written, or fused if there is a path to save that to."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if fused_path is not None:
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(fused_path)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))[0]


def sqnr(expected, actual):
    assert actual.shape == expected.shape
    noise = np.square(actual - expected, dtype=np.float64).sum()
    return 10 * np.log10(np.square(expected, dtype=np.float64).sum() / max(noise, 1e-300))


def _batch(n):
    return n.Unsqueeze(n.Gather(n.Shape("x"), np.int64(0)), [0])


def _conv(n, x="x", **attributes):
    return n.Conv(x, n.random(4, 4, 3, 3) / 6, n.random(4), **attributes)


def _rows(n):
    return n.Reshape("x", [0, 4, 72])


def _as_strided(n):
    """As torch writes it, at the end of a ResNet; with a pair, as a quantizer then leaves it."""
    count = n.Mul(n.Gather(n.Shape("x"), np.int64(0)), np.int64(288))
    indices = n.Reshape(n.Range(np.int64(0), count, np.int64(1)), [-1, 72, 4])
    return n.Gather(n.pair(n.Reshape("x", [-1]), 0.04, np.int8(0)), indices)


# Each is a model of the input "x", with the operators that it must become.
MODELS = {
    "conv": (lambda n: _conv(n, strides=[2, 1], pads=[1, 0, 2, 1]), "convolution"),
    "grouped": (
        lambda n: n.Conv("x", n.random(6, 2, 3, 2), group=2, dilations=[2, 3]),
        "convolution",
    ),
    "conv1d": (lambda n: n.Conv(_rows(n), n.random(5, 4, 3), pads=[2, 1]), "reshape convolution"),
    "same_upper": (lambda n: _conv(n, auto_pad="SAME_UPPER", strides=[2, 2]), "convolution"),
    "same_lower": (lambda n: _conv(n, auto_pad="SAME_LOWER", strides=[2, 2]), "convolution"),
    "pad_conv": (lambda n: _conv(n, n.Pad("x", [0, 0, 1, 0, 0, 0, 2, 1])), "convolution"),
    "pad": (lambda n: n.Pad("x", [1, 2], "", [-1]), "convolution"),
    "norm_relu6": (
        lambda n: n.Clip(
            n.BatchNormalization(_conv(n), *n.random(3, 4), n.random(4) ** 2 + 0.1), 0.0, 6.0
        ),
        "convolution",
    ),
    "residual": (lambda n: n.Relu(n.Add(_conv(n, pads=[1] * 4), "x")), "convolution"),
    "normalize": (lambda n: n.Div("x", n.random(4, 1, 1) ** 2 + 1), "convolution"),
    "subtract": (lambda n: n.Sub(_conv(n), n.random(1, 4, 1, 1)), "convolution"),
    "gemm": (
        lambda n: n.Gemm(n.Flatten("x"), n.random(288, 5), n.random(1, 5), alpha=0.1, beta=2.0),
        "reshape linear",
    ),
    "matmul": (lambda n: n.Add(n.random(5), n.MatMul("x", n.random(8, 5))), "linear"),
    "one_output": (lambda n: n.Relu(n.Add(n.MatMul("x", n.random(8, 1)), n.random(1))), "linear"),
    "linear_residual": (lambda n: n.Add(n.MatMul("x", n.random(8, 8) / 3), "x"), "linear"),
    "add": (lambda n: n.Add("x", n.Slice("x", [2], [3], [1])), "slice add"),
    "multiply": (lambda n: n.Mul("x", n.Slice("x", [2], [3], [3])), "slice multiply"),
    "concat": (
        lambda n: n.Concat(*n.Split("x", [1, 3], axis=1, outputs=2)[::-1], axis=-3),
        "slice slice concat",
    ),
    "max_ceil": (
        lambda n: n.MaxPool("x", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
        "max_pool",
    ),
    "max_dilated": (
        lambda n: n.MaxPool("x", kernel_shape=[2, 2], dilations=[2, 1], pads=[1] * 4),
        "max_pool",
    ),
    "global_max": (lambda n: n.GlobalMaxPool("x"), "max_pool"),
    "average": (lambda n: n.AveragePool("x", kernel_shape=[3, 3], pads=[1] * 4), "average_pool"),
    "average_counted": (
        lambda n: n.AveragePool("x", kernel_shape=[3, 2], pads=[1] * 4, count_include_pad=1),
        "average_pool",
    ),
    "average_ceil": (
        lambda n: n.AveragePool(
            "x", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1
        ),
        "average_pool",
    ),
    "mean": (lambda n: n.ReduceMean(n.Abs("x"), [-1, 2], keepdims=0), "table global_pool reshape"),
    "squeeze": (lambda n: n.Squeeze(n.Unsqueeze("x", [1, -1]), [1]), "reshape reshape"),
    "shape_chain": (
        lambda n: n.Reshape(n.Dropout(n.Identity("x")), n.Concat(_batch(n), [2, -1], axis=0)),
        "reshape",
    ),
    "as_strided": (_as_strided, "reshape"),
    "transpose": (lambda n: n.Transpose("x", perm=[0, 3, 1, 2]), "transpose"),
    "slice": (lambda n: n.Slice("x", [0, -7], [2**63 - 1, 99], [0, 2], [1, 2]), "slice"),
    "select": (lambda n: n.Gather("x", np.int64(-1), axis=2), "slice reshape"),
    "double": (lambda n: n.Resize("x", "", np.float32([1, 1, 2, 3])), "resize"),
    "resize": (
        lambda n: n.Resize(
            "x",
            "",
            "",
            n.Concat(_batch(n), [4, 13, 5], axis=0),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        "resize",
    ),
    "scale": (lambda n: n.Mul(n.Constant(value_float=-0.3), "x"), "scale"),
    "relu": (lambda n: n.Relu("x"), "relu"),
    "relu6": (lambda n: n.Clip("x", 0.0, 6.0), "relu6"),
    "silu": (lambda n: n.Mul("x", n.Sigmoid("x")), "table"),
    "hard_swish": (lambda n: n.Div(n.Mul("x", n.Clip(n.Add("x", 3.0), 0.0, 6.0)), 6.0), "table"),
    "gelu": (lambda n: n.Mul(n.Mul("x", n.Add(n.Erf(n.Div("x", 2**0.5)), 1.0)), 0.5), "table"),
    "hard_tanh": (lambda n: n.Clip("x", -1.0, 2.0), "table"),
    "leaky": (lambda n: n.LeakyRelu("x", alpha=0.3), "table"),
}
