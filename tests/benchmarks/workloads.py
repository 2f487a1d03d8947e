"""The benchmark's rows. Each gives our side, the peer's and the unreparametrized floor."""

import copy
import functools

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils import parametrizations, prune

import functional_reparam as fr
from tests.benchmarks.harness import Side


def mlp(depth, width, batch):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(batch, width), nn.Linear


class Wrapped(nn.Module):
    """A class of the user's own, as most models are. It rules out the stacked derivation."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def narrow_custom():
    model, x, kind = narrow()
    return Wrapped(model), x, kind


def gpt2():
    """distilgpt2's architecture with random weights, on 2 sequences of 64 tokens."""
    import transformers

    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    return model, torch.randint(50257, (2, 64)), transformers.Conv1D


narrow = functools.partial(mlp, 48, 64, 32)
wide = functools.partial(mlp, 6, 1024, 64)


def loss_of(output):
    return getattr(output, "logits", output).square().mean()


def training(forward, tensors):
    """A step is forward and backward. Gradients are dropped, as `zero_grad` does."""
    tensors = list(tensors)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]

    def step():
        loss_of(forward()).backward()
        for leaf in leaves:
            leaf.grad = None

    return Side(step, tensors)


def of_module(model, x, wrap=lambda function: function):
    tensors = [*model.parameters(), *model.buffers()]
    return training(functools.partial(wrap(model), x), tensors)


def ours(model, originals, transforms, x, wrap=lambda function: function):
    params, buffers = originals

    @wrap
    def call(params, buffers, x):
        return fr.reparametrize(model, (params, buffers), transforms, return_updates=True)(x)

    def forward():
        output, updates = call(params, buffers, x)
        buffers.update(updates)
        return output

    return training(forward, (params | buffers).values())


def half_pruned(layer):
    prune.random_unstructured(layer, "weight", 0.5)


def cayley(layer):
    parametrizations.orthogonal(layer, orthogonal_map="cayley")


def step(build, transform, register, device, wrap=lambda function: function):
    model, x, kind = build()
    model, x = model.to(device), x.to(device)
    transforms = dict.fromkeys(fr.select(model, "*.weight", types=kind), transform)
    params, buffers = fr.init(model, transforms)
    if transform == fr.Mask():
        buffers |= {key: torch.rand(buffers[key].shape, device=device) < 0.5 for key in buffers}
    peer = copy.deepcopy(model)
    for layer in list(peer.modules()):
        if isinstance(layer, kind):
            register(layer)
    us = ours(model, (params, buffers), transforms, x, wrap)
    return us, of_module(peer, x, wrap), of_module(model, x, wrap)


def with_lora(build, device):
    import peft

    model, x, kind = build()
    model, x = model.to(device), x.to(device)
    names = fr.select(model, "*.weight", types=kind)
    transforms = dict.fromkeys(names, fr.LoRA(8))
    originals = fr.init(model, transforms, trainable="*lora_*")
    targets = [name.removesuffix(".weight") for name in names]
    config = peft.LoraConfig(r=8, target_modules=targets, fan_in_fan_out=kind is not nn.Linear)
    peer = peft.inject_adapter_in_model(config, copy.deepcopy(model)).train(model.training)
    return model, originals, transforms, peer, x


def lora_step(build, device):
    model, originals, transforms, peer, x = with_lora(build, device)
    return ours(model, originals, transforms, x), of_module(peer, x), of_module(model, x)


def lora_per_sample(device):
    model, (params, buffers), transforms, peer, x = with_lora(lambda: mlp(6, 1024, 128), device)
    xs = x.view(16, 8, -1)
    params = {key: value.detach() for key, value in params.items()}
    factors = {key: value.detach() for key, value in peer.named_parameters() if value.requires_grad}

    def side(call, leaves, stored):
        gradients = vmap(grad(lambda leaves, x: loss_of(call(leaves, x))), (None, 0))
        return Side(lambda: gradients(leaves, xs), stored)

    def call(params, x):
        return fr.reparametrize(model, (params, buffers), transforms)(x)

    us = side(call, params, [*params.values(), *buffers.values()])
    return (
        us,
        side(functools.partial(functional_call, peer), factors, list(peer.parameters())),
        None,
    )


