"""An interrupted run with adapters over a frozen base, in each form that users store one.

To pin a release, run `python -m tests.pickles.training <file>` with that release installed.
"""

import copy
import sys
from dataclasses import dataclass

import torch
from torch import nn

import functional_reparam as fr


@dataclass(frozen=True)
class Doubled(fr.Transform):
    """It has the method `linear`, which releases up to 0.3.0 ran in place of `forward`."""

    def forward(self, x, own, ctx):
        return 2 * x

    def linear(self, x, own, ctx, input, bias):
        return nn.functional.linear(2 * input, x, bias)


def model():
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
    module = nn.Sequential(*layers).requires_grad_(False)
    module[4].bias.requires_grad_()
    return module


def transforms():
    return {
        "0.weight": (fr.Mask(from_zeros=True), fr.LoRA(2, init="pissa")),
        "2.weight": (Doubled(), fr.LoRA(2), fr.IA3(share={"ia3_l": "gain"})),
        "4.weight": Doubled(),
    }


def step(net, optimizer, x):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()
    return net(x).detach()


def main(path):
    torch.manual_seed(0)
    module, links, x = model(), transforms(), torch.randn(6, 4)
    originals = fr.init(module, links)
    net = fr.as_module(module, originals, links, frozen_as_parameters=False, lazy=True)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(3):
        step(net, optimizer, x)

    params, buffers = originals = fr.clone(net.originals())
    stacks = {k: torch.stack([v, -v]).detach() for k, v in params.items() if k != "4.bias"}
    rows = torch.tensor([0, 1, -1, 1, 0, 0])
    by_row = fr.reparametrize(
        module, (params | stacks, buffers), links, training=False, rows=rows, remat="0"
    )
    plain = model().eval()
    masked = dict.fromkeys(["0.weight", "2.weight"], fr.Mask())
    objects = {
        "net": net,
        "optimizer": optimizer,
        "by_row": by_row,
        "pruner": fr.prune.Pruner(plain, masked, 0.5, end=2, every=1),
        "plain": plain,
        "groups": fr.prune.groups(plain, x),
    }
    torch.save(objects, f"{path}.objects.pt")
    fr.save(f"{path}.safetensors", (originals, optimizer.state_dict()), links)
    states = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
    states = copy.deepcopy(states) | {"transforms": fr.transforms_to_json(links)}
    expected = {"x": x, "by_row": by_row(x).detach(), "next": step(net, optimizer, x)}
    torch.save(states | expected, f"{path}.states.pt")


if __name__ == "__main__":
    from tests.pickles import training  # So that the pickles name this module, and not __main__.

    training.main(sys.argv[1])
