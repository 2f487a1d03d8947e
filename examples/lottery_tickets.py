"""Lottery tickets on digits (Frankle and Carbin 2019), with all seeds and controls in one vmap.

Each round trains the networks, prunes the tickets' smallest weights and rewinds the rest to their
first values. One control gets the ticket's mask with new weights, and the other the ticket's first
weights with its mask shuffled within each layer.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from optree import tree_map
from sklearn.datasets import load_digits
from torch import nn
from torch.func import vmap
from torch.nn.functional import cross_entropy
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="lottery_tickets.png", help="where the plot goes")
args = parser.parse_args()
SEEDS, ROUNDS, STEPS, RATE = (2, 4, 80, 1e-2) if args.quick else (5, 20, 1000, 1.2e-3)
# As in the paper, a round of the full run prunes a fifth of what is left. The last leaves 1.2%.
SPARSITIES = [1 - 0.8 ** (20 * n / ROUNDS) for n in range(ROUNDS + 1)]
ARMS = ["ticket", "re-initialised", "shuffled mask"]

torch.manual_seed(args.seed)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(images))
x_train, x_test = (images[order].float() / 16).split(1400)
y_train, y_test = labels[order].split(1400)


def make_model():
    return nn.Sequential(
        nn.Linear(64, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    )


model = make_model()
transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())


def new_networks():
    members = [fr.init(make_model(), transforms, requires_grad=False) for _ in range(SEEDS)]
    return tree_map(lambda *leaves: torch.stack(leaves), *members)


def logits(originals, x):
    return fr.reparametrize(model, originals, transforms)(x)


def loss(originals, x, y):
    return cross_entropy(logits(originals, x), y)


def train(arms):
    """Train all seeds of all arms at once. Return them, stacked as (arm × seed, ...)."""
    params, _ = originals = tree_map(lambda *leaves: torch.cat(leaves), *arms)
    leaves = [value.requires_grad_() for value in params.values()]
    optimizer = torch.optim.Adam(leaves, lr=RATE, fused=True)
    for _ in trange(STEPS, leave=False, disable=None):
        batch = torch.randint(len(x_train), (60,))
        optimizer.zero_grad()
        vmap(loss, (0, None, None))(originals, x_train[batch], y_train[batch]).sum().backward()
        optimizer.step()
    return originals


def prune(originals, sparsity):
    return fr.prune.masks(model, originals, transforms, sparsity, over="global")


first, _ = tickets = new_networks()
history = []
print("sparsity", *(f"{arm:>16}" for arm in ARMS))
for sparsity in SPARSITIES:
    masks = vmap(prune)(tickets, sparsity=sparsity)
    shuffled = vmap(fr.prune.shuffle, randomness="different")(masks)
    trained = train([(first, masks), (new_networks()[0], masks), (first, shuffled)])
    tickets = fr.apply(lambda leaf: leaf[:SEEDS], trained)

    correct = vmap(logits, (0, None))(trained, x_test).argmax(-1) == y_test
    accuracy = 100 * correct.float().mean(-1).view(len(ARMS), SEEDS)
    history.append(accuracy)
    cells = (f"{arm.mean():9.1f}% ±{arm.std(correction=0):4.1f}" for arm in accuracy)
    print(f"{fr.prune.sparsity(masks):8.1%}", *cells, flush=True)

kept = [100 * (1 - sparsity) for sparsity in SPARSITIES]
for arm, accuracy in zip(ARMS, torch.stack(history, dim=-1), strict=True):
    plt.plot(kept, accuracy.mean(0), marker=".", label=arm)
    plt.fill_between(kept, accuracy.amin(0), accuracy.amax(0), alpha=0.2)
plt.gca().set(xscale="log", xlim=(110, 1.1), ylim=(80, 100))
plt.gca().set(xlabel="weights kept (%)", ylabel="test accuracy (%)")
plt.xticks([100, 50, 20, 10, 5, 2, 1.2], ["100", "50", "20", "10", "5", "2", "1.2"])
plt.title(f"Lottery tickets on digits: mean and range of {SEEDS} seeds")
plt.legend(loc="lower left")
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
