"""`roundel quantize` with calibration, a budget or an importance matrix, on small random models."""

import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import roundel
from roundel._plan.budget import Option, allocate
from roundel.cli import main
from roundel.torch import load_model
from support import gguf_models, llama_cpp

FEW = "--calibration-tokens 512"
pytestmark = pytest.mark.usefixtures("one_seeded_thread")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    transformers.logging.disable_progress_bar()
    sizes = {"intermediate_size": 256, "max_position_embeddings": 64}
    model = gguf_models.save(folder / "model", "smollm", **sizes)
    # Layers then see correlated inputs, and one weight has no effect.
    model.model.embed_tokens.weight.data = torch.randn(512, 8) @ torch.randn(8, 64) / 16
    model.model.layers[1].self_attn.o_proj.weight.data *= 1e-4
    model.save_pretrained(folder / "model")
    (folder / "text.txt").write_text(gguf_models.PROSE * 12)
    yield folder, model
    transformers.logging.enable_progress_bar()


@pytest.fixture(autouse=True)
def _workplace(saved, tmp_path, monkeypatch):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fail(capsys):
    def one_line(line):
        before = sorted(Path().rglob("*"))
        assert main(shlex.split(line)) != 0
        assert sorted(Path().rglob("*")) == before
        return capsys.readouterr().err

    return one_line


@torch.no_grad()
def divergence(original, path):
    ids = torch.randint(490, (8, 64), generator=torch.Generator().manual_seed(0))
    expected, found = (m(ids).logits.log_softmax(-1) for m in (original, load_model(path)))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ("-s q4_0", "out.gguf"),
        ("-s q3_k", "out"),
        ("-s int4:group=32 --layout compressed-tensors", "out"),
        ("-s nf4 --layout bitsandbytes", "out"),
    ],
)
def test_every_layout_gains_at_the_same_size(saved, run, options, output):
    run(f"quantize model {options} -o plain-{output}")
    report = run(f"quantize model {options} --calibrate {FEW} -o {output}")
    # Only a scheme's text in the header may differ.
    assert abs(bytes_of(Path(output)) - bytes_of(Path(f"plain-{output}"))) < 100
    assert "Calibrated on 512 tokens that the model wrote." in report
    assert re.search(r"KL divergence from the float model: 0\.\d+, on 1,024 tokens", report)
    assert divergence(saved[1], output) < 0.7 * divergence(saved[1], f"plain-{output}")


def test_a_gguf_source_gives_the_same_file_and_the_seed_counts(run):
    run("convert model -o floats.gguf")
    sources = {"a": "model", "b": "floats.gguf", "c": "model --seed 1"}
    for name, source in sources.items():
        run(f"quantize {source} -s q4_0 --calibrate {FEW} -o {name}.gguf")
    a, b, c = (roundel.load(f"{name}.gguf")["blk.1.attn_q.weight"] for name in sources)
    assert a == b != c


def test_fused_layers_share_their_outer_scale(run):
    run(f"quantize model -s nvfp4 --layout compressed-tensors --calibrate text.txt {FEW} -o out")
    attention = load_model("out").model.layers[0].self_attn
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    assert len({float(layer.weight.quantized.outer_scales) for layer in layers}) == 1


@pytest.mark.parametrize("options", ["-s int4:group=32 --layout compressed-tensors", "--bits 5"])
def test_experts(run, options):
    sizes = json.loads(Path("model/config.json").read_text())
    config = transformers.MixtralConfig(
        **{key: sizes[key] for key in sizes if key.endswith(("_size", "_heads", "_embeddings"))},
        num_hidden_layers=1,
        num_local_experts=3,
        initializer_range=0.15,
    )
    model = transformers.MixtralForCausalLM(config).eval()
    model.model.embed_tokens.weight.data = torch.randn(512, 8) @ torch.randn(8, 64) / 16
    model.save_pretrained("model")
    run("quantize model -s int4:group=32 --layout compressed-tensors -o plain")
    assert "only a search" not in run(f"quantize model {options} --calibrate {FEW} -o out")
    assert divergence(model, "out") < 0.7 * divergence(model, "plain")


def bytes_of(path):
    return sum(each.stat().st_size for each in (path, *path.glob("*")) if each.is_file())


@pytest.mark.parametrize(
    "output", ["out.gguf", "out", "out.safetensors", "out --layout compressed-tensors"]
)
def test_a_budget_is_filled_and_never_exceeded(run, fail, output):
    message = fail(f"quantize model --size 1kB -o {output}")
    least = int(re.search(r"at least ([\d,]+) bytes", message)[1].replace(",", ""))
    assert "cannot be met" in fail(f"quantize model --size {least - 1} -o {output}")
    for budget in (least, least + 20_000):
        run(f"quantize model --size {budget} --calibrate text.txt {FEW} -f -o {output}")
        # The headers of these tiny tensors differ by some kilobytes from one scheme to another.
        assert budget - 7000 < bytes_of(Path(output.split()[0])) <= budget


