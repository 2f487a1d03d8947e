"""Finding wrong labels by their self-influence on a pruned network (TracIn, Pruthi et al. 2020).

A tenth of the labels of scikit-learn's digits are flipped. A sample's self-influence is its squared
gradient norm, summed over checkpoints: how much it had to pull the network towards its own label.
The baseline ranks by the loss, at the end of training or summed over the same checkpoints.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--plot", help="an image file for the curves")
args = parser.parse_args()
SEEDS, EPOCHS = (1, 60) if args.quick else (5, 150)

images, labels = map(torch.tensor, load_digits(return_X_y=True))
x, tenth = images.float() / 8 - 0.6, len(images) // 10


def rankings(seed):
    """Return, for each way to rank, whether each sample is flipped, from the most suspect down."""
    torch.manual_seed(seed)
    is_flipped = torch.randperm(len(x)) < tenth
    y = torch.where(is_flipped, (labels + torch.randint(1, 10, labels.shape)) % 10, labels)
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    params, buffers = fr.init(model, transforms)
    optimizer = torch.optim.Adam(params.values(), 3e-3)

    def loss(params, x, y):
        return cross_entropy(fr.reparametrize(model, (params, buffers), transforms)(x), y)

    of_each = fr.func.per_sample_grad(loss)
    influence = summed_loss = torch.zeros(len(x))
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            loss(params, x[batch], y[batch]).backward()
            optimizer.step()
        if epoch == 5:
            buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.7)
        if epoch % 10 == 0:
            gradients, losses = of_each(params, x, y)
            influence, summed_loss = influence + gradients.norms() ** 2, summed_loss + losses
    scores = {"self-influence": influence, "summed loss": summed_loss, "final loss": losses}
    return {name: is_flipped[score.argsort(descending=True)] for name, score in scores.items()}


runs = [rankings(seed) for seed in range(SEEDS)]
print(f"of {tenth} flipped labels, the top tenth holds")
for name in runs[0]:
    found = torch.stack([run[name] for run in runs]).cumsum(1).float()
    top = found[:, tenth - 1]
    print(f"{name}: {top.mean():.1f} ±{top.std(correction=0):.1f}")
    plt.plot(100 * torch.arange(1, len(x) + 1) / len(x), 100 * found.mean(0) / tenth, label=name)
if args.plot:
    plt.gca().set(xlim=(0, 40), xlabel="samples checked, %", ylabel="flipped labels found, %")
    plt.legend()
    plt.savefig(args.plot, dpi=100, bbox_inches="tight")
