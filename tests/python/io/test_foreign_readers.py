"""Reading FP8, GPTQ, AWQ and gpt-oss checkpoints, and refusing all others by name.

FP8 and MXFP4 are checked against transformers' own writer and readers. GPTQ and AWQ are packed
here, with Python's integers, from codes whose values are known.
"""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import roundel
from roundel.cli import main
from roundel.io.foreign.readers import check_not_foreign
from roundel.io.reading import open_path

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 16]}
MXFP4 = {"quant_method": "mxfp4"}
SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(arrays, settings, **config):
    """Make the directory `theirs`, with the parts of each weight in two shards."""
    Path("theirs").mkdir(exist_ok=True)
    for at in range(2):
        roundel.save(f"theirs/{at}.safetensors", {k: arrays[k] for k in sorted(arrays)[at::2]})
    config |= {} if settings is None else {"quantization_config": settings}
    Path("theirs/config.json").write_text(json.dumps(config))


def run(line):
    assert main(shlex.split(line)) == 0


def restored():
    run("dequantize theirs -o restored")
    assert "quantization_config" not in Path("restored/config.json").read_text()
    return roundel.load("restored")


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name], tensor), name


def to_words(fields, bits):
    """Pack each row into int32 words, from the low bits."""
    size = 4 * -(-fields.shape[1] * bits // 32)
    numbers = (sum(int(field) << bits * at for at, field in enumerate(row)) for row in fields)
    return np.stack([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers])


def integers(bits, groups, outputs):
    """Codes, zero points and scales with the outputs last, and the matrix that they stand for."""
    rng = np.random.default_rng(bits)
    codes = rng.integers(2**bits, size=(len(groups), outputs))
    zeros = rng.integers(2**bits, size=(groups.max() + 1, outputs))
    zeros[0, :3] = 0, 0, 2**bits - 1
    scales = rng.normal(0, 0.02, zeros.shape).astype(np.float16)  # AutoRound's have either sign.
    values = (codes - zeros[groups]) * scales[groups].astype(np.float64)
    return codes, zeros, scales, values.T.astype(np.float16)


def gptq(bits=4, size=32, form="gptq", shape=(32, 96), shuffled=False, layer="l"):
    outputs, inputs = shape
    groups = np.arange(inputs, dtype=np.int32) // (inputs if size == -1 else size)
    if shuffled:
        np.random.default_rng(0).shuffle(groups)
    codes, zeros, scales, values = integers(bits, groups, outputs)
    words = to_words(zeros, bits)
    if form == "gptq" and bits == 3:
        words = to_words((zeros - 1) % 8, bits)
    elif form == "gptq":
        words = words - to_words(np.ones((1, 32 // bits), int), bits)
    parts = {
        "qweight": to_words(codes.T, bits).T,
        "qzeros": words,
        "scales": scales,
        "g_idx": groups,
    }
    return {f"{layer}.{name}": part for name, part in parts.items()}, values


def awq(size=32, shape=(24, 96), layer="l"):
    outputs, inputs = shape
    groups = np.arange(inputs) // (inputs if size == -1 else size)
    codes, zeros, scales, values = integers(4, groups, outputs)
    order = [start + at for start in range(0, outputs, 8) for at in (0, 2, 4, 6, 1, 3, 5, 7)]
    parts = {"qweight": to_words(codes[:, order], 4), "qzeros": to_words(zeros[:, order], 4)}
    return {f"{layer}.{name}": part for name, part in (parts | {"scales": scales}).items()}, values


def fp8(shape=(20, 40), tile=(8, 16), kind=np.float32, names=("l.weight", "l.weight_scale_inv")):
    rng = np.random.default_rng(0)
    codes = rng.normal(0, 50, shape).astype(E4M3)
    rows, columns = (np.arange(size) // step for size, step in zip(shape[-2:], tile, strict=True))
    grid = (*shape[:-2], rows[-1] + 1, columns[-1] + 1)
    if np.dtype(kind).itemsize == 1:
        exponents = rng.integers(110, 130, grid, np.uint8)
        scales, factors = exponents.view(kind), np.exp2(exponents - np.float32(127))
    else:
        scales = factors = rng.uniform(0.001, 0.01, grid).astype(kind)
    values = codes.astype(np.float32) * factors.astype(np.float32)[..., rows, :][..., columns]
    return dict(zip(names, (codes, scales), strict=True)), values


def mxfp4(experts=3, outputs=5, groups=2, name="experts.down_proj"):
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(experts, outputs, groups, 16), dtype=np.uint8)
    scales = rng.integers(110, 130, blocks.shape[:3], np.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("size", [32, 64, -1])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, size, form):
    arrays, values = gptq(bits, size, form)
    write(arrays, GPTQ | {"bits": bits, "group_size": size, "checkpoint_format": form})
    (weight,) = roundel.load("theirs").values()
    group = "row" if size == -1 else size
    assert weight.scheme == roundel.Scheme(f"uint{bits}:group={group},scale_format=(fp16)")
    assert_same_bits(weight.dequantize(), values)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_rows_that_do_not_fill_their_words(bits):
    arrays, values = gptq(bits, shape=(7, 45))
    write(arrays, GPTQ | {"bits": bits})
    assert_same_bits(restored()["l.weight"], values)


@pytest.mark.parametrize("bits", [3, 4])
def test_gptq_in_activation_order_is_floats(bits, capsys):
    arrays, values = gptq(bits, shuffled=True)
    write(arrays, GPTQ | {"bits": bits, "desc_act": False})  # The index decides.
    assert_same_bits(roundel.load("theirs")["l.weight"], values)
    run("inspect theirs --json")
    (tensor,) = json.loads(capsys.readouterr().out)["tensors"]
    assert tensor["encoding"] == f"gptq{bits}_act_order"
    assert tensor["bytes"] == sum(array.nbytes for array in arrays.values())
    assert_same_bits(restored()["l.weight"], values)


def test_gptq_layers_may_have_settings_of_their_own():
    (first, a), (second, b) = gptq(layer="a"), gptq(8, 16, layer="b")
    del first["a.g_idx"]
    write(first | second, GPTQ | {"dynamic": {"-:c": {}, "+:b$": {"bits": 8, "group_size": 16}}})
    found = restored()
    assert_same_bits(found["a.weight"], a)
    assert_same_bits(found["b.weight"], b)


@pytest.mark.parametrize(
    ("build", "name", "settings"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 32}),
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(build, name, settings):
    arrays, values = build()
    write(arrays, None)
    Path("theirs", name).write_text(json.dumps(settings))
    assert_same_bits(restored()["l.weight"], values)


@pytest.mark.parametrize("size", [32, 64, -1])
def test_awq(size):
    arrays, values = awq(size)
    bias = np.ones(24, np.float16)
    write(arrays | {"l.bias": bias}, AWQ | {"group_size": size})
    found = roundel.load("theirs")
    assert found.keys() == {"l.weight", "l.bias"}
    assert_same_bits(found["l.weight"].dequantize(), values)


@pytest.mark.parametrize(("build", "settings"), [(gptq, GPTQ), (awq, AWQ)])
@pytest.mark.parametrize(
    ("layer", "model_type", "transposed"),
    [
        ("h.0.attn.c_proj", "gpt2", True),
        ("h.0.attn.c_proj", "gpt_bigcode", False),
        ("model.embed_tokens", "llama", True),
        ("embed_out", "gpt_neox", False),
    ],
)
def test_weights_get_the_float_models_shape_back(build, settings, layer, model_type, transposed):
    arrays, values = build(shape=(32, 32), layer=layer)
    write(arrays, settings, model_type=model_type)
    assert_same_bits(restored()[f"{layer}.weight"], values.T if transposed else values)


@pytest.mark.parametrize("kind", [np.float32, BF16, np.uint8, ml_dtypes.float8_e8m0fnu])
@pytest.mark.parametrize(
    ("shape", "tile", "group"),
    [
        ((20, 40), (8, 16), "8x16"),
        ((3, 64), (1, 32), "32"),
        ((3, 16, 40), (8, 16), "8x16"),
        ((3, 20, 40), (8, 16), "4x16"),
        ((3, 9, 40), (8, 16), "16"),
    ],
)
def test_fp8_tiles(shape, tile, group, kind):
    name = "l.weight" if len(shape) == 2 else "experts.down_proj"
    arrays, values = fp8(shape, tile, kind, (name, f"{name}_scale_inv"))
    write(arrays, FP8 | {"weight_block_size": tile}, dtype="float32")
    (weight,) = roundel.load("theirs").values()
    assert (weight.scheme.group, weight.shape) == (group, values.reshape(-1, shape[-1]).shape)
    assert_same_bits(restored()[name], values)


@pytest.mark.parametrize(
    ("shape", "tile", "names"),
    [
        ((20, 40), (20, 40), ("l.weight", "l.weight_scale_inv")),
        ((20, 40), (20, 40), ("l.weight", "l.qscale_weight")),
        ((20, 40), (20, 40), ("l.weight", "l.scale")),
        ((20, 40), (1, 40), ("l.weight", "l.weight_scale")),
        ((3, 20, 40), (20, 40), ("e.down_proj", "e.down_proj_scale_inv")),
        ((3, 20, 40), (10, 40), ("e.gate_up_proj", "e.gate_up_proj_scale_inv")),
    ],
)
def test_fp8_without_tiles(shape, tile, names):
    arrays, values = fp8(shape, tile, names=names)
    write(arrays, {"quant_method": "fp8"})
    assert_same_bits(restored()[names[0]], values)


@pytest.mark.parametrize("name", ["l.activation_scale", "l.input_scale"])
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_only_static_fp8_inputs_have_a_scheme(kind, name):
    write(fp8()[0] | {name: np.float32(0.25)}, FP8 | {"activation_scheme": kind})
    model = open_path(Path("theirs"))
    assert [entry.name for entry in model.entries] == ["l.weight"]
    assert model.activations == (
        {"l": roundel.Scheme("e4m3:scale=0.25")} if kind == "static" else {}
    )


def test_fp4_experts_of_an_fp8_checkpoint():
    blocks, scales = (torch.from_numpy(part) for part in mxfp4(1).values())
    codes, scales = blocks.view(torch.int8).reshape(5, 32), scales[0].view(torch.float8_e8m0fnu)
    write({"w1.weight": codes, "w1.scale": scales}, FP8, expert_dtype="fp4")
    parts = {"weight": codes, "weight_scale_inv": scales}
    expected = Fp8Dequantize(None).convert(parts)["weight"]
    assert_same_bits(restored()["w1.weight"], expected.float().numpy().astype(BF16))


def opened(path, **options):
    kind = transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.state_dict()


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_as_transformers_writes_and_reads_it(scale_fmt):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL, intermediate_size=96, dtype="bfloat16")
    tensors = transformers.LlamaForCausalLM(config).bfloat16().state_dict()
    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_fmt)
    writer = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    tensors |= writer.convert({k: v for k, v in tensors.items() if k.endswith("proj.weight")})
    config.quantization_config = settings.to_dict()
    config.save_pretrained("theirs")
    safetensors.torch.save_file(tensors, "theirs/model.safetensors", {"format": "pt"})
    restored()
    reading = transformers.FineGrainedFP8Config(dequantize=True)
    assert_same_tensors(opened("restored"), opened("theirs", quantization_config=reading))


def test_mxfp4_as_transformers_reads_it(capsys):
    arrays = mxfp4()
    write(arrays | {"experts.down_proj_bias": np.ones((3, 5), BF16)}, MXFP4)
    run("inspect theirs")
    assert "mxfp4" in capsys.readouterr().out
    assert roundel.load("theirs")["experts.down_proj"].shape == (15, 64)
    expected = convert_moe_packed_tensors(*map(torch.from_numpy, arrays.values()))
    assert_same_bits(restored()["experts.down_proj"], expected.float().numpy().astype(BF16))


def test_gpt_oss_as_transformers_loads_it():
    torch.manual_seed(0)
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(**SMALL, **sizes, intermediate_size=96, dtype="bfloat16")
    tensors = transformers.GptOssForCausalLM(config).bfloat16().state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        parts = mxfp4(experts, outputs, inputs // 32, name)
        tensors |= {key: torch.from_numpy(part) for key, part in parts.items()}
    config.quantization_config = MXFP4
    config.save_pretrained("theirs")
    safetensors.torch.save_file(tensors, "theirs/model.safetensors", {"format": "pt"})
    restored()
    reading = transformers.Mxfp4Config(dequantize=True)
    assert_same_tensors(opened("restored"), opened("theirs", quantization_config=reading))


def good(settings):
    builders = {"gptq": gptq, "awq": awq, "fp8": fp8, "mxfp4": lambda: [mxfp4()]}
    return builders[settings["quant_method"]]()[0]


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"bits": 5}, "bits is 5, but must be 2 or 3 or 4 or 8"),
        (GPTQ | {"bits": 8}, "qweight' has shape"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"group_size": 64}, "scales' has shape"),
        (GPTQ | {"checkpoint_format": "marlin"}, "layout is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "layout is 'marlin'"),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "both gptq and gptq_v2"),
        (GPTQ | {"rotation": "hadamard"}, "with 'rotation'"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "is not a pattern"),
        (GPTQ | {"dynamic": [1]}, "dynamic must map"),
        (AWQ | {"version": "gemv"}, "layout is 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "layout is 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (FP8 | {"weight_block_size": None}, "unless the quantization_config has a weight_block"),
        (FP8 | {"weight_block_size": [8, 0]}, r"weight_block_size is \[8, 0\]"),
        (FP8 | {"weight_block_size": [4, 16]}, "scale_inv' has shape"),
        (FP8 | {"activation_scheme": "static"}, "lacks the array 'l.activation_scale'"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "GPTQModel's fp8"),
    ],
)
def test_settings_that_are_not_read(settings, message):
    write(good(settings), settings)
    with pytest.raises(ValueError, match=f"theirs: .*{message}"):
        roundel.load("theirs")


