"""The benchmark's rows for a packed Llama, with its tied head packed too, through `generate`."""

import copy
import functools

import torch

import functional_reparam as fr
from functional_reparam.compress import _cache
from tests.measure.benchmarks.harness import Side
from tests.measure.benchmarks.workloads import llama

TOKENS = 16


def generating(generate, stored, prompt, device):
    """A step makes `TOKENS` tokens from one, or one from a longer prompt."""
    ids, count = torch.arange(3, 3 + prompt, device=device)[None], TOKENS if prompt == 1 else 1
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return Side(lambda: generate(ids, **options, pad_token_id=0), stored)


@functools.cache
def dense(device):
    return llama()[0].to(device).requires_grad_(False)


def counting_layouts(originals):
    """Yield the stored tensors, and drop the kernels' layouts, so that the peak includes them."""
    yield from (originals[0] | originals[1]).values()
    _cache._ENTRIES.clear()


def ours(bits, dtype, prompt, device, rank=0):
    model = copy.deepcopy(dense(device)).to(dtype)
    blocks = fr.select(model, "*_proj.weight")
    link = fr.compress.Packed(4, affine=True, per=64) if bits == 4 else fr.compress.Packed(bits)
    transforms = dict.fromkeys([*blocks, "lm_head.weight"], link)
    transforms |= dict.fromkeys(blocks, (link, fr.LoRA(rank))) if rank else {}
    originals = fr.init(model, transforms)
    generate = fr.reparametrize(fr.skeleton(model), originals, transforms, method="generate")
    return generating(generate, counting_layouts(originals), prompt, device)


def over_dense(bits, dtype, prompt, rank, device):
    model = dense(device)
    peer = generating(model.generate, model.parameters(), prompt, device)
    return ours(bits, dtype, prompt, device, rank), peer


def over_torchao(device):
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    model = copy.deepcopy(dense(device)).bfloat16()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=64))
    stored = [p for p in model.parameters() if not hasattr(p, "qdata")]
    stored += [
        t for p in model.parameters() if hasattr(p, "qdata") for t in (p.qdata, p.scale_and_zero)
    ]
    return ours(4, torch.bfloat16, 1, device), generating(model.generate, stored, 1, device)


def one_shot(device):
    """Neither side counts the model, so the memory is what each needs beyond it."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=24, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device).requires_grad_(False)
    transforms = dict.fromkeys(fr.select(model, "*_proj.weight"), fr.Quantize(4))
    three = model, fr.init(model, transforms, copy=False), transforms
    batches = torch.randint(256, (2, 1, 64), device=device).unbind()

    def side(**options):
        def step():
            fr.compress.one_shot(*three, batches, progress=False, **options)

        return Side(step)

    return side(blocks="model.layers.*", pack=True), side()


def rows():
    cases = {
        "tokens at 4 bits": (4, torch.float32, 1, 0),
        "tokens at 4 bits, bfloat16": (4, torch.bfloat16, 1, 0),
        "tokens at 8 bits": (8, torch.float32, 1, 0),
        "tokens at 4 bits with LoRA": (4, torch.float32, 1, 8),
        "prompt of 128 at 4 bits": (4, torch.float32, 128, 0),
    }
    return {
        f"packed Llama, {title}": ("dense float32", functools.partial(over_dense, *case))
        for title, case in cases.items()
    } | {
        "packed Llama, against torchao": ("torchao's int4", over_torchao),
        "one_shot by blocks, packing": ("whole passes", one_shot),
    }
