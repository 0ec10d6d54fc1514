"""An ONNX model, float or QDQ, as a converted graph."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import TensorProto, numpy_helper

from roundel._int8 import samples
from roundel._int8.graph import Graph, Observer
from roundel._int8.network import Network
from roundel._int8.onnx import (
    calibration,
    external_data,
    precisions,
    read_constants,
    read_layers,
    read_layout,
    read_pointwise,
)
from roundel._int8.onnx.runtime import reporting
from roundel._int8.onnx.values import (
    Constant,
    Site,
    Tensor,
    Translation,
    UnknownInputError,
    Value,
)
from roundel.io.entries import naming
from roundel.io.placeholders import first_bytes

MAX_BYTES = 2**31 - 1

_READERS = read_constants.READERS | read_layers.READERS | read_layout.READERS
_READERS |= read_pointwise.READERS
_STANDARD = ("", "ai.onnx")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_OLDEST_OPSET = 11  # Older models are upgraded first.
_TRIAL_BATCHES = (2, 3)


def import_onnx(
    path: str | os.PathLike[str],
    data: Any,
    *,
    method: str,
    keep_grids: bool,
    all_integer: bool,
    min_sqnr: float,
) -> Network:
    """Read a model, and convert it with its own scales and the ranges that `data` gives."""
    Observer(method)  # Refuses a wrong name before any work.
    if math.isnan(min_sqnr):
        raise ValueError("min_sqnr must be a number of decibels, not NaN")
    with naming(os.fspath(path)):
        model = _load(os.fspath(path))
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in stored]
        if not inputs or not model.graph.output:
            raise ValueError("is not an ONNX model with inputs and outputs")
        shapes = {value.name: _sizes(value) for value in inputs}
        first, batches = ({}, None) if data is None else samples.batches(data, shapes)
        translation = _translate(model, inputs, first)
        translation.values.clear()  # The graph has its own copy of the weights.
        prepared = translation.graph.prepare(keep_grids=keep_grids)
        if batches is None:
            return Network._from_graph(_as_it_is(prepared, translation))
        nodes = [prepared.outline(index) for index in range(len(prepared))]
        reference = calibration.FloatModel(model, translation, nodes)
        measured = calibration.calibrate(reference, batches, method)
        return precisions.convert(
            prepared, reference, measured, all_integer=all_integer, min_sqnr=min_sqnr
        )


def _as_it_is(prepared: Graph, translation: Translation) -> Graph:
    if not translation.quantizers:
        raise ValueError("the model has no quantized activations, so it needs calibration data")
    try:
        return prepared.convert({})
    except ValueError as error:
        if "range" not in str(error):
            raise
        raise ValueError(f"{error}; calibration data would give it one") from error


def _opset(model: onnx.ModelProto) -> int:
    return max((item.version for item in model.opset_import if item.domain in _STANDARD), default=0)


def _load(path: str) -> onnx.ModelProto:
    first_bytes(Path(path))
    if (size := os.path.getsize(path)) > MAX_BYTES:
        raise ValueError(f"takes {size:,} bytes, but ONNX allows {MAX_BYTES:,} in one file")
    with reporting("is truncated or damaged, or is not an ONNX model"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    with reporting("its external data cannot be read"):
        external_data.load(model, Path(path).absolute().parent)
    if model.functions:
        with reporting("its functions cannot be inlined"):
            model = onnx.inliner.inline_local_functions(model)
    if 0 < _opset(model) < _OLDEST_OPSET:
        with reporting(f"opset {_opset(model)} cannot be upgraded"):
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return model


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """A declared shape, with 0 for each free size."""
    return [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim]


def _input_shape(value: onnx.ValueInfoProto, first: samples.Batch) -> tuple[int, ...]:
    if (dtype := value.type.tensor_type.elem_type) != TensorProto.FLOAT:
        raise ValueError(f"it is {TensorProto.DataType.Name(dtype).lower()}, but must be float32")
    sizes = _sizes(value)
    if value.name in first:
        sample = first[value.name].shape
        if not sizes or len(sizes) == len(sample):
            sizes = [a or b for a, b in zip(sizes or sample, sample, strict=True)]
    if not sizes or 0 in sizes[1:]:
        raise ValueError(
            "a size other than the batch is free; fix it, or give calibration data of its rank"
        )
    return (1, *sizes[1:])


def _needed(graph: onnx.GraphProto, wanted: set[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that the outputs depend on, last first. Adds what they read to `wanted`."""
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            yield node


