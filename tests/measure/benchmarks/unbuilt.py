"""The benchmark's rows for weights that are not built. Most have this library as their peer."""

import copy
from functools import partial

import torch
from torch.func import grad, vmap

import functional_reparam as fr
from tests.measure.benchmarks import packed as packed_llama
from tests.measure.benchmarks.harness import Side
from tests.measure.benchmarks.workloads import inferring, llama, loss_of, mlp, of_module, training


def started(model, chain, density=0.5):
    transforms = dict.fromkeys(fr.select(model, "*.weight"), chain)
    params, buffers = fr.init(model, transforms, copy=False)
    buffers |= {
        k: torch.rand(v.shape, device=v.device) < density for k, v in buffers.items() if "mask" in k
    }
    return (params, buffers), transforms


def frozen(depth, width, batch, device):
    model, x, _ = mlp(depth, width, batch)
    return model.to(device).requires_grad_(False), x.to(device)


def stepping(model, x, originals, transforms, **options):
    stored = (originals[0] | originals[1]).values()
    return training(lambda: fr.reparametrize(model, originals, transforms, **options)(x), stored)


def two_adapters(device):
    model, x = frozen(6, 1024, 128, device)

    def side(chain):
        (params, buffers), transforms = started(model, chain)
        params = {key: value.detach() for key, value in params.items()}

        def loss(params, x):
            return loss_of(fr.reparametrize(model, (params, buffers), transforms)(x))

        return Side(
            lambda: vmap(grad(loss), (None, 0))(params, x.view(16, 8, -1)), buffers.values()
        )

    return side((fr.LoRA(4, name="a"), fr.LoRA(4, name="b"))), side(fr.LoRA(8))


def lazy(device):
    """It stores nothing here, so that the memory is what a step needs beyond the originals."""
    model, x = frozen(16, 1024, 64, device)
    values = started(model, (fr.LoRA(8), fr.Mask()))
    return [Side(stepping(model, x, *values, lazy=each).step) for each in (True, False)]


def lazy_module(device):
    model, x = frozen(12, 512, 64, device)
    values = started(model, (fr.LoRA(8), fr.Mask()))
    nets = [fr.as_module(model, *values, lazy=b) for b in (True, False)]
    return [Side(of_module(net, x).step) for net in nets]


def by_row(device):
    import peft

    model, x = llama()[0].to(device), torch.randint(100, (8, 16), device=device)
    names = fr.select(model, "*.q_proj.weight") + fr.select(model, "*.v_proj.weight")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    peer = peft.get_peft_model(copy.deepcopy(model), config, "0")
    for name in "123":
        peer.add_adapter(name, config)
    transforms, rows = dict.fromkeys(names, fr.LoRA(8)), torch.arange(8, device=device) % 4
    params, buffers = fr.init(model.requires_grad_(False), transforms, copy=False)
    stacks = {key: torch.stack([value] * 4) for key, value in params.items()}
    return (
        inferring(
            lambda: fr.reparametrize(model, (stacks, buffers), transforms, rows=rows)(x),
            buffers.values(),
        ),
        inferring(
            partial(peer.eval(), x, adapter_names=list(map(str, rows.tolist()))), peer.parameters()
        ),
    )


def packed_lora(device):
    model, x = frozen(8, 2048, 128, device)
    packed = fr.compress.pack(model, *started(model, (fr.Quantize(4, per=128), fr.LoRA(8))))
    return stepping(model, x, *packed), stepping(model, x, *started(model, fr.LoRA(8)))


def packed_forward(chain, density, batch, peer_is_dense, device):
    model, x = frozen(4, 2048, batch, device)
    values = started(model, chain, density)
    sides = [
        fr.compress.pack(model, *values),
        (fr.init(model, {}), {}) if peer_is_dense else values,
    ]
    nets = [fr.reparametrize(model, *each) for each in sides]
    nets[1] = model if peer_is_dense else nets[1]
    return [
        inferring(partial(net, x), (o[0] | o[1]).values())
        for net, (o, _) in zip(nets, sides, strict=True)
    ]


def sparse_adam(device):
    model, x, _ = mlp(4, 2048, 128)
    model, x = model.to(device), x.to(device)
    (params, buffers), transforms = fr.compress.pack(model, *started(model, fr.Mask(), 0.1))

    def side(net, leaves, fixed):
        optimizer = torch.optim.Adam(leaves)

        def step():
            loss_of(net(x)).backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return Side(
            step, [*leaves, *fixed, *(t for s in optimizer.state.values() for t in s.values())]
        )

    net = fr.reparametrize(model, (params, buffers), transforms)
    return side(net, list(params.values()), buffers.values()), side(
        model, list(model.parameters()), []
    )


def rows():
    forward = {
        f"90% sparse forward, batch {batch}": (
            "dense",
            partial(packed_forward, fr.Mask(), 0.1, batch, True),
        )
        for batch in (1, 16, 128)
    }
    return (
        forward
        | packed_llama.rows()
        | {
            "90% sparse step with Adam": ("dense", sparse_adam),
            "50% sparse forward, batch 16": (
                "masked",
                partial(packed_forward, fr.Mask(), 0.5, 16, False),
            ),
            "50% sparse forward, batch 128": (
                "masked",
                partial(packed_forward, fr.Mask(), 0.5, 128, False),
            ),
            "packed 4-bit forward, batch 1": (
                "dense",
                partial(packed_forward, fr.Quantize(4, per=128), 1, 1, True),
            ),
            "LoRA step over a packed 4-bit base": ("LoRA", packed_lora),
            "two LoRAs of rank 4, per-sample gradients": ("one of rank 8", two_adapters),
            "lazy (LoRA, Mask) step": ("lazy=False", lazy),
            "lazy (LoRA, Mask) step, as_module": ("lazy=False", lazy_module),
            "4 adapters by row, Llama": ("peft's adapter_names", by_row),
        }
    )
