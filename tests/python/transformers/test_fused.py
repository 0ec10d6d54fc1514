"""Decoder layers that run in C give what transformers' own code gives, or leave the call to it."""

import copy
import io
import pickle
import types

import pytest
import torch
import transformers
from transformers import Cache, DynamicCache, DynamicLayer, StaticCache
from transformers.models.llama import modeling_llama

from roundel import _core
from roundel.torch import dequantize_model, quantize_model
from roundel.transformers import QuantizedCache, _fused
from support.tensors import same

TOKENS = torch.tensor([[3, 5, 9, 4, 8, 2], [9, 11, 6, 7, 1, 30]])
PADDED = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
LAYERS = 2
# Both sides compute in float32, in other orders, and the logits are near 1.
CLOSE = {"rtol": 0, "atol": 2e-5}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """An entry for each layer that has run in C. There are no gradients."""
    seen, run = [], _core.try_transformer_layer
    monkeypatch.setattr(_core, "try_transformer_layer", lambda *a: seen.append(1) or run(*a))
    with torch.no_grad():
        yield seen


def build(family="Llama", activations=None, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 96, "intermediate_size": 96, "head_dim": 16}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"eos_token_id": None, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for parameter in model.parameters():  # Norms start as ones, and biases as zeros.
        parameter.normal_(0, 0.1 if parameter.ndim > 1 else 0.7)
    return quantize_model(model, "q8_0", activations)


def stock(model):
    twin = copy.deepcopy(model)
    _fused.unfuse(twin)
    return twin


def generate(model, **options):
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": PADDED} | options
    tokens = TOKENS[: len(options["attention_mask"])]
    result = model.generate(tokens, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(result.logits)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}),
        ("Mistral", {"sliding_window": None}),
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 32}),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_mask": PADDED[1:]},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"num_beams": 2},
        {"output_hidden_states": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_generation_matches_transformers(family, settings, options, calls):
    model = build(family, **settings)
    expected = generate(stock(model), **options)
    assert not calls
    torch.testing.assert_close(generate(model, **options), expected, **CLOSE)
    assert len(calls) == 4 * LAYERS


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("Mistral", {}), ("Qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_a_sliding_window_is_kept(family, settings, use_cache):
    model = build(family, sliding_window=3, **settings)
    found, expected = (generate(m, use_cache=use_cache) for m in (model, stock(model)))
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_models_are_no_further_from_float32(dtype, calls):
    model = build().to(dtype)
    exact = stock(model).float()(TOKENS).logits
    found, theirs = model(TOKENS), stock(model)(TOKENS)
    assert len(calls) == LAYERS
    assert found.logits.dtype == found.past_key_values.layers[0].keys.dtype == dtype
    assert (found.logits - exact).norm() <= (theirs.logits - exact).norm()


def test_with_int8_activations_a_token_has_the_same_bits_however_it_is_fed():
    model = build(activations="int8:group=32")
    angles = model.model.rotary_emb(torch.ones(1), torch.arange(6)[None])
    # torch's own cosines and final norm may depend on the shape.
    model.model.rotary_emb.forward = lambda _, position_ids: [a[0, position_ids] for a in angles]
    model.model.norm = torch.nn.Identity()
    cache = DynamicCache()
    steps = [model(part, cache=cache).logits for part in TOKENS[1:].split([2, 1, 3], dim=1)]
    assert same(torch.cat(steps, dim=1), model(TOKENS).logits[1:])


@pytest.mark.parametrize("by_config", [False, True])
def test_the_first_request_for_hidden_states_gets_each_layers_own(by_config):
    model = build(output_hidden_states=by_config)
    options = {} if by_config else {"output_hidden_states": True}
    expected = stock(model)(TOKENS, **options).hidden_states
    assert len(expected) == LAYERS + 1
    torch.testing.assert_close(model(TOKENS, **options).hidden_states, expected, **CLOSE)


def test_arguments_that_sdpa_ignores_keep_the_layers_in_c(calls):
    model = build()
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    given = collate([{"input_ids": row} for row in TOKENS.tolist()])
    given |= {"cache_position": torch.arange(12), "token_type_ids": torch.zeros(1, 12)}
    given |= {"shift_labels": given["labels"].roll(-1), "use_cache": False}
    found = model(**given).logits
    assert len(calls) == LAYERS
    torch.testing.assert_close(found, stock(model)(**given).logits, **CLOSE)


def double_output(module, inputs, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


@pytest.mark.parametrize(
    "name", ["", "self_attn", "self_attn.k_proj", "mlp", "mlp.act_fn", "input_layernorm"]
)
def test_a_hook_is_called(name, calls):
    model = build()
    before = model(TOKENS).logits
    handle = model.model.layers[0].get_submodule(name).register_forward_hook(double_output)
    torch.testing.assert_close(model(TOKENS).logits, stock(model)(TOKENS).logits, **CLOSE)
    assert len(calls) == 2 * LAYERS - bool(name)
    handle.remove()
    assert same(model(TOKENS).logits, before)


def unfreeze(model, patch):
    model.model.layers[1].mlp.up_proj.weight.requires_grad_().mul_(2)


def replace_activation(model, patch):
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()


def patch_function(model, patch):
    patch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))


def patch_class(model, patch):
    patch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda _, x: x)


