"""Files as users have them: from Windows, from the hub's cache, or from a failed download."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import torch
import transformers

import roundel
import roundel.torch
from roundel.cli import main
from roundel.cli.measuring import scoring
from support import small_int8
from support.byte_tokenizer import TINY, save_tokenizer
from support.onnx_models import Net

STAND_INS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 9\r\n",
    "web page": b"\xef\xbb\xbf\n  <!Doctype HTML><html>",
    "is empty": b"",
}
SAMPLES = np.ones((2, 4), np.float32)


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        found, output = main(list(map(str, words))), capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return run


def as_hub_cache(source, encoding=None):
    """A snapshot of links to blobs, with its JSON saved on Windows."""
    snapshot, blobs = Path("mon modèle/snapshots/0"), Path("mon modèle/blobs")
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for at, file in enumerate(Path(source).iterdir()):
        data = file.read_bytes()
        if encoding and file.suffix == ".json":
            data = ("\ufeff" + data.decode().replace("\n", "\r\n")).encode(encoding)
        (blobs / str(at)).write_bytes(data)
        (snapshot / file.name).symlink_to(f"../../blobs/{at}")
    return snapshot


def save_onnx(path, **options):
    net = Net(np.random.default_rng(0), (4,))
    return net.save(path, net.MatMul("x", net.random(4, 64)), size_threshold=0, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("llama"))
    config = transformers.LlamaConfig(**TINY, num_hidden_layers=1, max_position_embeddings=32)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="150KB")
    return folder


@pytest.fixture
def evaluate(run, monkeypatch):
    monkeypatch.setattr(scoring, "TIMED_STEPS", 2)
    Path("text.txt").write_text("Round the prices, and round again.")

    def perplexities(model):
        report = run("eval", model, "--text", "text.txt", "-s", "int8", "--json")
        found = [row["perplexity"] for row in json.loads(report)["results"]]
        assert found
        return found

    with torch.random.fork_rng(devices=[]):
        yield perplexities


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_model_from_windows_in_the_hub_cache(llama, run, evaluate, encoding):
    found = as_hub_cache(llama, encoding)
    assert evaluate(found) == evaluate(llama)
    logits = []
    for source, out in (llama, "clean"), (found, "other"):
        run("quantize", source, "-s", "nf4", "--layout", "bitsandbytes", "-o", out)
        models = map(roundel.torch.load_model, (source, out))
        logits.append([model(torch.arange(4)[None]).logits.tolist() for model in models])
    assert logits[0] == logits[1]
    assert roundel.torch.load_model(found).config.name_or_path == str(found)


def test_eval_reads_a_pytorch_checkpoint(llama, evaluate):
    shutil.copytree(llama, "old", ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: torch.from_numpy(x) for name, x in roundel.load(llama).items()}
    torch.save(tensors, "old/pytorch_model.bin")
    in_float32, in_int8 = evaluate(llama)
    # Torch orders its float32 sums by the weights' alignment, which differs between the two files.
    assert evaluate("old") == [pytest.approx(in_float32, rel=1e-6), in_int8]


def test_code_that_a_configuration_names_is_not_run(llama, evaluate):
    shutil.copytree(llama, "model")
    Path("model/custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        Path("model", name).write_text(f"open({str(Path('sprung').absolute())!r}, 'w')")
    config = json.loads(Path("model/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    Path("model/config.json").write_text(json.dumps(config))
    assert evaluate("model") == evaluate(llama)
    roundel.torch.load_model("model")
    Path("model/config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(ValueError, match="no model_type 'own'"):
        roundel.torch.load_model("model")
    assert not Path("sprung").exists()


def test_transformers_is_not_shown_what_leads_to_code():
    kept = {"experts_implementation": "eager", "name": "a/b"}
    part = {"_attn_implementation": {"": "a/b"}, "auto_map": {"AutoModel": "own.Model"}} | kept
    config = {"attn_implementation": "a/b", "configuration_files": ["config.1.json"], "text": part}
    Path("config.json").write_text(json.dumps(config))
    with roundel.io.transformers_view.view(Path()) as shown:
        assert json.loads((shown / "config.json").read_text()) == {"text": kept}


@pytest.mark.parametrize(
    ("index", "named"),
    [
        ("pytorch_model.bin.index.json", False),
        (".other.safetensors.index.json", True),
        ("../outside.safetensors.index.json", True),
    ],
)
def test_transformers_follows_no_index_out_of_the_directory(llama, run, index, named):
    shutil.copytree(llama, "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    roundel.save("model/other.safetensors", tensors := roundel.load(llama))
    roundel.save("outside.safetensors", tensors)
    content = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "../outside.safetensors")}
    Path("model", index).write_text(json.dumps(content))
    if named:
        config = json.loads((file := Path("model/config.json")).read_text())
        file.write_text(json.dumps(config | {"transformers_weights": index}))
    Path("text.txt").write_text("Some text.")
    assert "not a file beside" in run("eval", "model", "--text", "text.txt", "-s", "int8", status=1)


@pytest.mark.parametrize(
    "change", [{"hidden_act": "x"}, {"num_attention_heads": 0}, {"architectures": 1.0}]
)
def test_a_configuration_that_transformers_refuses_is_named(llama, change):
    config = Path(shutil.copytree(llama, "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=r"^model: "):
        roundel.torch.load_model("model")


@pytest.mark.parametrize("cause", [*STAND_INS, "is a link to .*gone, which is missing"])
def test_stand_ins_in_a_directory_are_named(llama, run, cause):
    folder = as_hub_cache(llama)
    Path("text.txt").write_text("Some text.")
    shard = min(folder.glob("*.safetensors")).name
    for name in shard, "config.json", "model.safetensors.index.json", "tokenizer.json":
        (folder / name).rename("kept")
        if cause in STAND_INS:
            (folder / name).write_bytes(STAND_INS[cause])
        else:
            (folder / name).symlink_to("../../blobs/gone")
        message = run("eval", folder, "--text", "text.txt", "-s", "int8", status=1)
        assert message.startswith(f"roundel: error: {folder / name}: ")
        assert cause.split(".*")[-1] in message
        Path("kept").replace(folder / name)


def save_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", np.ones((8, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


KINDS = {
    "a.safetensors": (lambda path: roundel.save(path, {"w": np.ones(64)}), roundel.load),
    "a.npy": (lambda path: np.save(path, np.ones(64)), roundel.load),
    "a.npz": (lambda path: np.savez(path, np.ones(64)), roundel.load),
    "a.pt": (lambda path: torch.save(torch.ones(64), path), roundel.load),
    "a.gguf": (save_gguf, roundel.load),
    "a.rdl": (lambda path: small_int8.classifier().save(path), roundel.Int8Model.load),
    "a.onnx": (save_onnx, lambda path: roundel.Int8Model.from_onnx(path, SAMPLES)),
}


@pytest.mark.parametrize("name", KINDS)
def test_failed_downloads_are_named(name):
    save, load = KINDS[name]
    save(name)
    whole = Path(name).read_bytes()
    for cause, content in (STAND_INS | {"(truncated|cut short)": whole[: len(whole) // 2]}).items():
        Path(name).write_bytes(content)
        with pytest.raises(ValueError, match=f"^{name}: .*{cause}"):
            load(name)


def test_a_pointer_is_not_taken_for_text(llama, run):
    Path("text.txt").write_bytes(STAND_INS["Git LFS pointer"])
    assert "LFS pointer" in run("eval", llama, "--text", "text.txt", "-s", "int8", status=1)


def test_external_onnx_data_may_be_a_link_but_not_elsewhere():
    Path("plain").mkdir()
    path = save_onnx("plain/a.onnx", save_as_external_data=True, location="data")
    expected = roundel.Int8Model.from_onnx(save_onnx("whole.onnx"), SAMPLES)(SAMPLES)
    linked = roundel.Int8Model.from_onnx(as_hub_cache("plain") / "a.onnx", SAMPLES)
    assert np.array_equal(linked(SAMPLES), expected)
    for cause, content in (STAND_INS | {"truncated": b"\0"}).items():
        Path("plain/data").write_bytes(content)
        with pytest.raises(ValueError, match=f"data: .*{cause}"):
            roundel.Int8Model.from_onnx(path, SAMPLES)
    model = onnx.load(path, load_external_data=False)
    for place in "../whole.onnx", "a/../../whole.onnx", "..\\x", Path("whole.onnx").absolute():
        model.graph.initializer[0].external_data[0].value = str(place)
        Path(path).write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="not a file inside"):
            roundel.Int8Model.from_onnx(path, SAMPLES)


def test_odd_arrays_go_through_the_commands_like_plain_ones(run, rng):
    clean = {
        "w": rng.standard_normal((4, 32), np.float32),
        "half": rng.standard_normal((2, 3, 32)).astype(np.float16),
        "wide": rng.standard_normal((2, 32)),
        "empty": np.zeros((0, 32), np.float32),
        "no columns": np.zeros((2, 0), np.float32),
        "scalar": np.array(1.5, np.float32),
        "ids": np.arange(6).reshape(2, 3),
        "mask": np.eye(2, dtype=bool),
    }
    odd = {name: x.astype(x.dtype.newbyteorder(">"), order="F") for name, x in clean.items()}
    model, images, results = "int8 modèle.rdl", small_int8.images(3), []
    small_int8.classifier().save(model)
    chosen = "--include", "w*", "--include", "half"
    for arrays, x in (clean, images), (odd, images.astype(">f4", order="F")):
        np.savez_compressed(source := "les poids é.npz", **arrays)
        np.save("entrée 1.npy", x)
        run("quantize", source, "-s", "int4:group=16", *chosen, "-o", "q é.safetensors", "-f")
        run("dequantize", "q é.safetensors", "-o", "d é.safetensors", "-f")
        run("run", model, "entrée 1.npy", "-o", "y é.npy", "-f")
        results.append([Path(name).read_bytes() for name in ("d é.safetensors", "y é.npy")])
        (compared,) = json.loads(run("compare", source, "-s", "mxfp4", "--json"))["results"]
        del compared["gb_per_second"]
        results[-1] += run("inspect", source), compared
    assert results[0] == results[1]
    restored = roundel.load("d é.safetensors")
    for name, x in clean.items():
        expected = roundel.round(x, "int4:group=16") if name in ("w", "half", "wide") else x
        np.testing.assert_array_equal(restored[name], expected, strict=True)


@pytest.mark.parametrize(
    ("descr", "shape", "message"),
    [
        ("<f4", "(" + "-" * 8000 + "1,)", "not a NumPy array"),
        ("<f4", (0, 2**62), "no array can have its shape"),
        ("<f4", (1,) * 65, "rank 65"),
        ("<U0", (2**40,), "no array has its dtype"),
        ("2f4", (1,), "no array has its dtype"),
    ],
    ids=range(5),
)
def test_impossible_numpy_headers(descr, shape, message):
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}".encode()
    Path("a.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + bytes(8))
    with pytest.raises(ValueError, match=message):
        roundel.load("a.npy")


def test_an_archive_cannot_claim_more_than_it_holds():
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("w.npy", "w") as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (2**50,)}
            np.lib.format.write_array_header_1_0(member, header)
        archive.getinfo("w.npy").file_size = 2**51
    with pytest.raises(ValueError, match="cannot hold"):
        roundel.load("a.npz")
