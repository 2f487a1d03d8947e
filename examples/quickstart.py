"""Train, prune, fine-tune, copy, vmap and fold a network on digits, without ever changing it."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import grad, vmap
from torch.nn.functional import cross_entropy
from tqdm import trange

import functional_reparam as fr

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(images))
x_train, x_test = (images[order].float() / 16).split(1400)
y_train, y_test = labels[order].split(1400)

model = nn.Sequential(
    nn.Linear(64, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
)
untouched = copy.deepcopy(model.state_dict())
transforms = dict.fromkeys(fr.select(model, "*.weight", types=nn.Linear), fr.Mask())
params, buffers = originals = fr.init(model, transforms)
net = fr.reparametrize(model, originals, transforms)  # Follows optimizer steps and new masks.
optimizer = torch.optim.AdamW(params.values(), lr=3e-3)


def train(steps, title):
    for _ in trange(steps, desc=title, leave=False, disable=None):
        batch = torch.randint(len(x_train), (64,))
        optimizer.zero_grad()
        cross_entropy(net(x_train[batch]), y_train[batch]).backward()
        optimizer.step()


def accuracy(network, x=x_test):
    return (network(x).argmax(-1) == y_test).float().mean()


train(1000, "dense")
print(f"dense accuracy: {accuracy(net):.1%}")


# Eight sparsities in one vmap: the masks are computed and used inside it.
def accuracy_at(sparsity):
    masks = fr.prune.masks(model, originals, transforms, sparsity, over="global")
    return accuracy(fr.reparametrize(model, (params, buffers | masks), transforms))


sparsities = torch.tensor([0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99])
for sparsity, value in zip(sparsities, vmap(accuracy_at)(sparsities), strict=True):
    print(f"  pruned to {sparsity:3.0%} with no fine-tuning: {value:.1%}")

# Prune to 90% and go on with the same optimizer. A copy taken on the way stays as it was.
buffers |= fr.prune.masks(model, originals, transforms, 0.9, over="global")
train(10, "fine-tuning")
snapshot, at_the_time = copy.deepcopy(net), net(x_test)
train(490, "fine-tuning")
print(f"90% sparse accuracy: {accuracy(net):.1%}")
print(
    f"copy from step 10: {accuracy(snapshot):.1%}, unchanged: {snapshot(x_test).equal(at_the_time)}"
)


def loss(params, x, y):
    return cross_entropy(fr.reparametrize(model, (params, buffers), transforms)(x), y)


per_sample = vmap(grad(loss), in_dims=(None, 0, 0))(params, x_train[:32], y_train[:32])["0.weight"]
on_pruned = per_sample[:, ~buffers["0.weight_mask"]].abs().max()
print(f"per-sample gradients: {tuple(per_sample.shape)}, largest on a pruned weight: {on_pruned:g}")

double = fr.to(originals, dtype=torch.float64)
in_double = fr.reparametrize(model, double, transforms)
print(f"float64 accuracy: {accuracy(in_double, x_test.double()):.1%}")

plain = fr.materialize(model, originals, transforms)
print(f"folded into a plain {type(plain).__name__}: {accuracy(plain):.1%}")
same = all(value.equal(untouched[name]) for name, value in model.state_dict().items())
print(f"the module is unchanged: {same}\n")
print(fr.summary(model, originals, transforms))
