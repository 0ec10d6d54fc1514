"""Models of transformers to GGUF and back, with llama.cpp and transformers as the oracles."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import roundel
from oracle.bits import assert_same
from roundel._plan.plan import Plan
from roundel.cli import main
from roundel.cli.rewriting import gguf_planning
from roundel.io.formats import gguf_types
from roundel.io.formats.gguf import write
from roundel.io.reading import open_path
from roundel.torch import QuantizedTensor, dequantize_model, load_model
from support import gguf_models, llama_cpp
from support.gguf_models import MODELS, TEXT

pytestmark = pytest.mark.usefixtures("_in_empty_directory")


@pytest.fixture
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a model, its directory, and the GGUF file of its floats."""
    transformers.logging.disable_progress_bar()
    found = {}

    def make(name):
        if name not in found:
            folder = tmp_path_factory.mktemp("models") / name
            found[name] = gguf_models.save(folder, name), folder, folder.with_suffix(".gguf")
            assert main(["convert", str(folder), "-o", str(found[name][2])]) == 0
        return found[name]

    yield make
    transformers.logging.enable_progress_bar()


@pytest.fixture
def refusal(capsys):
    def refuse(line):
        before = set(Path().iterdir())
        assert main(line.split()) == 1
        assert set(Path().iterdir()) == before
        return capsys.readouterr().err

    return refuse


def logits_of(model, tokens=range(0, 500, 5)):
    with torch.no_grad():
        return model(torch.tensor(np.atleast_2d(tokens)).long()).logits


def tokens_of(name):
    return gguf_models.make_tokenizer(MODELS[name][1]).encode(TEXT).ids


