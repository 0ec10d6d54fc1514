"""The formats that need no torch to read."""

import json
import pickle
import tempfile
import zlib
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import roundel
from oracle.precision import BFLOAT16
from roundel import _core
from roundel._int8.graph import Graph, Instruction, Observer, Precision
from support.small_int8 import convert

from .inputs import values
from .stored import Format, command, substitute

NATIVE = "python/roundel/io/formats/native.py:FORMAT_VERSION"
GRAPH = "src/graph/file.c:VERSION"
_TABLE = "codebook:table=(-1,-0.25,0,0.125,0.5,1),group=8"


def _packed():
    def pack(scheme, width=16, dtype=np.float32, layout="native"):
        x = values((2, width), zlib.crc32(scheme.encode()) % 1000, dtype)
        return roundel.quantize(x, scheme).to_layout(layout)

    return {
        "unscaled": pack("e4m3", 5, BFLOAT16),
        "odd bits": pack("int3:group=row", 7, np.float16),
        "fixed scale": pack("uint8:scale=0.03125,zero_point=128", 5, np.float64),
        "zero points": pack("uint4:scale=minmax,group=8"),
        "tiles": pack("e5m2:group=2x4", 6),
        "microscaled": pack("mxfp4", 32),
        "two levels": pack("nvfp4"),
        "own codebook": pack(_TABLE),
        "gguf layout": pack("q4_0", 32, layout="gguf"),
        "bitsandbytes layout": pack("nf4", 32, layout="bitsandbytes"),
    }


def _write_tensors(folder):
    tensors = _packed() | {"plain": values((3,), 1, BFLOAT16)}
    roundel.save(folder / "tensors.safetensors", tensors, {"step": "1000"})
    return tensors


def newer_native(folder, version):
    texts = (b'"roundel.version":"%d"' % number for number in (version, version + 1))
    substitute(sorted(folder.glob("*.safetensors"))[-1], *texts)


def _newer_checksums(folder, version):
    texts = (rb"\"version\":%d}" % number for number in (version, version + 1))
    substitute(folder / "tensors.safetensors", *texts)


def _write_directory(scheme, layout, folder):
    """Two shards of a model, through `roundel quantize`."""
    layer, config = "up", {"model_type": "llama"}
    if layout != "native":  # The others need a model that transformers can build.
        layer = "mlp.up_proj"
        config |= {"architectures": ["LlamaModel"], "num_hidden_layers": 2}
        config |= {"hidden_size": 64, "intermediate_size": 2}
    weights = {f"layers.{i}.{layer}.weight": values((2, 64), 10 + i) for i in range(2)}
    shards = {name: f"model-0000{i + 1}-of-00002.safetensors" for i, name in enumerate(weights)}
    with tempfile.TemporaryDirectory() as work:
        source, output = Path(work, "source"), Path(work, "output")
        source.mkdir()
        for name, shard in shards.items():
            roundel.save(source / shard, {name: weights[name]}, {"format": "pt"})
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        (source / "config.json").write_text(json.dumps(config))
        command("quantize", source, "-s", scheme, "--layout", layout, "-o", output)
        for path in output.iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
    return {name: roundel.round(x, scheme) for name, x in weights.items()}


def _read_packed(path):
    return {name: tensor.dequantize(np.float32) for name, tensor in roundel.load(path).items()}


def _write_gguf(scheme, folder):
    weights = {"blk.0.ffn_up.weight": values((2, 32), 12)}
    with tempfile.TemporaryDirectory() as work:
        writer = gguf.GGUFWriter(Path(work, "source.gguf"), "llama")
        writer.add_tensor(*next(iter(weights.items())))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command("quantize", Path(work, "source.gguf"), "-s", scheme, "-o", folder / "model.gguf")
    return {name: roundel.round(x, scheme) for name, x in weights.items()}


def _pickled(name, constant, make, look):
    def write(folder):
        (folder / "objects.pickle").write_bytes(pickle.dumps(made := make(), protocol=4))
        return look(made)

    def make_newer(folder, version):
        # The key, memoized, and then a one-byte integer.
        texts = (b"version\x94K%c" % number for number in (version, version + 1))
        substitute(folder / "objects.pickle", *texts)

    def read(folder):
        return look(pickle.loads((folder / "objects.pickle").read_bytes()))

    return Format(name, constant, write, read, make_newer)


def _schemes():
    texts = ("e4m3", "nvfp4", "fixed:wl=6,fl=2,rounding=stochastic,random_bits=5", _TABLE)
    return {text: roundel.Scheme(text) for text in texts}


def _rounded(schemes):
    return {key: roundel.round(values((16,), 13), each, seed=1) for key, each in schemes.items()}


def _network():
    """It has a node of every kind that has fields of its own in a file."""
    graph = Graph()
    add = graph.add
    x = add("input", name="image", shape=(1, 2, 4, 4))
    weights = {"weights": values((2, 2, 3, 3), 14) / 4, "bias": values((2,), 15)}
    y = add("convolution", [x], name="conv", pad_before=(1, 1), pad_after=(1, 1), **weights)
    y = add("add", [add("relu", [y]), add("scale", [x], factor=0.5)])
    pools = [add(op, [y], window=(2, 2), stride=(2, 2)) for op in ("max_pool", "average_pool")]
    y = add("table", [add("concat", pools, axis=1)], evaluate=lambda t: t * t / 4 - 1)
    y = add("transpose", [add("resize", [y], shape=(1, 4, 4, 2))], order=(0, 2, 1, 3))
    y = add("reshape", [add("slice", [y], axis=1, start=1, stop=4, step=2)], shape=(1, 16))
    y = add("linear", [y], name="head", weights=values((5, 16), 16) / 8)
    add("output", [y], name="logits")
    return convert(graph)


