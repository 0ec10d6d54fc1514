"""Report, on values whose fate is known and on a run that diverges."""

import copy
import math
import pickle
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from roundel.torch import Quantizer, Report, lower
from roundel.torch.optim import LowPrecision


def train(model, optimizer, steps, growth=1.0):
    for step in range(steps):
        optimizer.zero_grad()
        (model(torch.ones(2, 4)).sum() * growth**step).backward()
        optimizer.step()


def rounded_run(scheme="e5m2"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    lower(model, weights=scheme, outputs=scheme, errors=scheme)
    inner = torch.optim.SGD(model.parameters(), lr=1e-9, momentum=0.5)
    return model, LowPrecision(inner, gradients=scheme, state="bf16")


def test_shares_and_sqnr_of_each_side():
    quantizer = Quantizer("e4m3", "e5m2")
    x = torch.tensor(
        [512.0, -512.0, 2.0**-20, 0.0, 1.0, 1.03125, 2.0, math.nan], requires_grad=True
    )
    with Report(quantizer) as report:
        quantizer(x).backward(torch.tensor([2.0**-30] * 3 + [1.0] * 5))
    forward, backward = report.rows()
    assert forward[:7] == ("Quantizer", "forward", "e4m3", 8, 2 / 8, 1 / 8, 1 / 8)
    assert backward[1:7] == ("backward", "e5m2", 8, 0, 3 / 8, 0)
    signal, noise = 2 * 512**2 + 1 + 1.03125**2 + 4, 2 * 64**2 + 2**-10
    assert forward.sqnr == pytest.approx(10 * math.log10(signal / noise))  # 2^-40 is left out.
    assert (forward.first_not_finite, backward.first_trouble) == (0, None)
    assert "First NaN or infinity: step 0, Quantizer (forward), before rounding." in str(report)


@pytest.mark.parametrize(
    ("value", "trouble"),
    [(1.0, None), (500.0, "100% clipped"), (1e-9, "100% flushed"), (math.nan, "100% not finite")],
)
def test_the_first_trouble_is_kept(value, trouble):
    quantizer = Quantizer("e4m3")
    with Report(quantizer) as report:
        for each in (1.0, 0.0, value, value):
            quantizer(torch.full((3,), each))
    (row,) = report.rows()
    assert (row.first_trouble, row.trouble) == (trouble and 2, trouble)


def test_a_divergence_is_traced_to_its_start():
    model, optimizer = rounded_run()
    with Report(model, optimizer) as report:
        train(model, optimizer, 6, growth=16.0)
    rows = {(row.name, row.side): row for row in report.rows()}
    assert rows["2.outputs", "backward"].first_not_finite == 4  # 16^4 is past 57344.
    assert rows["2.outputs", "forward"].first_not_finite == 5
    assert rows["0.bias", "momentum_buffer"].values == 6 * 4
    assert rows["0.weight", "gradients"].values == 6 * 16
    assert "step 4, 2.outputs (backward), made by rounding to e5m2." in str(report)


def test_recording_changes_no_bit_and_leaves_nothing_behind():
    plain = rounded_run("e5m2:rounding=stochastic")
    train(*plain, 3)
    model, optimizer = rounded_run("e5m2:rounding=stochastic")
    with Report(model, optimizer) as report:
        train(model, optimizer, 3)
        twin = copy.deepcopy((model, optimizer))
        assert b"Report" not in pickle.dumps((model, optimizer))
    assert torch.equal(model[0].weight.grad, plain[0][0].weight.grad)
    rows = report.rows()
    train(*twin, 1)
    train(model, optimizer, 1)
    assert report.rows() == rows
    report.start()
    train(model, optimizer, 1)
    assert report.rows()[0].values == rows[0].values // 3 * 4


def test_a_quantizer_that_never_ran_says_so():
    model = nn.ModuleDict({"used": Quantizer("e4m3"), "idle": Quantizer("e4m3")})
    with Report(model) as report:
        assert "Nothing has been recorded." in str(report)
        model["used"](torch.ones(1))
    used, idle = str(report).splitlines()[2:4]
    assert (used.split()[-1], idle.endswith("never ran")) == ("exact", True)


def test_memory_is_bounded_and_nothing_is_dropped():
    quantizer = Quantizer("e4m3")
    with Report(quantizer) as report:
        for step in range(1100):
            quantizer(torch.tensor([500.0 if step == 777 else 1.0]))
    (row,), (place,) = report.rows(), report._places.values()
    assert (row.values, row.clipped, row.first_trouble) == (1100, 1 / 1100, 777)
    assert len(place.bins) <= 256


def test_names_stay_text_and_the_plot_shows_the_trouble(tmp_path):
    name = "[red]$\\frac{<a>$ 重\x1b"
    model = nn.ModuleDict({name: Quantizer("e4m3")})
    with Report(model) as report:
        for values in ([1.0, 1.0], [1.0, 500.0]):
            model[name](torch.tensor(values))
    shown = name.replace("\x1b", "\\x1b")
    assert shown in str(report).splitlines()[2]
    figure = report.plot(tmp_path / "report.svg")
    ElementTree.parse(tmp_path / "report.svg")
    clipped = figure.axes[0]
    assert clipped.get_yticklabels()[0].get_text() == f"{shown} (forward)"
    assert clipped.images[0].get_array()[0, 1] == 0.5
    with pytest.raises(ValueError, match=r"must end in \.png"):
        report.plot(tmp_path / "report.txt")


def test_misuse():
    with pytest.raises(ValueError, match="nothing to record"):
        Report(nn.Linear(1, 1)).start()
    model, optimizer = rounded_run()
    with pytest.raises(TypeError, match="not LowPrecision"):
        Report(optimizer)
    with Report(model, optimizer) as report:
        with pytest.raises(RuntimeError, match="already recording"):
            Report(optimizer=optimizer).start()
        with pytest.raises(ValueError, match="nothing to plot"):
            report.plot()
