"""Masks with sharing, `From`, derived masks, experts and RNNs, alone and in pairs."""

import torch
from torch import nn

import functional_reparam as fr


class Mixed(nn.Module):
    """Every size is 4, so that no mix-up shows as a wrong shape."""

    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Linear(4, 4), nn.Linear(4, 4)
        self.rnn = nn.RNN(4, 4, bidirectional=True)
        self.up, self.down = (nn.Parameter(torch.randn(4, 4, 4) / 2) for _ in range(2))

    def forward(self, x):
        x = self.rnn(self.one(x).tanh())[0].unflatten(-1, (2, 4)).sum(-2)
        return self.two(((x @ self.up.mT).tanh() @ self.down.mT).mean(0))


def flipped(x):
    return x.mT


EXPERTS = fr.Layout(1, 2, batch_dims=1)
OWN, BOTH = fr.Mask(), fr.Mask(share="both")
STACK, STACKS = fr.Mask(layout=EXPERTS), fr.Mask(layout=EXPERTS, share="both")
HH, BACK = "rnn.weight_hh_l0", "rnn.weight_hh_l0_reverse"

# The first tensor of each is the one that is pruned.
PAIRINGS = {
    "shared": {"two.weight": BOTH, "one.weight": BOTH},
    "From": {"one.weight": OWN, "two.weight": fr.From("one.weight", torch.t)},
    "derived": {
        "one.weight": OWN,
        "two.weight": OWN,
        "two.weight_mask": fr.From("one.weight_mask", torch.t),
    },
    "experts": {"up": STACK},
    "RNN": {HH: OWN},
    "shared, From": {"one.weight": BOTH, HH: BOTH, "two.weight": fr.From("one.weight", torch.t)},
    "shared, derived": {
        "one.weight": OWN,
        "two.weight": BOTH,
        HH: BOTH,
        "both_mask": fr.From("one.weight_mask", torch.t),
    },
    "shared, experts": {"one.weight": BOTH, "up": STACKS},
    "shared, RNN": {HH: BOTH, BACK: BOTH},
    "From, derived": {
        "one.weight": OWN,
        "two.weight": OWN,
        "two.weight_mask": fr.From("one.weight_mask", torch.t),
        HH: fr.From("two.weight"),
    },
    "From, experts": {"up": STACK, "down": fr.From("up", flipped)},
    "From, RNN": {HH: OWN, BACK: fr.From(HH, torch.t)},
    "derived, experts": {"up": STACK, "down": STACK, "down_mask": fr.From("up_mask", flipped)},
    "derived, RNN": {HH: OWN, BACK: OWN, f"{BACK}_mask": fr.From(f"{HH}_mask", torch.t)},
    "experts, RNN": {"up": STACK, HH: OWN},
    "a chain on a factor": {"one.weight": (OWN, fr.LoRA(2)), "one.weight_lora_A": torch.tanh},
}


class Pairing:
    def __init__(self, name):
        self.model, self.transforms = Mixed().double(), PAIRINGS[name]
        self.pruned = list(self.transforms)[: 2 if name == "experts, RNN" else 1]

    def dense(self):
        return self.model, fr.init(self.model, self.transforms), self.transforms

    def sparse(self):
        three = self.dense()
        three[1][1].update(fr.prune.masks(*three, 0.5, only=self.pruned))
        return three
