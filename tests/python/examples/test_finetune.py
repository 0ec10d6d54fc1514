"""The fine-tuning examples, on a tiny random GPT-2 that needs no download."""

import re
import sys
from pathlib import Path

import matplotlib.image
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

import finetune
import lora
import qlora
import trainer


@pytest.fixture(autouse=True)
def one_thread_and_own_generator():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The arguments for a model of bytes whose matrices are just large enough for 8-bit state."""
    folder = tmp_path_factory.mktemp("gpt2")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate([*alphabet, "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=257,
        n_positions=64,
        n_embd=64,
        n_layer=1,
        n_head=2,
        bos_token_id=256,
        eos_token_id=256,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return ["--model", str(folder), "--batch", "2", "--length", "32", "--lr", "3e-3"]


@pytest.fixture
def own_text():
    return ["--text", __file__]


def table_row(output, label):
    return [
        float(cell)
        for cell in re.search(rf"^{label}.*? (\S+) +(\S+) +(\S+)%$", output, re.M).groups()
    ]


def test_finetune_learns_as_well_in_a_quarter_of_the_state(tiny, tmp_path, capsys):
    finetune.main([*tiny, "--steps", "24", "--plot", str(tmp_path / "curves.png")])
    output = capsys.readouterr().out
    for label in ("training loss", "held-out loss"):
        plain, narrow, percent = table_row(output, label)
        assert plain < 4  # Guessing among 257 tokens costs 5.5.
        assert narrow == pytest.approx(plain, rel=0.01)  # What the example sets out to show.
        assert percent == pytest.approx(100 * (narrow / plain - 1), abs=0.01)  # As printed.
    plain, narrow, _ = table_row(output, "state")
    assert plain == 8
    assert 2 < narrow < 2.2  # Biases and norms, a seventieth of this model, keep float32 state.
    assert matplotlib.image.imread(tmp_path / "curves.png").std() > 0


def test_finetune_gives_both_runs_the_same_batches_and_dropout(tiny, own_text):
    parser = finetune.language_model.argument_parser(None, steps=3)
    options = parser.parse_args([*tiny, *own_text, "--lr", "0"])
    plain, narrow = (finetune.fine_tune(name, options) for name in finetune.OPTIMIZERS)
    assert plain.losses == narrow.losses
    assert len(set(plain.losses)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--length", "65"], "--length is 65, but this model takes 2 to 64"),
        (["--batch", "1000"], r"the text has \d+ tokens, but needs 320000"),
        (["--text", "missing.txt"], "No such file.*missing.txt"),
        (["--plot", "missing/curves.png"], "must be a file in a folder that exists"),
    ],
)
def test_finetune_refuses_before_it_trains(tiny, own_text, arguments, message):
    with pytest.raises(SystemExit, match=message):
        finetune.main([*tiny, *own_text, *arguments])


def test_a_resumed_trainer_ends_with_the_same_bits(tiny, own_text, tmp_path):
    arguments = [*tiny, *own_text, "--steps", "6", "--save-steps", "3"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    trainer.main([str(whole), *arguments])
    trainer.main([str(resumed), *arguments, "--resume", str(whole / "checkpoint-3")])
    assert not (resumed / "checkpoint-3").exists()

    def bits(folder):
        weights = load_file(folder / "model.safetensors")
        return torch.cat([weights[name].flatten() for name in sorted(weights)]).view(torch.int32)

    assert torch.equal(bits(resumed / "checkpoint-6"), bits(whole / "checkpoint-6"))
    assert not torch.equal(bits(whole / "checkpoint-3"), bits(whole / "checkpoint-6"))
    # Float32 state would be twice the size of the weights, and 8-bit state is about half.
    sizes = {file.name: file.stat().st_size for file in (resumed / "checkpoint-6").iterdir()}
    assert sizes["optimizer.pt"] < 0.7 * sizes["model.safetensors"]


def test_lora_learns_over_packed_weights(tiny, capsys):
    lora.main([*tiny, "--steps", "20", "--lr", "3e-2"])
    output = capsys.readouterr().out
    plain, packed, trained = (float(line.rpartition(" ")[2]) for line in output.splitlines())
    assert trained < min(plain, packed) - 0.1  # The frozen, random output layer allows little more.
    # Four layers of rank 8: 64 to 192, 64 to 64, 64 to 256 and 256 to 64.
    assert f"with {8 * (256 + 128 + 320 + 320):,} trained parameters" in output


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_qlora_keeps_what_it_learned_through_a_merge(tiny, capsys):
    qlora.main([*tiny, "--steps", "20", "--lr", "3e-2"])
    lines = capsys.readouterr().out.splitlines()
    packed, trained, merged = (float(s.rpartition(" ")[2]) for s in lines if "held-out" in s)
    assert trained < packed - 0.1
    assert merged - trained < 0.1 * (packed - trained)
    assert lines[-1].startswith("generated: ")
