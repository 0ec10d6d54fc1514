"""The limits on files, for test_limits.py. Large files are sparse, and take no room."""

import json
import struct
import zipfile
from pathlib import Path

import numpy as np

import roundel
from roundel.io.formats import pytorch
from roundel.io.transformers_view import view


def padded(name, start, size):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size)
    return name


def safetensors_header(size):
    roundel.load(padded("a.safetensors", struct.pack("<Q", size), 8 + size))


def safetensors_rank(rank):
    text = json.dumps({"w": {"dtype": "U8", "shape": [1] * rank, "data_offsets": [0, 1]}}).encode()
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + b"\0")
    roundel.load("a.safetensors")


def folder(name):
    Path(name).mkdir(exist_ok=True)
    roundel.save(f"{name}/a.safetensors", {"w": np.ones(1)})
    return Path(name)


def json_size(name, size):
    roundel.load(padded(folder(name[0]) / name, b"{", size).parent)


def json_depth(depth):
    (folder("deep") / "config.json").write_text('{"a":' * depth + "0" + "}" * depth)
    roundel.load("deep")


def layers(count):
    (folder("layers") / "config.json").write_text(json.dumps({"text_config": {"n_layer": count}}))
    with view(Path("layers")):
        pass


def quant_state(size):
    state = json.dumps({"blocksize": 64, "dtype": "float32", "shape": [1, 2]}).ljust(size)
    arrays = {
        "a.weight": np.zeros(1, np.uint8),
        "a.weight.absmax": np.ones(1, np.float32),
        "a.weight.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), np.uint8),
    }
    roundel.save(folder("state") / "a.safetensors", arrays)
    Path("state/config.json").write_text('{"quantization_config": {"load_in_4bit": true}}')
    roundel.load("state")


def gguf_array(kind, count, item_bytes):
    start = b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, kind, count)
    roundel.load(padded("a.gguf", start, len(start) + count * item_bytes))


def gguf_counts(tensors, keys):
    roundel.load(padded("a.gguf", b"GGUF" + struct.pack("<IQQ", 3, tensors, keys), 2**27))


def npy_header(size):
    start = b"\x93NUMPY\2\0" + struct.pack("<I", size)
    text = b"{'descr': '|u1', 'fortran_order': False, 'shape': ()}".ljust(min(size, 20000))
    roundel.load(padded("a.npy", start + text, len(start) + size + 1))


def pickle_size(size):
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"")
        archive.getinfo("a/data.pkl").file_size = size
    pytorch.read(Path("a.pt"))


def onnx_size(size):
    roundel.Int8Model.from_onnx(padded("a.onnx", b"\x08", size))


def onnx_constant(count):
    from support.onnx_models import Net

    net = Net(None, (1,))
    last = net.Add("x", net.ReduceMax(net.ConstantOfShape([count])))
    roundel.Int8Model.from_onnx(net.save("a.onnx", last), np.ones((1, 1), np.float32))


BYTES = (10**8 + 1, 2**32 - 2), "100,000,000"
LIMITS = {
    "safetensors header": (safetensors_header, None, *BYTES),
    "axes in a file": (safetensors_rank, 64, (65, 10**5), "the limit is 64"),
    "shard index": (lambda n: json_size("model.safetensors.index.json", n), None, *BYTES),
    "config.json": (lambda n: json_size("config.json", n), None, *BYTES),
    "JSON depth": (json_depth, 64, (65, 10**5), "at most 64 levels"),
    "layers": (layers, 10_000, (10_001, 10**400), "the limit is 10,000"),
    "quant_state": (quant_state, 4096, (4097,), "at most 4,096 bytes"),
    # A GGUF file is mapped whole, which counts against a cap on address space.
    "GGUF header": (lambda n: gguf_array(0, n - 49, 1), 10**8, (10**8 + 1, 2**28), BYTES[1]),
    "GGUF strings": (lambda n: gguf_array(8, n, 8), None, (2**22 + 1,), "at most 4,194,304"),
    "GGUF tensors": (lambda n: gguf_counts(n, 0), None, (65537, 2**63), "the limit is 65,536"),
    "GGUF keys": (lambda n: gguf_counts(0, n), None, (65537, 2**63), "the limit is 65,536"),
    ".npy header": (npy_header, 10_000, (10_001, 2**32 - 1), "the limit is 10,000"),
    "checkpoint's pickle": (pickle_size, None, *BYTES),
    "ONNX file": (onnx_size, None, (2**31,), "2,147,483,647"),
    "ONNX constant": (onnx_constant, None, (2**25 + 2, 2**40), "the limit is 33,554,432"),
}
