import copy
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from roundel.torch.distributed import CompressionState, compression_hook

SIZES = (5000, 3, 700, 9001, 1)


class Given(nn.Module):
    """Its gradients, end to end, are its input."""

    def __init__(self, sizes, dtype):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, gradients):
        return (torch.cat(list(self.parts)) * gradients).sum()


def hooked(*arguments, sizes=SIZES, dtype=torch.float32, group=None, ddp=(), **options):
    """DDP starts with one bucket, and rebuilds it as several for the second step."""
    ddp = {"bucket_cap_mb": 0.002, "process_group": group, **dict(ddp)}
    model = DistributedDataParallel(Given(sizes, dtype), **ddp)
    state = CompressionState(model, *arguments, **options)
    model.register_comm_hook(state, compression_hook)
    return model, state


def gradients_of(model):
    return torch.cat([parameter.grad for parameter in model.parameters()])


def exchange(model, gradients):
    model.zero_grad()
    model(gradients).backward()
    return gradients_of(model)


def drawn(step, ranks, count=None):
    """A row for each rank."""
    return torch.randn(ranks, count or sum(SIZES), generator=torch.Generator().manual_seed(step))


def residuals(state):
    return torch.cat(list(state.state_dict()[f"residuals of rank {dist.get_rank()}"].values()))


def scenario_bits_are_those_of_the_formula_with_torchs_casts(world):
    def cast(x):
        return x.to(torch.float8_e5m2).float()

    for ranks in range(world.rank + 1, world.size + 1):
        for feedback, dtype in ((False, torch.float32), (True, torch.bfloat16)):
            options = {"rounding": "nearest", "error_feedback": feedback, "dtype": dtype}
            model, _ = hooked("e5m2", sizes=[5000], group=world.group(ranks), **options)
            length, kept = math.ceil(5000 / 1024 / ranks) * 1024, torch.zeros(ranks, 5000)
            for step in range(3):
                given = drawn(step, ranks, 5000).to(dtype)
                values, wanted = given.float() + kept * feedback, []
                kept = values - cast(values)
                for owner, chunk in enumerate(values.split(length, 1)):
                    mean = chunk[owner] * (1 / ranks)
                    for rank in sorted({*range(ranks)} - {owner}):
                        mean = mean + cast(chunk[rank]) * (1 / ranks)
                    wanted.append(cast(mean))
                    kept[owner].split(length)[owner][:] = ranks * mean - ranks * cast(mean)
                assert torch.equal(exchange(model, given[world.rank]), torch.cat(wanted).to(dtype))


def scenario_any_scheme_and_dtype_gives_replicas_one_mean(world):
    # Each bound is the noise of two roundings with half as much again. A lost rank would be 0.5.
    for scheme, dtype, bound in (
        ("int8:group=128", torch.float16, 0.02),
        ("mxfp8", torch.float64, 0.09),
        ("uint5:group=16x100", torch.bfloat16, 0.14),
        ("nvfp4", torch.float32, 0.28),
        ("nf4", torch.float32, 0.28),
        ("fp32", torch.float32, 2e-7),
    ):
        model, _ = hooked(scheme, dtype=dtype, ddp={"gradient_as_bucket_view": True})
        for step in range(2):
            given = drawn(step, world.size).to(dtype)
            found, mean = exchange(model, given[world.rank]), given.double().mean(0)
            world.assert_same(found)
            assert (found - mean).norm() / mean.norm() < bound, scheme


def scenario_each_rank_step_and_value_has_its_own_random_bits(world):
    def halves(seed):
        model, _ = hooked("int8:scale=1", sizes=[4096, 4096], seed=seed)
        return torch.stack([exchange(model, torch.full([8192], 0.5)) for _ in range(3)])

    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        found = halves(1)
    # A fair coin, to five standard deviations of the shortest sample.
    fair = pytest.approx(0.5, abs=5 * 0.5 / math.sqrt(2048))
    received = spy.call_args_list[0].args[0].view(3, -1)[:, :-1]
    assert (received[0] == received[1]).float().mean() == fair
    assert found.mean() == fair
    assert (found[1] == found[2]).float().mean() == fair
    assert (found[2, :4096] == found[2, 4096:]).float().mean() == fair
    assert torch.equal(found, halves(1))
    assert (found == halves(2)).float().mean() == fair


