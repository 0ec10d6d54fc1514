"""The optimizers and LowPrecision under DDP and FSDP2. The oracle is one process."""

import copy
import functools

import pytest
import torch
from _training import (
    assert_same_bits,
    backward,
    flat,
    fused,
    give_gradients,
    new_model,
    plain_sgd,
    sharded,
    square_mesh,
    take_steps,
    tensor_parallel,
    whole,
    wrapped,
)
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

from roundel.compat.bitsandbytes import optim as bnb
from roundel.compat.qtorch.number import FloatingPoint
from roundel.compat.qtorch.optim import OptimLP
from roundel.compat.qtorch.quant import quantizer
from roundel.torch import optim

STOCHASTIC = "e4m3:rounding=stochastic"
ALL_ROLES = dict.fromkeys(("weights", "gradients", "state"), STOCHASTIC) | {
    "master": "fp16:rounding=stochastic"
}
# Every border of a shard of these is at a multiple of 256 values, or in a tensor that is small.
ALIGNED = (256, 10), (256, 2)


def layers(shapes=ALIGNED, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(*shape) for shape in shapes)).to(dtype)


def check_against_one_process(make, shard, build=layers, case=None):
    model, twin = shard(build()), build()
    optimizer, twins = make(model.parameters()), make(twin.parameters())
    take_steps(model, optimizer, range(3))
    take_steps(twin, twins, range(3))
    assert_same_bits(model.parameters(), twin.parameters(), case)
    assert not torch.equal(flat(twin.parameters()), flat(build().parameters()))
    return model, optimizer, twin, twins


def scenario_replicas_stay_identical_whatever_their_seeds(world):
    def qtorch(parameters):
        rule = quantizer(forward_number=FloatingPoint(5, 4), forward_rounding="stochastic")
        names = "weight_quant", "grad_quant", "momentum_quant", "acc_quant"
        return OptimLP(plain_sgd(parameters), **dict.fromkeys(names, rule))

    makers = [
        fused(optim.AdamW, seed=None, weight_rounding="stochastic"),
        wrapped(plain_sgd, seed=None, **ALL_ROLES),
        wrapped(fused(optim.LAMB, seed=None), seed=None, master="fp32", weights=STOCHASTIC),
        lambda parameters: bnb.AdamW8bit(parameters, lr=0.01, min_8bit_size=512),
        qtorch,
    ]
    for case, make in enumerate(makers):
        # qtorch copies its accumulators at once, so it must come after DDP's broadcast.
        for before_ddp in (False, True)[: 1 if make is qtorch else 2]:
            model = new_model(dtype=torch.bfloat16, seed=world.rank)
            optimizer = make(model.parameters()) if before_ddp else None
            replica = DistributedDataParallel(model, gradient_as_bucket_view=before_ddp)
            optimizer = optimizer or make(model.parameters())
            start = flat(model.parameters())
            for step in range(3):
                backward(replica, 10 * step + world.rank)
                optimizer.step()
                optimizer.zero_grad()
            world.assert_same(flat(model.parameters()))
            assert not torch.equal(flat(model.parameters()), start), case


def scenario_replicas_take_the_seed_of_their_first_rank(world):
    def train(seed, size, group):
        model = new_model(dtype=torch.bfloat16)
        optimizer = fused(optim.AdamW, seed=seed)(model.parameters())
        replica = DistributedDataParallel(model, process_group=group)
        for step in range(3):
            backward(replica, 10 * step + world.rank)
            optimizer.step()
            optimizer.zero_grad()
        world.assert_same(flat(model.parameters()), size)
        return flat(model.parameters())

    by_rank = train(40 + world.rank, 4, None)
    assert torch.equal(by_rank, train(40, 4, None))
    assert not torch.equal(by_rank, train(41, 4, None))
    # Ranks that have built different numbers of optimizers still agree.
    if world.rank < 2:
        train(50 + world.rank, 2, world.group(2))
    train(60 + world.rank, 4, None)


