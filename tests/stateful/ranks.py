"""What each of two ranks runs: `python -m tests.stateful.ranks FOLDER RANK`.

Every check compares with one process on the whole batch, which each rank computes for itself.
"""

import functools
import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import functional_reparam as fr
from tests.stateful.models import (
    KINDS,
    Blocks,
    Tied,
    flat,
    make_optimizer,
    start,
    train,
    train_purely,
)

LAYOUTS = ("ddp", "whole", "blocks")
MORE = KINDS | {"random": (fr.SpectralNorm(), fr.Dropout(0.3)), "chain": (fr.Mask(), fr.DoRA(2))}
CHECKS = {}


def check(*cases):
    def add(function):
        for case in cases or [()]:
            name = "-".join([function.__name__, *map(str, case)])
            CHECKS[name] = functools.partial(function, *case)
        return function

    return add


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def spread(net, layout, **options):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    for block in net.blocks if layout == "blocks" else ():
        fully_shard(block, mesh=mesh(), **options)
    return fully_shard(net, mesh=mesh(), **options)


def build(kind, model=None, names=None, **options):
    model = Blocks() if model is None else model
    originals, transforms = start(model, MORE[kind], names)
    net = fr.as_module(model, fr.clone(originals), transforms, **options)
    return net, (model, originals, transforms)


def mine(batches):
    return batches.chunk(2, 1)[dist.get_rank()]


def whole(net):
    tensors = flat(net.originals()).items()
    return {key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in tensors}


def compare(net, parallel, pure, batches):
    torch.manual_seed(1)
    train(parallel, mine(batches))
    torch.manual_seed(1)
    assert_close(whole(net), train_purely(*pure, batches), rtol=1e-4, atol=1e-5)
    assert net.state_dict().keys() == flat(pure[1]).keys()


@check(*[(layout, kind) for layout in LAYOUTS for kind in MORE])
def equals_one_process(layout, kind):
    net, pure = build(kind)
    compare(net, spread(net, layout), pure, torch.randn(4, 8, 6))


@check(*[(layout,) for layout in LAYOUTS])
def shared_and_derived_from(layout):
    model, lora = Blocks(), fr.LoRA(2, share={"lora_A": "A"})
    transforms = dict.fromkeys(["blocks.0.up.weight", "blocks.1.up.weight"], lora) | {
        "A": fr.SpectralNorm(),
        "blocks.1.down.weight": fr.From("blocks.1.up.weight", torch.t),
    }
    originals = fr.init(model, transforms)
    net = fr.as_module(model, fr.clone(originals), transforms)
    compare(net, spread(net, layout), (model, originals, transforms), torch.randn(4, 8, 6))


@check(*[(layout, share) for layout in ("ddp", "blocks") for share in (0.0, 0.5)])
def a_pruner_equals_one_process(layout, share):
    model, batches = Blocks().double(), torch.randn(7, 8, 6).double()
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    pruner = fr.prune.Pruner(model, transforms, 0.7, end=6, every=2, regrow=share)

    def fit(wrap, batches):
        net = fr.as_module(model, fr.init(model, transforms), transforms)
        wrapped = wrap(net)
        optimizer = make_optimizer(wrapped.parameters())
        for step, batch in enumerate(batches):
            with pruner.step(wrapped, optimizer, step):
                train(wrapped, [batch], optimizer)
        return whole(net)

    assert_close(fit(lambda net: spread(net, layout), mine(batches)), fit(lambda net: net, batches))


@check()
def a_source_in_another_block_is_refused():
    model, transforms = Blocks(), {"blocks.0.up.weight": fr.From("blocks.1.up.weight")}
    net = spread(fr.as_module(model, fr.init(model, transforms), transforms), "blocks")
    with pytest.raises(RuntimeError, match=r"'blocks\.0\.up\.weight' is read while 'blocks\.1"):
        net(torch.ones(2, 6))


@check(("ddp", False), ("blocks", False), ("blocks", True))
def checkpointed(layout, reentrant):
    net, pure = build("random", Blocks(reentrant=reentrant))
    compare(net, spread(net, layout), pure, torch.randn(3, 8, 6))


@check(("mask",), ("random",))
def block_called_twice(kind):
    model = Blocks()
    model.blocks[1] = model.blocks[0]
    net, pure = build(kind, model)
    fully_shard(net.blocks[0], mesh=mesh())
    compare(net, spread(net, "whole"), pure, torch.randn(3, 8, 6))


