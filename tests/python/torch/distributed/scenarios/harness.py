import torch
import torch.distributed as dist


def scenario_smaller_worlds_hold_their_own_ranks(world):
    for size in range(world.rank + 1, world.size + 1):
        total = torch.tensor(world.rank + 1)
        dist.all_reduce(total, group=world.group(size))
        assert total == size * (size + 1) // 2
        assert world.mesh(size).size() == size
