"""The benchmark's rows for a second-order MAML step on Conv4 with BatchNorm."""

import functools

import torch
from torch import nn
from torch.func import functional_call, grad
from torch.nn.functional import cross_entropy

import functional_reparam as fr
from tests.measure.benchmarks.harness import Side

WAYS, RATE = 5, 0.4
# Channels, the images' channels and side, tasks, and images of each class to adapt on and to score.
OMNIGLOT, MINI_IMAGENET = (64, 1, 28, 8, 1, 1), (32, 3, 84, 4, 1, 3)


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


def problem(width, colours, side, tasks, shots, queries, device, dtype=torch.float32):
    model, data = Conv4(width, colours, side).to(device, dtype), []
    for count in (shots, queries):
        data.append(torch.randn(tasks, WAYS * count, colours, side, side).to(device, dtype))
        data.append(torch.arange(WAYS, device=device).repeat(tasks, count))
    return model, data


def ours(model, data, chunk_size, steps=1, wrap=lambda step: step):
    params, buffers = fr.init(model, {})

    def loss(params, x, y):
        net = fr.reparametrize(model, (params, buffers), {}, return_updates=True)
        return cross_entropy(net(x)[0], y)

    @wrap
    def step(params, x, y):
        grads = grad(loss)(params, x, y)
        return {key: params[key] - RATE / steps * grads[key] for key in params}

    def task(params, x, y, query_x, query_y):
        for _ in range(steps):
            params = step(params, x, y)
        return loss(params, query_x, query_y)

    summed = fr.func.sum_grad(task, chunk_size=chunk_size)
    return Side(lambda: tuple(summed(params, *data)[0].values()))


def looped(model, data):
    def step():
        own = dict(model.named_parameters())
        model.zero_grad()
        for x, y, query_x, query_y in zip(*data, strict=True):
            inner = cross_entropy(functional_call(model, own, x), y)
            grads = torch.autograd.grad(inner, list(own.values()), create_graph=True)
            adapted = {key: own[key] - RATE * g for key, g in zip(own, grads, strict=True)}
            cross_entropy(functional_call(model, adapted, query_x), query_y).backward()
        return tuple(value.grad for value in own.values())

    return Side(step)


def with_higher(model, data, steps):
    import higher

    def step():
        model.zero_grad()
        optimizer = torch.optim.SGD(model.parameters(), RATE / steps)
        for x, y, query_x, query_y in zip(*data, strict=True):
            with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (net, inner):
                for _ in range(steps):
                    inner.step(cross_entropy(net(x), y))
                cross_entropy(net(query_x), query_y).backward()
        return tuple(value.grad for value in model.parameters())

    return Side(step)


def one_step(sizes, chunk_size, device, dtype=torch.float32):
    """Two functions that return the same meta-gradient."""
    model, data = problem(*sizes, device, dtype)
    return ours(model, data, chunk_size), looped(model, data)


def ten_steps(sizes, peer, device, dtype=torch.float32):
    model, data = problem(*sizes, device, dtype)
    other = with_higher(model, data, 10) if peer == "higher" else ours(model, data, None, 10)
    return ours(model, data, None, 10, fr.func.remat), other


def rows():
    p, four_tasks = functools.partial, (*OMNIGLOT[:3], 4, 1, 1)
    return {
        "MAML, Omniglot size, 8 tasks together": ("a loop over tasks", p(one_step, OMNIGLOT, None)),
        "MAML, mini-ImageNet size, 4 tasks": ("a loop over tasks", p(one_step, MINI_IMAGENET, 1)),
        "10 inner steps with remat": ("the same without", p(ten_steps, four_tasks, "ours")),
        "10 inner steps with remat, beside higher": ("higher", p(ten_steps, four_tasks, "higher")),
    }