def test_unused_weights_and_old_masks_do_not_falsify_the_least_budget(run, fail):
    gguf_models.save("gpt2", "gpt2", add_cross_attention=True)
    least = re.search(r"which is (--bits \S+)", fail("quantize gpt2 --bits 1 -o out"))[1]
    tensors = roundel.load("gpt2/model.safetensors")
    tensors["transformer.h.0.attn.bias"] = np.ones((1, 1, 256, 256), np.float32)
    safetensors.numpy.save_file(tensors, "gpt2/model.safetensors", {"format": "pt"})
    assert "Dropped 1 tensor" in run(f"quantize gpt2 {least} {FEW} -o out")
    assert load_model("out").transformer.h[0].crossattention.c_attn.weight.scheme.bits == 4
    run(f"quantize gpt2 --bits 10 {FEW} -o wide")
    assert load_model("wide").transformer.h[0].crossattention.c_attn.weight.scheme.bits > 4


def test_llama_cpp_s_rounding_of_the_inputs_counts(run):
    """An outlier before the head spoils 32 of its inputs, or under a K-quant all 256."""
    model = gguf_models.save("gpt2", "gpt2", hidden_size=256, num_hidden_layers=1)
    model.transformer.ln_f.bias.data[0], model.transformer.wte.weight.data[:, 0] = 300, 0
    model.save_pretrained("gpt2")
    run(f"quantize gpt2 --bits 9 {FEW} -o out.gguf")
    assert not str(roundel.load("out.gguf")["token_embd.weight"].scheme).endswith(("_k", "_xs"))
    lines = (
        f"quantize gpt2 -s q6_k --include '*wte*' --calibrate {FEW} -o {o}" for o in ("a", "a.gguf")
    )
    exact, rounded = (float(re.search(r"model: (\S+),", run(line))[1]) for line in lines)
    assert rounded > 5 * exact


def test_the_printed_divergence_counts_the_activations(run):
    lines = (
        f"quantize model -s q4_0 --calibrate {FEW} {each}"
        for each in ("-o a", "--activations int3:group=row -o b")
    )
    plain, rounded = (float(re.search(r"model: (\S+),", run(line))[1]) for line in lines)
    assert rounded > 2 * plain


def test_bits_go_where_they_count(saved, run):
    report = run(f"quantize model --bits 5.5 {FEW} -o out.gguf")
    tensors = {each.name: each for each in gguf.GGUFReader("out.gguf").tensors}
    values = sum(int(each.n_elements) for each in tensors.values())
    assert 5.45 < 8 * sum(each.n_bytes for each in tensors.values()) / values <= 5.5
    assert tensors["blk.1.attn_output.weight"].tensor_type.name == "MXFP4"
    assert all(
        kind.name.lower() in report for kind in {t.tensor_type for t in tensors.values()} - {0}
    )
    run(f"quantize model -s q5_0 --include '*[js].weight' --calibrate {FEW} -o even.gguf")
    assert divergence(saved[1], "out.gguf") < divergence(saved[1], "even.gguf")
    assert "model.layers.0.mlp.up_proj.weight" in run(f"quantize model --bits 5.5 {FEW} --plan")


def test_a_mixed_directory_loads_in_transformers(run):
    import roundel.transformers

    run(f"quantize model --bits 4 --calibrate text.txt {FEW} -o out")
    ids = torch.arange(9)[None]
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert torch.equal(loaded(ids).logits, roundel.torch.load_model("out")(ids).logits)


def test_transformers_loads_a_mix_in_compressed_tensors(run):
    run(f"quantize model --bits 12 --layout compressed-tensors --calibrate text.txt {FEW} -o out")
    ours, ids = load_model("out"), torch.arange(9)[None]
    schemes = {name: p.scheme for name, p in ours.named_parameters() if hasattr(p, "scheme")}
    assert {scheme.bits for scheme in schemes.values()} == {4, 8}
    for name, scheme in schemes.items():
        assert scheme == schemes[re.sub("[kv]_proj", "q_proj", name).replace("up_", "gate_")]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")
    # The two sum in different orders.
    torch.testing.assert_close(theirs(ids).logits, ours(ids).logits, rtol=0, atol=1e-4)


def test_the_allocation_is_the_best_of_all(rng):
    schemes = [roundel.Scheme(f"int{bits}") for bits in (2, 3, 4)]
    for _ in range(20):
        options = {
            name: [*map(Option, schemes, sorted(rng.integers(1, 99, 3).tolist()), rng.random(3))]
            for name in "abcde"
        }

        def total(chosen, field, options=options):
            return sum(own[schemes.index(chosen[name])][field] for name, own in options.items())

        every = [
            dict(zip(options, each, strict=True)) for each in itertools.product(schemes, repeat=5)
        ]
        budget = total(every[0], 1) + 7 + int(rng.integers(200))
        best = min(total(each, 2) for each in every if total(each, 1) + 7 <= budget)
        chosen = allocate(options, budget, lambda each, total=total: total(each, 1) + 7)
        assert (total(chosen, 2), total(chosen, 1) + 7 <= budget) == (best, True)


