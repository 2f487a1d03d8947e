"""The benchmark's rows for per-sample gradients on transformers."""

import functools

import torch
from torch.func import grad
from torch.nn.functional import cross_entropy

import functional_reparam as fr
from tests.measure.benchmarks.harness import Side
from tests.measure.benchmarks.workloads import loss_of, mlp

BATCH, TOKENS = 32, 32


def distilbert(device, count=BATCH, **wider):
    """Width 128 and 2 layers, and a batch in which all sequences but a few are padded."""
    import transformers

    sizes = {"vocab_size": 1000, "dim": 128, "hidden_dim": 512, "n_layers": 2, "n_heads": 4}
    config = transformers.DistilBertConfig(max_position_embeddings=TOKENS, **sizes | wider)
    model = transformers.DistilBertForSequenceClassification(config).to(device).eval()
    lengths = torch.randint(8, TOKENS + 8, (count, 1))
    mask = (torch.arange(TOKENS) < lengths).long()
    batch = torch.randint(1, config.vocab_size, mask.shape) * mask, mask, torch.randint(2, (count,))
    return model, [each.to(device) for each in batch]


def member_loss(model, buffers, transforms):
    def loss(params, tokens, mask, label):
        net = fr.reparametrize(model, (params, buffers), transforms)
        return cross_entropy(net(tokens[None], attention_mask=mask[None]).logits[0], label)

    return loss


def stored(*originals):
    return [tensor for part in originals for tensor in part.values()]


def padded(device, peer):
    """Masks and LoRA on every linear layer of the blocks. With no padding, torch's vmap works."""
    model, batch = distilbert(device)
    transforms = dict.fromkeys(fr.select(model, "*lin*.weight"), (fr.Mask(), fr.LoRA(8)))
    params, buffers = fr.init(model.requires_grad_(False), transforms, requires_grad=False)
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5)
    loss, leaves = member_loss(model, buffers, transforms), fr.apply(torch.clone, params)
    for leaf in leaves.values():
        leaf.requires_grad_()

    def looped():
        each = [
            torch.autograd.grad(loss(leaves, *row), [*leaves.values()])
            for row in zip(*batch, strict=True)
        ]
        return list(map(torch.stack, zip(*each, strict=True)))

    def mapped(vmap, loss=loss):
        gradients = vmap(grad(loss), (None, 0, 0, 0))
        return Side(lambda: gradients(params, *batch), stored(params, buffers))

    def unpadded(params, tokens, mask, label):
        net = fr.reparametrize(model, (params, buffers), transforms)
        return cross_entropy(net(tokens[None]).logits[0], label)

    def over_grad():
        each = [grad(loss)(params, *row).values() for row in zip(*batch, strict=True)]
        return list(map(torch.stack, zip(*each, strict=True)))

    if peer != "torch":
        return mapped(fr.func.vmap), Side(
            looped if peer == "autograd" else over_grad, stored(params, buffers)
        )
    return mapped(fr.func.vmap, unpadded), mapped(torch.func.vmap, unpadded)


def narrow(device):
    """Small operators, where the cost of watching each shows most."""
    model, x, _ = mlp(12, 64, BATCH)
    model, x = model.to(device), x.to(device)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    params, buffers = fr.init(model, transforms, requires_grad=False)
    gradient = grad(lambda p, x: loss_of(fr.reparametrize(model, (p, buffers), transforms)(x)))
    mapped = [vmap(gradient, (None, 0)) for vmap in (fr.func.vmap, torch.func.vmap)]
    return [Side(functools.partial(each, params, x), stored(params, buffers)) for each in mapped]


def llama_blocks(device):
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384}
    config = transformers.LlamaConfig(num_hidden_layers=12, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device).eval().requires_grad_(False)
    transforms = dict.fromkeys(fr.select(model, ["*.q_proj.weight", "*.v_proj.weight"]), fr.LoRA(8))
    params, buffers = fr.init(model, transforms, requires_grad=False)
    tokens = torch.randint(256, (8, 1, 128), device=device)

    def side(remat):
        def loss(params, tokens):
            net = fr.reparametrize(model, (params, buffers), transforms, remat=remat)
            return net(tokens, labels=tokens, use_cache=False).loss

        gradients = fr.func.vmap(grad(loss), (None, 0))
        return Side(lambda: gradients(params, tokens), stored(params, buffers))

    return side("model.layers.*"), side(())


def rows():
    p = functools.partial
    return {
        "per-sample gradients, padded DistilBERT": ("a loop over grad", p(padded, peer="grad")),
        "per-sample gradients, padded, beside autograd": ("a loop", p(padded, peer="autograd")),
        "per-sample gradients, unpadded DistilBERT": ("torch's vmap", p(padded, peer="torch")),
        "per-sample gradients, narrow": ("torch's vmap", narrow),
        "12 Llama blocks with remat=": ("the same without", llama_blocks),
    }
