"""`one_shot` block by block, against whole passes that compress one block each."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.compress.helpers import SMALL
from tests.measure.benchmarks.harness import Side, peak_bytes


def one_shot(model, originals, transforms, batches, *more, **options):
    return fr.compress.one_shot(
        model, originals, transforms, batches, *more, **options, progress=False
    )


def started(model, chain, pattern="*.weight", types=nn.Linear):
    transforms = dict.fromkeys(fr.select(model, pattern, types=types), chain)
    params, buffers = fr.init(model, transforms)
    for key in params:
        if key.endswith("_B"):
            params[key].detach().normal_(std=0.1)
    return (params, buffers), transforms


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x, *more):
        x += self.down(self.up(x).relu())
        return x


class Stack(nn.Module):
    def __init__(self, step=lambda self, block, x: block(x), depth=2, width=8):
        super().__init__()
        self.blocks, self.step = nn.ModuleList(Block(width) for _ in range(depth)), step

    def forward(self, x):
        x = x.clone()
        for block in self.blocks:
            x = self.step(self, block, x)
        return x


def language_model(kind):
    if kind == "gpt2":
        config = hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2)
        return hf.GPT2LMHeadModel(config), "transformer.h", hf.Conv1D
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    config = hf.Qwen2Config(**SMALL | {"num_hidden_layers": 2}, use_sliding_window=True, **kinds)
    return hf.Qwen2ForCausalLM(config), "model.layers", nn.Linear


@pytest.mark.parametrize(("kind", "padded"), [("gpt2", False), ("qwen", False), ("qwen", True)])
def test_each_block_sees_the_compressed_ones_before_it(kind, padded):
    model, path, types = language_model(kind)
    chain = fr.Mask(), fr.Quantize(4), fr.LoRA(1)
    start = looped = started(model.double(), chain, f"{path}.*.weight", types)
    mask = torch.arange(9) < torch.tensor([[9], [4 if padded else 9]])
    batches = [{"input_ids": ids, "attention_mask": mask} for ids in torch.randint(32, (2, 2, 9))]
    if kind == "qwen":  # The head is outside the blocks, and sees them as they were.
        start = fr.add_transforms(model, *start, {"lm_head.weight": fr.Mask()})
        whole = one_shot(model, *start, batches, 0.5)[0]
        head = [
            ours | {key: value for key, value in theirs.items() if "lm_head" in key}
            for ours, theirs in zip(start[0], whole, strict=True)
        ]
        looped = tuple(head), start[1]
    for index in range(2):
        looped = one_shot(model, *looped, batches, 0.5, only=f"{path}.{index}.*")
    found = one_shot(model, *start, iter(batches), 0.5, blocks=f"{path}.*", device="cpu")
    assert found[1] == looped[1]
    assert_close(fr.derive(model, *found), fr.derive(model, *looped), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("blocks", [None, "blocks.*"])
@pytest.mark.parametrize("chain", [fr.Mask(), (fr.Mask(), fr.Quantize(3), fr.LoRA(1))], ids=str)
def test_packing_at_once_is_packing_afterwards(chain, blocks):
    model, x = Stack(), [torch.randn(32, 8)]
    start = started(model, chain)
    later = fr.compress.pack(model, *one_shot(model, *start, x, 0.5, blocks=blocks))
    found = one_shot(model, *start, x, 0.5, blocks=blocks, pack=True)
    assert found[1] == later[1]
    assert_close(found[0], later[0], atol=0, rtol=0)
    assert all(value.requires_grad for value in found[0][0].values())
    assert all(v is start[0][0][k] for k, v in found[0][0].items() if "lora" in k)


def test_the_work_is_linear_in_depth():
    model, runs = Stack(depth=5), []
    for index, block in enumerate(model.blocks):
        block.up.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    one_shot(model, *started(model, fr.Quantize(4)), torch.randn(2, 8, 8).unbind(), blocks="*.*")
    assert [runs.count(index) for index in range(5)] == [6, 6, 6, 6, 4]


def test_the_whole_model_is_never_built():
    model, x = Stack(depth=16, width=32), [torch.randn(16, 32)]
    start, size = started(model, fr.Quantize(4)), sum(p.nbytes for p in model.parameters())
    steps = iter([lambda: one_shot(model, *start, x, blocks="*.*", pack=True), lambda: None])
    assert peak_bytes(Side(lambda: next(steps)()), torch.device("cpu")) < size


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, block, x: 2 * block(x), "not given the very output"),
        (lambda self, block, x: block(x).mul_(2), "not given the very output"),
        (lambda self, block, x: block(block(x)), "runs twice"),
        (lambda self, block, x: block(x) if block is self.blocks[0] else x, "skips 'blocks.1'"),
        (lambda self, block, x: block(x, object()), "may carry more"),
        (lambda self, block, x: block(x, block.up.weight.sum()), "reads their weights"),
    ],
)
def test_blocks_that_are_no_sequence_are_refused(step, message):
    model = Stack(step)
    with pytest.raises(ValueError, match=message):
        one_shot(model, *started(model, fr.Quantize(4)), [torch.randn(8, 8)], blocks="blocks.*")


def test_other_refusals():
    model, x = Stack(), [torch.randn(8, 8)]
    for options, message in [
        ({"blocks": "blocks"}, r"blocks='blocks' matches no.*'blocks\.\*'"),
        ({"device": "cpu"}, "needs blocks="),
        ({"blocks": "*.*", "device": "meta"}, "not 'meta'"),
        ({"pack": "yes"}, "True or False"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            one_shot(model, *started(model, fr.Quantize(4)), x, **options)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    with pytest.raises(ValueError, match="tied across"):
        one_shot(model, *started(model, fr.Quantize(4)), x, blocks="*.*")

    class Noting(Block):
        def forward(self, x, notes):
            notes["seen"] = x.sum()
            return super().forward(x)

    model = Stack(lambda self, block, x: block(x, {}))
    model.blocks[0] = Noting()
    with pytest.raises(ValueError, match="writes into an argument"):
        one_shot(model, *started(model, fr.Quantize(4)), x, blocks="*.*")


class TimeFirst(Stack):
    def forward(self, inputs_embeds, attention_mask):
        return super().forward(inputs_embeds.transpose(0, 1))


def padded_model(kind):
    """A model, its blocks, and its arguments for some tokens."""
    if kind == "time first":
        table = torch.randn(32, 8, dtype=torch.float64)
        return TimeFirst(), "blocks", lambda ids: {"inputs_embeds": table[ids]}
    if kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 2}
        model = hf.T5EncoderModel(hf.T5Config(vocab_size=32, **sizes))
        return model, "encoder.block", lambda ids: {"input_ids": ids}
    return *language_model(kind)[:2], lambda ids: {"input_ids": ids}


@pytest.mark.parametrize("kind", ["qwen", "t5", "time first"])
def test_padding_is_followed_to_each_block_when_batch_equals_length(kind):
    model, path, given = padded_model(kind)
    start = started(model.double(), fr.Mask(), f"{path}.*.weight")
    ids, lengths = torch.randint(32, (6, 6)), torch.tensor([6, 2, 5, 6, 3, 4])
    mask = torch.arange(6) < lengths[:, None]
    padded = [given(ids) | {"attention_mask": mask}]
    alone = [
        given(row[None, :length]) | {"attention_mask": torch.ones(1, length)}
        for row, length in zip(ids, lengths, strict=True)
    ]
    found, expected = (one_shot(model, *start, b, 0.5, blocks=f"{path}.*") for b in (padded, alone))
    assert_close(fr.derive(model, *found), fr.derive(model, *expected), atol=1e-5, rtol=1e-5)


class Routed(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.experts, self.skips = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), skips
        self.unused = nn.Linear(8, 8)

    def forward(self, x):
        choice, y = x[:, :2].argmax(1), torch.zeros_like(x)
        for index in range(2 if self.skips else 3):
            y[choice == index] = self.experts[index](x[choice == index])
        return y


@pytest.mark.parametrize(("skips", "blocks"), [(True, None), (False, None), (True, "*")])
def test_an_idle_expert_keeps_its_largest_weights(skips, blocks):
    model, x = nn.Sequential(Routed(skips), Routed(skips)), [torch.randn(64, 8)]
    start = started(model, fr.Mask())
    with pytest.warns(UserWarning, match=r"No token reached.*experts\.2\.weight"):
        found = one_shot(model, *start, x, 0.5, only="*.experts.*", blocks=blocks)
    weight = model[0].experts[2].weight
    plain = weight * (weight.abs() > weight.abs().median())
    ours = fr.derive(model, *found)["0.experts.2.weight"]
    assert (ours == 0).sum() == 32
    assert (ours - weight).norm() < 1.05 * (plain - weight).norm()
    with pytest.raises(ValueError, match=r"unused\.weight.* no inputs"):
        one_shot(model, *start, x, 0.5, blocks=blocks)


def test_an_idle_expert_costs_no_further_run():
    model, runs = nn.Sequential(Routed(True), Routed(True)), []
    model[0].experts[0].register_forward_hook(lambda *_: runs.append(1))
    start = started(model, fr.Mask())
    with pytest.warns(UserWarning, match="No token reached"):
        one_shot(model, *start, [torch.randn(64, 8)], 0.5, only="*.experts.*", blocks="*")
    assert len(runs) == 3


def test_factors_leave_room_for_an_adapter():
    layer, x = nn.Linear(8, 8).double(), torch.randn(200, 8).double() * torch.logspace(-1, 1, 8)
    start = started(layer, (fr.LowRank(3), fr.LoRA(2)), "weight")
    rest = layer.weight - start[0][0]["weight_lora_B"] @ start[0][0]["weight_lora_A"]
    least = torch.linalg.svdvals(x @ rest.T)[3:].square().sum()
    found = fr.reparametrize(layer, *one_shot(layer, *start, [x]))(x)
    assert least <= (found - layer(x)).square().sum() < 1.01 * least


def test_the_batches_see_the_adapters():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), [torch.randn(64, 8)]
    originals, transforms = started(model, (fr.Mask(), fr.LoRA(2)))
    found = one_shot(model, originals, transforms, x, 0.5)
    alone = one_shot(model, originals, transforms, x, 0.5, only="1.*")
    assert_close(found[0][0]["1.weight"], alone[0][0]["1.weight"])


@pytest.mark.parametrize(
    "later", [fr.DoRA(1), fr.WeightNorm(), torch.tanh], ids=["dora", "norm", "tanh"]
)
def test_a_later_link_that_does_more_than_add_is_refused(later):
    layer = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="may only add"):
        one_shot(layer, *started(layer, (fr.Quantize(4), later), "weight"), [torch.randn(9, 8)])


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.gain, self.power, self.options = torch.ones(8), 1, SimpleNamespace(power=1)
        self.register_buffer("shift", torch.zeros(8))

    def forward(self, x):
        self.spread = x.std(0)
        return super().forward(x * self.gain ** (self.power * self.options.power) + self.shift)


GAIN = torch.linspace(0.1, 3, 8)
SETTERS = {
    "a tensor": lambda model, block, x: setattr(block, "gain", GAIN),
    "in place": lambda model, block, x: block.gain.copy_(GAIN),
    "a number": lambda model, block, x: vars(block).update(gain=GAIN, power=2),
    "a buffer": lambda model, block, x: block.shift.add_(GAIN),
    "from the batch": lambda model, block, x: setattr(block, "gain", model.input[0].exp()),
    "from a block": lambda model, block, x: setattr(
        block, "gain", getattr(model.blocks[0], "spread", GAIN)
    ),
}


class Preparing(Stack):
    def __init__(self, setter):
        super().__init__(lambda self, block, x: (setter(self, block, x), block(x))[1])
        self.blocks = nn.ModuleList([Scaled(), Scaled()])

    def forward(self, x):
        self.input = x
        return super().forward(x)


@pytest.mark.parametrize("setter", SETTERS)
def test_a_block_sees_what_its_parent_sets(setter):
    model, batches = Preparing(SETTERS[setter]).double(), torch.randn(2, 32, 8).double().unbind()
    start = looped = started(model, fr.Mask())
    found = one_shot(model, *start, batches, 0.5, blocks="blocks.*")
    for index in range(2):
        looped = one_shot(model, *looped, batches, 0.5, only=f"blocks.{index}.*")
    assert_close(found[0], looped[0], atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    "setter",
    [
        lambda model, block, x: setattr(block.options, "power", 2),
        lambda model, block, x: block.up.register_forward_hook(lambda *args: 2 * args[-1]),
    ],
    ids=["a helper", "a hook"],
)
def test_a_setting_that_cannot_be_recorded_is_refused(setter):
    model = Preparing(setter)
    with pytest.raises(ValueError, match=r"the model changes '\w+' in 'blocks\.0'"):
        one_shot(model, *started(model, fr.Mask()), [torch.randn(9, 8)], 0.5, blocks="blocks.*")
