"""A training step in float32, and with every tensor rounded stochastically to e5m2.

The networks and the batch size are those of PyTorch's own MNIST example (without its dropout) and
quickstart tutorial. Both sides round the weights, the gradients and the momentum, and the output of
each linear or convolution layer with its gradient.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

import roundel.torch
from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from bench.peers import qtorch_builds
from roundel.torch.optim import LowPrecision

SCHEME = "e5m2:rounding=stochastic"
FLOAT32, QTORCH, QTORCH_O3 = "float32", "QPyTorch", "QPyTorch -O3"
BATCHES = {"batch64": 64}


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def _mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 512), nn.ReLU()),
        *(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def _by_roundel(model: nn.Module, optimizer: Optimizer) -> Optimizer:
    roundel.torch.lower(model, outputs=SCHEME, errors=SCHEME)
    return LowPrecision(optimizer, weights=SCHEME, gradients=SCHEME, state=SCHEME)


def _by_qtorch(model: nn.Module, optimizer: Optimizer) -> Any:
    from qtorch import FloatingPoint, auto_low, optim, quant

    number = FloatingPoint(5, 2)
    auto_low.lower(model, ["conv", "linear"], forward_number=number, backward_number=number)
    rounding = functools.partial(quant.float_quantize, exp=5, man=2)
    return optim.OptimLP(
        optimizer, weight_quant=rounding, grad_quant=rounding, momentum_quant=rounding
    )


class _Run:
    """A network from a fixed seed, and a step of SGD with momentum on a fixed batch."""

    def __init__(
        self,
        network: Callable[[], nn.Module],
        batch: int,
        wrap: Callable[[nn.Module, Optimizer], Optimizer] = lambda _, optimizer: optimizer,
        extension: Any = None,
    ) -> None:
        torch.manual_seed(0)
        self.model = network()
        self.images, self.labels = torch.randn(batch, 1, 28, 28), torch.randint(10, (batch,))
        self.plain = SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.optimizer = wrap(self.model, self.plain)
        self.extension = extension

    def __call__(self) -> float:
        if self.extension is not None:
            # QPyTorch looks its extension up here on every call.
            functions = importlib.import_module("qtorch.quant.quant_function")
            vars(functions)["quant_cpu"] = self.extension
        self.plain.zero_grad()
        loss = nn.functional.cross_entropy(self.model(self.images), self.labels)
        torch.autograd.backward(loss)
        self.optimizer.step()
        return loss.item()

    def check(self, name: str, expected_loss: float) -> None:
        # Rounding noise moves the first loss of an untrained network by far less than a tenth.
        if not abs((loss := self()) - expected_loss) < 0.1 * expected_loss:
            raise BenchError(f"{name} has a loss of {loss}, and float32 of {expected_loss}")
        tensors = [self.model(self.images)]
        for weights in self.model.parameters():
            assert weights.grad is not None
            tensors += [weights, weights.grad, self.plain.state[weights]["momentum_buffer"]]
        if not all(torch.equal(x, x.to(torch.float8_e5m2).float()) for x in tensors):
            raise BenchError(f"{name} left a tensor unrounded")


def _build(network: Callable[[], nn.Module], setting: Setting) -> Workload:
    run = functools.partial(_Run, network, BATCHES[setting.size])
    plain, rounded = run(), {ROUNDEL: run(_by_roundel)}
    if setting.peers:
        rounded[QTORCH] = run(_by_qtorch, qtorch_builds.as_shipped())
        rounded[QTORCH_O3] = run(_by_qtorch, qtorch_builds.optimised())
    loss = plain()
    for name, each in rounded.items():
        each.check(name, loss)
    calls: dict[str, Call] = {FLOAT32: plain, **rounded}
    return Workload(1, calls)


def _case(name: str, title: str, network: Callable[[], nn.Module], bound: float | None) -> Case:
    targets = (
        Target("time", (FLOAT32,), bound),
        Target("speed-up", (QTORCH,), 20, beyond=FLOAT32),
        Target("speed-up", (QTORCH_O3,), beyond=FLOAT32),
    )
    return Case(name, title, functools.partial(_build, network), targets)


SUITE = Suite(
    heading="A training step, all rounded to 8 bits",
    unit=Unit("ms per step", 1e3),
    sizes=tuple(BATCHES),
    target_sizes=tuple(BATCHES),
    cases=(
        _case("cnn", "CNN, 1.2M parameters", _cnn, 1.3),
        _case("mlp", "MLP, 0.67M parameters", _mlp, None),
    ),
)
