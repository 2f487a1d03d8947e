"""The benchmark's rows. Each gives our side, the peer's and the unreparametrized floor."""

import copy
import functools

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils import parametrizations, prune

import functional_reparam as fr
from tests.measure.benchmarks.harness import Side


class MLP(nn.Module):
    """A class of the user's own, as every real model is."""

    def __init__(self, depth, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.activations = nn.ModuleList(nn.Tanh() for _ in range(depth))

    def forward(self, x):
        for layer, activation in zip(self.layers, self.activations, strict=True):
            x = activation(layer(x))
        return x


def mlp(depth, width, batch):
    return MLP(depth, width), torch.randn(batch, width), nn.Linear


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.first = nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False)
        self.second = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.norms = nn.ModuleList([nn.BatchNorm2d(width), nn.BatchNorm2d(width)])
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1, 2)

    def forward(self, x):
        return (
            self.norms[1](self.second(self.norms[0](self.first(x)).relu())) + self.skip(x)
        ).relu()


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    return model, torch.randn(16, 3, 32, 32), nn.Conv2d


def small_resnet():
    """A ResNet of transformers with 124 modules, on 8 images of 32 by 32."""
    import transformers

    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [2, 2, 2, 2]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetForImageClassification(config), torch.randn(8, 3, 32, 32), nn.Conv2d


def llama():
    """SmolLM2-135M's architecture with random weights, on one token."""
    import transformers

    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    config = transformers.LlamaConfig(num_hidden_layers=30, **heads, **sizes)
    return transformers.LlamaForCausalLM(config).eval(), torch.tensor([[5]]), nn.Linear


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


def step(build, transform, register, device, wrap=lambda function: function, owned=False):
    model, x, kind = build()
    model, x = model.to(device), x.to(device)
    transforms = dict.fromkeys(fr.select(model, "*.weight", types=kind), transform)
    params, buffers = fr.init(model, transforms)
    if transform == fr.Mask():
        buffers |= {
            key: torch.rand(buffers[key].shape, device=device) < 0.5
            for key in buffers
            if "mask" in key
        }
    peer = copy.deepcopy(model)
    for layer in list(peer.modules()):
        if isinstance(layer, kind):
            register(layer)
    us = ours(model, (params, buffers), transforms, x, wrap)
    if owned:
        us = of_module(fr.as_module(model, (params, buffers), transforms), x)
    return us, of_module(peer, x, wrap), of_module(model, x, wrap)


def with_lora(build, device):
    import peft

    model, x, kind = build()
    model, x = model.to(device), x.to(device)
    names = fr.select(model, "*.weight", types=kind, exclude="lm_head*")
    transforms = dict.fromkeys(names, fr.LoRA(8))
    originals = fr.init(model, transforms, trainable="*lora_*")
    targets = [name.removesuffix(".weight") for name in names]
    config = peft.LoraConfig(r=8, target_modules=targets, fan_in_fan_out=kind is not nn.Linear)
    peer = peft.inject_adapter_in_model(config, copy.deepcopy(model)).train(model.training)
    return model, originals, transforms, peer, x


def lora_step(build, device):
    model, originals, transforms, peer, x = with_lora(build, device)
    return ours(model, originals, transforms, x), of_module(peer, x), of_module(model, x)


def inferring(call, stored=()):
    return Side(torch.no_grad()(call), list(stored))


def lora_token(device):
    model, originals, transforms, peer, x = with_lora(llama, device)
    stored = (originals[0] | originals[1]).values()
    us = inferring(lambda: fr.reparametrize(model, originals, transforms)(x), stored)
    return us, *(inferring(functools.partial(m, x), m.parameters()) for m in (peer, model))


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


