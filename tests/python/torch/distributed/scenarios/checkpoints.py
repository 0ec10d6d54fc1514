"""Optimizer state through torch.distributed.checkpoint, onto the same ranks and onto others."""

import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _training import (
    assert_same_bits,
    fused,
    new_model,
    plain_sgd,
    sharded,
    square_mesh,
    take_steps,
    tensor_parallel,
    whole,
    wrapped,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from roundel.compat.bitsandbytes import optim as bnb
from roundel.torch import optim

STOCHASTIC = "e4m3:rounding=stochastic"


def state_of(model, optimizer, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    return {"model": weights, "optimizer": state}


def load(folder, model, optimizer, group):
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder, process_group=group)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def aligned(seed=0):
    """Ten rows of 256 and two of 256, with biases that keep float32 state."""
    return torch.nn.Sequential(*(new_model((256, rows), seed=seed)[0] for rows in (10, 2)))


def check_resuming(world, name, make, source, targets, build=aligned):
    """`make` takes a seed. The run that resumes is built with another, and other weights."""
    twin = build()
    take_steps(twin, make(1)(twin.parameters()), range(4))
    model = source(build())
    optimizer = make(1)(model.parameters())
    take_steps(model, optimizer, range(2))
    dcp.save(state_of(model, optimizer), checkpoint_id=world.folder / name)
    take_steps(model, optimizer, range(2, 4))
    assert_same_bits(model.parameters(), twin.parameters(), name)
    for size, place in targets:
        if world.rank < size:
            model = place(build(seed=9))
            optimizer = make(2)(model.parameters())
            load(world.folder / name, model, optimizer, world.group(size))
            take_steps(model, optimizer, range(2, 4))
            assert_same_bits(model.parameters(), twin.parameters(), (name, size))
        dist.barrier()


def on(world, size):
    return size, lambda model: sharded(model, world.mesh(size))


def scenario_fused_state_resumes_on_any_ranks(world):
    def adamw(seed):
        return fused(optim.AdamW, seed=seed)

    def sgd(seed):
        return fused(optim.SGD, momentum=0.9, state="int4:scale=minmax,group=32", seed=seed)

    square = 4, lambda model: sharded(model, square_mesh())
    targets = [on(world, 4), on(world, 3), (1, lambda model: model), square]
    check_resuming(world, "adamw", adamw, on(world, 4)[1], targets)
    split = functools.partial(new_model, (100, 10))
    check_resuming(world, "split blocks", adamw, on(world, 4)[1], [on(world, 3)], split)
    check_resuming(world, "sgd", sgd, DistributedDataParallel, [on(world, 4)])


def scenario_the_wrapper_resumes_on_any_ranks(world):
    inners = {
        "fused": lambda seed: fused(optim.Lion, seed=seed),
        "torch": lambda _: plain_sgd,
        "stateless": lambda _: functools.partial(plain_sgd, momentum=0),
    }
    for name, inner in inners.items():

        def make(seed, inner=inner, name=name):
            master = None if name == "stateless" else "fp32"
            return wrapped(inner(seed), weights=STOCHASTIC, master=master, seed=seed)

        check_resuming(world, name, make, on(world, 4)[1], [on(world, 3)])


def scenario_state_resumes_under_tensor_parallelism(world):
    def make(seed):
        return fused(optim.Adam, state="bfloat16", state_rounding="nearest", seed=seed)

    build = functools.partial(new_model, (256, 12, 256))
    targets = [(4, tensor_parallel), on(world, 2)]
    check_resuming(world, "adam", make, tensor_parallel, targets, build)


def scenario_the_bitsandbytes_classes_resume_on_any_ranks(world):
    for cls in bnb.AdamW8bit, bnb.AdEMAMix8bit:

        def make(_, cls=cls):
            return functools.partial(cls, lr=0.01, min_8bit_size=512)

        targets = [on(world, 3), (1, lambda model: model)]
        check_resuming(world, cls.__name__, make, on(world, 4)[1], targets)


def scenario_the_bitsandbytes_classes_resume_from_shards_that_split_blocks(world):
    model = sharded(new_model((100, 10, 300, 2)), world.mesh(4))
    first, second = (bnb.AdEMAMix8bit(model.parameters(), min_8bit_size=512) for _ in range(2))
    take_steps(model, first, range(2))
    second.load_state_dict(first.state_dict())
    for p in model.parameters():
        for key, saved in first.state[p].items():
            # Two more roundings move a code or a scale a little, and never to another's place.
            slack = {"state1": 12, "state2": 12}.get(key, 0.02) if p.ndim == 2 else 0
            ours, theirs = (torch.as_tensor(x).float() for x in (second.state[p][key], saved))
            torch.testing.assert_close(ours, theirs, atol=slack, rtol=0)


def scenario_the_bitsandbytes_classes_resume_under_ddp(world):
    def make(_):
        return functools.partial(bnb.AdamW8bit, lr=0.01, min_8bit_size=512)

    check_resuming(world, "bnb", make, DistributedDataParallel, [(4, DistributedDataParallel)])


def scenario_a_full_state_dict_is_that_of_one_process(world):
    make = wrapped(fused(optim.AdamW), weights=STOCHASTIC, master="fp32")
    model, twin = sharded(aligned(), world.mesh(4)), aligned()
    optimizer, twins = make(model.parameters()), make(twin.parameters())
    take_steps(model, optimizer, range(2))
    take_steps(twin, twins, range(2))
    full = state_of(model, optimizer, StateDictOptions(full_state_dict=True))
    expected = state_of(twin, twins)["optimizer"]
    assert full["optimizer"]["param_groups"] == expected["param_groups"]
    for name, entries in expected["state"].items():
        assert full["optimizer"]["state"][name].keys() == entries.keys()
        for key, value in entries.items():
            found = full["optimizer"]["state"][name][key]
            assert torch.equal(found, value) if torch.is_tensor(value) else found == value

    model = sharded(aligned(seed=9), world.mesh(4))
    optimizer = make(model.parameters())
    given = full if world.rank == 0 else {"model": {}, "optimizer": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, given["model"], options=options)
    set_optimizer_state_dict(model, optimizer, given["optimizer"], options=options)
    take_steps(model, optimizer, [2])
    take_steps(twin, twins, [2])
    assert_same_bits(model.parameters(), twin.parameters())


def scenario_split_blocks_are_rounded_again(world):
    def start(size):
        model = sharded(new_model((300, 10, 300, 2)), world.mesh(size))
        return model, fused(optim.AdamW, state="fp8")(model.parameters())

    def moments(model, optimizer):
        return [whole(m) for p in model.parameters() for m in optimizer.decoded_state(p).values()]

    model, optimizer = start(4)
    take_steps(model, optimizer, range(2))
    saved = moments(model, optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=world.folder)
    assert_same_bits(moments(model, optimizer), saved)
    for size in 4, 3:
        if world.rank < size:
            model, optimizer = start(size)
            load(world.folder, model, optimizer, world.group(size))
            for found, before in zip(moments(model, optimizer), saved, strict=True):
                # Two roundings to three bits of mantissa, or among e4m3's subnormals.
                bound = before.abs() * ((17 / 16) ** 2 - 1) + before.abs().max() * 2**-17
                assert ((found - before).abs() <= bound).all()
            take_steps(model, optimizer, [2])
        dist.barrier()