def scenario_replicas_agree_beside_a_rank_s_own_parameters_and_as_copies(world):
    for copied in (False, True):
        model = new_model(dtype=torch.bfloat16)
        before, after = (nn.Parameter(torch.ones(3)) for _ in range(2))
        optimizer = fused(optim.AdamW, seed=world.rank)([before, *model.parameters(), after])
        if copied:
            model, before, after, optimizer = copy.deepcopy((model, before, after, optimizer))
        backward(DistributedDataParallel(model), world.rank)
        before.grad, after.grad = torch.full((2, 3), 1.0 + world.rank)
        optimizer.step()
        world.assert_same(flat(model.parameters()))


def scenario_zero_gradients_do_not_make_replicas_of_unlike_runs(world):
    def train(seed, gradient):
        weights = [nn.Parameter(torch.ones(2000, dtype=torch.bfloat16)) for _ in range(2)]
        optimizer = optim.SGD(weights, seed=seed)
        weights[0].grad, weights[1].grad = (torch.full_like(weights[0], g) for g in (gradient, 0))
        optimizer.step()
        return weights[0].detach()

    if world.rank == 0:
        train(5, 2.0)
    world.assert_same(train(9 + world.rank, 1.0))


def scenario_wrapped_replicas_take_the_seed_of_their_first_rank(world):
    def train(seed, wrap, master):
        model = wrap(layers())
        make = wrapped(plain_sgd, seed=seed, **ALL_ROLES | {"master": master})
        optimizer = make(model.parameters())
        torch.distributed.barrier()  # As a backward pass would be.
        take_steps(model, optimizer, range(2))
        return model.parameters()

    for master in (None, "fp32"):
        for wrap in (DistributedDataParallel, lambda model: sharded(model, square_mesh())):
            assert_same_bits(train(7 + world.rank, wrap, master), train(7, lambda x: x, master))


def scenario_a_mesh_takes_the_seed_of_its_first_rank(world):
    model, twin = sharded(layers(dtype=torch.bfloat16), square_mesh()), layers(dtype=torch.bfloat16)
    take_steps(model, fused(optim.Lion, seed=7 + world.rank)(model.parameters()), range(2))
    take_steps(twin, fused(optim.Lion, seed=7)(twin.parameters()), range(2))
    assert_same_bits(model.parameters(), twin.parameters())


def scenario_the_bitsandbytes_classes_have_the_bits_of_one_process(world):
    makers = [
        bnb.AdamW8bit,
        bnb.AdEMAMix8bit,
        bnb.RMSprop8bit,
        functools.partial(bnb.LAMB8bit, max_unorm=0.1),
    ]
    for case, cls in enumerate(makers):
        check_against_one_process(
            functools.partial(cls, lr=0.01, min_8bit_size=512),
            lambda model: sharded(model, world.mesh(4)),
            functools.partial(layers, dtype=torch.float32 if case else torch.bfloat16),
            case,
        )


def scenario_every_rule_has_the_bits_of_one_process(world):
    # A norm's float64 sum is in another order. Its float32 ratio differs once in millions of steps.
    makers = [
        fused(optim.AdamW, weight_rounding="stochastic"),
        fused(optim.Adam, state="dynamic8"),
        fused(optim.SGD, momentum=0.9, state="int4:scale=minmax,group=32"),
        fused(optim.Lion, state="bfloat16"),
        fused(optim.RMSprop, momentum=0.5),
        fused(optim.Adagrad, initial_accumulator_value=0.5),
        fused(optim.AdEMAMix),
        fused(optim.LAMB, weight_decay=0.1),
        fused(optim.LARS, lr=1.0),
    ]
    for case, make in enumerate(makers):
        dtype = torch.float32 if case else torch.bfloat16
        for size in (1, 2, 3, 4) if case in (0, 7) else (4,):
            if (mesh := world.mesh(size)) is not None:
                model, optimizer, twin, twins = check_against_one_process(
                    make,
                    lambda m, mesh=mesh: sharded(m, mesh),
                    lambda d=dtype: layers(dtype=d),
                    case,
                )
                ours, theirs = (
                    optimizer.decoded_state(model[1].weight),
                    twins.decoded_state(twin[1].weight),
                )
                assert_same_bits(ours.values(), theirs.values(), case)
        assert optimizer.state_bytes() < twins.state_bytes() / 2


