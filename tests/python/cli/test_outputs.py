"""A command harms and leaks nothing that it did not make, and names what it leaves out."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import roundel
from roundel.cli import main
from support.checkpoints import write_sharded
from support.processes import contents
from support.small_int8 import classifier

WEIGHTS = {"a.weight": np.ones((4, 32), np.float32)}
RELEASED = Path(__file__).parents[1] / "stability/stored/shards-v1"


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sharded("m")
    Path("m/config.json").write_text("{}")


@pytest.fixture
def refused(capsys):
    def message(line):
        before = contents()
        assert main(line.split()) == 1
        assert contents() == before
        return capsys.readouterr().err

    return message


def create(folder, *names, text="{}"):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def files_in(folder):
    return {name for name, data in contents(folder).items() if data is not None}


@pytest.mark.parametrize("force", ["", "--force"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "lora.safetensors"])
def test_another_model_is_never_replaced(refused, name, packed, force):
    os.mkdir("out")
    weight = WEIGHTS["a.weight"]
    roundel.save(f"out/{name}", {"w": roundel.quantize(weight, "int8") if packed else weight})
    for output in ("out", f"out/{name}"):
        message = refused(f"quantize m -s int8 -o {output} {force}")
        assert "choose another" in message
        assert "--force" not in message


def test_several_earlier_outputs_are_not_one(run, refused):
    os.mkdir("out")
    for name in ("a", "b"):
        run(f"quantize m -s int8 -o out/{name}.safetensors")
    assert "would be lost" in refused("quantize m -s int8 -o out --force")


def test_an_earlier_output_is_replaced_whatever_its_shards(run):
    shutil.copytree(RELEASED, "out", ignore=shutil.ignore_patterns("expected.json"))
    run("quantize m -s int8 -o out --force")
    assert files_in("out") == files_in("m")
    run("dequantize out -o back")
    run("dequantize out -o back --force")
    Path("made by mktemp").touch()
    run("dequantize out/model-00001-of-00004.safetensors -o 'made by mktemp' --force")
    assert len(roundel.load("made by mktemp")) == 2


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_no_link_lets_an_output_replace_its_input(run, refused, link):
    run("quantize m -s int8 -o q")
    os.mkdir("alias")
    for file in Path("q").absolute().iterdir():
        link(file, f"alias/{file.name}")
    shard = "model-00001-of-00004.safetensors"
    for source, output in [("alias", "q"), ("q", "alias")]:
        for paths in (f"{source} -o {output}", f"{source} -o {output}/{shard}"):
            assert "is the input" in refused(f"dequantize {paths} --force")


def test_no_output_hides_a_model(run, refused):
    os.symlink("m", "alias")
    shard = "m/model-00001-of-00004.safetensors"
    for source, folder in [("m", "m"), ("m", "alias"), (shard, "m")]:
        assert "would hide" in refused(f"quantize {source} -s int8 -fo {folder}/model.safetensors")
    run("quantize m -s int8 -o m/small.safetensors")
    os.remove("m/small.safetensors")
    os.remove("m/model.safetensors.index.json")
    assert "would hide or join" in refused("quantize m -s int8 -o m/small.safetensors")


def test_a_write_protected_directory_is_kept(run, refused):
    run("quantize m -s int8 -o out")
    os.chmod("out", 0o555)
    assert "out: is write-protected" in refused("quantize m -s int4 -o out --force")
    os.chmod("out", 0o755)


def test_only_the_files_of_the_model_are_copied_and_the_rest_are_named(run):
    own = ["tokenizer.model.v3", "LICENSE", "README.md", "spiece.model", "1_Pooling/config.json"]
    own += ["additional_chat_templates/tools.jinja", "2_Dense/model.safetensors", "layers.py"]
    own += ["qformer_tokenizer/vocab.txt", "query_1_Pooling/config.json"]
    others = ["notes.txt", "train.py", "data.json", "wandb_config.json", "word2vec.model"]
    others += ["value_head.safetensors", "1_Pooling/notes.txt", "license_keys.json"]
    before = files_in("m")
    create("m", *own, *others, ".env", "2024_runs/config.json", "util.py")
    create("m", "config.json", text=json.dumps({"auto_map": {"AutoModel": "net.Net"}}))
    create("m", "net.py", text="from .layers import A\nfrom . import (\n    util,\n)\nimport train")
    for name in own:
        os.chmod(f"m/{name}", 0o600)
    said = run("quantize m -s int8 -o out")
    assert files_in("out") == {*before, *own, "net.py", "util.py"}
    assert said.splitlines()[-1] == f"Left out: {', '.join(sorted([*others, '2024_runs/']))}"
    usual = os.stat("m/net.py").st_mode
    assert {os.stat(f"out/{name}").st_mode for name in files_in("out")} == {usual}


def test_export_c_keeps_the_users_own_source():
    create("src", "model.c", text="int main(void) {}")
    with pytest.raises(ValueError, match=r"model\.c is not from an earlier export"):
        classifier().export_c("src")
    assert contents("src") == {"model.c": b"int main(void) {}"}


@pytest.mark.parametrize("by_transformers", [False, True])
def test_a_packed_model_keeps_the_floats_that_it_came_from(by_transformers):
    pytest.importorskip("transformers")
    import roundel.torch
    from support.architectures import ARCHITECTURES

    ARCHITECTURES["bert"].build().save_pretrained("float")
    old, model = contents("float"), roundel.torch.load_model("float")
    roundel.torch.quantize_model(model, "int8")
    save = type(model).save_pretrained if by_transformers else roundel.torch.save_model
    with pytest.raises(ValueError, match="holds the float model"):
        save(model, "./float")
    assert contents("float") == old
    save(model, "packed")
    save(roundel.torch.load_model("packed").half(), "packed")
    os.chmod("packed/model.safetensors", 0o444)
    with pytest.raises(PermissionError, match="write-protected"):
        save(model, "packed")
    assert roundel.torch.load_model("packed").dtype.itemsize == 2


def test_no_earlier_save_hides_a_new_one():
    pytest.importorskip("transformers")
    import roundel.torch
    from support.architectures import ARCHITECTURES

    for scheme, size in [("int8", "1GB"), ("nf4", 20_000), ("q4_0", "1GB")]:
        model = roundel.torch.quantize_model(ARCHITECTURES["llama"].build(), scheme)
        model.save_pretrained("out", max_shard_size=size)
        assert Path("out/model.safetensors.index.json").exists() == (size != "1GB")
        name = "model.layers.0.mlp.up_proj"
        assert roundel.load("out")[f"{name}.weight"] == model.get_submodule(name).quantized


def test_matrices_are_weights_where_no_name_says_so(run):
    matrix = WEIGHTS["a.weight"]
    np.savez("a.npz", w0=matrix, embedding=matrix, bias=matrix[0])
    run("quantize a.npz -s q4_0 -o q.safetensors")
    found = {
        name: str(getattr(x, "scheme", "")) for name, x in roundel.load("q.safetensors").items()
    }
    assert found == {"w0": "q4_0", "embedding": "q8_0", "bias": ""}


@pytest.mark.parametrize(
    ("name", "bits"),
    {"fp8": 8, "bf8": 8, "fp6": 6, "fp4": 4, "gptq": 4, "awq": 4, "W4A16": 4, "W8A16": 8}.items(),
)
def test_the_schemes_advised_for_a_nickname_work_and_have_its_width(run, refused, name, bits):
    advice = refused(f"quantize m -s {name} -o out").partition("; use ")[2].partition(", which")[0]
    for scheme in re.split(", | or ", advice.strip()):
        assert roundel.Scheme(scheme).bits == bits
        run(f"quantize m -s {scheme} -o out --force")


@pytest.mark.parametrize("line", ["quantize {} -s q4_0 -o out.safetensors", "compare {} -s q4_0"])
@pytest.mark.parametrize("others", [{}, {"norm.weight": np.ones(32, np.float32)}])
def test_a_quantized_model_is_sent_to_dequantize(run, refused, line, others):
    safetensors.numpy.save_file(WEIGHTS | others, "f.safetensors")
    run("quantize f.safetensors -s int8 -o q.safetensors")
    assert "run roundel dequantize on it first" in refused(line.format("q.safetensors"))
    run("dequantize q.safetensors -o d.safetensors")
    run(line.format("d.safetensors"))
