"""roundel.save and roundel.load, with the safetensors package as the independent reader."""

import errno
import json
import os
import zlib

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import roundel

DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
    *(f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
]
SCHEMES = ["e4m3", "int3:group=row", "uint4:group=16", "mxfp6", "nvfp4", "q4_0", "int8:scale=0.1"]


def weights(shape=(5, 64), dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle un.safetensors"


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_matches_the_safetensors_package_both_ways(path, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    raw = np.random.default_rng(2).integers(0, 2 if name == "bool" else 256, 6 * dtype.itemsize)
    raw = raw.astype(np.uint8)
    roundel.save(path, {"x": raw.view(dtype).reshape(2, 3)})
    theirs = safetensors.torch.load_file(path)["x"].clone()
    assert (theirs.dtype, theirs.shape) == (getattr(torch, name), (2, 3))
    assert theirs.view(torch.uint8).numpy().tobytes() == raw.tobytes()

    safetensors.torch.save_file({"x": theirs}, path)
    ours = roundel.load(path)["x"]
    assert (ours.dtype, ours.shape, ours.tobytes()) == (dtype, (2, 3), raw.tobytes())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 33), (7,), (), (0, 4), (4, 0)])
def test_quantized_tensors_come_back_equal(path, scheme, shape):
    quantized = roundel.quantize(weights(shape, ml_dtypes.bfloat16), scheme)
    roundel.save(path, {"w": quantized})
    assert roundel.load(path) == {"w": quantized}
    stored = safetensors.numpy.load_file(path)
    assert np.array_equal(stored["w.codes"], quantized.data)
    assert sum(array.nbytes for array in stored.values()) == quantized.nbytes


def test_the_gguf_layout_is_kept(path):
    quantized = roundel.quantize(weights(), "q8_0").to_layout("gguf")
    roundel.save(path, {"w": quantized})
    assert roundel.load(path) == {"w": quantized}
    assert list(safetensors.numpy.load_file(path)) == ["w.codes"]


def test_the_stored_form_is_the_documented_one(path):
    values = np.array([[0, 1, 2, 15]], np.float16)
    roundel.save(path, {"w": roundel.quantize(values, "uint4")}, {"note": "é\n"})
    stored = {name: array.tolist() for name, array in safetensors.numpy.load_file(path).items()}
    assert stored == {
        "w.codes": [[0x10, 0xF2]],
        "w.scales": [0, 0, 0x80, 0x3F],
        "w.zero_points": [0],
    }
    metadata = metadata_of(path)
    assert json.loads(metadata.pop("roundel.tensors")) == {
        "w": {
            "scheme": roundel.Scheme("uint4").expansion,
            "shape": [1, 4],
            "dtype": "float16",
            "layout": "native",
        }
    }
    sums = {
        name: f"{zlib.crc32(bytes(np.ravel(each).tolist())):08x}" for name, each in stored.items()
    }
    expected = {"version": 1, "by_command": False, "crc32": sums}
    assert json.loads(metadata.pop("roundel.checksums")) == expected
    assert metadata == {"roundel.version": "1", "note": "é\n"}


def test_bytes_do_not_depend_on_order_or_memory_layout(path):
    values = weights()
    quantized = roundel.quantize(values, "nvfp4")
    roundel.save(path, {"a": values, "b": quantized, "c": quantized}, {"x": "1", "y": "2"})
    first = path.read_bytes()
    awkward = np.asfortranarray(values.astype(">f4"))
    roundel.save(path, {"c": quantized, "b": quantized, "a": awkward}, {"y": "2", "x": "1"})
    assert path.read_bytes() == first


def test_every_tensor_is_aligned(path):
    roundel.save(path, {"a": np.ones(3, "u1"), "b": np.ones(1, "f2"), "c": np.ones(1, "f8")})
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for name, size in {"b": 2, "c": 8}.items():
        assert (start + header[name]["data_offsets"][0]) % size == 0


