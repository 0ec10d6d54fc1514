"""Models and training state. No expected value rests on how torch rounds a sum."""

import contextlib
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import distributed as dist
from torch import nn

import roundel
import roundel.torch as rt
from roundel.compat.bitsandbytes import optim as bnb_optim
from roundel.torch import optim
from roundel.torch.distributed import CompressionState, compression_hook

from . import stored_int8, stored_objects, stored_ranks
from .inputs import values
from .stored import Format, command, substitute
from .stored_files import GRAPH, NATIVE, newer_graph, newer_native

PLAN = "python/roundel/torch/_int8/plan.py:_PLAN_VERSION"
_STATE = "state.pt"


def _tensor(shape, key, dtype=torch.float32):
    return torch.from_numpy(values(shape, key)).to(dtype)


def _load(folder):
    return torch.load(folder / _STATE, weights_only=True)


def _editing(edit):
    def make_newer(folder, version):
        edit(state := _load(folder), version + 1)
        torch.save(state, folder / _STATE)

    return make_newer


# Training. A run that resumes starts from other weights and another seed.


def _train(optimizer, steps):
    parameters = optimizer.param_groups[0]["params"]
    for step in steps:
        for index, p in enumerate(parameters):
            p.grad = _tensor(p.shape, 100 * step + index, p.dtype)
        optimizer.step()
    return [p.detach().clone() for p in parameters]


@contextlib.contextmanager
def _compressed(seed):
    """A hook's state on one rank, and a function that gives the gradients of a step."""
    with mock.patch.dict(
        os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    ):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(40, 1, bias=False))
        state = CompressionState(
            model, "int4", rounding="stochastic", error_feedback=True, seed=seed
        )
        model.register_comm_hook(state, compression_hook)

        def exchange(step):
            model.zero_grad()
            model(_tensor((1, 40), step)).backward()
            return model.module.weight.grad

        yield state, exchange
    finally:
        dist.destroy_process_group()


def _write_compression(folder):
    with _compressed(seed=1) as (state, exchange):
        exchange(1)
        torch.save(state.state_dict(), folder / _STATE)
        return {"the next gradients": exchange(2)}


def _read_compression(folder):
    with _compressed(seed=2) as (state, exchange):
        state.load_state_dict(_load(folder))
        return {"the next gradients": exchange(2)}


def _training(name, constant, make, edit=None, dtype=torch.float32):
    def start(seed):
        return make([nn.Parameter(_tensor((n,), seed + n, dtype)) for n in (3, 40)], seed=seed)

    def write(folder):
        weights = _train(optimizer := start(seed=1), (1, 2))
        torch.save({"weights": weights, "optimizer": optimizer.state_dict()}, folder / _STATE)
        return {"after three more steps": _train(optimizer, (3, 4, 5))}

    def read(folder):
        optimizer, saved = start(seed=2), _load(folder)
        for p, weight in zip(optimizer.param_groups[0]["params"], saved["weights"], strict=True):
            p.detach().copy_(weight)
        optimizer.load_state_dict(saved["optimizer"])
        return {"after three more steps": _train(optimizer, (3, 4, 5))}

    return Format(name, constant, write, read, edit and _editing(edit))


def _fused(cls, dtype=torch.float32, **options):
    def edit(saved, version):
        saved["optimizer"]["param_groups"][0]["roundel"]["version"] = version

    make = partial(cls, lr=0.05, min_state_size=16, **options)
    constant = "python/roundel/torch/optim/_checkpoints.py:_VERSION"
    return _training(f"optimizer-{cls.__name__.lower()}", constant, make, edit, dtype)


def _low_precision(parameters, seed):
    # With powers of two, it does not matter whether torch fuses a product with a sum.
    inner = torch.optim.SGD(parameters, lr=0.125, momentum=0.5)
    names = {"weights": "e4m3", "gradients": "e5m2", "state": "bf16", "master": "fp16"}
    rules = {role: f"{name}:rounding=stochastic" for role, name in names.items()}
    return optim.LowPrecision(inner, **rules, seed=seed)


def _bitsandbytes(parameters, seed):
    return bnb_optim.Adam8bit(parameters, lr=0.05, min_8bit_size=16)


# Packed layers.


def _filled(model, key):
    for index, p in enumerate(model.parameters()):
        p.detach().copy_(_tensor(p.shape, key + index) / 4)
    return model


def _language_model(key):
    model = nn.Sequential(nn.Embedding(3, 32), rt.Quantizer("e4m3"), nn.Linear(32, 3))
    model[2].weight = model[0].weight
    return _filled(model, key)


