"""What `prepare` makes of a model: its calls, arguments and results."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from roundel.torch import calibrate, convert, prepare
from support.int8_zoo import Net, assert_identical, made, sqnr

CLOSE = 28  # Decibels: ten 8-bit roundings give 31, and a call translated wrongly less than 15.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def checked(model, *inputs, **options):
    """The reasons for each float call, of a model that converts to something close to itself."""
    prepared = calibrate(prepare(model, inputs, all_integer=True, **options), [inputs])
    converted = pickle.loads(pickle.dumps(assert_identical(prepared, *inputs)))
    results = model.eval()(*(x.clone() for x in inputs)), converted(*inputs)
    for expected, found in zip(*results, strict=True):
        assert found.shape == expected.shape
        assert sqnr(expected, found) > CLOSE
    return {row.name: row.reason for row in prepared.report().floats}


def test_a_transformers_model_by_keyword():
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=9
    )
    model = transformers.ResNetForImageClassification(config)
    state = copy.deepcopy(model.state_dict())
    x = torch.randn(4, 3, 16, 16)
    prepared = prepare(model, {"pixel_values": x[:1], "return_dict": True})
    assert prepared.training
    prepared(x).logits.sum().backward()
    torch.optim.SGD(prepared.parameters(), 0.001).step()
    calibrate(prepared, [{"pixel_values": x, "labels": torch.zeros(4)}])
    converted = assert_identical(prepared, pixel_values=x)
    assert type(converted(x)) is type(model.eval()(x))
    assert converted.model.output_names == ("logits",)
    assert torch.equal(converted.model(x), converted(x).logits)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(ValueError, match="'return_dict' was prepared as True"):
        converted(x, return_dict=False)


def test_the_model_keeps_its_mode_and_its_parameters_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval(), nn.Dropout())
    model[0].bias.requires_grad = False
    prepared = prepare(model, torch.zeros(1, 2))
    assert [module.training for module in model] == [True, False, True]
    assert {name: p.requires_grad for name, p in prepared.layers.named_parameters()} == {
        name: p.requires_grad for name, p in model.named_parameters()
    }


def test_skipped_layers_stay_in_float():
    model, _, (x,) = made("residual")
    prepared = calibrate(prepare(model, x, skip=["stem", "he*"]), x)
    assert {row.name: row.reason for row in prepared.report().floats} == {
        **dict.fromkeys(["stem.0", "stem.1", "stem.2"], "skipped by 'stem'"),
        "pool": "its input is float",
        "head": "skipped by 'he*'",
    }
    converted = assert_identical(prepared, x)
    assert converted.codes(x)["pool.quantize"].dtype == torch.uint8
    assert sqnr(model(x), converted(x)) > CLOSE
    prepared.train()(x)
    assert not torch.equal(
        prepared.layers.get_buffer("stem.1.running_mean"), model.stem[1].running_mean
    )


def test_what_the_library_cannot_express_stays_in_float():
    def forward(m, x):
        x = m.conv(x)
        return (
            F.adaptive_avg_pool2d(x, 4),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.interpolate(x, size=(9, 9), mode="nearest-exact"),
            x.transpose(0, 1),
            torch.cat([x, x]),
            x / (x.abs().sqrt() + x.exp()),
            x + m.table,
            F.max_pool2d(x, 2, return_indices=True)[0],
            m.prelu(x),
            x.sum((1, 2, 3)) * 2,
        )

    layers = {"table": nn.Buffer(torch.randn(6, 6)), "prelu": nn.PReLU(3)}
    reasons = checked(Net(forward, conv=nn.Conv2d(2, 3, 1), **layers), torch.randn(8, 2, 6, 6))
    assert "differ in size" in reasons["adaptive_avg_pool2d"]
    assert "divisor" in reasons["avg_pool2d"]
    assert "floor(i * old / new)" in reasons["_upsample_nearest_exact2d"]
    assert "batch" in reasons["transpose"]
    assert "batch" in reasons["cat"]
    assert "one axis" in reasons["add:2"]
    assert "one value" in reasons["prelu"]


def test_other_spellings_run_in_int8():
    def forward(m, x):
        x = m.conv(x)
        return (
            *x.split([1, 2], 1),
            x.unbind(2)[4],
            x.narrow(3, -3, 2).contiguous(),
            x.movedim(1, -1).mT.clone(),
            x[:, None, ..., -4:].to(torch.float32),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.adaptive_max_pool2d(x, 1),
            F.avg_pool2d(x, 4, 3, ceil_mode=True),
            x.mean((1, 2), keepdim=True),
            (x * x).clamp(min=0) / 3,
            1 - x,
            m.gain * x,
            F.dropout2d(x, 0.5, m.training),
            F.conv2d(x, m.conv.weight.transpose(0, 1) * 2, padding="valid"),
        )

    model = Net(forward, conv=nn.Conv2d(2, 3, 1), gain=nn.Parameter(torch.tensor(-0.7)))
    assert checked(model, torch.randn(8, 2, 6, 6)) == {}


def test_writes_in_place_are_seen_where_they_were():
    def forward(m, x):
        y = m.first(x.clamp_(-1, 1)).relu()
        view, before = y[:, :2], m.second(y)
        y -= 3
        seen = m.second(y)
        view.zero_()
        fresh = torch.zeros(x.size(0), 8)
        fresh[:, 2:6] = before
        return before, seen, m.second(y), y, fresh

    x = torch.randn(16, 4)
    original = x.clone()
    reasons = checked(Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), x)
    assert not any(name.startswith(("first", "second")) for name in reasons)
    assert torch.equal(x, original)


def test_a_transformer_on_tokens():
    def forward(m, tokens, mask):
        x = m.embedding(tokens)
        with torch.no_grad():
            position = torch.arange(5.0).cos()[:, None]
        return (m.layer(x + position, src_key_padding_mask=mask),)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu")
    model = Net(forward, embedding=nn.Embedding(10, 8), layer=layer)
    reasons = checked(model, torch.randint(10, (6, 5)), torch.arange(5).expand(6, 5) > 3)
    assert {"embedding", "layer.norm1"} <= reasons.keys()
    assert not {"layer.linear1", "layer.linear2"} & reasons.keys()


def test_nested_inputs():
    model = Net(lambda m, x: m.linear(x["a"] + x["b"][0]), linear=nn.Linear(3, 3))
    x = {"a": torch.randn(8, 3), "b": [torch.randn(8, 3)]}
    converted = assert_identical(calibrate(prepare(model, (x,)), [(x,)]), x)
    assert sqnr(model(x), converted(dict(reversed(x.items())))) > CLOSE
    with pytest.raises(TypeError, match="not laid out"):
        converted({"a": x["a"]})
    with pytest.raises(ValueError, match="one batch size"):
        converted(x | {"a": x["a"][:1]})


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda m, x: m.linear(x.view(1, 4)), {}, ValueError, "cannot trace"),
        (lambda m, x: m.linear(x.view(2, 4)), {}, ValueError, "batch size of 'x'"),
        (lambda m, x: m.linear(x) if x.size(0) < 9 else x, {}, ValueError, "batch size of 'x'"),
        (lambda m, x: x.softmax(1), {}, ValueError, "no part of the model.*softmax"),
        (lambda m, x: m.linear(x), {"skip": "head"}, ValueError, "'head' matches no layer"),
        (None, {"skip": [nn.Linear]}, TypeError, "skip must be"),
        (None, {"scales": "lsq"}, ValueError, "not 'lsq'"),
        (None, {"momentum": 0}, ValueError, "momentum must be"),
        (None, {"example_inputs": {"z": torch.zeros(1, 4)}}, TypeError, "do not fit"),
        (None, {"example_inputs": torch.zeros(0, 4)}, ValueError, "at least one sample"),
        (None, {"example_inputs": torch.zeros(1, 4).numpy()}, TypeError, "not ndarray"),
    ],
)
def test_refusals(function, options, error, message):
    model = Net(function, linear=nn.Linear(4, 4))
    with pytest.raises(error, match=message):
        prepare(model, **{"example_inputs": torch.zeros(1, 4)} | options)


def test_only_a_float_model_is_prepared():
    x = torch.ones(2, 3)
    prepared = prepare(nn.Linear(3, 3), x)
    converted = convert(calibrate(prepared, [x]))
    for model, message in (
        (prepared, "the model is a PreparedModel already"),
        (converted, "the model is a ConvertedModel already"),
        (nn.Sequential(nn.ReLU(), converted), "the module '1' is a ConvertedModel already"),
    ):
        with pytest.raises(ValueError, match=message):
            prepare(model, x)
