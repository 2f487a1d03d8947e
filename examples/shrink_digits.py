"""Prune a residual network's channels gradually, cut them out, and measure what that buys.

Each size is compared with a network of the same widths that is trained from scratch for as long.
"""

import argparse
import copy
import timeit

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="shrink_digits.png", help="where the plot goes")
args = parser.parse_args()
STEPS, WIDTH, SHARES = (60, 16, [0.5]) if args.quick else (500, 32, [0.5, 0.75, 0.85, 0.92])

torch.manual_seed(args.seed)
digits, order = load_digits(), torch.randperm(1797)
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
labels = torch.tensor(digits.target)[order]
test_x, test_y, train_x, train_y = images[:600], labels[:600], images[600:], labels[600:]


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(convolution(width, width), nn.ReLU(), convolution(width, width))

    def forward(self, x):
        return (x + super().forward(x)).relu()


def train(net, steps, pruner=None):
    optimizer = torch.optim.AdamW(net.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        with pruner.step(net, optimizer, step) if pruner else torch.enable_grad():
            batch = torch.randint(len(train_x), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(train_x[batch]), train_y[batch]).backward()
            optimizer.step()
        schedule.step()
    return net.eval()


@torch.no_grad()
def report(name, net):
    accuracy = 100 * (net(test_x).argmax(1) == test_y).float().mean().item()
    milliseconds = 1e3 * min(timeit.repeat(lambda: net(test_x), number=1, repeat=9))
    size = sum(map(torch.numel, net.parameters()))
    print(f"{name}: {size} parameters, {milliseconds:.1f} ms, {accuracy:.1f}% right", flush=True)
    return milliseconds, accuracy


model = nn.Sequential(
    *(convolution(1, WIDTH), nn.ReLU(), Residual(WIDTH)),
    *(convolution(WIDTH, 2 * WIDTH, 2), nn.ReLU(), Residual(2 * WIDTH)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * WIDTH, 10)),
)
curves = {"pruned and shrunk": [report("dense", train(model, STEPS))], "from scratch": []}
groups = fr.prune.groups(model, test_x[:2])
transforms = dict.fromkeys(groups.tensors, fr.Mask())
for share in SHARES:
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    pruner = fr.prune.Pruner(model, transforms, share, end=STEPS // 2, every=10, pattern=groups)
    train(net, STEPS, pruner)
    small = fr.prune.shrink(model, net.originals(), transforms, groups)
    curves["pruned and shrunk"].append(report(f"{share:.0%} pruned", small))

    scratch = copy.deepcopy(small)
    for layer in scratch.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    curves["from scratch"].append(report(f"{share:.0%} from scratch", train(scratch, 2 * STEPS)))

for name, points in curves.items():
    plt.semilogx(*zip(*points, strict=True), marker="o", label=name)
plt.gca().set(xlabel="measured milliseconds for 600 images", ylabel="test accuracy, %")
plt.minorticks_off()
plt.xticks([1, 3, 10, 30, 100], [1, 3, 10, 30, 100])
plt.legend()
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
