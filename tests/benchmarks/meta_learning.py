"""The benchmark's rows for a second-order MAML step on Conv4 with BatchNorm."""

import functools

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

import functional_reparam as fr
from tests.benchmarks.harness import Side

WAYS, RATE = 5, 0.4
# Channels, the images' channels and side, tasks, and images of each class to adapt on and to score.
SETTINGS = {
    "MAML, Omniglot size, 8 tasks": (64, 1, 28, 8, 1, 1),
    "MAML, mini-ImageNet size, 4 tasks": (32, 3, 84, 4, 1, 3),
}


class Conv4(nn.Module):
    def __init__(self, width, colours, side):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, width, 3, padding=1),
                nn.BatchNorm2d(width),
                nn.ReLU(),
                nn.MaxPool2d(2),
            )
            for channels in (colours, width, width, width)
        )
        self.head = nn.Linear(width * (side // 16) ** 2, WAYS)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.flatten(1))


def steps(width, colours, side, tasks, shots, queries, device, dtype=torch.float32):
    """Two functions that return the same meta-gradient: ours under vmap, and torch's in a loop."""
    model = Conv4(width, colours, side).to(device, dtype)
    params, buffers = fr.init(model, {})
    data = []
    for count in (shots, queries):
        data.append(torch.randn(tasks, WAYS * count, colours, side, side).to(device, dtype))
        data.append(torch.arange(WAYS, device=device).repeat(tasks, count))

    def loss(params, x, y):
        net = fr.reparametrize(model, (params, buffers), {}, return_updates=True)
        return cross_entropy(net(x)[0], y)

    def task(x, y, query_x, query_y):
        grads = grad(loss)(params, x, y)
        return loss({key: params[key] - RATE * grads[key] for key in params}, query_x, query_y)

    def ours():
        return torch.autograd.grad(vmap(task)(*data).mean(), list(params.values()))

    def looped():
        own = dict(model.named_parameters())
        model.zero_grad()
        for x, y, query_x, query_y in zip(*data, strict=True):
            inner = cross_entropy(functional_call(model, own, x), y)
            grads = torch.autograd.grad(inner, list(own.values()), create_graph=True)
            adapted = {key: own[key] - RATE * g for key, g in zip(own, grads, strict=True)}
            (cross_entropy(functional_call(model, adapted, query_x), query_y) / tasks).backward()
        return tuple(value.grad for value in own.values())

    return Side(ours), Side(looped)


def rows():
    return {
        name: ("a loop over tasks", functools.partial(steps, *sizes))
        for name, sizes in SETTINGS.items()
    }