@check(("spectral_norm", False), ("spectral_norm", True), ("lora", False))
def tied(kind, grouped):
    net, pure = build(kind, Tied())
    fully_shard(net.layer, mesh=mesh())
    if grouped:
        fully_shard([net.embed, net.head], mesh=mesh())
    compare(net, spread(net, "whole"), pure, torch.randint(7, (3, 4, 5)))


@check(*[(layout,) for layout in LAYOUTS])
def frozen_parameters(layout):
    net, pure = build("lora", frozen_as_parameters=True)
    compare(net, spread(net, layout), pure, torch.randn(3, 8, 6))


@check(("ddp", False), ("blocks", False), ("blocks", True))
def compiled(layout, each_block):
    torch.compiler.reset()
    net, pure = build("spectral_norm", Blocks(depth=1), ["blocks.0.up.weight"])
    if each_block:
        net.blocks[0].compile(backend="eager")
    parallel = spread(net, layout)
    parallel = parallel if each_block else torch.compile(parallel, backend="eager")
    compare(net, parallel, pure, torch.randn(2, 8, 6))


@check(*[(kind,) for kind in KINDS])
def mixed_precision(kind):
    net, (model, originals, transforms) = build(kind, frozen_as_parameters=True)
    spread(net, "blocks", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    x, expected = torch.randn(4, 6), fr.materialize(model, originals, transforms)
    assert_close(net.eval()(x), expected(x).bfloat16(), rtol=0.05, atol=0.1)
    train(net.train(), [x])
    assert {key: t.dtype for key, t in whole(net).items()} == {
        key: t.dtype for key, t in flat(originals).items()
    }


def held(tensors):
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)


@check(("mask", False), ("lora", False), ("lora", True))
def memory_at_rest(kind, frozen_as_parameters):
    net, (_, (params, buffers), _) = build(
        kind, Blocks(64, 4), frozen_as_parameters=frozen_as_parameters
    )
    train(spread(net, "blocks"), torch.randn(1, 2, 64))
    after = [held(part.values()) for part in net.originals()]
    assert after[0] <= 0.51 * held(params.values())
    share = 0.5 if frozen_as_parameters else 1
    assert after[1] == pytest.approx(share * held(buffers.values()), rel=0.01)


@check(("mask", None), ("weight_norm", None), ("random", None), ("mask", False))
def one_block_at_a_time(kind, reentrant):
    """Neither the gathered originals nor the derived weights of a block outlive its forward."""
    net, _ = build(kind, Blocks(8, 3, reentrant))
    storages, counts = [], []

    def note(layer, args):
        storages.append(StorageWeakRef(layer.weight.untyped_storage()))
        gathered = [not isinstance(b.get_parameter("up.weight"), DTensor) for b in net.blocks]
        counts.append((sum(gathered), sum(not storage.expired() for storage in storages)))

    hooks = [block.up.register_forward_pre_hook(note) for block in net.blocks]
    output = spread(net, "blocks")(torch.randn(2, 8))
    assert counts == [(1, 1)] * 3, counts
    assert all(storage.expired() for storage in storages)
    for hook in hooks:
        hook.remove()
    output.sum().backward()


@check()
def second_derivatives_in_a_sharded_block():
    net, (model, originals, transforms) = build("weight_norm")
    x = torch.randn(4, 6, requires_grad=True)
    pure = fr.reparametrize(model, originals, transforms)
    fully_shard(net.blocks[0], mesh=mesh(), reshard_after_forward=False)
    spread(net, "whole").set_reshard_after_backward(False)
    results = []
    for call in (net, pure):
        (slope,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), x))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@check()
def a_mask_changed_before_backward_is_refused():
    net, _ = build("mask")
    output = spread(net, "blocks")(torch.randn(2, 6))
    net.get_buffer("blocks.1.down.weight_mask").logical_not_()
    with pytest.raises(RuntimeError, match=r"'blocks.1.down.weight_mask'.*after backward"):
        output.sum().backward()


@check()
def a_sharded_weight_is_not_read():
    net, (model, _, transforms) = build("mask", Tied())
    fully_shard(net.layer.self_attn.out_proj, mesh=mesh())
    spread(net, "whole")
    with pytest.raises(RuntimeError, match=r"'embed.weight' is sharded.*full_tensor"):
        _ = net.head.weight
    for function in (fr.as_module, fr.materialize, fr.interop.to_state_dict):
        with pytest.raises(TypeError, match=r"is a DTensor.*full_tensor"):
            function(model, net.originals(), transforms)
    with pytest.raises(RuntimeError, match=r"out_proj.weight' is sharded.*contains every layer"):
        net(torch.randint(7, (2, 3)))