def _float_network():
    """Float weights, a formula with each primitive, and an int8 layer that gives floats."""
    formula = [Instruction("argument"), Instruction("constant", constant=1.5)]
    total = 0
    for name in _core.primitive_names()[2:21]:
        is_binary = _core.primitive_names().index(name) < 10
        formula += [Instruction(name, 0, int(is_binary)), Instruction("add", total, len(formula))]
        total = len(formula) - 1
    graph = Graph()
    x = graph.add("input", name="image", shape=(1, 2, 4, 4))
    y = graph.add("convolution", [x], weights=values((2, 2, 3, 3), 14) / 16, bias=np.full(2, 2))
    y = graph.add("table", [graph.add("relu", [y])], formula=tuple(formula))
    graph.add("output", [graph.add("linear", [y], weights=values((5, 2), 16))], name="y")
    precisions = [Precision.FLOAT] * 3 + [Precision.FLOAT_OUTPUT] * 2
    return roundel.Int8Model._from_graph(graph.prepare().convert({2: (-99, 99)}, precisions))


def _run_network(model):
    return {"names": model.input_names + model.output_names, "y": model(values((4, 2, 4, 4), 17))}


def _write_network(folder):
    (model := _network()).save(folder / "model.rdl")
    (floats := _float_network()).save(folder / "floats.rdl")
    return _run_network(model) | {"floats": _run_network(floats)}


def _read_network(folder):
    found = _run_network(roundel.Int8Model.load(folder / "model.rdl"))
    if (folder / "floats.rdl").exists():  # From version 2.
        found["floats"] = _run_network(roundel.Int8Model.load(folder / "floats.rdl"))
    return found


def newer_graph(version):
    return [b"\x89RDLI8\r\n%c" % number for number in (version, version + 1)]


def _resume_observer(observer):
    before = observer.range()
    observer.observe(values((50,), 19))
    return [before, observer.range(), observer.range(non_negative=True)]


def _write_observers(folder):
    expected = {}
    for method in ("minmax", "moving_average", "percentile", "mse", "kl"):
        observer = Observer(method, **{"percentile": 90} if method == "percentile" else {})
        observer.observe(values((200,), 18) / 2)
        # A histogram is mostly zeros.
        (folder / f"{method}.zlib").write_bytes(zlib.compress(observer.__getstate__(), 9))
        expected[method] = _resume_observer(observer)
    return expected


def _read_observers(folder):
    found = {}
    for path in folder.glob("*.zlib"):
        observer = Observer.__new__(Observer)
        observer.__setstate__(zlib.decompress(path.read_bytes()))
        found[path.stem] = _resume_observer(observer)
    return found


def _newer_observer(folder, _):
    data = bytearray(zlib.decompress((folder / "minmax.zlib").read_bytes()))
    data[8] += 1
    (folder / "minmax.zlib").write_bytes(zlib.compress(data))


FORMATS = [
    Format(
        "safetensors",
        NATIVE,
        _write_tensors,
        lambda folder: roundel.load(folder / "tensors.safetensors"),
        same_bytes=True,
        until=1,
    ),
    Format(
        "checksums",
        "python/roundel/io/formats/checksums.py:CHECKSUMS_VERSION",
        _write_tensors,
        lambda folder: roundel.load(folder / "tensors.safetensors"),
        _newer_checksums,
        same_bytes=True,
    ),
    Format(
        "shards",
        NATIVE,
        partial(_write_directory, "int4:group=32", "native"),
        _read_packed,
        until=1,
    ),
    _pickled("quantized-pickle", "python/roundel/_quantized.py:_PICKLE_VERSION", _packed, dict),
    _pickled("scheme-pickle", "python/roundel/_scheme.py:_PICKLE_VERSION", _schemes, _rounded),
    Format(
        "graph",
        GRAPH,
        _write_network,
        _read_network,
        lambda folder, version: substitute(folder / "model.rdl", *newer_graph(version)),
        same_bytes=True,
    ),
    Format(
        "observer",
        "src/statistics/observer_bytes.c:THIS_VERSION",
        _write_observers,
        _read_observers,
        _newer_observer,
    ),
    *(
        Format(
            f"gguf-{scheme}",
            None,
            partial(_write_gguf, scheme),
            lambda folder: _read_packed(folder / "model.gguf"),
        )
        for scheme in ("q8_0", "q4_0", "mxfp4")
    ),
    *(
        Format(f"{layout}-{name}", None, partial(_write_directory, scheme, layout), _read_packed)
        for layout, name, scheme in [
            ("bitsandbytes", "nf4", "nf4"),
            ("bitsandbytes", "int8", "int8:group=row"),
            ("compressed-tensors", "int4", "int4:group=32"),
            ("compressed-tensors", "fp8", "e4m3:group=row"),
            ("compressed-tensors", "mxfp4", "mxfp4"),
        ]
    ),
]