def ensemble(device):
    models = [mlp(4, 64, 32)[0].to(device) for _ in range(32)]
    model, x = models[0], torch.randn(32, 64, device=device)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    params, _ = torch.func.stack_module_state(models)
    masks = {f"{key}_mask": torch.rand_like(params[key]) < 0.5 for key in transforms}
    batched = vmap(lambda originals: fr.reparametrize(model, originals, transforms)(x))
    pruned = copy.deepcopy(models)
    for member in pruned:
        for layer in member[::2]:
            half_pruned(layer)

    stored = [t for member in pruned for t in (*member.parameters(), *member.buffers())]
    unmasked = vmap(lambda params: functional_call(model, params, x))
    return (
        training(lambda: batched((params, masks)), (params | masks).values()),
        training(lambda: torch.stack([member(x) for member in pruned]), stored),
        training(lambda: unmasked(params), params.values()),
    )


def inference(device):
    model, x, _ = narrow()
    model, x = model.to(device), x[:1].to(device)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), (fr.WeightNorm(), fr.Mask()))
    folded = fr.materialize(model, fr.init(model, transforms), transforms)

    def side(module):
        return Side(torch.no_grad()(lambda: module(x)), list(module.parameters()))

    return side(folded), side(model), None


def overhead(modules, custom, device):
    """A masked forward through tiny layers, and the plain module's."""
    model = mlp(modules // 2, 2, 1)[0].to(device)
    model, x = Wrapped(model) if custom else model, torch.ones(1, 2, device=device)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    originals = fr.init(model, transforms)
    us = Side(torch.no_grad()(lambda: fr.reparametrize(model, originals, transforms)(x)))
    return us, Side(torch.no_grad()(lambda: model(x)))


def rows():
    """By name: the peer, the target ratio or None, and a function from a device to the sides."""
    p = functools.partial
    masked = (fr.Mask(), half_pruned)
    normed = (fr.WeightNorm(), parametrizations.weight_norm)
    spectral = (fr.SpectralNorm(), parametrizations.spectral_norm)
    rotated = (fr.Orthogonal(map="cayley"), cayley)
    compiled = p(step, wrap=p(torch.compile, fullgraph=True))
    own = narrow_custom
    return {
        "masked step, narrow": ("torch prune", 1.0, p(step, narrow, *masked)),
        "masked step, wide": ("torch prune", 1.0, p(step, wide, *masked)),
        "weight-norm step, narrow": ("torch weight_norm", 1.0, p(step, narrow, *normed)),
        "weight-norm step, wide": ("torch weight_norm", 1.05, p(step, wide, *normed)),
        "spectral-norm step, narrow": ("torch spectral_norm", 0.6, p(step, narrow, *spectral)),
        "Cayley step, narrow": ("torch orthogonal", 0.7, p(step, narrow, *rotated)),
        "LoRA step, wide": ("peft", 1.0, p(lora_step, p(mlp, 6, 1024, 128))),
        "LoRA per-sample gradients, wide": ("peft", 1.0, lora_per_sample),
        "32 masked models in one vmap": ("a loop over torch prune", 0.25, ensemble),
        "materialised inference, batch 1": ("the plain module", 1.0, inference),
        "masked step, distilgpt2 size": ("torch prune", None, p(step, gpt2, *masked)),
        "LoRA step, distilgpt2 size": ("peft", None, p(lora_step, gpt2)),
        "compiled masked step, narrow": ("torch prune", None, p(compiled, narrow, *masked)),
        "compiled masked step, wide": ("torch prune", None, p(compiled, wide, *masked)),
        "masked step, own class": ("torch prune", None, p(step, own, *masked)),
        "weight-norm step, own class": ("torch weight_norm", None, p(step, own, *normed)),
        "spectral-norm step, own class": ("torch spectral_norm", None, p(step, own, *spectral)),
        "Cayley step, own class": ("torch orthogonal", None, p(step, own, *rotated)),
    }
