"""Importance matrices. test_llama_cpp.py exchanges them with llama.cpp itself."""

import struct

import gguf
import numpy as np
import pytest

import roundel
from oracle.bits import assert_same

EXPERTS = "blk.0.ffn_up_exps.weight"


def test_what_is_saved(tmp_path):
    path, means = tmp_path / "i.gguf", np.float32([[1, 2, 3], [0, 5, 6]])
    given = {"transformer.h.3.mlp.c_fc.weight": means[0].tolist(), EXPERTS: means}
    roundel.save_importance(path, given, tokens=4, dataset="notes")
    reader = gguf.GGUFReader(path)
    assert reader.fields["imatrix.datasets"].contents() == ["notes"]
    assert {tensor.name: tensor.data.tolist() for tensor in reader.tensors} == {
        f"{EXPERTS}.counts": [[4], [4]],
        f"{EXPERTS}.in_sum2": [[4, 8, 12], [0, 20, 24]],
        "blk.3.ffn_up.weight.counts": [[4]],
        "blk.3.ffn_up.weight.in_sum2": [[4, 8, 12]],
    }
    loaded = roundel.load_importance(path)
    assert_same(loaded[EXPERTS], means)
    assert_same(loaded["blk.3.ffn_up.weight"], means[0])
    with pytest.raises(ValueError, match="a gpt2 model has no weight for"):
        roundel.load_importance(path, "gpt2")


def test_an_expert_that_saw_no_token_gets_ones(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "i.gguf", "imatrix")
    writer.add_tensor(f"{EXPERTS}.in_sum2", np.float32([[0, 0], [3, 6]]))
    writer.add_tensor(f"{EXPERTS}.counts", np.float32([[0], [3]]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert roundel.load_importance(tmp_path / "i.gguf")[EXPERTS].tolist() == [[1, 1], [1, 2]]


def test_the_older_form_must_be_whole(tmp_path):
    path, whole = tmp_path / "i.dat", struct.pack("<ii13sii2f", 1, 13, b"output.weight", 2, 2, 4, 6)
    path.write_bytes(whole)
    assert roundel.load_importance(path, "qwen2")["lm_head.weight"].tolist() == [2, 3]
    for data in b"some text", bytes(8), *(whole[:size] for size in range(1, len(whole))):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"i\.dat: is not an importance matrix"):
            roundel.load_importance(path)


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        ({}, "is empty"),
        ({"a": [1, -2.0]}, "holds -2"),
        ({"a": [np.nan]}, "holds nan"),
        ({"a": [1e39]}, "finite in float32"),
        ({"a": np.ones((2, 2, 2))}, r"shape \(2, 2, 2\)"),
        ({"a" * 56: [1.0]}, "at most 55 bytes"),
        ({"output.weight": [1.0], "lm_head.weight": [1.0]}, "must differ"),
    ],
)
def test_refusals_write_nothing(tmp_path, importance, message):
    with pytest.raises(ValueError, match=message):
        roundel.save_importance(tmp_path / "i.gguf", importance)
    assert not list(tmp_path.iterdir())