def patch_helper(model, patch):
    patch.setattr(modeling_llama, "rotate_half", lambda x: x)


def remove_a_part(model, patch):
    mlp = model.model.layers[0].mlp
    mlp.forward = torch.tanh
    del mlp.up_proj


def patch_cache(model, patch):
    patch.setattr(Cache, "update", rounding_values(Cache.update))


def patch_cache_layer(model, patch):
    patch.setattr(DynamicLayer, "update", rounding_values(DynamicLayer.update))


def rounding_values(update):
    return lambda own, keys, values, *a, **k: update(own, keys, values.round(), *a, **k)


def attend_both_ways(model, patch):
    model.config.is_causal = False


def drop_a_layer(model, patch):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "change",
    [
        *(unfreeze, replace_activation, remove_a_part, attend_both_ways, drop_a_layer),
        *(patch_function, patch_helper, patch_class, patch_cache, patch_cache_layer),
    ],
)
def test_a_change_to_the_model_is_followed(change, monkeypatch):
    model = build()
    before = model(TOKENS).logits
    change(model, monkeypatch)
    after = model(TOKENS).logits
    assert not torch.allclose(after, before, atol=0.01)
    torch.testing.assert_close(after, stock(model)(TOKENS).logits, **CLOSE)


def test_a_patch_of_the_layers_own_class_comes_after_each_layer(monkeypatch):
    def steered(model):
        kind = type(model.model.layers[0])
        with monkeypatch.context() as patch:
            patch.setattr(kind, "forward", lambda *a, run=kind.forward, **k: run(*a, **k) + 1)
            return model(TOKENS).logits

    model = build()
    torch.testing.assert_close(steered(model), steered(stock(model)), **CLOSE)


@pytest.mark.parametrize("part", [lambda cache: cache, lambda cache: cache.layers[1]])
def test_a_patch_of_one_cache_is_called(part):
    def patched(model):
        owner = part(cache := DynamicCache(config=model.config))
        owner.update = types.MethodType(rounding_values(type(owner).update), owner)
        return model(TOKENS, cache=cache).logits

    model = build()
    torch.testing.assert_close(patched(model), patched(stock(model)), **CLOSE)


def test_arguments_that_a_hook_has_kept_can_be_passed_in_again():
    model, seen = build().model, []
    model.register_forward_hook(lambda _, __, given, ___: seen.append(given), with_kwargs=True)
    expected = model(input_ids=TOKENS).last_hidden_state
    assert same(model.forward(**seen[0]).last_hidden_state, expected)


def test_tokens_may_share_one_position():
    model = build()
    given = {"position_ids": torch.tensor([[3]]), "attention_mask": PADDED}
    assert same(model(TOKENS, **given).logits, stock(model)(TOKENS, **given).logits)


def test_gradients_autocast_eager_attention_and_odd_widths_are_left_to_transformers(calls):
    model = build()
    with torch.enable_grad():
        assert model(TOKENS).logits.requires_grad
    with torch.autocast("cpu"):
        model(TOKENS)
    model(TOKENS, attention_mask=torch.zeros(2, 1, 6, 6))
    model.set_attn_implementation("eager")
    assert len(model(TOKENS, output_attentions=True).attentions) == LAYERS
    build(head_dim=8)(TOKENS)
    assert not calls


