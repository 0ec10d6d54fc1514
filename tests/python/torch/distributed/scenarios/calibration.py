import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from roundel.torch import calibrate, convert, prepare


@functools.cache
def _traced(scales):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    return prepare(model, torch.ones(2, 6), scales=scales)


def prepared(scales="moving_average"):
    return copy.deepcopy(_traced(scales))


def batch(number, rows=40):
    generator = torch.Generator().manual_seed(number)
    return torch.randn(rows, 6, generator=generator) ** 3 * (1 + number % 4)


def scenario_every_method_gives_what_one_process_gives(world):
    own = [[batch(0), batch(3)], [], [batch(1), batch(9, 0), batch(5, 7)], [batch(2), batch(4)]]
    for method, options in (
        ("minmax", {}),
        ("moving_average", {"momentum": 0.3}),
        ("percentile", {"percentile": 97}),
        ("mse", {}),
        ("kl", {}),
    ):
        shared = calibrate(prepared(), own[world.rank], method, group=dist.group.WORLD, **options)
        world.assert_same(shared.thresholds)
        # With no group, a rank that calibrates alone waits for nobody.
        if world.rank == 1:
            batches = [*map(batch, range(5)), batch(5, 7)]
            alone = calibrate(prepared(), batches, method, **options)
            assert torch.equal(shared.thresholds, alone.thresholds), method


def scenario_all_ranks_follow_the_plan_that_one_process_makes(world):
    """Only one rank sees the feature that no range can share."""
    batches = [batch(rank) for rank in range(4)]
    batches[2][0, 0] = 1e4
    shared = calibrate(prepared(), batches[world.rank], group=dist.group.WORLD)
    assert shared.report().layers
    alone = calibrate(prepared(), batches)
    torch.testing.assert_close(shared.state_dict(), alone.state_dict(), rtol=0, atol=0)


def scenario_a_smaller_group_merges_only_its_own(world):
    if group := world.group(2):
        shared = calibrate(prepared(), batch(world.rank), group=group)
        assert torch.equal(shared.thresholds, calibrate(prepared(), map(batch, [0, 1])).thresholds)
    else:
        with pytest.raises(TypeError, match="holds this rank"):
            calibrate(prepared(), batch(0), group=dist.GroupMember.NON_GROUP_MEMBER)


def scenario_an_error_on_one_rank_is_raised_on_all(world):
    model, group, odd = prepared(), dist.group.WORLD, world.rank == 2
    with pytest.raises(ValueError if odd else RuntimeError, match=r"cannot calibrate .* NaN"):
        calibrate(model, batch(0) * (math.nan if odd else 1), group=group)
    with pytest.raises(ValueError, match=r"method must be the same .* rank 2 has 'kl'"):
        calibrate(model, batch(0), "kl" if odd else "mse", group=group)
    with pytest.raises(ValueError, match="no sample"):
        calibrate(model, [], group=group)
    assert model.thresholds.isnan().all()


def scenario_training_a_prepared_model_keeps_replicas_the_same(world):
    for scales, freezes in (("moving_average", False), ("learned", False), ("learned", True)):
        model = DistributedDataParallel(prepared(scales), find_unused_parameters=freezes)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(3):
            if freezes and step == 2:
                model.module.freeze()
            optimizer.zero_grad()
            model(batch(4 * step + world.rank)).square().mean().backward()
            optimizer.step()
            world.assert_same(nn.utils.parameters_to_vector(model.parameters()))
        assert scales != "learned" or model.module.log_gains.any()
        # DDP hands out the first rank's buffers as a forward pass begins.
        with torch.no_grad():
            world.assert_same(model.eval()(batch(0)))
        for value in model.state_dict().values():
            world.assert_same(value)


def scenario_a_prepared_model_refuses_to_pretend_to_share_statistics(world):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(prepared())
    with pytest.raises(RuntimeError, match="'1' is a SyncBatchNorm"):
        model(batch(0))
    assert model.freeze(scales=False)(batch(0)).isfinite().all()


def scenario_fsdp_trains_a_prepared_model_as_replicas_would(world):
    """On two ranks, whose mean has only one order."""
    if not (mesh := world.mesh(2)):
        return
    for scales in ("moving_average", "learned"):
        group = world.group(2)
        start = calibrate(prepared(scales), batch(world.rank), group=group)
        plain, sharded = copy.deepcopy(start), fully_shard(start, mesh=mesh)
        optimizers = [torch.optim.SGD(each.parameters(), 1e-3) for each in (plain, sharded)]
        for step in range(2):
            for model in (plain, sharded):
                model(batch(2 * step + world.rank)).square().mean().backward()
            for parameter in plain.parameters():
                dist.all_reduce(parameter.grad.div_(2), group=group)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        whole = prepared(scales)
        options = StateDictOptions(full_state_dict=True)
        whole.load_state_dict(get_model_state_dict(sharded, options=options))
        torch.testing.assert_close(whole.state_dict(), plain.state_dict(), rtol=0, atol=0)
        with torch.no_grad():
            assert torch.equal(sharded.eval()(batch(9)), convert(whole)(batch(9)))
        sharded.reshard()
        with pytest.raises(ValueError, match="sharded"):
            convert(sharded)
        with pytest.raises(ValueError, match="sharded"):
            calibrate(sharded, batch(0))
