"""The ways in which weights share tensors."""

import torch
from torch import nn
from torch.nn import functional as F

import functional_reparam as fr

BOTH = ["0.weight", "2.weight"]


def unit(a):
    return a / a.norm(dim=1, keepdim=True)


CASES = {
    "a factor": (
        dict.fromkeys(BOTH, fr.LoRA(2, share={"lora_A": "A"})),
        lambda t: [t[n] + t[f"{n}_lora_B"] @ t["A"] for n in BOTH],
    ),
    "an input": (
        dict.fromkeys(BOTH, fr.LowRank(2, share={"right": "R"})),
        lambda t: [t[f"{n}_left"] @ t["R"] for n in BOTH],
    ),
    "a module": (
        dict.fromkeys(BOTH, fr.as_transform(nn.Linear(4, 4).double(), share="hyper")),
        lambda t: [F.linear(t[n], t["hyper_weight"], t["hyper_bias"]) for n in BOTH],
    ),
    "a transpose": (
        {"0.weight": fr.Sphere(), "2.weight": fr.From("0.weight", torch.t)},
        lambda t: [unit(t["0.weight"]), unit(t["0.weight"]).T],
    ),
    "a later source, and a link after": (
        {"0.weight": (fr.From("2.weight"), fr.LoRA(1))},
        lambda t: [t["2.weight"] + t["0.weight_lora_B"] @ t["0.weight_lora_A"], t["2.weight"]],
    ),
    "two sources": (
        {"2.weight": fr.From(("0.weight", "0.bias"), torch.add)},
        lambda t: [t["0.weight"], t["0.weight"] + t["0.bias"]],
    ),
    "a chain on a factor": (
        {"0.weight": fr.LoRA(2), "0.weight_lora_A": fr.Sphere()},
        lambda t: [
            t["0.weight"] + t["0.weight_lora_B"] @ unit(t["0.weight_lora_A"]),
            t["2.weight"],
        ],
    ),
    "a chain on a shared factor": (
        dict.fromkeys(BOTH, fr.LoRA(2, share={"lora_A": "A"})) | {"A": fr.LowRank(1)},
        lambda t: [t[n] + t[f"{n}_lora_B"] @ t["A_left"] @ t["A_right"] for n in BOTH],
    ),
    "a factor from a factor": (
        dict.fromkeys(BOTH, fr.LoRA(2))
        | {"0.weight_lora_A": fr.From("2.weight_lora_A", torch.neg)},
        lambda t: [
            t[n] + sign * t[f"{n}_lora_B"] @ t["2.weight_lora_A"]
            for n, sign in zip(BOTH, (-1, 1), strict=True)
        ],
    ),
    "vera": (
        dict.fromkeys(BOTH, fr.VeRA(3)),
        lambda t: [
            t[n]
            + (t[f"{n}_vera_lambda_b"].diag() @ t["vera_B"])
            @ (t[f"{n}_vera_lambda_d"].diag() @ t["vera_A"])
            for n in BOTH
        ],
    ),
}