def fields_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensors_of(path):
    return {t.name: (t.tensor_type.name, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@llama_cpp.needed
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_same_tokens_and_predictions(made, name):
    model, _, file = made(name)
    assert llama_cpp.tokenize(file, TEXT) == tokens_of(name)
    tokens, found = llama_cpp.predict(file, TEXT * 2, 128)
    expected = logits_of(model, tokens)[:, 64:-1].log_softmax(-1).numpy()
    # llama.cpp saves 16 bits of each, and looks GELU up in float16. A wrong RoPE gives over 2.
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_back_the_model_and_its_tokenizer(made, run, name):
    model, _, file = made(name)
    run(f"dequantize {file} -o back")
    for back in load_model(file), transformers.AutoModelForCausalLM.from_pretrained("back"):
        assert back.state_dict().keys() == model.state_dict().keys()
        for key, tensor in back.state_dict().items():
            assert torch.equal(tensor, model.state_dict()[key])
        # The file holds RoPE's settings in float32.
        torch.testing.assert_close(logits_of(back), logits_of(model), rtol=0, atol=1e-3)
        assert back.generation_config.eos_token_id == model.config.eos_token_id
    tokenizer = transformers.AutoTokenizer.from_pretrained("back")
    assert tokenizer.encode(TEXT) == tokens_of(name)
    prose = gguf_models.PROSE
    assert tokenizer.decode(tokenizer.encode(prose), skip_special_tokens=True) == prose
    assert (tokenizer.chat_template, tokenizer.eos_token) == (gguf_models.TEMPLATE, "</s>")


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_every_way_to_a_quantized_file_gives_the_same_blocks(made, run, name):
    _, folder, file = made(name)
    size = run(f"quantize {folder} -s q4_0 --layout gguf --plan")
    run(f"quantize {folder} -s q4_0 -o direct.gguf")
    assert f"will take {Path('direct.gguf').stat().st_size:,} bytes" in size
    run(f"quantize {file} -s q4_0 -o requantized.gguf")
    run(f"quantize {folder} -s q4_0 -o native")
    run("convert native -o kept.gguf")
    direct, floats = tensors_of("direct.gguf"), roundel.load(file)
    kinds = {"token_embd.weight": "F16" if name == "gpt2" else "Q8_0", "output.weight": "Q8_0"}
    for key, (kind, data) in direct.items():
        is_layer = key.startswith("blk.") and floats[key].ndim == 2
        assert kind == ("Q4_0" if is_layer else kinds.get(key, "F32"))
        assert data == gguf.quantize(floats[key], gguf.GGMLQuantizationType[kind]).tobytes()
    for other in map(tensors_of, ("requantized.gguf", "kept.gguf")):
        assert other.keys() == direct.keys()
        same = {key for key in direct if other[key] == direct[key]}
        assert direct.keys() - same <= ({"token_embd.weight"} if name == "gpt2" else set())
    loaded = load_model("direct.gguf")
    packed = [key for key, p in loaded.named_parameters() if isinstance(p, QuantizedTensor)]
    assert len(packed) == {"llama3": 16, "gpt2": 8}[name]
    native = dict(load_model("native").named_parameters())
    for key in packed:
        assert torch.equal(loaded.get_parameter(key).dequantize(), native[key].dequantize())


@pytest.mark.parametrize("source", [1, 2], ids=["directory", "gguf"])
def test_each_tensor_may_have_its_own_type(made, source):
    model, *_ = paths = made("llama3")
    planned = gguf_planning.for_gguf(
        open_path(paths[source]), "m", "q4_0", [], [], needs_model=True
    )
    schemes = [*gguf_types.schemes_for(96), roundel.Scheme("fp16")]
    own = {c.name: schemes[at % len(schemes)] for at, c in enumerate(planned.plan.quantized)}
    packed = {key: roundel.quantize(model.get_parameter(key).data, own[key]) for key in own}
    entries = [
        e.holding(e.name, packed[e.name]) if e.name in own else e for e in planned.model.entries
    ]
    result = replace(planned.model, shards=[replace(planned.model.shards[0], entries=entries)])
    with Path("m.gguf").open("wb") as file:
        write(file, planned.encode(result))
    plan = Plan([replace(choice, scheme=own.get(choice.name)) for choice in planned.plan.values()])
    assert gguf_planning.file_size(replace(planned, plan=plan)) == Path("m.gguf").stat().st_size
    assert "rope_freqs.weight" in tensors_of("m.gguf")
    loaded = load_model("m.gguf")
    found = logits_of(loaded)
    dequantize_model(loaded)
    for key, tensor in packed.items():
        assert torch.equal(loaded.get_parameter(key), tensor.dequantize())
    # The packed kernels add in another order.
    torch.testing.assert_close(found, logits_of(loaded), rtol=0, atol=1e-3)


@llama_cpp.needed
def test_a_mix_of_llama_cpp_loads_and_an_importance_matrix_goes_both_ways(run):
    model = gguf_models.save("m", "smollm", hidden_size=256, intermediate_size=256)
    run("convert m -o m.gguf")
    Path("text").write_text(TEXT * 2)
    text = "-f", "text", "-c", 64, "-b", 64, "--chunks", 2, "-t", 1
    llama_cpp.run("imatrix", "-m", "m.gguf", *text, "-o", "theirs.gguf")
    llama_cpp.run("imatrix", "-m", "m.gguf", *text, "-o", "theirs.dat", "--output-format", "dat")
    importance, old = (roundel.load_importance(f"theirs.{end}", "llama") for end in ("gguf", "dat"))
    assert importance.keys() == old.keys()
    for key, means in importance.items():
        assert means.shape == model.get_parameter(key).shape[1:]
        assert_same(means, old[key])
    tokens = torch.tensor(gguf_models.make_tokenizer("smollm").encode(TEXT).ids[:128])
    inputs = model.model.layers[0].input_layernorm(model.model.embed_tokens(tokens)).detach()
    first = importance["model.layers.0.self_attn.q_proj.weight"]
    np.testing.assert_allclose(first, inputs.square().mean(0), rtol=1e-4)  # Sums in float32.

    roundel.save_importance("ours.gguf", importance, tokens=128)
    types = "--tensor-type", "attn_q=iq3_s"  # Roundel has no scheme for it.
    for name in "theirs", "ours":
        options = "--imatrix", f"{name}.gguf", *types
        llama_cpp.run("quantize", *options, "m.gguf", f"{name}-q.gguf", "Q4_K_M", 1)
    assert tensors_of("ours-q.gguf") == tensors_of("theirs-q.gguf")
    loaded, names = load_model("ours-q.gguf"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader("ours-q.gguf").tensors}
    assert {"IQ3_S", "Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in stored.values()}
    for key, weight in loaded.named_parameters():
        tensor = stored[names.get_name(key, try_suffixes=(".weight",))]
        values = gguf.dequantize(np.array(tensor.data), tensor.tensor_type)
        if "q_proj" in key or "k_proj" in key:
            heads = values.reshape(-1, 64, 256)
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(values.shape)
        is_packed = tensor.tensor_type.name in gguf_types.block_types()
        assert isinstance(weight, QuantizedTensor) == is_packed
        assert_same((weight.dequantize() if is_packed else weight.detach()).numpy(), values)


@llama_cpp.needed
@pytest.mark.parametrize("scheme", ["q3_k", "q4_k", "iq4_xs"])
def test_llama_cpp_runs_a_quantized_file_as_roundel_does(run, scheme):
    gguf_models.save("m", "llama3", hidden_size=256, num_hidden_layers=1)
    assert "rows of 96 are not whole" in run(f"quantize m -s {scheme} -o m.gguf")
    tokens, found = llama_cpp.predict("m.gguf", TEXT * 2, 128)

    def divergence(source):
        logs = logits_of(load_model(source), tokens)[:, 64:-1].log_softmax(-1).numpy()
        return (np.exp(logs) * (logs - found)).sum(-1).mean()

    # llama.cpp also rounds activations to 8 bits, which matters far less than the weights' error.
    assert divergence("m.gguf") < 0.1 * divergence("m")


def test_metadata(made, run):
    model, folder, _ = made("mistral")
    shutil.copytree(folder, "Tiny")
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 7}
    edit(Path("Tiny/generation_config.json"), lambda settings: settings.update(sampling))
    report = run("convert Tiny -o m.gguf")
    assert "one window of 128 tokens" in report
    assert "Left out" not in report
    fields, (end, turn) = fields_of("m.gguf"), model.config.eos_token_id
    expected = {
        "general.name": "Tiny",
        "general.file_type": 0,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 7,
        "llama.context_length": 128,
        "tokenizer.chat_template": gguf_models.TEMPLATE,
        "tokenizer.ggml.eos_token_id": end,
        "tokenizer.ggml.eot_token_id": turn,
    }
    assert {key: fields[key] for key in expected} == expected
    kinds = dict(
        zip(*(fields[f"tokenizer.ggml.{k}"] for k in ("tokens", "token_type")), strict=True)
    )
    named = "a", "<unk>", "</s>", "<think>", "[PAD511]", "<0x0A>"
    assert [kinds[text] for text in named] == [1, 2, 3, 4, 5, 6]
    assert load_model("m.gguf").generation_config.top_k == 7


def test_rows_that_are_not_whole_blocks_take_a_finer_type(run):
    gguf_models.save("m", "smollm", intermediate_size=40)
    run("convert m -o m.gguf")
    for source in "m", "m.gguf":
        assert "rows of 40 are not whole q4_0 blocks" in run(
            f"quantize {source} -s q4_0 -fo q.gguf"
        )
        kinds = {key: kind for key, (kind, _) in tensors_of("q.gguf").items()}
        assert (kinds["blk.0.ffn_down.weight"], kinds["blk.0.ffn_up.weight"]) == ("F16", "Q4_0")
    for scheme in gguf_types.schemes_for(256):
        nearest = gguf_types.nearest(scheme, 96)
        assert nearest in gguf_types.schemes_for(96)
        assert nearest.bits_per_value >= scheme.bits_per_value


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_head_is_stored_only_if_it_differs(made, run, change):
    shutil.copytree(made("smollm")[1], "m")
    tensors = safetensors.torch.load(Path("m/model.safetensors").read_bytes())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + change
    safetensors.torch.save_file(tensors | {"v_head.weight": torch.ones(2)}, "m/model.safetensors")
    assert "Left out: v_head.weight" in run("quantize m -s q4_0 -o m.gguf")
    assert ("output.weight" in tensors_of("m.gguf")) == bool(change)


def changing(*path, **values):
    def change(content):
        for key in path:
            content = content[key]
        content.update(values)

    return change


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("smollm", "config", changing(model_type="gemma"), "not 'gemma'; make a GGUF file with"),
        ("smollm", "config", changing(architectures=["LlamaModel"]), "only a LlamaForCausalLM"),
        ("smollm", "config", changing(hidden_act="relu"), "hidden_act is 'relu'"),
        ("smollm", "config", changing(mlp_bias=True), "no tensor 'model.layers.0.mlp.gate_proj.b"),
        ("smollm", "config", changing(vocab_size=300), "but the model has only 300"),
        ("qwen2", "config", changing("rope_parameters", beta_fast=16.0), "beta_fast is 16"),
        ("qwen2", "config", changing(**MODELS["llama3"][2]), "rope_type is 'llama3'"),
        ("qwen2", "config", changing(head_dim=32), "head_dim is 32"),
        ("qwen3", "config", changing(attention_bias=True), "attention_bias is True"),
        ("gpt2", "config", changing(activation_function="gelu"), "activation_function is 'gelu'"),
        ("gpt2", "config", changing(scale_attn_weights=False), "scale_attn_weights is False"),
        ("gpt2", "tokenizer", changing("pre_tokenizer", add_prefix_space=True), "no pre-tokenizer"),
        ("gpt2", "tokenizer", changing("model", ignore_merges=True), "no pre-tokenizer"),
        ("gpt2", "tokenizer", changing(normalizer={"type": "Lowercase"}), "no normalizer"),
        ("gpt2", "tokenizer", changing("added_tokens", 2, rstrip=True), "'<|turn|>' has rstrip"),
        ("mistral", "tokenizer", changing("model", byte_fallback=False), "all 256 bytes"),
        ("mistral", "tokenizer", changing("model", merges=[]), "would make the token"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(
    made, refusal, name, file, change, message
):
    shutil.copytree(made(name)[1], "m")
    edit(Path(f"m/{file}.json"), change)
    assert message in refusal("quantize m -s q4_0 -o m.gguf")


def test_a_quantized_directory_must_suit_gguf(made, run, refusal):
    run(f"quantize {made('smollm')[1]} -s nf4 -o nf4")
    assert "is in nf4, which a GGUF file cannot hold" in refusal("convert nf4 -o m.gguf")
    run(f"quantize {made('smollm')[1]} -s q4_0 -o q4")
    assert "roundel convert keeps its blocks" in refusal("quantize q4 -s q8_0 -o m.gguf")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"llama", b"gemma", "not 'gemma'"),
        (b"llama.vocab_size", b"llama.other_size", r"llama\.other_size is 512"),
        (b"blk.1.ffn_up.bias", b"blk.1.ffn_up.gain", "no tensor for 'blk.1.ffn_up.gain'"),
        (np.float32(4).tobytes() * 2, np.float32([9, 2]).tobytes(), "is no RoPE scaling"),
    ],
)
def test_a_file_that_transformers_would_compute_differently_is_refused(made, old, new, message):
    content = made("llama3")[2].read_bytes().replace(b"roundel.checksums", b"roundel.unchecked")
    Path("m.gguf").write_bytes(content.replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_model("m.gguf")


def test_a_tokenizer_that_cannot_be_rebuilt_is_named(made, run):
    Path("m.gguf").write_bytes(made("gpt2")[2].read_bytes().replace(b"gpt-2", b"bloom"))
    report = run("quantize m.gguf -s nf4 -o back")
    assert "Left out: the tokenizer (its pre-tokenizer is 'bloom')" in report
    run("quantize m.gguf -s nf4 --layout bitsandbytes -o other")
    for folder in "back", "other":
        assert isinstance(load_model(folder).transformer.h[0].mlp.c_fc.weight, QuantizedTensor)
