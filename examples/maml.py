"""Second-order MAML on sine regression (Finn et al. 2017), with the tasks under vmap.

One training loop serves a plain, a masked and a weight-normed network, and one that adapts only
its LoRA factors to a task.
"""

import argparse
from functools import partial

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
parser.add_argument("--plot", default="maml.png", help="where the plot goes")
args = parser.parse_args()
ITERATIONS, RATE, TEST_TASKS = (300, 1e-2, 100) if args.quick else (15_000, 1e-3, 2000)

VARIANTS = {
    "plain": {},
    "masked": {"2.weight": fr.Mask()},
    "weight-normed": dict.fromkeys(["2.weight", "4.weight"], fr.WeightNorm()),
    "LoRA only": dict.fromkeys(["0.weight", "2.weight", "4.weight"], fr.LoRA(4)),
}

torch.manual_seed(args.seed)
model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))


def sample_tasks(count, shots=5, queries=10):
    """Return (x, y) to adapt on and (x, y) to be scored on, for `count` sine waves."""
    amplitude = torch.empty(count, 1, 1).uniform_(0.1, 5)
    phase = torch.empty(count, 1, 1).uniform_(0, torch.pi)
    x = torch.empty(count, shots + queries, 1).uniform_(-5, 5)
    y = amplitude * torch.sin(x - phase)
    return (x[:, :shots], y[:, :shots]), (x[:, shots:], y[:, shots:])


def meta_loss(params, buffers, transforms, tasks, steps=1):
    """Return the mean error on the queries after `steps` steps of gradient descent on each task."""

    def loss(adapted, x, y):
        return mse_loss(fr.reparametrize(model, (params | adapted, buffers), transforms)(x), y)

    def after_adapting(support, query):
        adapted = {key: value for key, value in params.items() if "_lora_" in key} or params
        for _ in range(steps):
            grads = grad(loss)(adapted, *support)
            adapted = {key: value - 0.01 * grads[key] for key, value in adapted.items()}
        return loss(adapted, *query)

    return vmap(after_adapting)(*tasks).mean()


def gradient_error(params, buffers, transforms, h=1e-7):
    """Compare the meta-gradient with a central difference along a random direction, in float64."""
    params, buffers, tasks = fr.to((params, buffers, sample_tasks(5)), dtype=torch.float64)
    f = partial(meta_loss, buffers=buffers, transforms=transforms, tasks=tasks)
    direction = fr.apply(torch.randn_like, params)
    grads = torch.autograd.grad(f(params), list(params.values()))
    slope = sum((g * d).sum() for g, d in zip(grads, direction.values(), strict=True))
    up, down = (f({k: v + step * direction[k] for k, v in params.items()}) for step in (h, -h))
    return abs(slope / ((up - down) / (2 * h)) - 1).item()


test_tasks = sample_tasks(TEST_TASKS, queries=100)
print(f"{'5-shot MSE after':16}  0 steps   1 step  5 steps 10 steps   meta-gradient error")
for name, transforms in VARIANTS.items():
    torch.manual_seed(args.seed + 1)
    params, buffers = fr.init(model, transforms)
    if name == "masked":
        buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5)

    optimizer = torch.optim.Adam(params.values(), lr=RATE, fused=True)
    for _ in trange(ITERATIONS, desc=name, leave=False, disable=None):
        optimizer.zero_grad()
        meta_loss(params, buffers, transforms, sample_tasks(25)).backward()
        optimizer.step()

    with torch.no_grad():  # torch.func.grad still works inside.
        errors = [meta_loss(params, buffers, transforms, test_tasks, n).item() for n in range(11)]
    row = "".join(f"{errors[n]:9.2f}" for n in (0, 1, 5, 10))
    print(f"{name:16}{row}   {gradient_error(params, buffers, transforms):.0e}", flush=True)
    plt.plot(errors, marker=".", label=name)

plt.plot([1, 5, 10], [0.67, 0.38, 0.35], "kx", label="Finn et al. 2017")
plt.gca().set(xlabel="gradient steps on 5 points", ylabel="mean squared error", ylim=0)
plt.title("MAML on new sine waves")
plt.legend()
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