def scenario_the_wrapper_has_the_bits_of_one_process_in_any_scheme(world):
    groups = "tensor", "row", "axis0", "axis-1", "4", "flat4", "flat64"
    schemes = [STOCHASTIC, "nvfp4", *(f"int4:group={g},rounding=stochastic" for g in groups)]
    makers = [wrapped(plain_sgd, weights=scheme) for scheme in schemes]
    makers += [
        wrapped(lambda some: plain_sgd([p for p in some if p.ndim == 2]), weights="int4:group=4x4"),
        wrapped(plain_sgd, loss_scale=4, **ALL_ROLES),
        wrapped(plain_sgd, weights=lambda x: x / x.abs().max()),
        wrapped(fused(optim.Adam, state="float32"), **ALL_ROLES),
    ]
    mesh = world.mesh(4)
    for case, make in enumerate(makers):
        check_against_one_process(
            make, lambda m: sharded(m, mesh), lambda: layers([(20, 10), (7, 2)]), case
        )


def scenario_training_on_meshes_of_one_and_two_axes(world):
    """With the gradients that FSDP2 and tensor parallelism really leave."""
    exact = fused(optim.LAMB, state="bfloat16", state_rounding="nearest")
    cases = [
        (lambda m: sharded(m, world.mesh(4)), fused(optim.AdamW, state="bfloat16")),
        (lambda m: sharded(m, square_mesh()), fused(optim.LAMB, state="bfloat16")),
        (tensor_parallel, wrapped(exact, master="fp32", weights=STOCHASTIC)),
    ]
    for case, (shard, make) in enumerate(cases):
        model, twin = shard(new_model((256, 12, 256, 2, 256))), new_model((256, 12, 256, 2, 256))
        optimizer, twins = make(model.parameters()), make(twin.parameters())
        for step in range(2):
            backward(model, 10 * step + world.rank // 2)
            for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                theirs.grad = whole(ours.grad)
            for each in optimizer, twins:
                each.step()
                each.zero_grad()
        assert_same_bits(model.parameters(), twin.parameters(), case)
        world.assert_same(flat(model.parameters()))


def scenario_rows_that_are_cut_twice_have_the_bits_of_one_process(world):
    def frozen(model):
        model[1].requires_grad_(False)
        return model

    # Sharding unfreezes a layer in torch 2.10.
    check_against_one_process(
        fused(optim.AdamW),
        lambda model: frozen(tensor_parallel(model)),
        lambda: frozen(layers([(256, 12), (12, 4)])),
    )


def scenario_the_default_state_does_not_depend_on_where_blocks_begin(world):
    check_against_one_process(
        fused(optim.AdamW), lambda m: sharded(m, world.mesh(4)), lambda: layers([(100, 10)])
    )


def scenario_a_shard_that_splits_a_block_starts_its_own(world):
    """Its state is that of one process that has the shard alone."""
    model = sharded(layers([(100, 10)]), world.mesh(4))
    alone = nn.Parameter(model[0].weight.to_local().detach().clone())
    make = fused(optim.AdamW, state="fp8", state_rounding="nearest")
    optimizer, its = make([model[0].weight]), make([alone], min_state_size=0)
    for step in range(3):
        give_gradients(model, step)
        alone.grad = model[0].weight.grad.to_local().clone()
        optimizer.step()
        its.step()
    assert_same_bits([model[0].weight.to_local()], [alone])


def scenario_an_overflow_on_one_rank_skips_the_step_on_all(world):
    model = sharded(layers(), world.mesh(4))
    optimizer = optim.LowPrecision(plain_sgd(model.parameters()), gradients="e4m3")
    scaler, start = torch.amp.GradScaler("cpu", init_scale=4.0), flat(model.parameters())
    scaler.scale(torch.ones(()))
    give_gradients(model, 0)
    if world.rank == 1:
        model[0].weight.grad.to_local()[0, 0] = 1e4
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert torch.equal(flat(model.parameters()), start)


def scenario_what_cannot_be_sharded_is_refused(world):
    for cls in optim.AdamW, bnb.AdamW8bit:
        parameter = nn.Parameter(DTensor.from_local(torch.ones(4), world.mesh(4), [Partial()]))
        parameter.grad = parameter.detach().clone()
        with pytest.raises(NotImplementedError, match="placement Partial"):
            cls([parameter]).step()
        assert (parameter.to_local() == 1).all()
