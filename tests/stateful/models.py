"""Small models and transforms that the tests of `as_module` share."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr

KINDS = {
    "mask": fr.Mask(),
    "weight_norm": fr.WeightNorm(),
    "spectral_norm": fr.SpectralNorm(),
    "lora": fr.LoRA(2),
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Blocks(nn.Module):
    """Residual blocks, each checkpointed unless `reentrant` is None."""

    def __init__(self, width=6, depth=2, reentrant=None):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 3)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x).clone()


class Tied(nn.Module):
    """Attention, whose parent reads `out_proj.weight`, between an embedding and its tied head."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens))).clone()


def matrices(model):
    return [name for name, weight in model.named_parameters() if weight.ndim == 2]


def start(model, transform, names=None):
    """Originals away from their first values, which hide mistakes, and their transforms."""
    transforms = dict.fromkeys(matrices(model) if names is None else names, transform)
    if isinstance(transform, fr.LoRA):
        model.requires_grad_(False)
    params, buffers = fr.init(model, transforms)
    with torch.no_grad():
        for tensor in params.values():
            tensor += 0.2 * torch.randn_like(tensor)
    for key in buffers:
        if key.endswith("_mask"):
            buffers[key] = torch.rand(buffers[key].shape) < 0.6
    return (params, buffers), transforms


def flat(originals):
    return {key: tensor for part in originals for key, tensor in part.items()}


def gradients(originals):
    return {key: tensor.grad for key, tensor in originals[0].items()}


def train_purely(model, originals, transforms, batches, optimizer=None):
    """The oracle: one process, the functional core, and the mean square of the output."""
    params, buffers = fr.clone(originals)
    optimizer = (optimizer or make_optimizer)(params.values())
    net = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)
    for batch in batches:
        optimizer.zero_grad()
        output, updates = net(batch)
        output.square().mean().backward()
        buffers |= updates
        optimizer.step()
    return params | buffers


def train(net, batches, optimizer=None):
    optimizer = optimizer or make_optimizer(net.parameters())
    for batch in batches:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
    return optimizer


def make_optimizer(parameters):
    """Unlike Adam, it shows a gradient that is summed where it should be averaged."""
    return torch.optim.SGD(parameters, lr=0.03, momentum=0.9, weight_decay=0.01)
