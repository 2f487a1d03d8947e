"""A weight-dropped, weight-normed LSTM that learns Python's reference manual, letter by letter.

It trains, evaluates, is copied, resumes from a checkpoint bit for bit, and gives per-sample
gradients. The module is a plain one around `nn.LSTM`, and never changes.
"""

import argparse
import copy
import math
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.func import grad, vmap
from torch.nn.functional import cross_entropy
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="char_rnn.png", help="where the plot goes")
args = parser.parse_args()
WIDTH, LENGTH, EPOCHS, STEPS = (48, 32, 4, 30) if args.quick else (256, 64, 10, 200)

# Topics quote each other, so keep each paragraph once, and no tables. Every tenth is held out.
paragraphs = (p for topic in topics.values() for p in topic.split("\n\n") if "+--" not in p)
paragraphs = list(dict.fromkeys(re.sub(r"\s+", " ", part).strip() + "\n" for part in paragraphs))
alphabet = sorted(set("".join(paragraphs)))
codes = {letter: code for code, letter in enumerate(alphabet)}
train_text = torch.tensor([codes[c] for n, part in enumerate(paragraphs) if n % 10 for c in part])
test_text = torch.tensor([codes[c] for part in paragraphs[::10] for c in part])
train_windows = train_text.unfold(0, LENGTH + 1, 1)
test_windows = test_text.unfold(0, LENGTH + 1, LENGTH)


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(alphabet), 32)
        self.lstm = nn.LSTM(32, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, len(alphabet))

    def forward(self, letters):
        return self.head(self.lstm(self.embed(letters))[0])


def bits(net, windows):
    """Return the mean loss on the next character, in bits."""
    return cross_entropy(net(windows[:, :-1]).mT, windows[:, 1:]) / math.log(2)


def train(net, optimizer, steps):
    for _ in trange(steps, leave=False, disable=None):
        optimizer.zero_grad()
        bits(net, train_windows[torch.randint(len(train_windows), (32,))]).backward()
        optimizer.step()


torch.manual_seed(args.seed)
model = CharModel()
transforms = {
    "lstm.weight_ih_l0": fr.WeightNorm(),
    "lstm.weight_hh_l0": (fr.WeightNorm(), fr.Dropout(0.3)),  # One draw for all time steps.
}
params, buffers = originals = fr.init(model, transforms)
training = fr.reparametrize(model, originals, transforms, training=True)
evaluating = fr.reparametrize(model, originals, transforms, training=False)
optimizer = torch.optim.Adam(params.values(), lr=5e-3)

frequency = (train_text.bincount(minlength=len(alphabet)) + 1) / (len(train_text) + len(alphabet))
print(f"{len(train_text):,} characters to train on, {len(test_text):,} held out")
print(f"letter frequencies alone: {-frequency[test_text].log2().mean():.2f} bits a character")
curve = []
for epoch in range(1, EPOCHS + 1):
    train(training, optimizer, STEPS)
    seen = train_windows[:: len(train_windows) // len(test_windows)]
    with torch.no_grad():
        curve.append([bits(evaluating, windows).item() for windows in (seen, test_windows)])
    print(f"step {epoch * STEPS:4}: train {curve[-1][0]:.2f}, held out {curve[-1][1]:.2f} bits")

sample = test_windows[:8]
for mode, net in {"training": training, "eval": evaluating}.items():
    print(f"two calls in {mode} mode agree: {bits(net, sample).equal(bits(net, sample))}")

# Copy and save, train on, and then repeat those steps from the file.
twin, before = copy.deepcopy(evaluating), bits(evaluating, sample)
with tempfile.TemporaryDirectory() as folder:
    run = {"originals": originals, "adam": optimizer.state_dict(), "rng": torch.get_rng_state()}
    fr.save(Path(folder, "run.safetensors"), run, transforms)
    run, loaded_transforms = fr.load(Path(folder, "run.safetensors"))
train(training, optimizer, 10)
for name, net in {"the network": evaluating, "its copy": twin}.items():
    print(f"ten more steps changed {name}: {not bits(net, sample).equal(before)}")

resumed, _ = run["originals"]
optimizer = torch.optim.Adam(resumed.values())
optimizer.load_state_dict(run["adam"])
torch.set_rng_state(run["rng"])
train(fr.reparametrize(model, run["originals"], loaded_transforms, training=True), optimizer, 10)
print(f"resumed bit for bit: {all(resumed[key].equal(params[key]) for key in params)}")


def loss(params, window):
    return bits(
        fr.reparametrize(model, (params, buffers), transforms, training=False), window[None]
    )


per_sample = vmap(grad(loss), in_dims=(None, 0))(params, sample)
error = 0.0
for n, window in enumerate(sample):
    expected = torch.autograd.grad(loss(params, window), list(params.values()))
    for key, value in zip(params, expected, strict=True):
        error = max(error, (per_sample[key][n] - value).abs().max().item())
shape = tuple(per_sample["lstm.weight_hh_l0"].shape)
print(f"per-sample gradients: {shape}, largest difference from a loop: {error:.0e}")

plt.plot(range(STEPS, EPOCHS * STEPS + 1, STEPS), curve, marker=".", label=["train", "held out"])
plt.gca().set(xlabel="step", ylabel="bits a character", title="A weight-dropped LSTM")
plt.legend()
plt.savefig(args.plot, dpi=90, bbox_inches="tight")
