"""Small models that between them hold every operator of the int8 graph."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from roundel.torch import convert, prepare


class Net(nn.Module):
    """`function(self, *inputs)` over the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x, y=None):
        return self.function(self, x) if y is None else self.function(self, x, y)


def residual():
    def forward(m, x):
        x = m.pool(m.stem(x))
        y = m.norm(m.conv(x))
        y += x
        y = F.relu(y, inplace=True)
        y = m.depthwise(y) + m.shortcut(y)
        return m.head(m.drop(F.adaptive_avg_pool2d(y, 1).view(y.size(0), -1)))

    return Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)),
        pool=nn.MaxPool2d(3, 2, 1),
        conv=nn.Conv2d(8, 8, 3, padding=2, dilation=2, bias=False),
        norm=nn.BatchNorm2d(8),
        depthwise=nn.Sequential(
            nn.ZeroPad2d((0, 1, 1, 0)), nn.Conv2d(8, 8, 3, 2, groups=8), nn.ReLU6()
        ),
        shortcut=nn.Conv2d(8, 8, 2, 2, groups=2),
        drop=nn.Dropout(0.2, inplace=True),
        head=nn.Linear(8, 4),
    ), [(3, 12, 12)]


def branches():
    def forward(m, x, y):
        x = m.norm((x - m.mean) / m.deviation)
        a, b = m.conv(x).chunk(2, 1)
        gate = torch.sigmoid(m.gate(a.mean((2, 3)))).unsqueeze(-1).unsqueeze(-1)
        joined = torch.cat([(a * gate).relu(), b * -0.3, F.relu6(y * 4)], 1)
        large = F.interpolate(joined[:, :, 1::2, :5], size=(7, 10))
        pooled = F.avg_pool2d(large, 3, 2, 1, count_include_pad=False, ceil_mode=True)
        peaks = F.max_pool2d(large, 2, 2, dilation=2, ceil_mode=True)
        return F.avg_pool2d(pooled, 3, 1, 1), {"peaks": peaks.permute(0, 2, 3, 1), "rest": a - b}

    return Net(
        forward,
        mean=nn.Buffer(torch.randn(2, 1, 1)),
        deviation=nn.Buffer(torch.rand(1, 2, 1, 1) + 0.5),
        norm=nn.BatchNorm2d(2, affine=False),
        conv=nn.Conv2d(2, 6, 3, padding="same"),
        gate=nn.Linear(3, 3),
    ), [(2, 6, 6), (1, 6, 6)]


def sequence():
    def forward(m, x):
        x = F.avg_pool1d(F.max_pool1d(m.conv(x), 2), 2, 1)
        x = F.interpolate(x, scale_factor=2).transpose(1, 2) + m.offset
        x = m.mix(m.drop(m.mix(x)) + x) + m.offset
        return m.head(m.norm(x.mean(1) + x[:, -1]))

    return Net(
        forward,
        conv=nn.Sequential(nn.Conv1d(2, 6, 3, 2, 1), nn.BatchNorm1d(6), nn.Hardswish(True)),
        offset=nn.Parameter(torch.randn(6)),
        mix=nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        drop=nn.Dropout(0.1),
        norm=nn.BatchNorm1d(6),
        head=nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3)),
    ), [(2, 16)]


ACTIVATIONS = [
    *(torch.sigmoid, torch.tanh, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.hardtanh),
    *(F.leaky_relu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.softsign, F.logsigmoid),
    lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x.pow(3)))),
    lambda x: x * F.relu6(x + 3) / 6,
]


def activations():
    def forward(m, x):
        x = m.linear(x)
        return [m.prelu(x), *(function(x) for function in ACTIVATIONS)]

    return Net(forward, linear=nn.Linear(5, 33), prelu=nn.PReLU()), [(5,)]


def mixed():
    def forward(m, x):
        x = m.first(x)
        y = m.second(m.norm(x).relu())
        scores = (y @ y.transpose(1, 2)).softmax(-1)
        z = m.third(scores) + x
        z[:, 0].mul_(2)
        return m.head(z.flatten(1)).log_softmax(1)

    return Net(
        forward,
        first=nn.Linear(4, 8),
        norm=nn.LayerNorm(8),
        second=nn.Linear(8, 8),
        third=nn.Linear(3, 8),
        head=nn.Linear(24, 5),
    ), [(3, 4)]


ZOO = {make.__name__: make for make in (residual, branches, sequence, activations, mixed)}


@functools.cache
def _made(name, **options):
    torch.manual_seed(0)
    model, shapes = ZOO[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.normal_(std=0.2)
            module.running_var.uniform_(0.5, 2)
            for parameter in module.parameters():
                nn.init.normal_(parameter)
    inputs = tuple(torch.randn(32, *shape) for shape in shapes)
    options = {"all_integer": True} | options  # Calibration must not spare the tests an operator.
    return model.eval(), prepare(model, tuple(x[:1] for x in inputs), **options), inputs


def made(name, **options):
    """A float model, its prepared copy and a batch. Tracing is slow, so each is traced once."""
    return copy.deepcopy(_made(name, **options))


def flat(result):
    return torch.cat([leaf.flatten() for leaf in pytree.tree_leaves(result)])


def sqnr(reference, other):
    return 10 * torch.log10(reference.square().sum() / (reference - other).square().sum()).item()


def assert_identical(prepared, *args, **kwargs):
    converted = convert(prepared)
    simulated, real = prepared.codes(*args, **kwargs), converted.codes(*args, **kwargs)
    assert list(simulated) == list(real)
    for name, codes in simulated.items():
        torch.testing.assert_close(real[name], codes, rtol=0, atol=0, msg=f"codes of {name}")
    with torch.no_grad():
        outputs = flat(prepared.eval()(*args, **kwargs)), flat(converted(*args, **kwargs))
    assert torch.equal(*(output.view(torch.int32) for output in outputs))
    return converted