def _packed_model(key):
    return rt.quantize_model(_language_model(key), "int4:group=16", "int8:group=row")


def _predict(model):
    tied = model[0].weight is model[2].weight
    y = model(torch.arange(3))
    return {"embeddings": model[0](torch.arange(3)), "y": y, "tied": tied}


def _write_model(folder):
    model = rt.quantize_model(_language_model(30), {"0": "int4:group=16"}, "int8:group=row")
    rt.save_model(model, folder / "model.safetensors")
    return _predict(model)


def _read_model(folder):
    return _predict(rt.load_model(folder / "model.safetensors", _language_model(40)))


def _newer_notes(folder, version):
    texts = (rb"\"version\": %d" % number for number in (version, version + 1))
    substitute(folder / "model.safetensors", *texts)


def _state_dict(name, constant, make, look, edit):
    def write(folder):
        torch.save((model := make(30)).state_dict(), folder / _STATE)
        return look(model)

    def read(folder):
        (model := make(40)).load_state_dict(_load(folder))
        return look(model)

    return Format(name, constant, write, read, _editing(edit))


def _as_tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def _newer_layer(state, version):
    described = json.loads(bytes(state["0._extra_state"].tolist())) | {"version": version}
    state["0._extra_state"] = _as_tensor(json.dumps(described).encode())


def _write_transposed(folder):
    """GPT-2 holds its weights the other way round, which a packed layer's file says."""
    from transformers.pytorch_utils import Conv1D  # Slow to import, and only this needs it.

    weight = values((32, 2), 20)
    model = nn.Sequential(Conv1D(2, 32))
    model[0].weight.detach().copy_(torch.from_numpy(weight))
    rt.save_model(rt.quantize_model(model, "int8:group=row"), folder / "model.safetensors")
    assert b"transposed" in (folder / "model.safetensors").read_bytes()
    return {"weight": roundel.round(weight.T, "int8:group=row").T}


def _read_transposed(folder):
    with tempfile.TemporaryDirectory() as work:
        command("dequantize", folder / "model.safetensors", "-o", Path(work, "plain.safetensors"))
        return {"weight": roundel.load(Path(work, "plain.safetensors"))["0.weight"]}


def _convolution(key):
    return _filled(nn.Conv2d(8, 2, 2, bias=False), key)


def _write_folded(folder):
    """A convolution's kernel is stored as a matrix."""
    kernel = (model := _convolution(22)).weight.detach()
    rt.save_model(rt.quantize_model(model, "q8_0"), folder / "model.safetensors")
    return {"kernel": roundel.round(kernel.flatten(1), "q8_0").view_as(kernel)}


def _read_folded(folder):
    model = rt.load_model(folder / "model.safetensors", _convolution(23))
    return {"kernel": model.weight.dequantize()}


def _write_tensor(folder):
    weight = rt.quantize_model(_convolution(24), "nf4").weight
    torch.save(weight, folder / _STATE)
    return {"kernel": weight.dequantize()}


def _newer_tensor(folder, version):
    with mock.patch("roundel.torch._inference.tensor.PICKLE_VERSION", version + 1):
        _write_tensor(folder)


def _write_cache(folder):
    from roundel.transformers import QuantizedCache  # Slow to import.

    cache = QuantizedCache("q4_0")
    cache.update(_tensor((1, 1, 97, 32), 26), _tensor((1, 1, 97, 32), 27), 0)
    torch.save(cache, folder / _STATE)
    return _cached(cache)


def _cached(cache):
    (layer,) = cache.layers
    return {"keys": layer.keys[0, 0, ::16], "values": layer.values[0, 0, ::16]}


def _newer_cache(folder, version):
    with mock.patch("roundel.transformers._quantized_layer._PICKLE_VERSION", version + 1):
        _write_cache(folder)


def _tiny_llama():
    import transformers  # Slow to import.

    sizes = {"hidden_size": 4, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
    return _filled(transformers.LlamaModel(config), 25)


def _weights_of(model):
    return {name: parameter * 1 for name, parameter in model.named_parameters()}


def _write_pretrained(folder):
    """The parts of a weight lie in several shards."""
    model = rt.quantize_model(_tiny_llama(), "q4_0")
    model.save_pretrained(folder, max_shard_size=400)
    return _weights_of(model)


def _read_pretrained(folder):
    import transformers

    import roundel.transformers  # noqa: F401

    return _weights_of(transformers.AutoModel.from_pretrained(folder))


def _newer_config(folder, version):
    texts = (b'"version": %d' % number for number in (version, version + 1))
    substitute(folder / "config.json", *texts)


# Int8 models.


def _prepared(key):
    model = _filled(nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3)), key).eval()
    x = _tensor((8, 6), key)
    return rt.calibrate(rt.prepare(model, x), [x]).freeze(statistics=False, scales=key == 30)


