"""Private training (DP-SGD, Abadi et al. 2016) of a pruned network through LoRA, beside Opacus.

A network learns the digits 0 to 4 from public images and is pruned. Its LoRA factors then learn all
ten digits from private images. Opacus draws the batches and does the accounting, and `sum_grad`
clips. With the same batches and noise, `(Mask, LoRA)` must end where Opacus and peft end.
`(LoRA, Mask)` also masks the update, so the merged network stays sparse.

The noise is seeded, to compare the runs. Real private data needs a secure source of randomness.
Needs opacus and peft.
"""

import argparse
import copy
import warnings
from itertools import chain, islice, repeat

import peft
import torch
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.data_loader import DPDataLoader
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
# Each row is a budget, the expected size of a batch and the steps. Batches of 1 are often empty.
ROWS = [(8, 128, 60), (4, 1, 10)] if args.quick else [(1, 128, 240), (3, 128, 240), (8, 128, 240)]
SEEDS, RANK, MAX_NORM, DELTA = 1 if args.quick else 5, 8, 1.0, 1e-5
warnings.filterwarnings("ignore", "Secure RNG|Optimal order|Full backward hook")

torch.manual_seed(args.seed)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
order, sizes = torch.randperm(len(images)), [376, 1024, 397]
x_public, x_private, x_test = (images[order].float() / 8 - 0.6).split(sizes)
y_public, y_private, y_test = labels[order].split(sizes)
private = TensorDataset(x_private, y_private)

model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for _ in range(50):
    optimizer.zero_grad()
    cross_entropy(
        model(x_public[y_public < 5]), y_public[y_public < 5], label_smoothing=0.3
    ).backward()
    optimizer.step()
masked = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
params, buffers = fr.init(model.requires_grad_(False), masked)
masks = fr.prune.masks(model, (params, buffers), masked, 0.5)
pruned = fr.materialize(model, (params, buffers | masks), masked)


def start(links, seed):
    """Return the pruned network with new factors, as (factors, all else) and transforms."""
    torch.manual_seed(seed)
    transforms = dict.fromkeys(masked, links)
    factors, frozen = fr.init(pruned, transforms)
    return (factors, frozen | masks), transforms


def generators(seed):
    """Return the sources of the batches and of the noise."""
    return torch.Generator().manual_seed(2 * seed), torch.Generator().manual_seed(2 * seed + 1)


def train(links, seed, batch_size, steps, noise, rate):
    """Return the merged network, the budget that it has spent, and how many batches were empty."""
    (factors, frozen), transforms = start(links, seed)
    sampling, noising = generators(seed)
    loader = DPDataLoader(private, sample_rate=batch_size / len(private), generator=sampling)
    accountant, empty = RDPAccountant(), 0

    def loss(factors, x, y):
        return cross_entropy(fr.reparametrize(pruned, (factors, frozen), transforms)(x), y)

    clipped_sum = fr.func.sum_grad(loss, max_norm=MAX_NORM)
    for x, y in islice(chain.from_iterable(repeat(loader)), steps):
        # An empty batch gets its noise too, and the divisor is the expected size, not the real one.
        sums, _ = clipped_sum(factors, x, y)
        for key, total in sums.items():
            noisy = total + noise * MAX_NORM * torch.randn(total.shape, generator=noising)
            factors[key] = factors[key].detach() - rate * noisy / batch_size
        accountant.step(noise_multiplier=noise, sample_rate=loader.sample_rate)
        empty += not len(x)
    merged = fr.materialize(pruned, (factors, frozen), transforms)
    return merged, accountant.get_epsilon(DELTA), empty


def train_with_opacus(seed, batch_size, steps, noise, rate):
    """Return the merged network and the budget that it has spent, from the same first factors."""
    (factors, _), _ = start(fr.LoRA(RANK), seed)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["0", "2"])
    adapted = peft.get_peft_model(copy.deepcopy(pruned), config)
    trained = [param for param in adapted.parameters() if param.requires_grad]
    for param, factor in zip(trained, factors.values(), strict=True):
        param.detach().copy_(factor.detach())
    (sampling, noising), engine = generators(seed), PrivacyEngine(accountant="rdp")
    net, optimizer, loader = engine.make_private(
        module=adapted.train(),
        optimizer=torch.optim.SGD(trained, rate),
        data_loader=DataLoader(private, batch_size, generator=sampling),
        noise_multiplier=noise,
        max_grad_norm=MAX_NORM,
        noise_generator=noising,
    )
    for x, y in islice(chain.from_iterable(repeat(loader)), steps):
        optimizer.zero_grad()
        cross_entropy(net(x), y).backward()
        optimizer.step()
    return net.to_standard_module().merge_and_unload(), engine.get_epsilon(DELTA)


def accuracy(net):
    return 100 * (net(x_test).argmax(-1) == y_test).float().mean()


def weights(net):
    return torch.cat([net.get_parameter(name).detach().flatten() for name in masked])


print(f"before private training: {accuracy(pruned):.1f}%")
for epsilon, batch_size, steps in ROWS:
    budget = {"target_epsilon": epsilon, "target_delta": DELTA, "steps": steps}
    noise = get_noise_multiplier(sample_rate=batch_size / len(private), **budget)
    options = batch_size, steps, noise, batch_size / 128 / noise  # More noise needs smaller steps.
    seeds = range(args.seed, args.seed + SEEDS)
    arms = {
        "Opacus and peft": [train_with_opacus(seed, *options) for seed in seeds],
        "(Mask, LoRA)": [train((fr.Mask(), fr.LoRA(RANK)), seed, *options) for seed in seeds],
        "(LoRA, Mask)": [train((fr.LoRA(RANK), fr.Mask()), seed, *options) for seed in seeds],
    }
    for arm, runs in arms.items():
        found = torch.stack([accuracy(net) for net, *_ in runs])
        zeros = (weights(runs[0][0]) == 0).float().mean()
        print(
            f"epsilon {epsilon}, {arm}: {found.mean():.1f}% ±{found.std(correction=0):.1f}, "
            f"spent {runs[0][1]:.3f}, {zeros:.0%} zeros"
        )
    pairs = list(zip(arms["Opacus and peft"], arms["(Mask, LoRA)"], strict=True))
    gap = max((weights(theirs[0]) - weights(ours[0])).abs().max() for theirs, ours in pairs)
    print(
        f"epsilon {epsilon}, largest difference from Opacus in a weight: {gap:.0e}, "
        f"with noise {noise:.2f} and {sum(ours[2] for _, ours in pairs)} empty batches",
        flush=True,
    )