def ensemble(device, width=64):
    models = [mlp(4, width, 32)[0].to(device) for _ in range(32)]
    model, x = models[0], torch.randn(32, width, device=device)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    params, _ = torch.func.stack_module_state(models)
    masks = {f"{key}_mask": torch.rand_like(params[key]) < 0.5 for key in transforms}
    batched = vmap(lambda originals: fr.reparametrize(model, originals, transforms)(x))
    pruned = copy.deepcopy(models)
    for member in pruned:
        for layer in member.layers:
            half_pruned(layer)

    stored = [t for member in pruned for t in (*member.parameters(), *member.buffers())]
    unmasked = vmap(lambda params: functional_call(model, params, x))
    return (
        training(lambda: batched((params, masks)), (params | masks).values()),
        training(lambda: torch.stack([member(x) for member in pruned]), stored),
        training(lambda: unmasked(params), params.values()),
    )


def seeded_sweep(device):
    """Members with dropout, each with a generator of its own."""
    models = [mlp(4, 64, 32)[0].to(device) for _ in range(32)]
    for model in models:
        model.activations = nn.ModuleList(
            nn.Sequential(nn.Tanh(), nn.Dropout(0.1)) for _ in range(4)
        )
    x, params = torch.randn(32, 64, device=device), fr.stack(fr.init(m, {})[0] for m in models)
    generators = [torch.Generator(device).manual_seed(seed) for seed in range(32)]
    mapped = fr.func.vmap(lambda p: fr.reparametrize(models[0], p, {})(x), randomness=generators)
    module = torch.get_device_module(device) if device.type != "cpu" else torch

    def seeded(model, generator):
        module.set_rng_state(generator.get_state())
        output = model(x)
        generator.set_state(module.get_rng_state())
        return output

    stored = [each for model in models for each in model.parameters()]
    return (
        training(lambda: mapped(params), params.values()),
        training(lambda: torch.stack(list(map(seeded, models, generators))), stored),
    )


def overhead(modules, device):
    """A masked forward through tiny layers, and the plain module's."""
    model, x = MLP(modules // 2, 2).to(device), torch.ones(1, 2, device=device)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    originals = fr.init(model, transforms)
    return inferring(lambda: fr.reparametrize(model, originals, transforms)(x)), inferring(
        lambda: model(x)
    )


def rows():
    """By name: the peer, and a function from a device to the sides."""
    p = functools.partial
    masked = (fr.Mask(), half_pruned)
    normed = (fr.WeightNorm(), parametrizations.weight_norm)
    spectral = (fr.SpectralNorm(), parametrizations.spectral_norm)
    rotated = (fr.Orthogonal(map="cayley"), cayley)
    compiled = p(step, wrap=p(torch.compile, fullgraph=True))
    return {
        "masked step, narrow": ("torch prune", p(step, narrow, *masked)),
        "masked step, narrow, as_module": ("torch prune", p(step, narrow, *masked, owned=True)),
        "weight-norm step, narrow": ("torch weight_norm", p(step, narrow, *normed)),
        "spectral-norm step, narrow": ("torch spectral_norm", p(step, narrow, *spectral)),
        "Cayley step, narrow": ("torch orthogonal", p(step, narrow, *rotated)),
        "masked step, ResNet-20": ("torch prune", p(step, resnet20, *masked)),
        "masked step, small ResNet of transformers": (
            "torch prune",
            p(step, small_resnet, *masked),
        ),
        "masked step, wide": ("torch prune", p(step, wide, *masked)),
        "weight-norm step, wide": ("torch weight_norm", p(step, wide, *normed)),
        "masked step, distilgpt2": ("torch prune", p(step, gpt2, *masked)),
        "compiled masked step, narrow": ("torch prune", p(compiled, narrow, *masked)),
        "compiled masked step, wide": ("torch prune", p(compiled, wide, *masked)),
        "32 masked models in one vmap": ("a loop over torch prune", ensemble),
        "32 masked models of width 256 in one vmap": (
            "a loop over torch prune",
            p(ensemble, width=256),
        ),
        "32 models with dropout and their own generators": ("a seeded loop", seeded_sweep),
        "LoRA step, wide": ("peft", p(lora_step, p(mlp, 6, 1024, 128))),
        "LoRA step, distilgpt2": ("peft", p(lora_step, gpt2)),
        "LoRA, one token through Llama": ("peft", lora_token),
        "LoRA per-sample gradients, wide": ("peft", lora_per_sample),
    }