def scenario_eight_bits_send_at_most_27_percent_of_a_ring(world):
    for ranks in range(max(2, world.rank + 1), world.size + 1):
        group = world.group(ranks)
        for scheme in ("int8:group=128", "mxfp8", "q8_0"):
            model, state = hooked(scheme, group=group)
            for step in range(2):
                loss, before = model(drawn(step, 1)[0]), state.bytes_sent
                real, sequence = dist.all_to_all_single, group._get_sequence_number_for_group
                start = sequence()
                with mock.patch.object(dist, "all_to_all_single", wraps=real) as spy:
                    loss.backward()
                assert sequence() - start == spy.call_count, "another collective was used"
                assert spy.call_count == 2 if step == 0 else spy.call_count > 2
                sent = torch.tensor(sum(call.args[1].nbytes for call in spy.call_args_list))
                assert state.bytes_sent - before == sent
                dist.all_reduce(sent, group=group)
                assert 0.25 < sent / (2 * (ranks - 1) * 4 * sum(SIZES)) <= 0.27


def scenario_error_feedback_loses_nothing_when_buckets_change(world):
    model, state = hooked("int3:group=64", error_feedback=True)
    owed = torch.zeros(sum(SIZES))
    for step in range(4):
        given = drawn(step, world.size)
        owed += given.mean(0) - exchange(model, given[world.rank])
        kept = residuals(state)
        dist.all_reduce(kept)
        assert owed.std() > 0.1
        # Only the float32 sums of a few values near 1 differ.
        torch.testing.assert_close(kept / world.size, owed, rtol=0, atol=1e-5)


def scenario_error_feedback_loses_nothing_of_a_parameter_that_rests(world):
    class Sometimes(Given):
        def forward(self, gradients, used):
            pieces = zip(self.parts, gradients.split(SIZES), used, strict=True)
            return sum((part * piece).sum() for part, piece, use in pieces if use)

    for as_view in (False, True):
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": as_view}
        model = DistributedDataParallel(Sometimes(SIZES, torch.float32), **options)
        state = CompressionState(model, "uint3:group=64", error_feedback=True)
        model.register_comm_hook(state, compression_hook)
        owed = torch.zeros(sum(SIZES))
        for step in range(4):
            # By all ranks, by one or none, by all or none, and so on.
            uses = [[1, rank == step - 2, step % 2, step == 0, 1] for rank in range(world.size)]
            given = drawn(step, world.size)
            model.zero_grad(set_to_none=not as_view)
            model(given[world.rank], uses[world.rank]).backward()
            mask = torch.tensor(uses).repeat_interleave(torch.tensor(SIZES), 1)
            found = [0 * p.detach() if p.grad is None else p.grad for p in model.parameters()]
            owed += (given * mask).mean(0) - torch.cat(found)
            kept = residuals(state)
            dist.all_reduce(kept)
            # Only the float32 sums of a few values near 1 differ.
            torch.testing.assert_close(kept / world.size, owed, rtol=0, atol=1e-5)


def scenario_residuals_outlast_a_skipped_step_and_follow_the_loss_scale(world):
    (model, state), (twin, plain) = (hooked("int3:group=64", error_feedback=True) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1, growth_factor=4)
    for step in range(5):
        given, scale = drawn(step, world.size)[world.rank], scaler.get_scale()
        model.zero_grad()
        scaler.scale(model(given * (math.inf if step == 2 else 1))).backward()
        scaler.step(optimizer)
        scaler.update()
        if step != 2:
            assert torch.equal(gradients_of(model), exchange(twin, given))
        assert torch.equal(residuals(state) / scale, residuals(plain))


def scenario_loaded_residuals_follow_a_scale_that_changed_before_saving(world):
    (model, state), (twin, loaded) = (
        hooked("int3:group=64", error_feedback=True) for _ in range(2)
    )
    for step, scale in enumerate((64.0, 64.0, 256.0)):
        if step == 2:
            loaded.load_state_dict(state.state_dict())
        # The twin has had other scales, and has the same buckets.
        for each, init_scale in ((model, scale), (twin, scale if step == 2 else 2.0)):
            each.zero_grad()
            scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)
            scaler.scale(each(drawn(step, world.size)[world.rank])).backward()
    assert torch.equal(gradients_of(model), gradients_of(twin))
    assert torch.equal(residuals(state), residuals(loaded))


def scenario_a_scaler_skips_the_same_steps_on_every_rank(world):
    for scheme, feedback in (("int8:scale=1", False), ("e2m1", True), ("int8:group=128", True)):
        model, state = hooked(scheme, error_feedback=feedback)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scaler = torch.amp.GradScaler("cpu", init_scale=16)
        # Both in a chunk that the rank owns and in one that it sends.
        for rank, index, value in ((0, 0, math.inf), (3, 0, math.nan), (1, -1, -math.inf)):
            given = drawn(0, world.size)
            given[rank, index] = value
            model.zero_grad()
            scaler.scale(model(given[world.rank])).backward()
            assert gradients_of(model)[index].isnan()
            world.assert_same(gradients_of(model))
            scaler.step(optimizer)
            scaler.update()
            assert not feedback or not residuals(state).any()
        assert scaler.get_scale() == 2
        assert not any(parameter.any() for parameter in model.parameters())
        assert exchange(model, drawn(1, world.size)[world.rank]).isfinite().all()


