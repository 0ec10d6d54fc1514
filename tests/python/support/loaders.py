"""Every loader of files, with small valid files for it and the ways to damage them.

A loader takes an empty folder, fills it, and returns a trial. A trial takes hypothesis' `draw`,
damages something, and returns whether it was read. Anything that it raises is a fault.
"""

import contextlib
import copy
import io
import json
import pickle
import resource
import signal
import warnings
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import roundel
from roundel.cli import main
from roundel.io.reading import open_path
from support import damage
from support.damage import bytewise, json_text, pick, safetensors_header

CPU_SECONDS = 20
SPARE_BYTES = 2**30
LOADERS = {}


def loader(function):
    LOADERS[function.__name__] = function
    return function


class Hang(BaseException):
    """Not an Exception, so that no loader can take it for damage."""


@contextlib.contextmanager
def capped():
    """Make a hang or a huge allocation an error. CPU time does not depend on the machine's load."""

    def ring(*_):
        raise Hang

    limits, status = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/statm")
    if status.exists() and limits[1] == resource.RLIM_INFINITY:
        used = int(status.read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def attempt(load, use, subject="", refusals=(ValueError, OSError), frugal=True):
    """Either the result is usable, or the refusal names the file."""
    with capped():
        try:
            result = load()
        except refusals as error:
            text = str(error)
            if subject not in text or (frugal and ("allocate" in text or "bad_alloc" in text)):
                raise
            return False
        use(result)
        return True


def trial_of(cases, load, use, **options):
    """Each case is the path to load, the file to damage, and the structural ways to do so."""
    for path, _, _ in cases:
        use(load(path))
    originals = {file: file.read_bytes() for _, file, _ in cases}

    def trial(draw):
        path, file, ways = pick(draw, cases)
        file.write_bytes(pick(draw, [*ways, *ways, bytewise])(draw, originals[file]))
        try:
            return attempt(partial(load, path), use, str(path), **options)
        finally:
            file.write_bytes(originals[file])

    return trial


def read_all(path):
    return [(entry, entry.read()) for entry in open_path(path).entries]


def use_tensors(pairs):
    for entry, tensor in pairs:
        assert tensor.shape == entry.shape
        assert tensor.dtype == entry.dtype
        if entry.scheme is not None:
            assert tensor.dequantize().shape == entry.shape


def tensor_trial(cases):
    return trial_of(cases, read_all, use_tensors)


def values(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(list(map(str, words))) == 0


def saved_arrays(draw, data):
    """A valid safetensors file, with other arrays than its reader expects."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    name = pick(draw, sorted(header.keys() - {"__metadata__"}))
    start, stop = header[name]["data_offsets"]
    content = data[end + start : end + stop]
    match pick(draw, ["values", "dtype", "rename"]):
        case "values":
            ways = [json_text] * 3 * content.startswith(b'{"') + [bytewise]
            new = pick(draw, ways)(draw, content)
            if header[name]["dtype"] == "U8" and len(header[name]["shape"]) == 1:
                header[name]["shape"] = [len(new)]
            else:
                new = new.ljust(len(content), b"\xff")[: len(content)]
            for key, item in header.items():
                if key != "__metadata__":
                    growth = len(new) - len(content)
                    item["data_offsets"] = [n + growth * (n >= stop) for n in item["data_offsets"]]
            data = data[: end + start] + new + data[end + stop :]
        case "dtype":
            widths = [("U8", 1), ("BOOL", 1), ("F8_E4M3", 1), ("BF16", 2), ("I32", 4), ("C64", 8)]
            code, width = pick(draw, [*widths, (header[name]["dtype"], None)])
            shape = [len(content) // width] if width else header[name]["shape"]
            header[name] |= {"dtype": code, "shape": pick(draw, [shape, shape[::-1], [1, *shape]])}
        case "rename":
            header[name + "x"] = header.pop(name)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


@loader
def safetensors(folder):
    cases = []
    for at, scheme in enumerate(["nvfp4", "uint4:group=8,scale=minmax", "nf4", "e4m3", "q4_0"]):
        packed = roundel.quantize(values(2, 32), scheme)
        tensors = {
            "w": packed.to_layout("gguf") if scheme == "q4_0" else packed,
            "empty": roundel.quantize(values(0, 32), scheme) if at % 2 else values(0, 3),
            "one": np.array(1, ml_dtypes.bfloat16),
        }
        roundel.save(path := folder / f"{at}.safetensors", tensors, {"step": "1"})
        cases.append((path, path, [safetensors_header, safetensors_header, saved_arrays]))
    return tensor_trial(cases)


@loader
def index_and_config(folder):
    for name in "ab":
        roundel.save(folder / f"{name}.safetensors", {name: values(2, 3)})
    index = {"metadata": {"total_size": 48}, "weight_map": {n: f"{n}.safetensors" for n in "ab"}}
    config = {
        "model_type": "gpt2",
        "dtype": "float32",
        "quantization_config": {"quant_method": "roundel", "version": 1},
    }
    files = {folder / "model.safetensors.index.json": index, folder / "config.json": config}
    for file, content in files.items():
        file.write_text(json.dumps(content))
    return tensor_trial([(folder, file, [json_text]) for file in files])


LAYERS = {"bitsandbytes": "h.0.mlp.c_fc", "compressed-tensors": "layers.0.mlp.up_proj"}


def foreign(folder, layout, schemes):
    (source := folder / "source").mkdir()
    roundel.save(source / "model.safetensors", {f"{LAYERS[layout]}.weight": values(32, 32)})
    config = {"model_type": "llama", "architectures": ["LlamaModel"], "intermediate_size": 32}
    if layout == "bitsandbytes":
        config = {"model_type": "gpt2", "architectures": ["GPT2Model"], "n_inner": 32}
    config |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"dtype": "float32"}
    (source / "config.json").write_text(json.dumps(config))
    cases = []
    for at, scheme in enumerate(schemes):
        command("quantize", source, "-s", scheme, "--layout", layout, "-o", out := folder / str(at))
        cases.append((out, out / "config.json", [json_text]))
        cases += [(out, out / "model.safetensors", [saved_arrays] * 3 + [safetensors_header])] * 2
    return cases


@loader
def bitsandbytes(folder):
    cases = foreign(folder, "bitsandbytes", ["nf4", "bnb_fp4", "int8"])
    arrays = roundel.load(nested := folder / "0" / "model.safetensors")
    key = "h.0.mlp.c_fc.weight.quant_state.bitsandbytes__nf4"
    state = json.loads(arrays[key].tobytes()) | {"nested_blocksize": 256, "nested_offset": 0.5}
    arrays[key] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    arrays["h.0.mlp.c_fc.weight.absmax"] = np.arange(16, dtype=np.uint8)
    arrays["h.0.mlp.c_fc.weight.nested_absmax"] = np.ones(1, np.float32)
    arrays["h.0.mlp.c_fc.weight.nested_quant_map"] = np.linspace(-1, 1, 256, dtype=np.float32)
    roundel.save(nested, arrays)
    return tensor_trial(cases)


@loader
def compressed_tensors(folder):
    schemes = ["int8:group=row", "int4:group=16,scale=minmax", "e4m3:group=16x16", "mxfp4", "nvfp4"]
    cases = foreign(folder, "compressed-tensors", schemes)
    config = json.loads((file := folder / "0" / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = {"num_bits": 8, "type": "int", "symmetric": False}
        group["targets"] = ["re:.*up_proj$"]
    file.write_text(json.dumps(config))
    arrays = roundel.load(file := folder / "0" / "model.safetensors")
    stem = "layers.0.mlp.up_proj.input"
    inputs = {f"{stem}_scale": np.float32([0.5]), f"{stem}_zero_point": np.int8([3])}
    roundel.save(file, arrays | inputs)
    return tensor_trial(cases)


@loader
def gguf(folder):
    import gguf as package

    writer = package.GGUFWriter(path := folder / "model.gguf", "llama")
    writer.add_custom_alignment(32)
    writer.add_token_list([b"a", b"\xff"])
    writer.add_array("nested", [[1, 2], [3]])
    for name in ("F32", "BF16", "Q8_0", "MXFP4", "Q5_1", "TQ2_0"):
        kind = package.GGMLQuantizationType[name]
        writer.add_tensor(
            name, package.quantize(values(2, 256 if name == "TQ2_0" else 32), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    reader, spans = package.GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        at = field.offset
        for part in field.parts:
            spans += [(at + n, part.itemsize) for n in range(0, part.nbytes, 8)]
            at += part.nbytes
    return tensor_trial([(path, path, [damage.fields(spans)])])


@loader
def npy(folder):
    arrays = [values(2, 3), np.asfortranarray(values(2, 3).astype(">f8")), values(0, 2), values()]
    paths = [folder / f"{at}.npy" for at in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    return tensor_trial([(path, path, [damage.npy_header]) for path in paths])


@loader
def npz(folder):
    paths = folder / "stored.npz", folder / "deflated.npz"
    for path, save in zip(paths, (np.savez, np.savez_compressed), strict=True):
        save(path, a=values(2, 3), b=np.arange(3))
    ways = [damage.zip_member(damage.npy_header, bytewise), bytewise]
    return tensor_trial([(path, path, ways) for path in paths])


@loader
def torch_checkpoint(folder):
    import torch

    weight = torch.from_numpy(values(2, 3))
    state = {"w": weight, "t": weight.T, "h": weight.bfloat16(), "n": torch.tensor(3)}
    content = {"state_dict": state, "epoch": 1}

    def other_content(draw, _):
        torch.save(damage.tree(draw, content), file := io.BytesIO())
        return file.getvalue()

    torch.save(content, new := folder / "new.pt")
    torch.save(state, old := folder / "old.bin", _use_new_zipfile_serialization=False)
    trials = [(new, new, [damage.zip_member(bytewise), other_content])]
    return tensor_trial([*trials, (old, old, [])])


def use_graph(model):
    repr(model)
    shapes = [(1, *model._nodes[index].shape[1:]) for index in model._inputs]
    if all(np.prod(node.shape[1:], dtype=float) < 1e5 for node in model._nodes):
        model(*(np.ones(shape, np.float32) for shape in shapes))


@loader
def int8_graph(folder):
    from support import small_int8

    small_int8.classifier(1, 3, 2, 2).save(first := folder / "first.rdl")
    small_int8.sum_and_join().save(second := folder / "second.rdl")
    cases = [(path, path, [damage.resealed_graph] * 2) for path in (first, second)]
    return trial_of(cases, roundel.Int8Model.load, use_graph)


@loader
def onnx(folder):
    import onnx as package

    from support.onnx_models import MODELS, Net

    def other_fields(draw, data):
        damage.protobuf(draw, model := package.ModelProto.FromString(data))
        return model.SerializeToString()

    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    cases = []
    for name, (build, _) in MODELS.items():
        net = Net(np.random.default_rng(0))
        last = net.pair(build(net), 0.1, np.int8(0)) if len(cases) % 3 == 0 else build(net)
        path = net.save(folder / f"{name}.onnx", last, **(external if name == "conv" else {}))
        cases.append((path, path, [other_fields] * 2))
    samples = values(2, 4, 9, 8)
    load = partial(roundel.Int8Model.from_onnx, calibration=samples)
    load(folder / "residual.onnx").export_onnx(path := folder / "qdq.onnx")
    cases += [(path, path, [other_fields] * 2)] * 4
    return trial_of(cases, load, use_graph)


@loader
def load_model(folder):
    import torch
    from torch import nn

    import roundel.torch

    def build():
        model = nn.Sequential(nn.Embedding(4, 32), nn.Linear(32, 32), nn.Linear(32, 4))
        model[2].weight = model[0].weight
        return model

    roundel.torch.quantize_model(model := build(), "int8:group=row", "int8:group=row")
    roundel.torch.save_model(model, path := folder / "model.safetensors")
    return trial_of(
        [(path, path, [safetensors_header, saved_arrays])],
        lambda path: roundel.torch.load_model(path, build()),
        lambda model: model(torch.arange(4)),
    )


@loader
def load_model_config(folder):
    import transformers

    import roundel.torch

    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=32, n_layer=1, n_head=2)
    roundel.torch.quantize_model(model := transformers.GPT2LMHeadModel(config), "nf4")
    roundel.torch.save_model(model, folder)

    def use(model):
        # Whether settings such as a negative epsilon make sense is for transformers to say.
        assert not any(tensor.is_meta for tensor in model.state_dict().values())

    names = "config.json", "config.json", "generation_config.json"
    cases = [(folder, folder / name, [json_text]) for name in names]
    # transformers reserves, and never touches, the memory of parameters as large as it is told.
    return trial_of(cases, roundel.torch.load_model, use, frugal=False)


@loader
def text(folder):
    from roundel.cli.text_files import read_text

    def use(text):
        assert 0 < len(text.encode().decode()) <= 30
        assert not {"\r", "\0"} & set(text)

    paths = [folder / name for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")]
    for path in paths:
        path.write_bytes("Café \U0001f600\r\nand more.\n".encode(path.name) * 2)
    return trial_of([(path, path, []) for path in paths], partial(read_text, most=30), use)


# A state has no file to name, and its settings are refused as the same arguments would be.
STATE_REFUSALS = ValueError, TypeError, NotImplementedError


@loader
def quantized_state(folder):
    import torch  # noqa: F401  (With it, the state's device is looked at.)

    schemes = "nvfp4", "uint4:group=8,scale=minmax", "e4m3"
    states = [roundel.quantize(values(2, 32), scheme).__getstate__() for scheme in schemes]

    def load(state):
        (result := object.__new__(roundel.Quantized)).__setstate__(state)
        return result

    def use(tensor):
        assert tensor.dequantize().shape == tensor.shape
        assert pickle.loads(pickle.dumps(tensor)) == tensor

    for state in states:
        use(load(state))

    def trial(draw):
        state = damage.tree(draw, pick(draw, states))
        return attempt(partial(load, state), use, refusals=STATE_REFUSALS)

    return trial


@loader
def optimizer_state(folder):
    import torch

    from roundel.torch import optim

    def stepped(optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        return optimizer

    def made(kind, **options):
        return kind([torch.nn.Parameter(torch.ones(size)) for size in (4096, 3)], **options)

    adam, sgd = partial(made, optim.AdamW), partial(made, optim.SGD, lr=0.1, momentum=0.9)
    pairs = (adam, adam), (sgd, sgd), (partial(made, torch.optim.AdamW), adam)
    cases = [(stepped(saver()).state_dict(), reader) for saver, reader in pairs]
    for state, reader in cases:
        reader().load_state_dict(state)

    def trial(draw):
        state, reader = pick(draw, cases)
        state, optimizer = damage.tree(draw, copy.deepcopy(state)), reader()

        def use(_):
            with contextlib.suppress(ValueError):  # A step may refuse codes that mean NaN.
                stepped(optimizer)

        load = partial(optimizer.load_state_dict, state)
        loaded = attempt(load, use, refusals=STATE_REFUSALS)
        assert loaded or not optimizer.state
        return loaded

    return trial
