"""A GAN with a spectral-norm critic (Miyato et al. 2018) learns a ring of eight Gaussians.

The critic's power-iteration vectors and the generator's BatchNorm statistics are state. Each call
returns its updates and the loop carries them, so neither module ever changes.
"""

import argparse
import copy

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn.functional import softplus
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="spectral_gan.png", help="where the plot goes")
parser.add_argument("--iterations", type=int, default=20, help="power iterations in each call")
args = parser.parse_args()
STEPS, BATCH = 200 if args.quick else 4000, 256

torch.manual_seed(args.seed)
angles = torch.arange(8) * torch.pi / 4
centres = 10 * torch.stack([angles.cos(), angles.sin()], dim=1)


def real(count):
    return centres[torch.randint(8, (count,))] + 0.5 * torch.randn(count, 2)


generator = nn.Sequential(
    *(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU()),
    *(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()),
    nn.Linear(64, 2),
)
critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
both = nn.ModuleList([generator, critic])
untouched = copy.deepcopy(both.state_dict())

transforms = dict.fromkeys(
    fr.select(critic, "*.weight"), fr.SpectralNorm(iterations=args.iterations)
)
g_params, g_state = fr.init(generator, {})
c_params, c_state = fr.init(critic, transforms)
first_state = dict(c_state)
generate = fr.reparametrize(generator, (g_params, g_state), {}, return_updates=True)
judge = fr.reparametrize(critic, (c_params, c_state), transforms, return_updates=True)
g_optimizer = torch.optim.Adam(g_params.values(), lr=2e-3, betas=(0.5, 0.99))
c_optimizer = torch.optim.Adam(c_params.values(), lr=2e-3, betas=(0.5, 0.99))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def spectral_norms(state):
    """Return each critic weight's true largest singular value, from a decomposition."""
    weights = fr.derive(critic, (c_params, state), transforms)
    return torch.stack([torch.linalg.matrix_norm(weights[name], ord=2) for name in transforms])


norms = []
for _ in trange(STEPS, leave=False, disable=None):
    fake, updates = generate(torch.randn(BATCH, 8))
    g_state |= updates

    scores, updates = judge(torch.cat([real(BATCH), fake.detach()]))
    c_state |= updates
    descend(c_optimizer, (softplus(-scores[:BATCH]) + softplus(scores[BATCH:])).mean())

    scores, updates = judge(fake)
    c_state |= updates
    descend(g_optimizer, softplus(-scores).mean())
    norms.append(spectral_norms(c_state))

norms = torch.stack(norms)
samples = fr.reparametrize(generator, (g_params, g_state), {}, training=False)(torch.randn(4000, 8))
distance, mode = torch.cdist(samples, centres).min(dim=1)
shares = mode[distance < 1.5].bincount(minlength=8) / len(samples)
same = all(value.equal(untouched[name]) for name, value in both.state_dict().items())
print(f"modes with over 5% of the samples: {(shares > 0.05).sum()} of 8")
print(f"samples within 3σ of a mode: {shares.sum():.1%} (real data: 98.9%)")
lowest, highest = norms.aminmax()
print(f"spectral norms over all steps: {lowest:.3f} to {highest:.3f}, mean {norms.mean():.3f}")
print(f"with the first state in place of the carried one: {spectral_norms(first_state).max():.3f}")
print(f"batches in the BatchNorm statistics: {g_state['1.num_batches_tracked']}")
print(f"the modules are unchanged: {same}")

_, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
left.scatter(*real(1000).T, s=3, label="real")
left.scatter(*samples[:1000].detach().T, s=3, label="generated")
left.set(aspect="equal", title="Samples")
left.legend(loc="center", markerscale=3)
right.plot(norms, label=list(transforms), linewidth=1)
right.set(xlabel="step", title="Largest singular value of each critic weight")
right.legend()
plt.savefig(args.plot, dpi=90)
