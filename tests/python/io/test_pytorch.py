"""PyTorch's checkpoints are read, and nothing in a model is run."""

import argparse
import collections
import datetime
import enum
import io
import json
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.serialization import config

import roundel
import roundel.torch
from roundel.cli import main
from roundel.io.reading import open_path

W = np.arange(64, dtype=np.float32).reshape(2, 32)
EXPECTED = {
    "w": W,
    "view": W.T[1::2],
    "half": W.astype(ml_dtypes.bfloat16),
    "fp8": W[:, :4].astype(ml_dtypes.float8_e4m3fn),
    "ids": np.array([[0, 1]] * 3),
    "mask": W > 3,
    "empty": W[:0],
    "count": np.array(7),
}


def state():
    w = torch.from_numpy(W)
    return {
        "w": torch.nn.Parameter(w),
        "view": w.T[1::2],
        "half": w.bfloat16(),
        "fp8": w[:, :4].to(torch.float8_e4m3fn),
        "ids": torch.arange(2).expand(3, 2),
        "mask": w > 3,
        "empty": w[:0],
        "count": torch.tensor(7),
    }


def assert_holds(path, expected=EXPECTED):
    def described(arrays):
        return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}

    assert described(loaded := roundel.load(path)) == described(expected)
    assert all(array.flags.owndata for array in loaded.values())


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    old = zipfile.ZipFile(io.BytesIO(Path(path).read_bytes()))
    with zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["mon modèle.pt", "a.bin", "a.ckpt", "no suffix"])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
def test_checkpoints_are_read(name, wrapper):
    torch.save({wrapper: state(), "other": torch.ones(1)} if wrapper else state(), name)
    assert_holds(name)


def test_old_and_compressed_checkpoints_are_read():
    old = {name: tensor for name, tensor in state().items() if name != "fp8"}
    torch.save(old, "old.bin", _use_new_zipfile_serialization=False)
    assert_holds("old.bin", {name: EXPECTED[name] for name in old})
    torch.save(state(), "new.pt")
    rezip("new.pt", compression=zipfile.ZIP_DEFLATED)
    assert_holds("new.pt")


def test_names_come_from_the_nesting():
    w = torch.from_numpy(W)
    torch.save(w, "lone.pt")
    assert_holds("lone.pt", {"lone": W})
    nested = {"a": {"b": w, "epoch": 3}, "c": [w]}
    nested |= {"itself": nested, "again": nested["a"]}
    torch.save(nested, "nested.pt")
    assert_holds("nested.pt", {"a.b": W, "c.0": W})