def test_copies_of_a_cache_never_write_over_each_other():
    model = build()
    cache = model(TOKENS[:, :2]).past_key_values
    model(TOKENS[:, 2:3], cache=cache)
    shallow = copy.copy(cache)
    shallow.layers = list(map(copy.copy, cache.layers))
    caches = [cache, shallow, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    for token, own in enumerate(caches):
        model(torch.full((2, 1), token), cache=own)
    held = cache.layers[0].keys
    before = held.clone()
    for token, own in enumerate(caches):
        whole = torch.cat([TOKENS[:, :3], torch.full((2, 1), token), TOKENS[:, 4:]], dim=1)
        found = model(TOKENS[:, 4:], cache=own).logits
        torch.testing.assert_close(found, model(whole).logits[:, 4:], **CLOSE)
    cache.crop(-3)
    model(TOKENS[:, :1], cache=cache)
    assert same(held, before)


def test_a_cache_grows_in_place_and_past_its_room():
    model, tokens = build(), torch.arange(90)[None]
    cache, addresses = DynamicCache(), set()
    for token in tokens.split(1, dim=1):
        last = model(token, cache=cache).logits
        addresses.add(cache.layers[0].keys.data_ptr())
    assert len(addresses) <= 3
    torch.testing.assert_close(last, model(tokens).logits[:, -1:], **CLOSE)


def test_a_cache_that_leaves_inference_mode_can_be_edited():
    model, cache = build(), DynamicCache()
    with torch.inference_mode():
        for part in TOKENS.split(3, dim=1):
            model(part, cache=cache)
    model(TOKENS, cache=cache)
    assert not cache.layers[0].keys.zero_().any()


def test_a_full_static_cache_is_refused_and_left_as_it_was():
    model = build()
    cache = StaticCache(model.config, max_cache_len=8)
    model(TOKENS, cache=cache)
    with pytest.raises(ValueError, match="6 tokens from position 6 do not fit a cache of length 8"):
        model(TOKENS, cache=cache)
    assert cache.get_seq_length() == 6


def test_copies_stay_fused_and_dequantizing_gives_the_stock_classes_back(calls):
    model, file = build(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    expected = model(TOKENS).logits
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert same(twin(TOKENS).logits, expected)
    assert len(calls) == 3 * LAYERS
    dequantize_model(model)
    assert type(model.model.layers[0]) is modeling_llama.LlamaDecoderLayer
    assert not model.model._forward_pre_hooks


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def test_a_compiled_graph_runs_the_layers_as_they_are_now(compiled, calls):
    model = build()
    expected = generate(model)
    model.forward = compiled(model.forward)
    torch.testing.assert_close(generate(model, cache_implementation="static"), expected, **CLOSE)
    assert len(calls) == 8 * LAYERS
    unfreeze(model, None)
    found = generate(model, cache_implementation="static")
    del model.forward
    torch.testing.assert_close(found, generate(stock(model)), **CLOSE)


def test_a_compiled_graph_extends_a_dynamic_cache(compiled, calls):
    model = build()
    forward, cache = compiled(model), DynamicCache(config=model.config)
    steps = [forward(part, cache=cache).logits for part in TOKENS.split([4, 2], dim=1)]
    assert len(calls) == 2 * LAYERS
    torch.testing.assert_close(torch.cat(steps, dim=1), model(TOKENS).logits, **CLOSE)


def test_a_quantized_cache_breaks_the_graph_and_stays_in_c(compiled, calls):
    model = build(num_hidden_layers=1, head_dim=32)
    cache = model(TOKENS.repeat(1, 20), cache=QuantizedCache("q8_0")).cache
    expected = model(TOKENS, cache=copy.deepcopy(cache)).logits
    assert same(torch.compile(model, backend="eager")(TOKENS, cache=cache).logits, expected)
    assert len(calls) == 3


def test_layers_that_are_compiled_apart_each_fill_their_own_part_of_the_cache(compiled, calls):
    model, tokens = build(), TOKENS[:, :1]
    caches = [StaticCache(model.config, max_cache_len=4) for _ in range(2)]
    for cache in caches:
        cache.early_initialization(2, 2, 16, torch.float32, "cpu")
    model(tokens, cache=caches[0])
    model.model.layers = torch.nn.ModuleList(map(compiled, model.model.layers))
    model(tokens, cache=caches[1])
    assert len(calls) == 2 * LAYERS
    for expected, found in zip(*(cache.layers for cache in caches), strict=True):
        assert same(found.values, expected.values)


def test_a_compiled_function_takes_models_with_other_heads(compiled):
    call = compiled(lambda model: model(TOKENS, use_cache=False).logits)
    for heads in (2, 3):
        model = build(num_key_value_heads=heads, num_hidden_layers=1)
        torch.testing.assert_close(call(model), model(TOKENS).logits, **CLOSE)


def test_a_compiled_functional_call_uses_the_weights_that_it_is_given(compiled):
    model = build()
    given = {"model.layers.1.mlp.up_proj.weight": torch.randn(96, 96) / 9}

    def call(given):
        return torch.func.functional_call(model, given, TOKENS, {"use_cache": False}).logits

    assert not torch.allclose(call(given), model(TOKENS).logits, atol=0.01)
    torch.testing.assert_close(compiled(call)(given), call(given), **CLOSE)


@pytest.mark.filterwarnings("ignore:While compiling, we found")  # transformers' own side effects.
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_its_weights(strict):
    model = build()
    program = torch.export.export(model, (TOKENS,), {"use_cache": False}, strict=strict)
    assert "transformer_layers" not in str(program.graph)
    found = program.module()(TOKENS, use_cache=False).logits
    torch.testing.assert_close(found, model(TOKENS).logits, **CLOSE)