def _planned(key):
    """One input of the stored model's data is far larger than the rest; the reader's is not."""
    model = _filled(nn.Sequential(nn.BatchNorm1d(6, affine=False), nn.Linear(6, 3)), key).eval()
    x, sizes = _tensor((32, 6), key), torch.tensor([1, 1, 1, 1, 1, 1024.0 if key == 30 else 1])
    # Powers of four, so that the float calls are exact on every machine.
    model[0].running_mean.zero_(), model[0].running_var.copy_(sizes**2)
    model[0].eps = 2.0**-60
    return rt.calibrate(rt.prepare(model, x), [x * sizes])


def _newer_plan(state, version):
    state["plan.version"].fill_(version)


def _infer(model):
    with torch.no_grad():
        return {"y": model(_tensor((4, 6), 21))}


def _infer_prepared(model):
    return _infer(model) | {"scales frozen": model.scales_frozen}


def _newer_prepared(state, version):
    state._metadata[""]["version"] = version


def _newer_converted(state, version):
    data = bytes(state["_extra_state"].tolist())
    state["_extra_state"] = _as_tensor(data.replace(*newer_graph(version - 1)))


FORMATS = [
    _fused(optim.Adam),
    _fused(optim.AdamW, torch.bfloat16, state="dynamic8", weight_rounding="stochastic"),
    _fused(optim.SGD, momentum=0.9, state="int4:scale=minmax,group=8"),
    _fused(optim.Lion, state="bfloat16"),
    _fused(optim.RMSprop, momentum=0.5),
    _fused(optim.Adagrad),
    _fused(optim.AdEMAMix),
    _fused(optim.LAMB),
    _fused(optim.LARS, momentum=0.9),
    _training(
        "low-precision",
        "python/roundel/torch/optim/_wrapper_checkpoints.py:_VERSION",
        _low_precision,
        lambda saved, version: saved["optimizer"]["low_precision"].update(version=version),
    ),
    _training("bitsandbytes-optimizer", None, _bitsandbytes),
    Format("distributed-checkpoint", None, stored_ranks.write, stored_ranks.read),
    Format(
        "compression",
        "python/roundel/torch/distributed/__init__.py:_STATE_VERSION",
        _write_compression,
        _read_compression,
        _editing(lambda saved, version: saved.update(version=version)),
    ),
    Format(
        "model",
        "python/roundel/io/formats/notes.py:NOTES_VERSION",
        _write_model,
        _read_model,
        _newer_notes,
        same_bytes=True,
    ),
    Format("transposed", NATIVE, _write_transposed, _read_transposed, until=1),
    Format("folded", NATIVE, _write_folded, _read_folded, newer_native, since=2),
    Format(
        "tensor-pickle",
        "python/roundel/torch/_inference/tensor.py:PICKLE_VERSION",
        _write_tensor,
        lambda folder: {"kernel": _load(folder).dequantize()},
        _newer_tensor,
    ),
    Format(
        "cache-pickle",
        "python/roundel/transformers/_quantized_layer.py:_PICKLE_VERSION",
        _write_cache,
        lambda folder: _cached(torch.load(folder / _STATE, weights_only=False)),
        _newer_cache,
    ),
    Format(
        "pretrained",
        "python/roundel/io/own_config.py:CONFIG_VERSION",
        _write_pretrained,
        _read_pretrained,
        _newer_config,
    ),
    _state_dict(
        "packed-layers",
        "python/roundel/torch/_inference/state.py:STATE_VERSION",
        _packed_model,
        _predict,
        _newer_layer,
    ),
    _state_dict(
        "prepared",
        "python/roundel/torch/_int8/prepared.py:_STATE_VERSION",
        _prepared,
        _infer_prepared,
        _newer_prepared,
    ),
    Format("whole-objects", None, stored_objects.write, stored_objects.read),
    Format("int8-network", None, stored_int8.write, stored_int8.read),
    _state_dict("planned", PLAN, _planned, _infer, _newer_plan),
    _state_dict(
        "planned-converted", PLAN, lambda key: rt.convert(_planned(key)), _infer, _newer_plan
    ),
    _state_dict(
        "converted", GRAPH, lambda key: rt.convert(_prepared(key)), _infer, _newer_converted
    ),
]