def test_an_importance_matrix_is_written_and_read(run, fail):
    run(f"quantize model -s q4_0 --calibrate text.txt {FEW} --save-importance i.gguf -o a.gguf")
    means = roundel.load_importance("i.gguf")["blk.0.ffn_down.weight"]
    run("convert model -o floats.gguf")
    assert "importance for 15 of 15" in run(
        "quantize floats.gguf -s q4_k --importance i.gguf -o b.gguf"
    )
    run("quantize model -s q4_k --importance i.gguf -o c.gguf")
    run("quantize model -s q4_k -o d.gguf")
    w, b, c, d = (roundel.load(f"{n}.gguf")["blk.0.ffn_down.weight"] for n in ("floats", *"bcd"))
    assert b == c
    errors = [((each.dequantize() - w) ** 2 @ means).sum() for each in (b, d)]
    assert errors[0] < errors[1]
    assert d == roundel.quantize(w, "q4_k", importance=np.ones(256)).to_layout("gguf")
    roundel.save_importance("other.gguf", {"blk.0.ffn_down.weight": np.ones(100)})
    assert "for another model" in fail("quantize model -s q4_0 --importance other.gguf -o e.gguf")


def test_each_expert_of_a_gguf_file_has_its_own_importance(run, rng):
    w, means = rng.standard_normal((2, 64, 32), np.float32), np.eye(2, 32, dtype=np.float32)
    writer = gguf.GGUFWriter("moe.gguf", "other")
    writer.add_tensor("blk.0.ffn_up_exps.weight", w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    roundel.save_importance("i.gguf", {"blk.0.ffn_up_exps.weight": means})
    run("quantize moe.gguf -s q4_0 --importance i.gguf -o out.gguf")
    errors = abs(roundel.load("out.gguf")["blk.0.ffn_up_exps.weight"].dequantize() - w)
    assert max(errors[0, :, 0].mean(), errors[1, :, 1].mean()) < 0.5 * errors.mean()


@llama_cpp.needed
def test_llama_cpp_runs_a_mixed_file_as_we_do(saved, run):
    run(f"quantize model --bits 5 {FEW} -o out.gguf")
    tokens, logs = llama_cpp.predict("out.gguf", gguf_models.PROSE * 3, 64)
    ours = load_model("out.gguf")(torch.from_numpy(tokens).long()).logits.log_softmax(-1)
    ours = ours[0, 32:-1].detach().numpy()
    # llama.cpp rounds activations to 8 bits.
    assert (np.exp(ours) * (ours - logs[0])).sum(-1).mean() < 0.1 * divergence(saved[1], "out.gguf")


def test_eval_calibrates_scores_files_and_draws(run):
    run(f"quantize model -s q4_0 --calibrate text.txt {FEW} -o out.gguf")
    line = f"eval model --text text.txt --tokens 128 -s q4_0 --calibrate text.txt {FEW}"
    _, here, there = json.loads(run(f"{line} --also out.gguf --plot kl.svg --json"))["results"]
    assert (there["path"], there["bytes"]) == ("out.gguf", here["bytes"])
    assert there["kl_divergence"] == pytest.approx(
        here["kl_divergence"], rel=1e-3
    )  # Of sums' order.
    assert "out.gguf" in Path("kl.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model -s q4_0 --size 1MB", "not allowed with"),
        ("model --size lots", "'lots' is not a size"),
        ("model --bits nan", "'nan' is not a number"),
        ("model --bits 1", "which is --bits 2."),
        ("model --bits 4 --layout bitsandbytes", "one scheme"),
        ("model -s q4_0 --device cpu", "--device needs --calibrate"),
        ("model -s q4_0 --calibrate --device nowhere", "--device nowhere cannot be used"),
        ("model -s q4_0 --calibrate --importance text.txt", "does not go with"),
        ("model -s q4_0 --calibrate absent.txt", "absent.txt"),
        ("model -s q4_0 --calibrate --save-importance text.txt", "never replaced"),
        ("model -s q4_0 --calibrate --save-importance out/i.gguf", "needs another place"),
        ("--calibrate model -s q4_0", "taken as its FILE"),
        ("model -s q4_0 --calibrate i.gguf", "--importance"),
        ("model/model.safetensors -s q4_0 --calibrate", "no config.json"),
    ],
)
def test_refusals(fail, line, message):
    output = "out.safetensors" if "safetensors" in line else "out"
    assert message in fail(f"quantize {line} -o {output}")


def test_an_output_in_the_way_is_refused_before_the_work(fail, monkeypatch):
    monkeypatch.setattr("roundel.cli.commands.quantize._calibration", pytest.fail)
    Path("out.gguf").write_text("mine")
    assert "never replaced" in fail("quantize model --bits 5 -o out.gguf")
