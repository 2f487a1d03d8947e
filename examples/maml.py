"""Second-order MAML on sine regression (Finn et al. 2017), with the tasks under `sum_grad`.

One training loop serves a plain, a masked and a weight-normed network, and one that adapts only
its LoRA factors to a task. A last run is implicit MAML (Rajeswaran et al. 2019) on the masked
network, with torchopt's implicit differentiation. Needs torchopt.
"""

import argparse
import os
from functools import partial
from itertools import accumulate

import matplotlib.pyplot as plt
import torch
import torchopt
from torch import nn
from torch.func import grad
from torch.nn.functional import mse_loss
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=1, help="the inner steps in training")
parser.add_argument("--chunk-size", type=int, help="the most tasks in memory; by default all")
parser.add_argument("--plot", default="maml.png", help="where the plot goes")
args = parser.parse_args()
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
ITERATIONS, RATE, TEST_TASKS = (300, 1e-2, 100) if args.quick else (15_000, 1e-3, 2000)
IMPLICIT_ITERATIONS, PULL = 10 if args.quick else 500, 50.0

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


def task_loss(params, support, query, *, buffers, transforms, steps=1):
    """Return the error on one task's queries after `steps` steps of gradient descent."""

    def loss(adapted, params, x, y):
        return mse_loss(fr.reparametrize(model, (params | adapted, buffers), transforms)(x), y)

    def descend(adapted, params, x, y):
        grads = grad(loss)(adapted, params, x, y)
        return {key: value - 0.01 * grads[key] for key, value in adapted.items()}

    # With remat, backward holds one step's graph at a time. A single step has nothing to gain.
    step = fr.func.remat(descend) if steps > 1 else descend
    adapted = {key: value for key, value in params.items() if "_lora_" in key} or params
    for _ in range(steps):
        adapted = step(adapted, params, *support)
    return loss(adapted, params, *query)


@torch.no_grad()  # torch.func.grad still works inside.
def mean_loss(params, tasks, **options):
    return fr.func.vmap(task_loss, (None, 0, 0))(params, *tasks, **options).mean().item()


def meta_gradient(params, tasks, **options):
    """Return the gradient of `mean_loss`, with the graphs of one chunk of tasks alive at a time."""
    summed = fr.func.sum_grad(task_loss, chunk_size=args.chunk_size)
    sums, losses = summed(params, *tasks, **options)
    return {key: total / len(losses) for key, total in sums.items()}


def gradient_error(params, buffers, transforms, h=1e-7):
    """Compare the meta-gradient of three steps with a central difference, in float64."""
    params, buffers, tasks = fr.to((params, buffers, sample_tasks(5)), dtype=torch.float64)
    options = {"tasks": tasks, "buffers": buffers, "transforms": transforms, "steps": 3}
    direction, grads = fr.apply(torch.randn_like, params), meta_gradient(params, **options)
    slope = sum((grads[key] * direction[key]).sum() for key in params)
    up, down = ({k: v + step * direction[k] for k, v in params.items()} for step in (h, -h))
    return abs(slope.item() * 2 * h / (mean_loss(up, **options) - mean_loss(down, **options)) - 1)


test_tasks = sample_tasks(TEST_TASKS, queries=100)
print(f"{'5-shot MSE after':16}  0 steps   1 step  5 steps 10 steps   meta-gradient error")
for name, transforms in VARIANTS.items():
    torch.manual_seed(args.seed + 1)
    params, buffers = fr.init(model, transforms)
    if name == "masked":
        buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5)

    options = {"buffers": buffers, "transforms": transforms}
    optimizer = torch.optim.Adam(params.values(), lr=RATE, fused=True)
    for _ in trange(ITERATIONS, desc=name, leave=False, disable=None):
        grads = meta_gradient(params, sample_tasks(25), steps=args.steps, **options)
        for key, param in params.items():
            param.grad = grads[key].contiguous()  # A fused optimizer needs the weight's strides.
        optimizer.step()

    errors = [mean_loss(params, test_tasks, steps=n, **options) for n in range(11)]
    row = "".join(f"{errors[n]:9.2f}" for n in (0, 1, 5, 10))
    print(f"{name:16}{row}   {gradient_error(params, buffers, transforms):.0e}", flush=True)
    plt.plot(errors, marker=".", label=name)


