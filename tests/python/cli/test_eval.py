"""`roundel eval`, on a tiny random Llama that needs no download."""

import codecs
import json
import math
import re
import shlex
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import roundel
from roundel.cli import main
from roundel.cli.measuring import scoring
from roundel.cli.text_files import read_text
from support.byte_tokenizer import TINY, save_tokenizer

TEXT = "Round the café's prices.\nThen <|endoftext|> them up,\nand round again.\n"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tokenizer(folder)
    config = transformers.LlamaConfig(
        **TINY,
        num_hidden_layers=1,
        max_position_embeddings=32,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def workplace(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr(scoring, "TIMED_STEPS", 2)
    shutil.copytree(saved, "model")
    Path("text.txt").write_bytes(TEXT.encode())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(capsys):
    def succeed(options):
        capsys.readouterr()
        status = main(shlex.split(f"eval model --text text.txt {options}"))
        output = capsys.readouterr()
        assert (status, output.err) == (0, "")
        is_json = "--json" in options
        return json.loads(output.out, parse_constant=pytest.fail) if is_json else output.out

    return succeed


@pytest.fixture
def fail(capsys):
    def one_line(options="", model="model"):
        capsys.readouterr()
        status = main(shlex.split(f"eval {model} --text text.txt {options}"))
        output = capsys.readouterr()
        assert status in (1, 2)
        assert output.out == ""
        assert re.fullmatch(r"roundel: error: [^\n]+\n", output.err)
        return output.err

    return one_line


@torch.no_grad()
def log_probabilities(tokens, opening, context, scheme):
    """Of each next token, from a model whose float matrices are merely rounded."""
    model = transformers.LlamaForCausalLM.from_pretrained("model")
    for name, weight in model.named_parameters():
        if scheme and weight.ndim == 2:
            is_spared = scheme == "nf4" and "embed" in name
            weight.copy_(roundel.round(weight, "q8_0" if is_spared else scheme))
    rows = []
    for part in torch.tensor(tokens[:-1]).split(context - len(opening)):
        logits = model(torch.tensor([opening + part.tolist()])).logits[0, len(opening) :]
        rows.append(logits.double().log_softmax(-1))
    return torch.cat(rows)


@pytest.mark.parametrize("opening", [[], [256]])
def test_the_figures_are_those_of_rounded_weights(run, opening):
    save_tokenizer("model", add_bos_token=bool(opening))
    report = run("-s int8:group=row -s nf4 --json")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokens = [t for letter in TEXT for t in tokenizer.encode(letter, add_special_tokens=False)]
    assert (report["tokens"], report["context"]) == (len(TEXT.encode()), 32)
    assert [result["scheme"] for result in report["results"]] == [None, "int8:group=row", "nf4"]

    expected = log_probabilities(tokens, opening, 32, None)
    for result in report["results"]:
        found = log_probabilities(tokens, opening, 32, result["scheme"])
        loss = -found[range(len(found)), tokens[1:]].mean()
        divergence = (expected.exp() * (expected - found)).sum(-1).mean()
        # The command's sums are float32, in another order.
        assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
        assert result["kl_divergence"] == pytest.approx(float(divergence), rel=1e-3, abs=1e-6)

    norms, row_bytes = 3 * 64 * 4, [(64 * 4, 64 * 4), (64 + 4, 64 + 4), (64 + 4, 32 + 4)]
    sizes = [norms + 257 * embedding + 7 * 64 * linear for embedding, linear in row_bytes]
    assert [result["bytes"] for result in report["results"]] == sizes


def test_the_table(run):
    table = run("--tokens 20 --context 8 --exclude lm_head --activations int8:group=row")
    assert "text.txt: the first 20 tokens, in windows of 8\n" in table
    assert "Activations: int8:group=row\nLeft in float32: lm_head\n" in table
    assert re.search(r"^float32 +181\.2 kB +[\d.]+ +\d+ +[\d.]+$", table, re.M)
    assert re.search(r"^nf4 +[\d.]+ kB +[\d.]+ +[-+][\d.]+% +0\.\d{4} +\d+ +[\d.]+$", table, re.M)
    assert max(map(len, table.splitlines())) <= 80


def test_activations_and_exclusions_reach_the_model(run):
    plain, coarse, partial = (
        run(f"-s q8_0 --json {options}")["results"][1]
        for options in ("", "--activations int4:group=row", "--exclude '*.mlp.*'")
    )
    assert coarse["kl_divergence"] > 10 * plain["kl_divergence"]
    assert partial["bytes"] - plain["bytes"] == 3 * 64 * (64 * 4 - 2 * 34)


def test_many_schemes_are_not_all_held_at_once(run, monkeypatch):
    alive, counts = weakref.WeakSet(), []
    size_of = scoring.size_of

    def counting(model):
        alive.add(model)
        counts.append(len(alive))
        return size_of(model)

    monkeypatch.setattr(scoring, "size_of", counting)
    results = run("-s bf16 " * 5 + "--tokens 8 --json")["results"]
    assert max(counts) == 3  # The float model, and two of half its size.
    assert len(results) == 6
    assert len({result["kl_divergence"] for result in results[1:]}) == 1


def test_the_seed_decides_stochastic_rounding(run):
    first, again, other = (
        run(f"-s int4:group=row,rounding=stochastic --seed {seed} --json")["results"][1]
        for seed in (1, 1, 2)
    )
    assert first["perplexity"] == again["perplexity"] != other["perplexity"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_are_not_text(encoding, newline):
    Path("text.txt").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(Path("text.txt"), 1000) == TEXT
    assert read_text(Path("text.txt"), 30) == TEXT[:30]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (codecs.BOM_UTF8 + b" \r\n", "holds no text"),
        (b"a", "holds 1 token, but a prediction needs 2"),
        (TEXT.encode("cp1252"), "is not valid UTF-8"),
        (TEXT.encode("utf-16")[:-1], "is not valid UTF-16"),
        ("plain".encode("utf-16-le"), "UTF-16 with a byte order mark"),
    ],
)
def test_a_text_that_cannot_be_used(fail, content, message):
    Path("text.txt").write_bytes(content)
    assert message in fail()


def test_two_tokens_are_enough(run):
    Path("text.txt").write_bytes(b"ab")
    assert "text.txt: 2 tokens" in run("-s nf4 --context 2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--context 33", "--context is 33, but this model takes at most 32"),
        ("--tokens 1", "'1' is not an integer from 2"),
        ("--text absent.txt", "absent.txt: No such file"),
        ("-s int99", "int99"),
        ("--exclude mlp", "'mlp' matches no"),
    ],
)
def test_wrong_options(fail, options, message):
    assert message in fail(options)


def test_a_model_that_cannot_be_used(fail):
    assert "not a model directory" in fail(model="model/model.safetensors")
    assert main(shlex.split("quantize model -s nf4 -o packed")) == 0
    assert "is already quantized" in fail(model="packed")

    weights = load_file("model/model.safetensors")
    save_file({**weights, "model.norm.weight": torch.ones(3)}, "model/model.safetensors")
    assert "model.norm.weight has shape (3,), but config.json needs (64,)" in fail()
    save_file({"model.norm.weight": torch.ones(64)}, "model/model.safetensors")
    assert " lacks " in fail()

    transformers.GPT2Config().save_pretrained("model")
    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in fail()
    transformers.BertConfig(**TINY).save_pretrained("model")
    assert "holds a bert, not a causal language model" in fail()
    Path("model/config.json").write_text('{"model_type": "unheard-of"}')
    assert "cannot read the configuration" in fail()


def test_without_transformers_the_extra_is_named(fail, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "eval needs transformers: pip install 'roundel[transformers]'" in fail()
