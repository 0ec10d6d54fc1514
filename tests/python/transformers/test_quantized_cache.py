"""QuantizedCache stands in for transformers' own cache, in C and in transformers' code alike."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

import roundel
from roundel import _core
from roundel.torch import quantize_model
from roundel.transformers import QuantizedCache, _fused
from support.tensors import same

TOKENS = torch.randint(1, 96, (2, 240), generator=torch.Generator().manual_seed(0))
PADDED = (torch.arange(240) >= torch.tensor([[70], [0]])).long()
LAYERS = 2
# Both sides compute in float32, in other orders, and the logits are near 1.
CLOSE = {"rtol": 0, "atol": 3e-5}
# Blocks are centred, rotated and stored under this too, but lose only float32's last bits.
LOSSLESS = "fp32"
SMALL = {"vocab_size": 96, "hidden_size": 96, "intermediate_size": 64, "head_dim": 32}
SMALL |= {"num_hidden_layers": LAYERS, "num_attention_heads": 6, "num_key_value_heads": 2}
SMALL |= {"eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def packed_calls(monkeypatch):
    """An entry for each layer that has read packed tokens in C. There are no gradients."""
    seen, run = [], _core.try_transformer_layer

    def counted(layer, step, blocks):
        out = run(layer, step, blocks)
        seen.extend([1] * (blocks is not None and out is not None))
        return out

    monkeypatch.setattr(_core, "try_transformer_layer", counted)
    with torch.no_grad():
        yield seen


def build(family="Llama", packed=True, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # Norms start as ones, and biases as zeros.
        parameter.normal_(0, 0.1 if parameter.ndim > 1 else 0.7)
    return quantize_model(model, "q8_0") if packed else model


def generate(model, cache, rows=2, length=158, **options):
    """A block is packed at 160 tokens."""
    torch.manual_seed(1)
    options |= {"attention_mask": PADDED[-rows:, :length], "max_new_tokens": 5}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(TOKENS[-rows:, :length], cache=cache, **options).logits)


def filled(scheme, keys, values=None, **options):
    cache = QuantizedCache(scheme)
    cache.update(keys, keys if values is None else values, 0, **options)
    return cache


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rows": 1},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"rows": 1, "prompt_lookup_num_tokens": 4},
        {"prefill_chunk_size": 50},
    ],
    ids=lambda options: ",".join(options),
)
def test_generation_follows_the_plain_cache(packed, options, packed_calls):
    model = build(packed=packed)
    found = generate(model, QuantizedCache(LOSSLESS), **options)
    torch.testing.assert_close(found, generate(model, None, **options), **CLOSE)
    assert bool(packed_calls) == packed


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"rows": 1, "prompt_lookup_num_tokens": 4}])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mistral", {"sliding_window": 5}),
        ("Mistral", {"sliding_window": 70}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 90, "max_window_layers": 1}),
        ("Lfm2", {"layer_types": ["conv", "full_attention"], "head_dim": 16}),
    ],
)
def test_windows_and_convolutions(family, settings, options):
    model = build(family, **settings)
    expected = generate(model, None, **options)
    for config in (model.config, None)[: 1 if family == "Lfm2" else 2]:
        found = generate(model, QuantizedCache(LOSSLESS, config=config), **options)
        torch.testing.assert_close(found, expected, **CLOSE)


def test_layers_with_both_attention_and_a_recurrent_state():
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
    model = build("FalconH1", packed=False, num_hidden_layers=1, **sizes)
    found = generate(model, QuantizedCache(LOSSLESS, config=model.config), num_beams=2)
    torch.testing.assert_close(found, generate(model, None, num_beams=2), **CLOSE)
    with pytest.raises(ValueError, match=r"pass config=model\.config"):
        generate(model, QuantizedCache(LOSSLESS))


def test_a_window_bounds_the_memory_and_how_far_back_crop_goes():
    config = transformers.MistralConfig(**SMALL, sliding_window=100)
    cache, x, sizes = QuantizedCache("q8_0", config=config), noise(1, 2, 640, 32), []
    for part in (x, *x.split(64, 2)):
        cache.update(part, part, 0)
        sizes.append(cache.nbytes)
    assert max(sizes) < 1.1 * min(sizes) < filled("q8_0", x[:, :, :256]).nbytes * 1.1
    with pytest.raises(RuntimeError, match="left the sliding window"):
        cache.crop(-100)


@pytest.mark.parametrize(
    ("scheme", "head"),
    [("q8_0", 32), ("q4_0", 64), ("q4_0", 48), ("q4_1", 32), ("nf4", 64), ("int8", 96)],
)
def test_c_reads_what_transformers_code_is_given(scheme, head, packed_calls):
    model = build("Qwen2", head_dim=head)
    stock, cache = copy.deepcopy(model), QuantizedCache(scheme)
    _fused.unfuse(stock)
    positions = (PADDED.cumsum(1) - 1).clamp(min=0)
    for first, end in ((0, 200), (200, 201), (201, 240)):
        given = {"attention_mask": PADDED[:, :end], "position_ids": positions[:, first:end]}
        expected = stock(TOKENS[:, first:end], cache=copy.deepcopy(cache), **given).logits
        found = model(TOKENS[:, first:end], cache=cache, **given).logits
        torch.testing.assert_close(found, expected, **CLOSE)
    assert len(packed_calls) == 2 * LAYERS


def test_torch_decodes_what_c_does():
    """It does so on other devices too. The second sequence begins after the blocks."""
    x, options = noise(2, 2, 170, 48) + 3, {"position_ids": torch.tensor([[100], [9]])}
    ours, torchs = (filled("q4_0", y, kwargs=options).layers[0] for y in (x, x.double()))
    torch.testing.assert_close(torchs.keys.float(), ours.keys, **CLOSE)
    torch.testing.assert_close(torchs.values.float(), ours.values, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype, packed_calls):
    model, caches = build().to(dtype), (QuantizedCache("q8_0"), DynamicCache())
    found, expected = (
        [model(part, cache=cache).logits for part in TOKENS.split(200, 1)] for cache in caches
    )
    assert same(found[0], expected[0])
    assert caches[0].layers[0].keys.dtype == dtype
    assert len(packed_calls) == (0 if dtype == torch.float64 else LAYERS)
    # q8_0 and bfloat16 each keep about 8 bits.
    assert 0 < (found[1] - expected[1]).norm() < 0.01 * expected[1].norm()


def test_outlying_channels_of_the_keys_cost_little():
    """Qwen2's biases shift channels by hundreds, and Qwen3's norms stretch some."""
    keys, stretch, shift = noise(1, 2, 288, 64), torch.ones(64), torch.zeros(64)
    stretch[[20, 52]], shift[[31, 63]] = 30, 200

    def error(rounded):
        """Queries are as much smaller in the channels that are stretched."""
        return ((rounded - keys * stretch - shift) / stretch).norm()

    ordinary = (roundel.round(keys, "q4_0") - keys).norm()
    assert error(filled("q4_0", keys * stretch + shift).layers[0].keys) < 1.5 * ordinary
    assert error(roundel.round(keys * stretch + shift, "q4_0")) > 8 * ordinary


def test_the_first_token_after_padding_and_the_latest_ones_are_exact():
    x, positions = noise(2, 2, 240, 32), (PADDED.cumsum(1) - 1).clamp(min=0)
    cache = QuantizedCache("q4_0")
    for part, places in zip(x.split(40, 2), positions.split(40, 1), strict=True):
        cache.update(part, part, 0, kwargs={"position_ids": places})
    for held in (cache.layers[0].keys, cache.layers[0].values):
        exact = [row.nonzero().flatten().tolist() for row in (held == x).all(3).all(1)]
        assert exact == [[70, *range(192, 240)], [0, *range(192, 240)]]


def test_it_is_small_and_appending_leaves_packed_tokens_alone():
    x, moves = noise(1, 1, 64 * 100, 32), 0
    cache = filled("q4_0", x[:, :, :128])
    layer = cache.layers[0]
    before = layer.keys[:, :, :64]
    for part in x[:, :, 128:].split(64, 2):
        held = layer.blocks.keys.codes
        cache.update(part, part, 0)
        moves += (layer.blocks.keys.codes.data_ptr() != held.data_ptr()) * len(held)
    assert moves < 17 * 100  # Copying for each block would move 5000.
    torch.testing.assert_close(layer.keys[:, :, :64], before, **CLOSE)
    assert 4.5 < 8 * cache.nbytes / (2 * x.numel()) < 5.3


def test_values_may_have_their_own_scheme_and_width():
    keys, values = noise(1, 2, 100, 64), noise(1, 1, 100, 40)
    cache = QuantizedCache(LOSSLESS, values="q4_0")
    cache.update(keys, values, 0)
    torch.testing.assert_close(cache.layers[0].keys, keys, **CLOSE)
    assert 0.03 < (cache.layers[0].values - values).norm() / values.norm() < 0.1


def test_copies_of_a_prefix_go_their_own_ways():
    model, cache = build(), QuantizedCache(LOSSLESS)
    for part in TOKENS[:, :161].split(80, 1):
        model(part, cache=cache)
    shallow = copy.copy(cache)
    shallow.layers = list(map(copy.copy, cache.layers))
    caches = [cache, shallow, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    turns = [TOKENS.roll(shift, 1)[:, :72] for shift in range(len(caches))]
    for first, end in ((0, 1), (1, 71)):
        for turn, own in zip(turns, caches, strict=True):
            model(turn[:, first:end], cache=own)
    for turn, own in zip(turns, caches, strict=True):
        expected = model(torch.cat([TOKENS[:, :161], turn], 1)).logits[:, -1:]
        torch.testing.assert_close(model(turn[:, -1:], cache=own).logits, expected, **CLOSE)


def test_turns_crops_selections_and_a_reset():
    model, caches = build(), (QuantizedCache(LOSSLESS), DynamicCache())
    for change, rows in (
        (lambda cache: None, 2),
        (lambda cache: cache.crop(-70), 2),
        (lambda cache: cache.batch_select_indices(torch.tensor([1])), 1),
        (lambda cache: cache.batch_repeat_interleave(2), 2),
        (lambda cache: cache.crop(-cache.get_seq_length()), 2),
        (lambda cache: cache.reset(), 1),
    ):
        for cache in caches:
            change(cache)
        with torch.inference_mode(rows == 1):
            found, expected = (model(TOKENS[:rows, :110], cache=c).logits for c in caches)
        torch.testing.assert_close(found, expected, **CLOSE)


def test_going_back_to_a_prefix_rounds_it_no_further():
    x = noise(1, 2, 300, 32)
    cache, seen = filled("q4_0", x), []
    for shift in range(3):
        cache.crop(-200)
        seen.append(cache.layers[0].keys)
        cache.update(*[x.roll(shift, 2)[:, :, :200]] * 2, 0)
    assert same(seen[0], seen[2])


def test_an_encoder_decoder_needs_two_caches():
    sizes = {"d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 2, "num_heads": 1}
    config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()

    def run(cache):
        first = model(TOKENS[:, :9], decoder_input_ids=TOKENS[:, :100], cache=cache)
        return model(TOKENS[:, :9], decoder_input_ids=TOKENS[:, :1], cache=first.cache).logits

    found = run(EncoderDecoderCache(QuantizedCache(LOSSLESS), DynamicCache()))
    torch.testing.assert_close(found, run(None), **CLOSE)
    with pytest.raises(ValueError, match="needs two caches"):
        QuantizedCache("q8_0", config=config)
    with pytest.raises(ValueError, match="needs two caches"):
        model.generate(TOKENS[:, :9], cache=QuantizedCache("q8_0"), max_new_tokens=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QuantizedCache("nvfp4"), "beyond a head's vector"),
        (lambda: QuantizedCache("q8_0", values="int8:group=tensor"), "beyond a head's vector"),
        (lambda: QuantizedCache("e2m1"), "has no scales"),
        (lambda: QuantizedCache("q8_0", config=transformers.MambaConfig()), "no keys and values"),
        (lambda: build()(TOKENS, cache=QuantizedCache("nf4")), "heads of 32"),
        (lambda: filled("int4:group=128", noise(1, 1, 1, 64)), "groups of 128 values"),
        (lambda: QuantizedCache("q8_0").update(*noise(2, 1, 1, 1, 64), 2), "pass config="),
        (lambda: filled("q8_0", noise(1, 1, 64)), r"shape \(1, 1, 64\)"),
        (lambda: filled("q8_0", noise(1, 1, 9, 64)).crop(3), "negative number"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
