"""`roundel selftest`. tests/c/selftest shows that the comparison finds a wrong bit."""

from roundel import _core
from roundel.cli import main


def test_every_backend_passes(capsys):
    assert main(["selftest"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    outcomes = dict(line.split()[:2] for line in lines if line[:1].strip())  # Details may wrap.
    assert outcomes["scalar"] == "reference"
    assert all(outcomes[name] == "passed" for name in _core.backends()[1:])
    assert outcomes.get("cuda") == "absent" or outcomes["cuda:0"] == "passed"


def test_a_difference_is_shown_and_fails_the_command(capsys, monkeypatch):
    outcomes = [("avx2", "FAILED", "packing: the bits differ"), ("cuda:0", "passed", "all"), None]
    monkeypatch.setattr(_core, "selftest", outcomes.__getitem__)
    assert main(["selftest"]) == 1
    out, error = capsys.readouterr()
    assert "packing: the bits differ" in out
    assert "cuda:0" in out
    assert error == "roundel: error: the self-test failed on avx2\n"
