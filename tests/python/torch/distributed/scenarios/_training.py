"""A small model to shard, and a twin in one process that is given the same gradients."""

import functools
import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from roundel.torch import optim

# No shard of a weight has so many values on four ranks, and no bias has as a whole.
LEAST = 512


def new_model(widths=(256, 10, 256, 2, 256), dtype=torch.float32, seed=0):
    """On four ranks, 10 rows are uneven and 2 leave two ranks with none."""
    torch.manual_seed(seed)
    return nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(dtype)


def sharded(model, mesh):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        return fully_shard(model, mesh=mesh)


@functools.cache
def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def tensor_parallel(model):
    """The first layer is cut by rows twice over, and the second by rows and by columns."""
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    inner = square_mesh()["inner"]
    return sharded(
        parallelize_module(model, inner, plan, src_data_rank=None), square_mesh()["outer"]
    )


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def flat(tensors):
    return torch.cat([whole(t).reshape(-1).view(torch.uint8) for t in tensors])


def assert_same_bits(ours, theirs, case=None):
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert torch.equal(flat([a]), flat([b])), (case, index)


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        values = torch.randn(p.shape, generator=generator).to(p.dtype)
        if isinstance(p, DTensor):
            values = distribute_tensor(values, p.device_mesh, p.placements, src_data_rank=None)
        p.grad = values


def take_steps(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
        optimizer.zero_grad()


def backward(model, seed):
    dtype = next(model.parameters()).dtype
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(seed))
    (model(x.to(dtype)) + 1).square().mean().backward()


def fused(cls, **options):
    return functools.partial(cls, **{"lr": 0.01, "min_state_size": LEAST, "seed": 5} | options)


def wrapped(inner, **rules):
    return lambda parameters: optim.LowPrecision(inner(parameters), **{"seed": 6} | rules)


# With powers of two, it does not matter where torch fuses a product with a sum.
plain_sgd = functools.partial(torch.optim.SGD, lr=0.125, momentum=0.5)