def _read(site: Site) -> list[Value]:
    node, values = site.node, site.translation.values
    # onnxruntime's quantizer may put the same two operators in its own domain.
    if node.domain == "com.microsoft" and site.op in _QUANTIZERS:
        node = site.node = onnx.NodeProto.FromString(node.SerializeToString())
        node.domain = ""
    if node.domain not in _STANDARD:
        raise ValueError(f"the operators of {node.domain!r} are not supported")
    if any(attribute.HasField("g") for attribute in node.attribute):
        raise ValueError("control flow is not supported")
    inputs = [values.get(name) for name in node.input if name]
    if all(isinstance(value, Constant) for value in inputs):
        return read_constants.fold(site)
    if site.op not in _READERS:
        raise ValueError("the operator is not supported")
    if all(isinstance(value, Constant | None) for value in inputs):
        raise UnknownInputError
    results = _READERS[site.op](site)
    return results if isinstance(results, list) else [results]


def _translate(
    model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], first: samples.Batch
) -> Translation:
    fixed = {size for value in inputs for size in _sizes(value)[:1] if size}
    if len(fixed) > 1:
        raise ValueError(f"axis 0 of every input must be the batch, but its sizes are {fixed}")
    translation = Translation(_opset(model), tuple(fixed) or _TRIAL_BATCHES)
    for name in {value.name for value in (*inputs, *model.graph.output)}:
        translation.names.unique(name)
    wanted = {value.name for value in model.graph.output}
    nodes = list(_needed(model.graph, wanted))[::-1]
    for tensor in model.graph.initializer:
        with reporting(f"initializer {tensor.name!r} is damaged"):
            translation.values[tensor.name] = Constant((numpy_helper.to_array(tensor),))
    refusals = []
    for value in inputs:
        try:
            shape = _input_shape(value, first)
            index = translation.add("input", [], value.name, value.name, shape=shape)
            translation.inputs[value.name], translation.values[value.name] = index, Tensor(index)
        except ValueError as error:
            refusals.append(f"input {value.name!r}: {error}")
    refusals += _read_nodes(model, nodes, wanted, translation)
    for name in (value.name for value in model.graph.output):
        try:
            translation.add("output", [translation.floats(name)], name, None)
        except ValueError as error:
            refusals.append(f"output {name!r}: {error}")
        except UnknownInputError:
            refusals = refusals or [f"output {name!r}: no nodes in order lead to it from an input"]
    if refusals:
        raise ValueError(f"the model cannot run in int8: {'; '.join(refusals)}")
    return translation


def _read_nodes(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], wanted: set[str], translation: Translation
) -> Iterator[str]:
    """Translate the nodes, and yield a line for each that is refused."""

    @cache
    def inferred() -> dict[str, list[int]]:
        with suppress(ValueError), reporting("shapes"):
            graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
            return {value.name: _sizes(value) for value in (*graph.value_info, *graph.output)}
        return {}

    for node in nodes:
        with reporting(f"node {node.name!r} is damaged"):
            site, outputs = Site(translation, node), [name for name in node.output if name]
        try:
            results = _read(site)
            if extra := wanted.intersection(outputs[len(results) :]):
                raise ValueError(f"its output {min(extra)!r} is not supported")
            translation.values.update(zip(outputs, results, strict=False))
            continue
        except UnknownInputError:
            pass
        except ValueError as error:
            yield f"node {site.name!r} ({site.op}): {error}"
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            yield f"node {site.name!r} ({site.op}): an input or attribute is malformed ({error})"
        # A stand-in for each output lets the nodes that follow be checked too.
        if site.op != "QuantizeLinear" and any(
            isinstance(value, Tensor) and value.grid
            for value in map(translation.values.get, node.input)
        ):
            continue
        for name in outputs if site.op not in ("QuantizeLinear", "Cast") else ():
            if len(sizes := inferred().get(name, [])) > 1 and all(sizes[1:]):
                with suppress(ValueError):
                    index = translation.add("input", [], name, None, shape=(1, *sizes[1:]))
                    translation.values[name] = Tensor(index)
