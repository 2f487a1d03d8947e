"""Tiny models, and the two trips between peft and this library."""

import copy
import json
import warnings

import peft
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import functional_reparam as fr

TOKENS = torch.tensor([[1, 5, 0, 9, 2], [3, 3, 7, 0, 10]])


def gpt2(kind=GPT2LMHeadModel, **options):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    return kind(GPT2Config(**sizes, **tokens, initializer_range=0.3, **options)).eval()


class Zoo(nn.Module):
    """Every kind of layer that peft adapts, in one forward."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4, padding_idx=0)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.line = nn.Conv1d(4, 6, 3, padding=2, dilation=2, padding_mode="circular")
        self.plane = nn.Conv2d(2, 3, (3, 2), stride=(1, 2), padding=1)
        self.cube = nn.Conv3d(1, 2, 2, bias=False)
        self.norm = nn.BatchNorm1d(16)
        self.block = nn.ModuleDict({"fc": nn.Linear(16, 5), "head": nn.Linear(5, 5)})
        self.fc = nn.Linear(5, 5)
        self.head = nn.Linear(5, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.line((x + self.attention(x, x, x)[0]).mT).unflatten(1, (2, 3))
        x = self.norm(self.cube(self.plane(x.tanh())[:, None]).flatten(1))
        return self.head(self.fc(self.block["head"](self.block["fc"](x).tanh())))


def logits(model, input=TOKENS):
    with torch.no_grad():
        output = model(input)
    return getattr(output, "logits", output)


def shake(tensors):
    """Stand in for training. Zero factors would hide most mistakes."""
    with torch.no_grad():
        for tensor in tensors:
            tensor += 0.2 * torch.randn_like(tensor)


def saved_by_peft(model, folder, **options):
    """A peft model with all that it trains changed, saved in `folder`."""
    with warnings.catch_warnings(action="ignore"):
        theirs = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 2} | options))
        shake(p for p in theirs.parameters() if p.requires_grad)
        theirs.save_pretrained(folder)
    return theirs.eval()


def loaded_by_peft(model, folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        theirs = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)
    assert not [w for w in caught if "missing" in str(w.message) or "nexpected" in str(w.message)]
    return theirs.eval()


def trained(model, transforms, also=()):
    """Originals over a frozen base, with the adapters and the tensors in `also` changed."""
    params, buffers = fr.init(model, transforms, trainable=())
    for key in list(buffers):
        if key in also or key.endswith(("_lora_A", "_lora_B", "_magnitude", "_ia3_l")):
            params[key] = buffers.pop(key).requires_grad_()
    shake(params.values())
    return params, buffers


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