@pytest.mark.parametrize(
    ("settings", "name", "array", "message"),
    [
        (GPTQ, "l.qzeros", None, "lacks the array 'l.qzeros'"),
        (GPTQ, "l.qweight", None, "has scales, but no qweight"),
        (GPTQ | {"desc_act": True}, "l.g_idx", None, "lacks the array 'l.g_idx'"),
        (GPTQ, "l.qweight", zeros(24, 32, dtype="i2"), "is int16, but must be int32"),
        (GPTQ, "l.g_idx", np.full(96, 3, "i4"), "holds 3, but the groups are 0 to 2"),
        (GPTQ, "l.g_idx", np.full(96, -1, "i4"), "holds -1"),
        (GPTQ, "l.g_idx", zeros(0, dtype="i4"), "qweight' has shape"),
        (GPTQ, "l.weight", zeros(32, 96), "both plain and quantized"),
        (GPTQ, "l.input_scale", zeros(), "'l.input_scale' is part of no weight"),
        (AWQ, "l.scales", zeros(24, 3), "scales' has shape"),
        (AWQ, "l.qweight", zeros(0, 3, dtype="i4"), "only matrices"),
        (AWQ, "mlp.act.scales", zeros(24), "scale an activation function"),
        (FP8, "l.weight_scale_inv", None, "lacks the array 'l.weight_scale_inv'"),
        (FP8, "l.weight", zeros(20, 40), "'l.weight_scale_inv' is part of no weight"),
        (FP8, "l.weight", zeros(20, dtype=E4M3), "must be a matrix"),
        (FP8, "l.weight_scale", zeros(), "'l.weight_scale' is part of no weight"),
        (FP8, "attn.k_scale", zeros(), "quantized cache"),
        (FP8 | {"activation_scheme": "static"}, "l.input_scale", zeros(), "must be positive"),
        (MXFP4, "experts.down_proj_scales", None, "lacks the array"),
        (MXFP4, "experts.down_proj_blocks", None, "part of no weight"),
        (MXFP4, "experts.down_proj_blocks", zeros(3, 5, 32, dtype="u1"), "inputs / 32, 16"),
        (MXFP4, "experts.down_proj_scales", zeros(3, 5, 2), "is float32"),
    ],
)
def test_damaged_layers_are_named(settings, name, array, message):
    arrays = good(settings) | {name: array}
    write({key: value for key, value in arrays.items() if value is not None}, settings)
    with pytest.raises(ValueError, match=f"theirs: .*{message}"):
        roundel.load("theirs")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            ({"quantization_config": {"quant_method": method}}, f"the method '{method}'")
            for method in ("hqq", "aqlm", "quanto", "torchao", "eetq", "exl2", "auto-round")
        ),
        *(
            ({"quantization_config": settings}, "no layer has that method's arrays")
            for settings in (GPTQ, AWQ, FP8, MXFP4, {"load_in_8bit": True})
        ),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, "the method 'modelopt'"),
        ({"quantization_config": {"bits": 4}}, "must name a quant_method"),
        ({"quantization_config": "gptq"}, "must be a JSON object"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ({"text_config": {"quantization_config": FP8}}, "text_config has a .*'fp8'"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "compression_config"),
    ],
)
def test_other_checkpoints_are_refused_by_name(config, message):
    write({"l.weight": zeros(4, 4)}, None, **config)
    with pytest.raises(ValueError, match=f"theirs: .*{message}"):
        roundel.load("theirs")


