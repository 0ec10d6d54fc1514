"""What Roundel has stored opens with the same values, and a newer version is refused."""

import json
import re
import shutil

import pytest
import torch

import roundel.torch
from stability import stored, stored_files, stored_torch

FORMATS = {each.name: each for each in (*stored_files.FORMATS, *stored_torch.FORMATS)}
KNOWN = stored.constants()
SAMPLES = sorted(path.name for path in stored.FOLDER.iterdir() if path.is_dir())


def current(name):
    return FORMATS[name].folder(FORMATS[name].version(KNOWN))


def without_checksums(content):
    end = 8 + int.from_bytes(content[:8], "little")
    header = re.sub(rb'"roundel.checksums":".*?}",', b"", content[8:end]).rstrip()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_stored_sample_has_the_same_values(sample):
    folder = stored.FOLDER / sample
    expected = json.loads((folder / stored.EXPECTED).read_text())
    assert expected
    assert stored.plain(FORMATS[sample.rpartition("-v")[0]].read(folder)) == stored.plain(expected)


def test_every_version_constant_belongs_to_a_format():
    covered = {each.constant for each in FORMATS.values()} - {None}
    assert KNOWN.keys() == covered, "add a Format to stability/stored_files.py or stored_torch.py"


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_has_a_sample(name):
    for version in range(FORMATS[name].since, FORMATS[name].version(KNOWN) + 1):
        assert FORMATS[name].folder(version).is_dir(), "run `make snapshot` and commit the sample"


@pytest.mark.parametrize("name", [name for name, each in FORMATS.items() if each.same_bytes])
def test_what_is_written_changes_only_with_the_version(name, tmp_path):
    written = FORMATS[name].create(1, tmp_path)
    for path in current(name).iterdir():
        found, expected = (written / path.name).read_bytes(), path.read_bytes()
        if path.suffix == ".safetensors" and b"roundel.checksums" not in expected:
            found = without_checksums(found)  # They came later, and have a version of their own.
        assert found == expected, path.name


@pytest.mark.parametrize(
    "name", [name for name, each in FORMATS.items() if each.constant and not each.until]
)
def test_a_newer_version_is_refused_by_its_number(name, tmp_path):
    version = FORMATS[name].version(KNOWN)
    folder = shutil.copytree(current(name), tmp_path / "copy")
    FORMATS[name].make_newer(folder, version)
    with pytest.raises((ValueError, RuntimeError), match=f"version {version + 1}\\b"):
        FORMATS[name].read(folder)


def test_a_newer_gguf_is_refused_by_its_number(tmp_path):
    folder = shutil.copytree(current("gguf-q8_0"), tmp_path / "copy")
    stored.substitute(folder / "model.gguf", b"GGUF\x03", b"GGUF\x04")
    with pytest.raises(ValueError, match="version 4"):
        roundel.load(folder / "model.gguf")


def test_a_sample_is_never_replaced(tmp_path):
    folder = FORMATS["graph"].create(1, tmp_path)
    (folder / "model.rdl").write_bytes(b"as it was")
    with pytest.raises(FileExistsError, match="never replace it"):
        FORMATS["graph"].create(1, tmp_path)
    assert (folder / "model.rdl").read_bytes() == b"as it was"


def test_quantizers_store_nothing_that_would_need_a_version():
    assert not roundel.torch.Quantizer("e4m3:rounding=stochastic", "e5m2").state_dict()
    layer = roundel.torch.RoundedLinear(2, 2, accumulator="fp16")
    assert layer.state_dict().keys() == torch.nn.Linear(2, 2).state_dict().keys()
