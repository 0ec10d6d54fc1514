"""Whatever Roundel wrote, a changed byte of data is noticed by whatever reads it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import roundel
from roundel.cli import main
from roundel.io.formats import extents
from support.checkpoints import write_sharded


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flip(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 1
    Path(path).write_bytes(content)


def test_every_byte_of_data_is_covered(rng, monkeypatch):
    monkeypatch.setattr(extents, "_CHUNK_BYTES", 7)
    x = rng.standard_normal((1, 32), np.float32)
    tensors = {"q": roundel.quantize(x, "nvfp4"), "b": x[0, :5]}
    roundel.save("a.safetensors", tensors)
    for at in range(-sum(tensor.nbytes for tensor in tensors.values()), 0):
        flip("a.safetensors", at)
        with pytest.raises(ValueError, match=r"a\.safetensors is damaged: '[qb]"):
            roundel.load("a.safetensors")
        flip("a.safetensors", at)
    assert roundel.load("a.safetensors")["q"] == tensors["q"]


def test_an_edited_file_opens_once_the_advice_is_followed():
    roundel.save("a.safetensors", {"x": np.ones(2)}, {"note": "kept"})
    with safetensors.safe_open("a.safetensors", "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"x": np.zeros(2)}, "b.safetensors", metadata)
    with pytest.raises(ValueError, match=r"without the metadata key 'roundel\.checksums'"):
        roundel.load("b.safetensors")
    roundel.save("c.safetensors", {"x": np.zeros(2)}, metadata)
    del metadata["roundel.checksums"]
    safetensors.numpy.save_file({"x": np.zeros(2)}, "b.safetensors", metadata)
    for name in "bc":
        assert roundel.load(f"{name}.safetensors")["x"].tolist() == [0, 0]


def test_a_command_does_not_pass_damage_on(capsys):
    write_sharded("model")
    Path("model/config.json").unlink()
    assert main(["quantize", "model", "-s", "int8", "-o", "q"]) == 0
    flip("q/model-00002-of-00004.safetensors", -1)
    assert main(["dequantize", "q", "-o", "back"]) == 1
    assert "00002-of-00004.safetensors is damaged" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["model", "q"]


def test_no_flush_has_much_to_do(monkeypatch):
    monkeypatch.setattr(extents, "_CHUNK_BYTES", 300)
    monkeypatch.setattr(extents, "_SYNC_BYTES", 1000)
    sizes = [0]
    monkeypatch.setattr(os, "fsync", lambda file: sizes.append(os.lseek(file, 0, os.SEEK_CUR)))
    roundel.save("a.safetensors", {"x": np.ones(10_000, np.uint8)})
    assert len(sizes) == 12


@pytest.mark.parametrize("writer", ["save_model", "save_pretrained", "sharded"])
def test_every_stored_array_of_a_model_is_checked(writer):
    pytest.importorskip("transformers")
    import roundel.torch
    import roundel.transformers
    from support.architectures import ARCHITECTURES

    model = roundel.torch.quantize_model(ARCHITECTURES["llama"].build(), "int8")
    if writer == "save_model":
        roundel.torch.save_model(model, "out")
    else:
        model.save_pretrained("out", max_shard_size=20_000 if writer == "sharded" else "1GB")
    files = sorted(Path("out").glob("*.safetensors"))
    assert (len(files) > 1) == (writer == "sharded")
    for path in files:
        with safetensors.safe_open(path, "numpy") as file:
            sums = json.loads(file.metadata()["roundel.checksums"])["crc32"]
            assert set(file.keys()) <= sums.keys()
    for load in (roundel.torch.load_model, type(model).from_pretrained):
        load("out")
        flip(files[-1], -1)
        with pytest.raises(ValueError, match="does not match its checksum"):
            load("out")
        flip(files[-1], -1)
