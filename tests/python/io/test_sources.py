"""Model directories and NumPy files as users have them, and files that are not models."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import roundel
from roundel.io import companions
from roundel.io.reading import open_path

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    for name, file in SHARDS.items():
        safetensors.numpy.save_file({name: MATRIX}, folder / file)
    write_index(folder, SHARDS)
    return folder


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=1))


def assert_loads(path, names):
    loaded = roundel.load(path)
    assert list(loaded) == names
    for array in loaded.values():
        np.testing.assert_array_equal(array, MATRIX, strict=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_may_have_a_bom_and_crlf(sharded, encoding):
    text = (sharded / INDEX).read_text().replace("\n", "\r\n")
    (sharded / INDEX).write_bytes(text.encode(encoding))
    assert_loads(sharded, ["a", "b"])


def test_links_are_followed_as_in_the_hub_cache(sharded, tmp_path):
    for number, file in enumerate(list(sharded.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert_loads(sharded, ["a", "b"])
    assert_loads(tmp_path / (sharded / SHARDS["a"]).readlink().name, ["a"])


def test_the_index_decides_which_files_count(sharded):
    safetensors.numpy.save_file({"c": MATRIX}, sharded / "consolidated.safetensors")
    assert_loads(sharded, ["a", "b"])


def test_without_an_index_all_shards_must_be_there(sharded):
    (sharded / INDEX).unlink()
    (sharded / "._model.safetensors").write_bytes(b"macOS leaves these")
    assert_loads(sharded, ["a", "b"])
    (sharded / SHARDS["b"]).unlink()
    with pytest.raises(ValueError, match="only 1 of the 2 shards"):
        roundel.load(sharded)


@pytest.mark.parametrize("name", ["../out.safetensors", "{}/out.safetensors", "..", "", "a\0", 3])
def test_an_index_cannot_point_outside_its_directory(sharded, tmp_path, name):
    safetensors.numpy.save_file({"a": MATRIX}, tmp_path / "out.safetensors")
    write_index(sharded, {"a": name.format(tmp_path) if isinstance(name, str) else name})
    with pytest.raises(ValueError, match="not a file beside the index"):
        roundel.load(sharded)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"weight_map": 1}', "needs a weight"),
    ],
)
def test_a_damaged_index_is_named(sharded, text, message):
    (sharded / INDEX).write_text(text)
    with pytest.raises(ValueError, match=f"{INDEX}: .*{message}"):
        roundel.load(sharded)


def test_shards_must_agree_with_the_index(sharded):
    write_index(sharded, SHARDS | {"c": SHARDS["a"]})
    with pytest.raises(ValueError, match=r"lists tensor 'c' in model-00001.*which lacks it"):
        roundel.load(sharded)
    write_index(sharded, SHARDS)
    safetensors.numpy.save_file({"a": MATRIX, "b": MATRIX}, sharded / SHARDS["b"])
    with pytest.raises(ValueError, match="'a' is in both"):
        roundel.load(sharded)
    (sharded / SHARDS["b"]).unlink()
    with pytest.raises(FileNotFoundError, match=f"{INDEX} lists it"):
        roundel.load(sharded)


def test_a_file_that_changes_after_its_header_was_read_is_refused(tmp_path):
    path = tmp_path / "m.safetensors"
    roundel.save(path, {"a": MATRIX})
    (entry,) = open_path(path).entries
    roundel.save(path, {"a": MATRIX, "0": MATRIX + 1})
    with pytest.raises(ValueError, match="changed while it was being read"):
        entry.read()


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_numpy_files_in_any_order(tmp_path, dtype, order):
    array = np.array(MATRIX, dtype, order=order)
    np.save(tmp_path / "w.npy", array)
    assert_loads(tmp_path / "w.npy", ["w"])
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "m.npz", b=array, **{"a/x": array})
        assert_loads(tmp_path / "m.npz", ["a/x", "b"])


@pytest.mark.parametrize("name", ["w.npy", "w.npz"])
def test_every_truncation_of_a_numpy_file_is_named(tmp_path, name):
    path = tmp_path / name
    (np.save if name.endswith("y") else np.savez_compressed)(path, MATRIX)
    content = path.read_bytes()
    for length in range(1, len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            roundel.load(path)


@pytest.mark.parametrize("name", ["w.npy", "w.npz"])
def test_damaged_numpy_files_load_or_raise_value_error(tmp_path, name):
    path = tmp_path / name
    (np.save if name.endswith("y") else np.savez_compressed)(path, MATRIX)
    content = path.read_bytes()
    refused = 0
    for position in range(len(content)):
        for byte in b"\0(\x0c\xff":
            path.write_bytes(content[:position] + bytes([byte]) + content[position + 1 :])
            try:
                roundel.load(path)
            except ValueError:
                refused += 1
    assert refused > len(content)


def test_bfloat16_saved_by_numpy_is_explained(tmp_path):
    np.save(tmp_path / "w.npy", MATRIX.astype(ml_dtypes.bfloat16))
    with pytest.raises(ValueError, match=r"raw 2-byte values.*bfloat16"):
        roundel.load(tmp_path / "w.npy")


class Trap:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.save(tmp_path / "a.npy", np.array([trap]))
    np.savez(tmp_path / "b.npz", x=np.array([trap]))
    torch.save({"x": trap}, tmp_path / "pytorch_model.bin")
    (tmp_path / "c.pt").write_bytes(pickle.dumps(trap))
    for path in [tmp_path, *tmp_path.iterdir()]:
        with pytest.raises(ValueError, match=r"pickle.*never loads"):
            roundel.load(path)
    assert not trap.path.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_of_modules_from_windows_leads_to_its_code(tmp_path, encoding):
    files = {
        "modules.json": '[{"type": "own.Pool"}]',
        "own.py": "from .base import x",
        "base.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding)
    assert companions.find([*files, "train.py"], tmp_path.joinpath) == sorted(files)
