"""Training as QPyTorch's users write it. It knows nothing of Roundel, and prints exact results."""

import hashlib

import torch
import torch.nn.functional as F
from qtorch import BlockFloatingPoint, FixedPoint, FloatingPoint
from qtorch.auto_low import sequential_lower
from qtorch.optim import OptimLP
from qtorch.quant import Quantizer, block_quantize, fixed_point_quantize
from torch import nn


def fixed(wl, fl):
    return lambda x: fixed_point_quantize(x, wl, fl, rounding="nearest")


def main():
    torch.manual_seed(3)
    torch.set_num_threads(1)
    labels = torch.randint(3, (24,))
    images = torch.randn(24, 1, 6, 6) + torch.randn(3, 1, 6, 6)[labels]

    network = nn.Sequential(
        Quantizer(FloatingPoint(4, 3), forward_rounding="nearest"),
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
        nn.Flatten(),
        nn.Linear(64, 3),
    )
    network = sequential_lower(
        network,
        layer_types=["conv", "linear"],
        forward_number=FixedPoint(wl=8, fl=4),
        backward_number=BlockFloatingPoint(wl=6, dim=0),
        forward_rounding="nearest",
        backward_rounding="nearest",
    )
    optimizer = OptimLP(
        torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4),
        weight_quant=fixed(8, 6),
        grad_scaling=1 / 1000,
        grad_quant=lambda g: block_quantize(g, wl=6, rounding="nearest"),
        momentum_quant=fixed(12, 9),
        acc_quant=fixed(14, 12),
    )
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)

    for _ in range(6):
        optimizer.zero_grad()
        loss = F.cross_entropy(network(images), labels)
        (loss * 1000).backward()
        optimizer.step()
        schedule.step()
        print(loss.item())
    # Adding zero makes every zero positive.
    weights = torch.cat([weight.detach().view(-1) for weight in network.parameters()]) + 0.0
    print(hashlib.sha256(weights.numpy().tobytes()).hexdigest())


if __name__ == "__main__":
    main()
