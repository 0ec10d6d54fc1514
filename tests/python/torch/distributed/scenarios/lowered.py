import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from roundel.torch import Quantizer, lower, restore


def network():
    return nn.Sequential(nn.Linear(8, 7), nn.ReLU(), Quantizer("e4m3", "e5m2"), nn.Linear(7, 3))


def lowered(model):
    """A scale for the whole weight would differ if a shard were rounded alone."""
    return lower(model, weights="int4:group=tensor", inputs="e4m3", outputs="bf16", errors="e5m2")


def batch(rank):
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(rank))


def check(world, model, alone):
    """On two ranks, whose mean has only one order."""
    outputs = [alone(batch(rank)) for rank in range(2)]
    pairs = [torch.autograd.grad(y.square().sum(), list(alone.parameters())) for y in outputs]
    model.zero_grad()
    output = model(batch(world.rank))
    assert torch.equal(output, outputs[world.rank])
    output.square().sum().backward()
    for parameter, *pair in zip(model.parameters(), *pairs, strict=True):
        gradient = parameter.grad
        whole = gradient if type(gradient) is torch.Tensor else gradient.full_tensor()
        assert torch.equal(whole, (pair[0] + pair[1]) / 2)


def scenario_ddp_gives_the_gradients_of_one_process(world):
    if group := world.group(2):
        alone = lowered(network())
        model = DistributedDataParallel(copy.deepcopy(alone), process_group=group)
        check(world, model, alone)
        check(world, model, alone)


def scenario_fsdp_rounds_whole_weights(world):
    def sharded(model):
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=mesh)
        return model

    if mesh := world.mesh(2):
        plain = network()
        alone = lowered(copy.deepcopy(plain))
        check(world, sharded(copy.deepcopy(alone)), alone)
        model = lowered(sharded(copy.deepcopy(plain)))
        check(world, model, alone)
        check(world, model, alone)
        check(world, restore(model), plain)
