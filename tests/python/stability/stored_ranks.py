"""A checkpoint that two ranks saved through torch.distributed.checkpoint, and one process reads."""

import os
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch import nn

from roundel.torch import optim

from .inputs import values


def _start(seed, shard=lambda model: model):
    model = nn.Linear(16, 3)
    for index, p in enumerate(model.parameters()):
        p.detach().copy_(torch.from_numpy(values(p.shape, seed + index)))
    parameters = shard(model).parameters()
    inner = optim.AdamW(parameters, lr=0.05, state="e4m3:group=16", min_state_size=16, seed=seed)
    rounded = "e4m3:rounding=stochastic"
    return model, optim.LowPrecision(inner, weights=rounded, master="fp32", seed=seed)


def _train(model, optimizer, steps, place=lambda gradient, _: gradient):
    for step in steps:
        for index, p in enumerate(model.parameters()):
            p.grad = place(torch.from_numpy(values(p.shape, 100 * step + index)).float(), p)
        optimizer.step()
    return {"after the last step": [p.detach() for p in model.parameters()]}


def _save(rank, store, folder):
    from torch.distributed import checkpoint, device_mesh, fsdp, tensor
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def place(gradient, p):
        return tensor.distribute_tensor(gradient, p.device_mesh, p.placements)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}/ranks", rank=rank, world_size=2)
    mesh = device_mesh.init_device_mesh("cpu", (2,))
    model, optimizer = _start(1, lambda model: fsdp.fully_shard(model, mesh=mesh))
    _train(model, optimizer, (1, 2), place)
    weights, state = get_state_dict(model, optimizer)
    os.chdir(folder)  # The checkpoint records its path.
    checkpoint.save({"model": weights, "optimizer": state}, checkpoint_id=".")
    dist.destroy_process_group()


def write(folder):
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.start_processes(_save, (store, folder), 2, start_method="fork")
    return _train(*_start(1), range(1, 6))


def read(folder):
    from torch.distributed import checkpoint  # Slow to import, and only this needs it.
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = _start(7)
    weights, state = get_state_dict(model, optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is ")
        checkpoint.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return _train(model, optimizer, range(3, 6))
