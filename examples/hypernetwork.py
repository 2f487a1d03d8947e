"""A hypernetwork that writes the LoRA factors of a masked network from a task's five samples.

It is compared with MAML on the same sine tasks. Both run their tasks under vmap.
"""

import argparse
from itertools import pairwise

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.func import grad, vmap
from torch.nn.functional import mse_loss
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="hypernetwork.png", help="where the plot goes")
args = parser.parse_args()
ITERATIONS, RATE, TEST_TASKS = (200, 5e-3, 100) if args.quick else (10_000, 1e-3, 2000)
WIDTH, RANK, HIDDEN = 40, 2, ["2.weight", "4.weight"]


def mlp(*sizes):
    layers = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Writer(nn.Module):
    """From the samples, in the rows of its input, to all factors."""

    def __init__(self):
        super().__init__()
        self.read, self.write = mlp(2, 64, 64), mlp(64, 64, 4 * RANK * WIDTH)

    def forward(self, samples):
        return self.write(self.read(samples / 3).mean(0)).view(4, RANK, WIDTH)

    def right_inverse(self, factors):
        return torch.zeros(5, 2)  # What is stored in their place.


def sample_tasks(count, queries=10):
    """Return (x, y) to adapt on and (x, y) to be scored on, for `count` sine waves."""
    amplitude = torch.empty(count, 1, 1).uniform_(0.1, 5)
    phase = torch.empty(count, 1, 1).uniform_(0, torch.pi)
    x = torch.empty(count, 5 + queries, 1).uniform_(-5, 5)
    y = amplitude * torch.sin(x - phase)
    return (x[:, :5], y[:, :5]), (x[:, 5:], y[:, 5:])


torch.manual_seed(args.seed)
model = mlp(1, WIDTH, WIDTH, WIDTH, 1)
model.register_buffer("factors", torch.zeros(4, RANK, WIDTH))
# One transform has four outputs: each factor is a slice of what the writer derives.
WRITTEN = dict.fromkeys(HIDDEN, (fr.LoRA(RANK), fr.Mask())) | {"factors": Writer()}
for index, name in enumerate(HIDDEN):
    WRITTEN[f"{name}_lora_A"] = fr.From("factors", lambda all, i=index: all[i])
    WRITTEN[f"{name}_lora_B"] = fr.From("factors", lambda all, i=index: all[2 + i].T)
MASKED = dict.fromkeys(HIDDEN, fr.Mask())


def by_hypernetwork(params, buffers, support, x):
    task = {"factors": torch.cat(support, -1)}
    return fr.reparametrize(model, (params, buffers | task), WRITTEN)(x)


def by_maml(params, buffers, support, x):
    def predict(params, x):
        return fr.reparametrize(model, (params, buffers), MASKED)(x)

    grads = grad(lambda params: mse_loss(predict(params, support[0]), support[1]))(params)
    return predict({key: value - 0.01 * grads[key] for key, value in params.items()}, x)


def error(method, params, buffers, tasks):
    support, (x, y) = tasks
    return mse_loss(vmap(method, (None, None, 0, 0))(params, buffers, support, x), y)


test_tasks, grid = sample_tasks(TEST_TASKS, queries=100), torch.linspace(-5, 5, 200)[:, None]
shown = [part[0] for part in test_tasks[0]]
for name, method, transforms in [
    ("hypernetwork", by_hypernetwork, WRITTEN),
    ("MAML", by_maml, MASKED),
]:
    torch.manual_seed(args.seed + 1)
    params, buffers = fr.init(model, transforms)
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5)
    optimizer = torch.optim.Adam(params.values(), lr=RATE, fused=True)
    for _ in trange(ITERATIONS, desc=name, leave=False, disable=None):
        optimizer.zero_grad()
        error(method, params, buffers, sample_tasks(25)).backward()
        optimizer.step()
    with torch.no_grad():
        print(f"{name}: 5-shot error {error(method, params, buffers, test_tasks):.2f}", flush=True)
        plt.plot(grid, method(params, buffers, shown, grid), label=name)

plt.plot(*[part[0] for part in test_tasks[1]], "k.", markersize=2, label="the task")
plt.plot(*shown, "ko", label="its five samples")
plt.legend()
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