def adapted_implicitly(start, support, loss, steps):
    """Return the minimum of the support loss plus a pull towards `start`, as a function of `start`.

    Its gradient comes from the condition for a minimum, by conjugate gradients, and not from the
    steps. torchopt wants tuples of tensors.
    """

    def pulled(params, start):
        distance = sum((a - b).square().sum() for a, b in zip(params, start, strict=True))
        return loss(params, *support) + PULL / 2 * distance

    @torch.no_grad()
    def descend(params, start):
        for _ in range(steps):
            grads = grad(pulled)(params, start)
            params = tuple(p - g / (2 * PULL) for p, g in zip(params, grads, strict=True))
        return params

    solve = torchopt.linear_solve.solve_cg(maxiter=30, rtol=100 * torch.finfo(start[0].dtype).eps)
    root = torchopt.diff.implicit.custom_root(grad(pulled), argnums=1, solve=solve)
    return root(descend)(tuple(each.detach() for each in start), start)


def implicit_loss(params, support, query, *, buffers, steps):
    def loss(values, x, y):
        originals = dict(zip(params, values, strict=True)), buffers
        return mse_loss(fr.reparametrize(smooth, originals, VARIANTS["masked"])(x), y)

    return loss(adapted_implicitly(tuple(params.values()), support, loss, steps), *query)


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


# The condition needs a second derivative, so this network has tanh. torchopt's function is one
# that torch.func cannot enter, which is what `eager` is for.
smooth = nn.Sequential(model[0], nn.Tanh(), model[2], nn.Tanh(), model[4])
params, buffers = fr.init(smooth, VARIANTS["masked"], requires_grad=False)
buffers |= fr.prune.masks(smooth, (params, buffers), VARIANTS["masked"], 0.5)
implicit = fr.func.sum_grad(fr.func.eager(implicit_loss))
optimizer, tasks = torch.optim.Adam(params.values(), lr=1e-2), sample_tasks(TEST_TASKS // 10)
before = implicit(params, *tasks, buffers=buffers, steps=10)[1].mean()
for _ in trange(IMPLICIT_ITERATIONS, desc="implicit", leave=False, disable=None):
    for key, total in implicit(params, *sample_tasks(4), buffers=buffers, steps=10)[0].items():
        params[key].grad = total
    optimizer.step()
after = implicit(params, *tasks, buffers=buffers, steps=10)[1].mean()
print(f"implicit MAML, 5-shot MSE before and after meta-training: {before:.2f} {after:.2f}")

params, buffers, task = fr.to((params, buffers, sample_tasks(1)), dtype=torch.float64)
direction, options = fr.apply(torch.randn_like, params), {"buffers": buffers, "steps": 100}
grads = implicit(params, *task, **options)[0]
slope = sum((grads[key] * direction[key]).sum() for key in params)
moved = [{k: v + h * direction[k] for k, v in params.items()} for h in (1e-6, -1e-6)]
up, down = (implicit(each, *task, **options)[1].sum() for each in moved)
print(f"implicit meta-gradient error: {abs(slope * 2e-6 / (up - down) - 1):.0e}")
for steps in (10, 100):
    options = {"buffers": buffers, "steps": steps}
    unrolled = fr.func.sum_grad(partial(task_loss, transforms=VARIANTS["masked"]))
    peaks = [peak_bytes(partial(each, params, *task, **options)) for each in (implicit, unrolled)]
    print(f"kB for {steps} inner steps, implicit and unrolled:", *[each // 1000 for each in peaks])

plt.plot([1, 5, 10], [0.67, 0.38, 0.35], "kx", label="Finn et al. 2017")
plt.gca().set(xlabel="gradient steps on 5 points", ylabel="mean squared error", ylim=0)
plt.title("MAML on new sine waves")
plt.legend()
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