def test_odd_shapes_and_names_survive(path):
    tensors = {
        "": np.float32(2),
        '"}\n\x00é': np.zeros((0, 3), np.int64),
        "reversed": np.arange(6)[::-2],
        "broadcast": np.broadcast_to(np.float16(1), (2, 2)),
    }
    roundel.save(path, tensors)
    assert metadata_of(path).keys() == {"format", "roundel.checksums"}
    for loaded in (roundel.load(path), safetensors.numpy.load_file(path)):
        assert loaded.keys() == tensors.keys()
        for name, array in tensors.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_loaded_tensors_outlive_their_file(path):
    roundel.save(str(path), {"x": np.ones(4096)})
    loaded = roundel.load(str(path))["x"]
    path.write_bytes(b"")
    loaded += 1
    assert loaded.sum() == 8192


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ([np.ones(1)], None, TypeError, "must map names to tensors"),
        ({1: np.ones(1)}, None, TypeError, "name must be a str"),
        ({"x": [1.0]}, None, TypeError, "'x' must be an array, tensor or Quantized"),
        ({"x": np.ma.masked_all(2)}, None, TypeError, "MaskedArray"),
        ({"x": np.array(["a"])}, None, ValueError, "'x' has dtype <U1"),
        ({"x": np.array([None])}, None, ValueError, "'x' has dtype object"),
        ({"__metadata__": np.ones(1)}, None, ValueError, "reserves"),
        ({"\ud800": np.ones(1)}, None, ValueError, "valid Unicode"),
        ({}, {"step": 3}, TypeError, "'step' to 3"),
        ({}, {"roundel.version": "7"}, ValueError, "reserved"),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, tensors, metadata, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        roundel.save(path, tensors, metadata)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_name_that_a_part_needs_is_refused(path):
    with pytest.raises(ValueError, match=r"'w\.scales' has the name that quantized 'w' needs"):
        roundel.save(path, {"w": roundel.quantize(weights(), "int8"), "w.scales": np.ones(1)})


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as raised:
        roundel.save(path, {"x": np.ones(1)})
    assert raised.value.filename == str(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_header_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr("roundel.io.formats.container._MAX_HEADER_BYTES", 64)
    with pytest.raises(ValueError, match="safetensors allows 64"):
        roundel.save(path, {}, {"note": "x" * 64})


def test_a_pipe_is_neither_replaced_nor_read(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        roundel.save(path, {})
    with pytest.raises(ValueError, match="not a regular file"):
        roundel.load(path)


def test_every_truncation_is_named(path):
    roundel.save(path, {"w": roundel.quantize(weights((1, 32)), "mxfp4")})
    content = path.read_bytes()
    for length in range(1, len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            roundel.load(path)


def rewrite(path, *, fields=None, metadata=None, arrays=None):
    """Save a good file with the given items changed; None removes one."""
    roundel.save(path, {"w": roundel.quantize(weights(), "mxfp4")})

    def merged(old, new):
        return {key: value for key, value in (old | (new or {})).items() if value is not None}

    old = metadata_of(path)
    described = {"w": merged(json.loads(old["roundel.tensors"])["w"], fields)}
    new = merged(old | {"roundel.tensors": json.dumps(described)}, metadata)
    stored = merged(safetensors.numpy.load(path.read_bytes()), arrays)
    safetensors.numpy.save_file(stored, path, new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": {"roundel.version": "3"}}, "version 3 is newer"),
        ({"metadata": {"roundel.version": "one"}}, "'one', not a version"),
        ({"metadata": {"roundel.version": None}}, "not a version"),
        ({"metadata": {"roundel.tensors": None}}, "must be a JSON object"),
        ({"metadata": {"roundel.tensors": "[" * 100_000}}, "must be a JSON object"),
        ({"metadata": {"roundel.tensors": '{"w": 1}'}}, "'w'.* must have the fields"),
        ({"fields": {"scheme": "mxfp44"}}, "'w'.*mxfp4'?\\b"),
        ({"fields": {"scheme": 4}}, "scheme must be a str"),
        ({"fields": {"layout": None}}, "must have the fields"),
        ({"fields": {"layout": "tiled"}}, "tiled"),
        ({"fields": {"dtype": "object"}}, "dtype 'object' must be one of"),
        ({"fields": {"shape": [5, 96]}}, r"uint8 \[5, 32\], but .* needs uint8 \[5, 48\]"),
        ({"fields": {"shape": [5, -64]}}, "must hold integers"),
        ({"fields": {"shape": [5, 64.0]}}, "must hold integers"),
        ({"fields": {"shape": [2**62, 2**62]}}, "inconsistent metadata for tensor 'w'"),
        ({"arrays": {"w.scales": None}}, r"lacks 'w\.scales'"),
        ({"arrays": {"w.scales": np.zeros(10, np.int8)}}, "is int8"),
        ({"arrays": {"w": np.zeros(1)}}, "both plain and quantized"),
    ],
)
def test_inconsistent_files_are_refused(path, change, message):
    rewrite(path, **change)
    with pytest.raises(ValueError, match=message) as raised:
        roundel.load(path)
    assert str(raised.value).startswith(str(path))


def test_damaged_headers_load_or_raise_value_error(path):
    roundel.save(path, {"w": roundel.quantize(weights((2, 32)), "nvfp4"), "b": np.ones(2)})
    content = path.read_bytes()
    generator = np.random.default_rng(3)
    refused = 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[generator.integers(len(content))] = generator.choice(list(b'0189-.,"[{\\\0\xff'))
        path.write_bytes(damaged)
        try:
            roundel.load(path)
        except ValueError:
            refused += 1
    assert refused > 200
