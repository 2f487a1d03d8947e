"""Prune half of distilgpt2's block weights in four ways, and compare perplexities.

    python examples/prune_distilgpt2.py [--text FILE] [--quick]

The start of the text calibrates Wanda, and what follows it is held out for the perplexity.
"""

import argparse
import codecs
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import functional_reparam as fr

MODEL = "distilbert/distilgpt2"
WINDOWS = 16  # At most so many to calibrate, and as many to evaluate.


def read(path: Path | None) -> str:
    """A UTF-8 or UTF-16 file, or else the language reference that ships with Python."""
    if path is None:
        return " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return path.read_text("utf-16" if wide else "utf-8-sig")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    args = parser.parse_args()
    torch.manual_seed(0)
    try:
        text = read(args.text)[:200_000]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 or UTF-16 text: {error}")

    if args.quick:
        sizes = {"vocab_size": 256, "n_embd": 16, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        tokens, length = list(text.encode()), 16
    else:
        model = GPT2LMHeadModel.from_pretrained(MODEL)
        tokens, length = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids, 128
    count = min(WINDOWS, len(tokens) // (2 * length))
    if not count:
        parser.error(f"{args.text} has {len(tokens)} tokens, but {2 * length} are needed")
    calibration, held_out = torch.tensor(tokens[: 2 * count * length]).view(2, count, 1, length)

    names = fr.select(model, ["*.attn.c_*.weight", "*.mlp.c_*.weight"])
    transforms = dict.fromkeys(names, fr.Mask())
    params, buffers = fr.init(model, transforms, requires_grad=False)
    dense = (model, (params, buffers), transforms)

    wanda = fr.prune.wanda_scores(*dense, list(calibration))
    two_of_four = fr.prune.NofM(2, 4)
    methods = {
        "dense": fr.prune.current_masks(*dense),
        "magnitude": fr.prune.masks(*dense, 0.5),
        "Wanda": fr.prune.masks(*dense, 0.5, scores=wanda, over="output"),
        "magnitude 2:4": fr.prune.masks(*dense, pattern=two_of_four),
        "Wanda 2:4": fr.prune.masks(*dense, scores=wanda, pattern=two_of_four),
    }

    print(f"{'method':15}{'sparsity':>9}{'perplexity':>12}")
    for title, masks in methods.items():
        pruned = fr.materialize(model, (params, buffers | masks), transforms).eval()
        with torch.no_grad():
            losses = [
                torch.nn.functional.cross_entropy(pruned(ids).logits[0, :-1], ids[0, 1:])
                for ids in tqdm(held_out, desc=title, leave=False)
            ]
        print(f"{title:15}{fr.prune.sparsity(masks):9.0%}{torch.stack(losses).mean().exp():12.1f}")


if __name__ == "__main__":
    main()
