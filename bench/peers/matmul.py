"""Other libraries' matmuls `x w^T`, from float32 to float32, on weights that Roundel chose.

Each function returns a `Maker`, whose every call packs another copy of the weights.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

import roundel
from bench.agreement import Array

Matmul: TypeAlias = Callable[[Array], Callable[[], Any]]
"""Takes `x`, converts it to the library's kind of array, and gives the call to time."""
Maker: TypeAlias = Callable[[], Matmul]


def on_tensors(layer: Callable[[torch.Tensor], torch.Tensor]) -> Matmul:
    return lambda x: functools.partial(layer, torch.from_numpy(x))


def numpy_float32(values: Array) -> Maker:
    def make() -> Matmul:
        weight = values.copy().T
        return lambda x: functools.partial(np.matmul, x, weight)

    return make


def torch_float32(values: Array) -> Maker:
    def make() -> Matmul:
        weight = torch.from_numpy(values).clone()
        return lambda x: functools.partial(torch.nn.functional.linear, torch.from_numpy(x), weight)

    return make


@functools.cache
def session_options() -> Any:
    """All sessions share one pool of threads, as the layers of one model would."""
    import onnxruntime
    from onnxruntime.capi import _pybind_state

    _pybind_state.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    options.log_severity_level = 3
    return options


def _onnx(operator: str, constants: dict[str, Array], **attributes: Any) -> Maker:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    domain = "com.microsoft"
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy")
    node = helper.make_node(operator, ["x", *constants], ["y"], domain=domain, **attributes)
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    model = helper.make_model(
        helper.make_graph([node], operator, [x], [y], initializers),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)],
        ir_version=10,
    ).SerializeToString()

    def make() -> Matmul:
        session = onnxruntime.InferenceSession(model, session_options(), ["CPUExecutionProvider"])
        return lambda x: lambda: session.run(["y"], {"x": x})[0]

    return make


def onnx_int8(w: roundel.Quantized, *, signed: bool) -> Maker:
    """uint8 activations, with one scale, by int8 weights or by the same weights moved to uint8."""
    codes = np.ascontiguousarray(w.codes.T)
    zero_points = np.zeros(w.shape[0], np.int8)
    if not signed:
        codes, zero_points = (part.view(np.uint8) ^ 0x80 for part in (codes, zero_points))
    constants = {"codes": codes, "scales": w.scales.ravel(), "zero_points": zero_points}
    return _onnx("DynamicQuantizeMatMul", constants)


def onnx_int4(w: roundel.Quantized, *, int8_activations: bool) -> Maker:
    """MatMulNBits on signed 4-bit weights in blocks of 32."""
    rows, depth = w.shape
    nibbles = (w.codes + 8).view(np.uint8).reshape(rows, -1, 32)
    constants = {"codes": nibbles[..., ::2] | nibbles[..., 1::2] << 4, "scales": w.scales.ravel()}
    level = 4 if int8_activations else 1
    return _onnx(
        "MatMulNBits", constants, K=depth, N=rows, bits=4, block_size=32, accuracy_level=level
    )


def has_engine(engine: str) -> bool:
    return engine in torch.backends.quantized.supported_engines


def torch_int8(w: roundel.Quantized, engine: str) -> Maker:
    """torch's dynamically quantized linear layer, with all 8 bits of the activations in use."""
    scales = torch.from_numpy(w.scales.ravel()).double()
    with warnings.catch_warnings(action="ignore"):  # Quantized tensors are deprecated.
        weight = torch._make_per_channel_quantized_tensor(
            torch.from_numpy(w.codes), scales, torch.zeros(len(scales), dtype=torch.int64), 0
        )

    def make() -> Matmul:
        torch.backends.quantized.engine = engine
        packed = torch.ops.quantized.linear_prepack(weight.clone(), None)
        linear = torch.ops.quantized.linear_dynamic.default
        return lambda x: functools.partial(linear, torch.from_numpy(x), packed, False)

    return make


def nf4_layer(weight: torch.Tensor, bias: torch.Tensor | None, *, portable: bool) -> Any:
    """A Linear4bit, ready for inference.

    With AVX-512 BF16 it repacks its weights and computes in bfloat16, unless `portable` holds it to
    the float32 path that it takes on every other processor.
    """
    import bitsandbytes

    nn: Any = bitsandbytes.nn
    rows, depth = weight.shape
    layer = nn.Linear4bit(depth, rows, False, torch.float32, quant_type="nf4", device="meta")
    layer.weight = nn.Params4bit(weight, quant_type="nf4", compress_statistics=False).to("cpu")
    layer.bias = bias
    layer.support_avx512bf16_for_cpu &= not portable
    layer.eval()(torch.zeros(1, depth))
    return layer


def nf4_model(model: Any, *, portable: bool) -> Any:
    """A copy of a transformers model, with Linear4bit for all but the output layer, as is usual."""
    clone = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for name, layer in list(clone.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer is not clone.get_output_embeddings():
            packed = nf4_layer(layer.weight.detach(), layer.bias, portable=portable)
            clone.set_submodule(name, packed)
    return clone


def has_bfloat16_path() -> bool:
    from bitsandbytes import functional

    has: Callable[[], bool] = functional.has_avx512bf16
    return has()


def bitsandbytes_nf4(values: Array, *, portable: bool) -> Maker:
    layer = nf4_layer(torch.from_numpy(values), None, portable=portable)

    def make() -> Matmul:
        # A deep copy of the parameter would lose the note that it was repacked.
        clone = copy.deepcopy(layer)
        clone.weight.quant_state = copy.copy(layer.weight.quant_state)
        clone.weight.quant_state.absmax = layer.weight.quant_state.absmax.clone()
        return on_tensors(clone)

    return make