@check(*[(layout, over) for layout in LAYOUTS for over in ("tensor", "global")])
def masks_agree(layout, over):
    net, (model, (params, buffers), transforms) = build("mask")
    parallel, batches = spread(net, layout), torch.randn(4, 8, 6)
    optimizer = train(parallel, mine(batches[:2]))
    masks = fr.prune.masks(model, net.originals(), transforms, 0.7, over=over)
    net.load_originals(masks)
    train(parallel, mine(batches[2:]), optimizer)

    everyone = [None, None]
    dist.all_gather_object(everyone, masks)
    assert_close(everyone[0], everyone[1])
    pure = fr.reparametrize(model, (params, buffers), transforms)
    optimizer = train(pure, batches[:2], optimizer.__class__(params.values(), **optimizer.defaults))
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.7, over=over)
    train(pure, batches[2:], optimizer)
    assert_close(whole(net), params | buffers)


@check()
def built_on_the_meta_device():
    source, pure = build("random")
    net = fr.as_module(fr.skeleton(pure[0]), fr.to(pure[1], "meta"), pure[2])
    spread(net, "blocks").to_empty(device="cpu")
    net.load_state_dict(spread(source, "blocks").state_dict())
    compare(net, net, pure, torch.randn(2, 8, 6))


@check(*[(kind,) for kind in KINDS])
def functional_loop(kind):
    model = Blocks()
    originals, transforms = start(model, KINDS[kind])
    params, buffers = fr.apply(torch.Tensor.detach, fr.clone(originals))
    batches = torch.randn(4, 8, 6)

    def loss(params, buffers, x):
        output, updates = fr.reparametrize(
            model, (params, buffers), transforms, return_updates=True
        )(x)
        return output.square().mean(), updates

    for x in mine(batches):
        grads, updates = torch.func.grad(loss, has_aux=True)(params, buffers, x)
        for grad in grads.values():
            dist.all_reduce(grad)
        params = {key: (params[key] - 0.03 * grads[key] / 2).detach() for key in params}
        buffers = buffers | updates
    sgd = functools.partial(torch.optim.SGD, lr=0.03)
    assert_close(params | buffers, train_purely(model, originals, transforms, batches, sgd))


def resumable(seed):
    """A net with a mask, running state, factors and a tie, and four batches."""
    torch.manual_seed(seed)
    model = Tied()
    names = ["embed.weight", "layer.linear1.weight"]
    originals, transforms = start(model, (fr.Mask(), fr.SpectralNorm(), fr.LoRA(2)), names)
    originals[1].update(
        {f"{n}_mask": torch.rand(model.get_parameter(n).shape) < 0.7 for n in names}
    )
    return fr.as_module(model, originals, transforms), torch.randint(7, (4, 4, 5))


def adam(net):
    # A large eps, since attention's key bias has a gradient that is only rounding noise.
    return torch.optim.AdamW(net.parameters(), 0.01, eps=1e-3)


def resume(net, optimizer, folder, **options):
    state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, **options)
    set_state_dict(
        net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@check(("ddp",), ("whole",))
def save(layout):
    """Leaves a checkpoint for the test to resume in one process, and resumes it on two."""
    nets = []
    for seed in (0, 1):
        net, batches = resumable(seed)
        if layout != "ddp":
            fully_shard(net.layer, mesh=mesh())
        nets.append((net, spread(net, layout), batches))
    (net, parallel, batches), (other, other_parallel, _) = nets
    optimizer = train(parallel, mine(batches[:2]), adam(net))
    state = dict(zip(("model", "optimizer"), get_state_dict(parallel, optimizer), strict=True))
    folder = Path(sys.argv[1]) / layout
    dcp.save(state, checkpoint_id=folder)
    train(parallel, mine(batches[2:]), optimizer)
    optimizer = adam(other)
    resume(other_parallel, optimizer, folder)
    train(other_parallel, mine(batches[2:]), optimizer)
    assert_close(whole(other), whole(net))


def main(folder, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=90)
    )
    results = {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function()
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # A thread of gloo that frees a tensor during Python's shutdown aborts it.