def scenario_no_sync_and_uneven_inputs(world):
    for finds in (False, True):
        check_no_sync_and_uneven_inputs(world, {"find_unused_parameters": finds})


def check_no_sync_and_uneven_inputs(world, ddp):
    model, state = hooked("int8:scale=1", error_feedback=True, ddp=ddp)
    ones = torch.ones(sum(SIZES))
    with model.no_sync():
        model(ones * 4 * world.rank).backward()
    assert state.step == state.bytes_sent == 0
    model(ones).backward()
    assert torch.equal(gradients_of(model), ones * 7)
    with model.join():
        for step in range(world.rank):
            assert torch.equal(exchange(model, ones * 4), ones * (3 - step))
    assert state.step == 4


def scenario_a_group_that_does_not_start_at_rank_zero(world):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    model, _ = hooked("int8:scale=1", group=group)
    found = exchange(model, torch.full([sum(SIZES)], float(world.rank)))
    assert found.unique().tolist() == [1 + world.rank % 2]


def scenario_sparse_and_unused_parameters(world):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 2, sparse=True)
            self.sometimes, self.never = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

        def forward(self, row):
            return 4 * (self.table(row).sum() + (self.sometimes.sum() if row else 0))

    model = DistributedDataParallel(Model(), find_unused_parameters=True)
    state = CompressionState(model, "int8:scale=1", error_feedback=True)
    model.register_comm_hook(state, compression_hook)
    model(torch.tensor(world.rank)).backward()
    assert torch.equal(model.module.table.weight.grad.to_dense(), torch.ones(4, 2))
    assert model.module.sometimes.grad.tolist() == [3, 3, 3]
    assert model.module.never.grad is None


def scenario_a_saved_state_goes_on_with_the_same_bits(world):
    def started(steps, seed):
        model, state = hooked(
            "int4:group=32", rounding="stochastic", error_feedback=True, seed=seed
        )
        for step in range(steps):
            exchange(model, drawn(step, world.size)[world.rank])
        return model, state

    (first, saved), (second, loaded) = started(3, 5), started(2, 6)
    dcp.save({"hook": saved.state_dict()}, checkpoint_id=world.folder)
    target = {"hook": copy.deepcopy(loaded.state_dict())}
    dcp.load(target, checkpoint_id=world.folder)
    loaded.load_state_dict(target["hook"])
    given = drawn(9, world.size)[world.rank]
    assert torch.equal(exchange(first, given), exchange(second, given))
    assert torch.equal(residuals(saved), residuals(loaded))

    key, good = f"residuals of rank {world.rank}", saved.state_dict()
    fewer = {name: value for name, value in good.items() if name != "residuals of rank 3"}
    dcp.save(fewer, checkpoint_id=world.folder / "fewer")
    target, planner = started(0, 6)[1].state_dict(), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(target, checkpoint_id=world.folder / "fewer", planner=planner)
    assert torch.equal(torch.cat([*target[key].values()]), residuals(saved) * (world.rank < 3))

    for bad, message in (
        ({}, "what a CompressionState saved"),
        (good | {"step": -1}, "step is -1"),
        (good | {key: {}}, "'parts.0' is in only one"),
        (good | {key: good[key] | {"parts.1": torch.ones(4)}}, r"shape \(3,\), not \(4,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            loaded.load_state_dict(bad)
        assert torch.equal(residuals(saved), residuals(loaded))
    loaded.load_state_dict({"version": 1, "step": 7, "seed": 1, "residuals of rank 9": good[key]})
    assert loaded.step == 7
    assert not residuals(loaded).any()
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(loaded)


def scenario_a_bad_setting_on_one_rank_is_raised_on_all(world):
    last = world.rank == 3
    with pytest.raises(ValueError if last else RuntimeError, match="int99"):
        hooked("int99" if last else "int8")
    with pytest.raises(ValueError, match=r"scheme must be the same .* rank 3 has 'int4"):
        hooked("int4" if last else "int8")
    with pytest.raises(ValueError, match="clamp"):
        hooked("fixed:wl=8,fl=2,clamp=false")
    with pytest.raises(ValueError, match="axis"):
        hooked("int8:group=axis2")
    with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
        hooked(ddp={"skip_all_reduce_unused_params": True})
    with pytest.raises(TypeError, match="DistributedDataParallel, not Linear"):
        CompressionState(nn.Linear(1, 1))