@pytest.mark.parametrize("sharded", [False, True])
def test_a_directory_of_checkpoints_becomes_one_of_safetensors(sharded):
    Path("in").mkdir()
    tensors, stems = state(), ["model-00001-of-00002", "model-00002-of-00002"]
    stems = stems if sharded else ["model"]
    homes = {name: f"pytorch_{stems[at % len(stems)]}.bin" for at, name in enumerate(tensors)}
    for file in set(homes.values()):
        torch.save({name: tensors[name] for name in homes if homes[name] == file}, f"in/{file}")
    if sharded:
        Path("in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_holds("in")
    assert main(["quantize", "in", "-s", "int8:scale=1", "--include", "w", "-o", "packed"]) == 0
    assert main(["dequantize", "packed", "-o", "out"]) == 0
    assert_holds("out")
    files = [f"{stem}.safetensors" for stem in stems] + ["model.safetensors.index.json"] * sharded
    assert sorted(path.name for path in Path("out").iterdir()) == files
    assert torch.equal(load_file(f"out/{files[0]}")["w"], tensors["w"])


@pytest.mark.parametrize(
    ("first", "message"),
    [("pytorch_x.bin", "both be saved as x.safetensors"), ("model.bin", "hide the other shards")],
)
def test_no_shard_is_lost_to_its_new_name(capsys, first, message):
    Path("in").mkdir()
    homes = {"a.weight": first, "b.weight": "x.bin"}
    for name, file in homes.items():
        torch.save({name: torch.ones(2, 32)}, f"in/{file}")
    Path("in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert main(["quantize", "in", "-s", "int8", "-o", "out"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_load_model_fills_a_model_from_a_checkpoint():
    torch.save({"state_dict": (saved := torch.nn.Linear(3, 2)).state_dict()}, "a.pt")
    assert torch.equal(roundel.torch.load_model("a.pt", torch.nn.Linear(3, 2)).weight, saved.weight)


def nest(depth):
    return [nest(depth - 1)] if depth else torch.ones(1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear.*state_dict alone"),
        (lambda: {"model": torch.nn.Linear(1, 1), "step": torch.ones(1)}, "state_dict alone"),
        (lambda: {"w": roundel.quantize(W, "int8"), "b": torch.ones(1)}, "pickled roundel"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "'w': it is sparse"),
        (lambda: {"w": torch.ones(1, device="meta")}, "meta device"),
        (lambda: {"w": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        (lambda: {"w": torch.ones(1).expand(2**24 + 1)}, "at most 67,108,864 bytes"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two tensors named 'a.b'"),
        (lambda: {"epoch": 1}, "holds no tensor"),
        (lambda: nest(65), "at most 64 levels"),
    ],
)
def test_what_is_not_plain_tensors_is_refused(content, message):
    torch.save(content(), "a.pt")
    with pytest.raises(ValueError, match=rf"a\.pt: .*{message}"):
        roundel.load("a.pt")


def test_a_short_member_is_not_filled_from_its_neighbour():
    torch.save({"w": torch.from_numpy(W)}, "a.pt")
    rezip("a.pt", lambda name, data: data[:-4] if name.endswith("data/0") else data)
    with pytest.raises(ValueError, match=r"a\.pt: .*damaged"):
        roundel.load("a.pt")


def test_a_checkpoint_that_changes_is_refused():
    torch.save(state(), "a.pt")
    entries = open_path(Path("a.pt")).entries
    entries[0].read()
    Path("a.pt").write_bytes(b"")
    with pytest.raises(ValueError, match="changed while"):
        entries[-1].read()


def test_torch_is_not_needed(monkeypatch):
    torch.save(state(), "a.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_holds("a.pt")


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


def metadata():
    settings = Settings(lr=0.1)
    settings.parent = settings
    return [
        argparse.Namespace(lr=0.1, stage=Stage.FIT),
        settings,
        collections.defaultdict(list, {Stage.FIT: [1]}),
        collections.deque([0.5]),
        datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
        (np.float64(0.93), np.zeros(3), {1, 2}, Path("runs"), range(3), 10**30, b"\xff"),
        (torch.__version__, torch.device("cpu"), torch.bfloat16, torch.nn.functional.relu),
        (torch.nn.MSELoss(), torch.Generator()),
        Trap(),
    ]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("archive", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_metadata_is_passed_over_and_never_run(protocol, archive, wrapped):
    weights = collections.OrderedDict(w=torch.from_numpy(W))
    content = ({"model": weights} if wrapped else weights) | {"extra": metadata()}
    torch.save(content, "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=archive)
    assert_holds("a.pt", {"w": W})
    assert not Path("sprung").exists()


@pytest.mark.parametrize("settings", [{"width": 32}, argparse.Namespace(width=32)])
def test_a_model_s_settings_are_not_taken_for_its_weights(settings):
    torch.save({"model": settings, "net": {"w": torch.from_numpy(W)}}, "a.pt")
    assert_holds("a.pt", {"net.w": W})


def test_a_whole_model_in_the_old_format_is_refused_as_such():
    torch.save(torch.nn.Linear(1, 1), "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"pickled torch\.nn\.modules\.linear\.Linear"):
        roundel.load("a.pt")


def test_the_parts_that_are_not_read_are_named(run):
    weights = {"a.weight": torch.from_numpy(W), "table": np.ones(3)}
    others = {"ema": {"a.weight": torch.ones(2)}, "teacher": torch.nn.Linear(1, 1), "epoch": 3}
    torch.save({"model": weights, **others}, "a.pt")
    assert run("quantize a.pt -s int8 -o q.safetensors").endswith("Left out: ema, teacher, table\n")
    assert run("inspect a.pt").endswith("not read: ema, teacher, table\n")


@pytest.mark.parametrize("archive", [False, True])
def test_views_have_the_values_that_torch_gives(rng, archive):
    whole = torch.from_numpy(rng.standard_normal((4, 5, 6), np.float32))
    pairs = torch.view_as_complex(whole[..., :2].clone())
    marked = whole[1].clone()
    marked.note = "an attribute"
    views = [whole[2], whole[1:, 3], whole.permute(2, 0, 1)[1::2], whole[3, 4, 5], whole[:, :1, 2:]]
    views += [whole[0, 0].unfold(0, 3, 1), pairs.conj(), pairs.clone().conj().imag, marked]
    torch.save(views, "a.pt", _use_new_zipfile_serialization=archive)
    assert_holds("a.pt", {str(at): view.numpy(force=True) for at, view in enumerate(views)})


def test_a_big_endian_checkpoint_is_swapped():
    torch.save({"w": torch.from_numpy(W.byteswap())}, "a.pt")
    rezip("a.pt", lambda name, data: b"big" if name.endswith("byteorder") else data)
    assert_holds("a.pt", {"w": W})


def test_a_checkpoint_without_crcs_is_read():
    with config.patch("save.compute_crc32", False):
        torch.save(state(), "a.pt")
    assert_holds("a.pt")


@pytest.mark.parametrize("part", [np.s_[:], np.s_[1], np.s_[:, ::2]])
@pytest.mark.parametrize("where", [W[1, 2:].tobytes(), b"weight"], ids=["values", "pickle"])
def test_a_changed_bit_is_noticed(monkeypatch, part, where):
    monkeypatch.setattr("roundel.io.formats.extents._CHUNK_BYTES", 100)
    torch.save({"weight": torch.from_numpy(W)[part]}, "a.pt")
    assert_holds("a.pt", {"weight": W[part]})
    content = bytearray(Path("a.pt").read_bytes())
    content[content.index(where)] ^= 1
    Path("a.pt").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.pt is damaged: .* does not match its checksum"):
        roundel.load("a.pt")


def test_the_pickle_is_read_once(monkeypatch):
    torch.save(state(), "a.pt")
    entries = open_path(Path("a.pt")).entries
    monkeypatch.delattr("roundel.io.formats.pickles.load")
    assert [entry.read().shape for entry in entries] == [EXPECTED[e.name].shape for e in entries]


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


@pytest.mark.parametrize("archive", [False, True])
def test_the_environment_cannot_turn_the_protection_off(monkeypatch, archive):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"w": Trap()}, "a.pt", _use_new_zipfile_serialization=archive)
    assert main(["inspect", "a.pt"]) == 1
    assert not Path("sprung").exists()
    torch.load("a.pt", weights_only=False)
    assert Path("sprung").exists()