def test_modelopt_is_refused_by_name():
    write(fp8(tile=(20, 40), names=("l.weight", "l.weight_scale"))[0], None)
    Path("theirs/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(ValueError, match="the method 'modelopt'"):
        roundel.load("theirs")


@pytest.mark.parametrize("settings", [{"quant_method": "roundel"}, {}, None])
def test_our_own_and_empty_settings_are_left_alone(settings):
    write({"l.weight": roundel.quantize(zeros(4, 4), "int8")}, None, quantization_config=settings)
    model = open_path(Path("theirs"))
    assert model.config is None
    check_not_foreign(model)


def test_a_copy_of_the_settings_in_text_config_goes_too():
    arrays, values = fp8()
    write(arrays, FP8, text_config={"quantization_config": FP8, "dtype": "bfloat16"})
    assert_same_bits(restored()["l.weight"], values.astype(BF16))


@pytest.mark.parametrize(
    ("arrays", "method"),
    [
        *((good(each), each["quant_method"]) for each in (GPTQ, AWQ, FP8, MXFP4)),
        ({"l.weight_scale_inv": zeros(2, 2)}, "fp8"),
        ({"l.weight": zeros(2, 2, dtype=E4M3), "l.scale_weight": zeros()}, "fp8"),
        ({"l.weight": zeros(2, 2, dtype="i1"), "l.SCB": zeros(2)}, "bitsandbytes"),
        ({"l.weight_packed": zeros(2, 2, dtype="i4")}, "compressed-tensors"),
        ({"l.W_q": zeros(2, 2, dtype="u1"), "l.scale": zeros(2, 2)}, "hqq"),
        ({"l.weight": zeros(2, 2, dtype="u4"), "l.scales": zeros(2, 2)}, "mlx"),
        ({"l.weight": zeros(2, 2, dtype="i1"), "l.weight_scales": zeros(2)}, "unknown method"),
    ],
)
def test_parts_without_settings_stay_raw_and_are_no_weights(arrays, method):
    roundel.save("lone.safetensors", arrays)
    write(arrays, None)
    for path in "lone.safetensors", "theirs":
        assert roundel.load(path).keys() == arrays.keys()
        with pytest.raises(ValueError, match=f"{path}: it is already quantized.*{method}"):
            check_not_foreign(open_path(Path(path)))


def test_float_models_and_decoded_ones_are_not_taken_for_parts():
    floats = {
        "attn.W_q": zeros(4, 4),
        "attn.logit_scale": zeros(2, 1, 1),
        "attn.relative_position_index": zeros(4, 4, dtype="i8"),
        "attn.bias": zeros(1, 1, 4, 4, dtype="u1"),
        "norm.scale": zeros(4),
    }
    write(floats | fp8()[0], FP8)
    check_not_foreign(open_path(Path("theirs")))
