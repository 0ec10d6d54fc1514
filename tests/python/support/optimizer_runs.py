"""Parameters and made-up gradients for the tests of the optimizer classes."""

import torch
from torch import nn

from roundel.torch import optim

# One above the default min_state_size, with a short last group, and one below it.
SHAPES = [(65, 67), (33,)]

# Settings under which each class keeps every state that it can.
CLASSES = {
    "Adam": {"weight_decay": 0.1},
    "AdamW": {},
    "SGD": {"momentum": 0.9},
    "Lion": {},
    "RMSprop": {"momentum": 0.5},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "AdEMAMix": {"t_alpha": 4, "t_beta3": 4},
    "LAMB": {},
    "LARS": {},
}


def parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def make(name, dtype=torch.float32, **options):
    return getattr(optim, name)(parameters(dtype=dtype), **{"seed": 1} | CLASSES[name] | options)


def weights(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_gradients(tensors, step):
    generator = torch.Generator().manual_seed(100 + step)
    for p in tensors:
        p.grad = torch.empty_like(p).copy_(torch.randn(p.shape, generator=generator))


def run(optimizer, steps, scheduler=None):
    """Take the steps of these numbers, and return the weights."""
    for step in steps:
        set_gradients(weights(optimizer), step)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return weights(optimizer)


@torch.no_grad()
def copy_weights(source, target):
    for theirs, ours in zip(weights(source), weights(target), strict=True):
        ours.copy_(theirs)


def assert_same(ours, theirs):
    """Equal values and dtypes, through lists and dicts."""
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        assert_same(list(ours.values()), [theirs[key] for key in ours])
    elif isinstance(ours, list):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


def assert_near(ours, theirs):
    """For a few steps against another library, which orders and fuses the operations otherwise.

    The weights are below 8, where an ulp is 5e-7. A wrong setting moves them by 1e-4 or more.
    """
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-6)
