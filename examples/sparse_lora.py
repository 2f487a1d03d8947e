"""Prune half of distilgpt2, and win its perplexity back with a LoRA that keeps the zeros.

`(LoRA, Mask)` masks the update too, so the merged model is as sparse as the pruned one. For
comparison a plain LoRA trains on the dense model with the same batches, and then loads in peft.
Needs transformers and peft.
"""

import argparse
import copy
import re
import tempfile
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import peft
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a tiny model, and no download")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="sparse_lora.png", help="where the plot goes")
parser.add_argument("--sparsity", type=float, default=0.5, help="the fraction to prune")
args = parser.parse_args()
LENGTH, STEPS, RATE = (32, 40, 1e-2) if args.quick else (128, 100, 1e-3)

# Python's reference manual, with each paragraph once and no tables. The last tenth is held out.
paragraphs = (p for topic in topics.values() for p in topic.split("\n\n") if "+--" not in p)
text = "\n".join(dict.fromkeys(re.sub(r"\s+", " ", part).strip() for part in paragraphs))

torch.manual_seed(args.seed)
if args.quick:
    tokens = torch.tensor(list(text.encode()))
    sizes = {"vocab_size": 256, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
else:
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.eval()
windows = tokens.unfold(0, LENGTH, LENGTH)
train_windows, held_out = windows.tensor_split([len(windows) * 9 // 10])
test_windows = held_out[:: len(held_out) // 16][:16]
batches = train_windows[torch.randperm(len(train_windows))][: 4 * STEPS].split(4)

if args.quick:  # The stand-in needs to know something before pruning can take it away.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for batch in train_windows[torch.randint(len(train_windows), (200, 16))]:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
model.requires_grad_(False)


@torch.no_grad()
def perplexity(net):
    losses = [net(batch, labels=batch).loss for batch in test_windows.split(4)]
    return torch.stack(losses).mean().exp().item()


def fine_tune(net, params, title):
    optimizer = torch.optim.AdamW(params.values(), lr=RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    curve = {0: perplexity(net)}
    for step in trange(1, STEPS + 1, desc=title, leave=False, disable=None):
        optimizer.zero_grad()
        net(batches[step - 1], labels=batches[step - 1]).loss.backward()
        optimizer.step()
        schedule.step()
        if step % (STEPS // 4) == 0:
            curve[step] = perplexity(net)
    print(f"{title}: perplexity {curve[0]:.1f} before, {curve[STEPS]:.1f} after", flush=True)
    plt.plot(curve.keys(), curve.values(), marker=".", label=title)


names = fr.select(model, ["*.attn.*.weight", "*.mlp.*.weight"])

transforms = dict.fromkeys(names, (fr.LoRA(8, alpha=16), fr.Mask()))
params, buffers = originals = fr.init(model, transforms, copy=False)
buffers |= fr.prune.masks(model, originals, transforms, args.sparsity)
fine_tune(fr.reparametrize(model, originals, transforms), params, f"{args.sparsity:.0%} sparse")

merged = fr.materialize(model, originals, transforms)
zeros = torch.cat([merged.get_parameter(name).flatten() == 0 for name in names])
print(f"merged: perplexity {perplexity(merged):.1f}, {zeros.sum() / len(zeros):.2%} zeros")

transforms = dict.fromkeys(names, fr.LoRA(8, alpha=16))
params, buffers = originals = fr.init(model, transforms, copy=False)
net = fr.reparametrize(model, originals, transforms)
fine_tune(net, params, "dense")

with tempfile.TemporaryDirectory() as folder:
    fr.interop.to_peft(model, originals, transforms, folder, task_type="CAUSAL_LM")
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)  # peft changes its model.
error = (theirs(test_windows[:1]).logits - net(test_windows[:1]).logits).abs().max()
print(f"in peft: perplexity {perplexity(theirs):.1f}, largest difference in a logit {error:.0e}")

plt.gca().set(xlabel="step", ylabel="held-out perplexity", yscale="log", title="LoRA of rank 8")
plt.legend()
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
