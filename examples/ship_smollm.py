"""From a published language model to a small file: shrink, quantize, pack, recover, save, load.

The last step hands the result to transformers, which needs peft and compressed-tensors for it.
"""

import argparse
import os
import pydoc_data.topics
import tempfile
import timeit
from pathlib import Path

import torch
import transformers
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a tiny random model, with no download")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="a text file; by default Python's own help topics")
parser.add_argument("--steps", type=int, default=60, help="of recovery")
parser.add_argument("--out", type=Path, default="smollm", help="the folder for the result")
args = parser.parse_args()

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory profiler logs each start and stop.
torch.manual_seed(0)
topics = pydoc_data.topics.topics
text = " ".join((args.text.read_text("utf-8") if args.text else " ".join(topics.values())).split())
if args.quick:
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.tensor(list(text.encode()))
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
model.eval().requires_grad_(False)
windows = tokens[: len(tokens) // 256 * 256].view(-1, 1, 256)
if len(windows) < 32:
    parser.error(f"the text has {len(tokens)} tokens, and needs at least {32 * 256}")
held_out, calibration, training = windows[:8], list(windows[8:24]), windows[24:]


@torch.no_grad()
def perplexity(net):
    return torch.stack([net(x, labels=x).loss for x in held_out]).mean().exp()


@torch.no_grad()
def report(stage, model, originals, transforms):
    quality = perplexity(fr.reparametrize(model, originals, transforms, lazy=True))
    with tempfile.TemporaryDirectory() as folder:
        fr.save(Path(folder, "file"), originals, transforms)
        disk = Path(folder, "file").stat().st_size
    # Packed codes get a second layout at their first token. On a copy, the profile includes it.
    generate = fr.reparametrize(model, fr.clone(originals), transforms, method="generate")
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    with torch.profiler.profile(profile_memory=True) as profile:
        generate(held_out[0, :, :1], **options | {"min_new_tokens": 2, "max_new_tokens": 2})
    seconds = timeit.repeat(lambda: generate(held_out[0, :, :1], **options), number=1, repeat=3)
    per_token = min(seconds) / 16
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    extra = torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max()
    memory = fr.summary(model, originals, transforms).total.bytes + extra
    numbers = f"{quality:10.1f}{disk / 1e6:12.2f}{memory / 1e6:14.2f}{1e3 * per_token:12.0f}"
    print(f"{stage:12}{numbers}", flush=True)


print(f"{'':12}perplexity  MB on disk  MB in memory  ms a token")
report("dense", model, fr.init(model, {}, copy=False), {})

# Remove the quarter of each feed-forward layer's channels that matters least on the text.
groups = fr.prune.groups(
    model, calibration[0][:, :8], multiple_of=64, exclude=["*.self_attn", "*.norm"]
)
transforms = dict.fromkeys(groups.tensors, fr.Mask())
params, buffers = fr.init(model, transforms, copy=False)
scores = fr.prune.wanda_scores(
    model, (params, buffers), transforms, calibration, only="*.down_proj.weight"
)
buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.25, pattern=groups, scores=scores)
width = {"intermediate_size": model.config.intermediate_size * 3 // 4}
model = fr.prune.shrink(model, (params, buffers), transforms, groups, config=width)
report("shrunk", model, fr.init(model, {}, copy=False), {})

# The blocks get 4 bits with calibration, and the embedding, which is also the head, 8 without.
matrices = fr.select(model, "*_proj.weight")
transforms = dict.fromkeys(matrices, fr.Quantize(4, affine=True, per=64))
transforms["lm_head.weight"] = fr.Quantize(8)
originals = fr.init(model, transforms, copy=False)
originals, transforms = fr.compress.one_shot(
    model, originals, transforms, calibration, only=matrices, blocks="model.layers.*"
)
model = fr.skeleton(model)
report("quantized", model, originals, transforms)

originals, transforms = fr.compress.pack(model, originals, transforms)
report("packed", model, originals, transforms)

adapters = dict.fromkeys(matrices, fr.LoRA(8, 16))
originals, transforms = fr.add_transforms(model, originals, transforms, adapters)
net = fr.reparametrize(model, originals, transforms)
optimizer = torch.optim.AdamW(originals[0].values(), 1e-3)
for _ in trange(args.steps, desc="Recovering", leave=False):
    x = training[torch.randint(len(training), ())]
    optimizer.zero_grad()
    net(x, labels=x).loss.backward()
    optimizer.step()
report("recovered", model, originals, transforms)

model.config.save_pretrained(args.out)
fr.save(args.out / "packed.safetensors", originals, transforms)
config = transformers.AutoConfig.from_pretrained(args.out)
with torch.device("meta"):  # Loading needs the file and the config, and no dense weights.
    model = transformers.AutoModelForCausalLM.from_config(config)
report("loaded", model.eval(), *fr.load(args.out / "packed.safetensors"))

# For transformers, the quantized model is one folder and its adapter another.
base = fr.remove_transforms(model, originals, transforms, adapters, fold=False)
fr.interop.to_compressed_tensors(model, *base, args.out / "base")
theirs = transformers.AutoModelForCausalLM.from_pretrained(args.out / "base")
fr.interop.to_peft(theirs, originals, transforms, args.out / "adapter", task_type="CAUSAL_LM")
theirs.load_adapter(str(args.out / "adapter"))
disk = sum(file.stat().st_size for file in args.out.glob("*/*.safetensors"))
print(f"{'handed over':12}{perplexity(theirs):10.1f}{disk / 1e6:12.2f}")
