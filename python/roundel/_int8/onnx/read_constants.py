"""Nodes that are worked out during the import, and the quantizers."""

import numpy as np
from onnx import TensorProto, numpy_helper

from roundel._arrays import Array
from roundel._int8.graph import Grid
from roundel._int8.onnx.runtime import run_node
from roundel._int8.onnx.values import Constant, Flat, Reader, Site, Tensor, Value

_REARRANGING = {"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_CODE_TYPES = {TensorProto.INT8: np.int8, TensorProto.UINT8: np.uint8}


def _merged(arrays: list[Array]) -> Constant:
    same = all(np.array_equal(arrays[0], array) for array in arrays[1:])
    return Constant(tuple(arrays[:1] if same else arrays))


def fold(site: Site) -> list[Value]:
    """The outputs of a node whose inputs are all constants."""
    if site.op.startswith(_RANDOM):
        raise ValueError("the operator is not supported")
    if site.op == "Constant" and site.attribute("value") is not None:
        return [Constant((numpy_helper.to_array(site.attribute("value")),))]
    if site.op == "Identity":
        return [site.value(0)]
    if site.op == "DequantizeLinear":
        return [_dequantized(site)]
    inputs = {name: site.known(at) for at, name in enumerate(site.node.input) if name}
    trials = [
        {name: value.arrays[trial % len(value.arrays)] for name, value in inputs.items()}
        for trial in range(max((len(value.arrays) for value in inputs.values()), default=1))
    ]
    opset = site.translation.opset
    results = [run_node(site.node, feeds, opset) for feeds in trials]
    if site.op in _REARRANGING and (steps := site.known(0).steps) is not None:
        feeds = {**trials[0], site.node.input[0]: np.ascontiguousarray(steps)}
        return [Constant((results[0][0],), run_node(site.node, feeds, opset)[0])]
    return [_merged(list(arrays)) for arrays in zip(*results, strict=True)]


def _dequantized(site: Site) -> Constant:
    site.require("block_size", 0)
    codes = site.constant(0)

    def spread(array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        shape = [1] * codes.ndim
        shape[site.attribute("axis", 1)] = -1
        return array.reshape(shape)

    steps = spread(site.constant(1)).astype(np.float32)
    zero_point = spread(site.constant(2)).astype(np.float64) if site.has(2) else 0.0
    values = np.asarray((codes.astype(np.float64) - zero_point) * steps, np.float32)
    return Constant((values,), np.broadcast_to(steps, values.shape))


def _shape(site: Site) -> Value:
    part = slice(site.attribute("start", 0), site.attribute("end"))
    shapes = [[batch, *site.shape()[1:]][part] for batch in site.translation.batches]
    return _merged([np.array(shape, np.int64) for shape in shapes])


def _scale_and_zero_point(site: Site) -> tuple[float, int]:
    scale = site.constant(1)
    zero_point = site.constant(2) if site.has(2) else np.zeros(1)
    if np.unique(scale).size != 1 or np.unique(zero_point).size != 1:
        raise ValueError(f"it has {scale.size} scales, but an activation must have one")
    return float(scale.flat[0]), int(zero_point.flat[0])


def _quantize(site: Site) -> Value:
    code = site.attribute("output_dtype") or TensorProto.UINT8
    dtype = site.constant(2).dtype if site.has(2) else _CODE_TYPES.get(code)
    if dtype not in (np.int8, np.uint8):
        name = dtype or TensorProto.DataType.Name(code).lower()
        raise ValueError(f"its codes are {name}, but must be int8 or uint8")
    limits = np.iinfo(dtype)
    # The quantizer is added when the codes are read, as a Clip may yet narrow its range.
    grid = Grid(*_scale_and_zero_point(site), limits.min, limits.max)
    if isinstance(flat := site.value(0), Flat):
        return Flat(Tensor(flat.tensor.node, grid), flat.maker)
    return Tensor(site.floats(), grid)


def _dequantize(site: Site) -> Value:
    value, given = site.value(0), _scale_and_zero_point(site)
    codes = value.tensor if isinstance(value, Flat) else site.tensor()
    if codes.grid is None:
        raise ValueError("its input must come from a QuantizeLinear")
    if given != (made := (codes.grid.scale, codes.grid.zero_point)):
        raise ValueError(f"its scale and zero point are {given}, but its codes' are {made}")
    rounded = Tensor(site.translation.rounded(codes, site.name))
    return Flat(rounded, value.maker) if isinstance(value, Flat) else rounded


def _cast(site: Site) -> Value:
    value, to = site.value(0), site.attribute("to")
    grid = value.grid if isinstance(value, Tensor) else None
    if grid is None:
        keeps = [TensorProto.FLOAT]
    else:
        own = TensorProto.INT8 if grid.min < 0 else TensorProto.UINT8
        keeps = [own, TensorProto.INT32, TensorProto.INT64]
    if to not in keeps:
        raise ValueError(f"a cast to {TensorProto.DataType.Name(to).lower()} is not supported")
    return value


def _dropout(site: Site) -> Value:
    if site.has(2) and site.constant(2).any():
        raise ValueError("it is in training mode; export the model in eval mode")
    return site.value(0)


READERS: dict[str, Reader] = {
    "Shape": _shape,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Cast": _cast,
    "Dropout": _dropout,
    "Identity": lambda site: site.value(0),
}
