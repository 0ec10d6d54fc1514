import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from roundel.torch import QuantizedTensor, quantize_model


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
    return quantize_model(model, "nf4", "int8:group=row")


def packed(model):
    return [p for p in model.parameters() if isinstance(p, QuantizedTensor)]


def check(model, alone):
    x = torch.randn(5, 32)
    output = model(x)
    output.sum().backward()
    assert torch.equal(output, alone(x))
    assert [p.quantized for p in packed(model)] == [p.quantized for p in packed(alone)]


def scenario_ddp_keeps_weights_packed(world):
    if group := world.group(2):
        alone = network()
        check(DistributedDataParallel(copy.deepcopy(alone), process_group=group), alone)


def scenario_fsdp_keeps_weights_packed_or_says_how(world):
    if mesh := world.mesh(2):
        with pytest.raises(TypeError, match="as ignored_params"):
            fully_shard(network(), mesh=mesh)
        model = network()
        check(fully_shard(model, mesh=mesh, ignored_params=set(packed(model))), network())
