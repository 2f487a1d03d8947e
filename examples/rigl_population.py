"""A population of sparse networks on digits trains with RigL (Evci et al. 2020) in one vmap.

Each member has its own sparsity, weights, masks and batches. The run is saved on the way, and a
second run that knows only the file must end with the same bits. A control keeps the first masks.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from optree import tree_leaves, tree_map
from sklearn.datasets import load_digits
from torch import nn
from torch.func import grad, vmap
from torch.nn.functional import cross_entropy
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="rigl_population.png", help="where the plot goes")
args = parser.parse_args()
SEEDS, WIDTH, STEPS, EVERY = (2, 100, 80, 10) if args.quick else (5, 300, 3000, 100)
SPARSITIES = [0.9, 0.95] if args.quick else [0.9, 0.95, 0.98, 0.99]
STOP = STEPS // 2 + 7  # Between two regrowths.

torch.manual_seed(args.seed)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(images))
x_train, x_test = (images[order].float() / 8 - 0.6).split(1400)
y_train, y_test = labels[order].split(1400)


def make_model():
    return nn.Sequential(
        nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 100), nn.ReLU(), nn.Linear(100, 10)
    )


model = make_model()
transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())


def new_member(sparsity):
    """Return random masks in which small layers are denser, over weights scaled to suit them."""
    params, buffers = originals = fr.init(make_model(), transforms, requires_grad=False)
    three = model, originals, transforms
    shares = fr.prune.erk(*three, sparsity)
    buffers |= fr.prune.masks(*three, shares, scores=fr.prune.random_scores(*three))
    params |= {name: params[name] * (6 / (1 - share)) ** 0.5 for name, share in shares.items()}
    return originals


def loss(net, batch):
    return cross_entropy(net(x_train[batch]), y_train[batch])


def train(run, transforms, until, regrow=0.3):
    """Return the run after `until` steps. It is a dict of all that a step depends on."""
    # The masks are sparse already, so the pruner has only to move them.
    pruner = fr.prune.Pruner(model, transforms, 0.0, end=STEPS * 3 // 4, every=EVERY, regrow=regrow)

    def objective(params, buffers, batch):
        return loss(fr.reparametrize(model, (params, buffers), transforms), batch)

    def dense_gradients(originals, batch):
        return fr.prune.gradient_scores(model, originals, transforms, [batch], loss, progress=False)

    def step(originals, velocity, batch, done):
        params, buffers = originals
        velocity = tree_map(lambda v, g: 0.9 * v + g, velocity, grad(objective)(*originals, batch))
        params = tree_map(lambda p, v: p - 0.03 * v, params, velocity)
        scores = partial(dense_gradients, batch=batch)
        return pruner.update((params, buffers), done, velocity, grow_scores=scores)

    originals, velocity = run["originals"], run["velocity"]
    generator = torch.Generator().set_state(run["rng"])
    for done in trange(run["step"] + 1, until + 1, leave=False, disable=None):
        batches = torch.randint(len(x_train), (len(SPARSITIES) * SEEDS, 64), generator=generator)
        originals, velocity = vmap(step)(originals, velocity, batches, done=done)
    state = {"originals": originals, "velocity": velocity}
    return state | {"rng": generator.get_state(), "step": until}


def accuracy(originals):
    logits = fr.reparametrize(model, originals, transforms)(x_test)
    return 100 * (logits.argmax(-1) == y_test).float().mean()


members = [new_member(sparsity) for sparsity in SPARSITIES for _ in range(SEEDS)]
first = tree_map(lambda *leaves: torch.stack(leaves), *members)
start = {"originals": first, "velocity": tree_map(torch.zeros_like, first[0])}
start |= {"rng": torch.get_rng_state(), "step": 0}

whole = train(start, transforms, STEPS)
with tempfile.TemporaryDirectory() as folder:
    fr.save(Path(folder, "run.safetensors"), train(start, transforms, STOP), transforms)
    resumed = train(*fr.load(Path(folder, "run.safetensors")), STEPS)
pairs = zip(tree_leaves(resumed), tree_leaves(whole), strict=True)
same = all(torch.equal(torch.as_tensor(one), torch.as_tensor(other)) for one, other in pairs)
print(f"stopped after {STOP} of {STEPS} steps, and resumed bit for bit: {same}")

arms = {"RigL": whole, "fixed masks": train(start, transforms, STEPS, regrow=0.0)}
found = {arm: vmap(accuracy)(run["originals"]).view(-1, SEEDS) for arm, run in arms.items()}
masks = whole["originals"][1]
reached = vmap(fr.prune.sparsity)(masks).view(-1, SEEDS)
overlap = vmap(fr.prune.overlap)(masks, first[1]).view(-1, SEEDS)
print("sparsity", *(f"{arm:>14}" for arm in arms), "  overlap with the first masks")
for row in range(len(SPARSITIES)):
    cells = (
        f"{each[row].mean():7.1f}% ±{each[row].std(correction=0):4.1f}" for each in found.values()
    )
    print(f"{reached[row].mean():8.1%}", *cells, f"  {overlap[row].mean():.2f}")

kept = [round(100 * (1 - sparsity)) for sparsity in SPARSITIES]
for arm, each in found.items():
    plt.plot(kept, each.mean(1), marker=".", label=arm)
    plt.fill_between(kept, each.amin(1), each.amax(1), alpha=0.2)
plt.gca().set(xscale="log", xlabel="weights kept (%)", ylabel="test accuracy (%)")
plt.gca().invert_xaxis()
plt.xticks(kept, map(str, kept))
plt.minorticks_off()
plt.title(f"Sparse training on digits: mean and range of {SEEDS} seeds")
plt.legend(loc="lower left")
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
