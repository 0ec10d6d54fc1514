"""A damaged file is read whole or refused by name. `make fuzz-files` runs the same for longer."""

import pytest

from support.fuzz_files import examples
from support.loaders import LOADERS

SLOW = {"load_model_config": 12, "onnx": 30}


@pytest.mark.parametrize("name", LOADERS)
def test_damage_is_read_or_refused(name, tmp_path):
    trial, read = LOADERS[name](tmp_path), set()
    examples(lambda draw: read.add(trial(draw)), seed=0, count=SLOW.get(name, 50))
    assert False in read
