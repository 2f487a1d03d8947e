"""A weight that the model uses without calling its layer gets no adapter in peft."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import functional_reparam as fr

X = torch.linspace(-1, 1, 8).view(2, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x))


def by_hand(layer, x):
    return linear(x, layer.weight)


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(4, 4)
        self.stack = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])


class Grandparent(Around):
    def forward(self, x):
        return self.block(x) @ self.block.second.weight


class Alias(Around):
    def forward(self, x):
        layer = self.head
        return linear(x, layer.weight)


class AliasOfABlock(Around):
    def forward(self, x):
        block = self.block
        return linear(x, block.second.weight)


class Item(Around):
    def forward(self, x):
        return self.head(x) @ self.stack[1].weight


class Comprehension(Around):
    def forward(self, x):
        return x @ torch.cat([layer.weight for layer in self.stack[1:]])


class Helper(Around):
    def forward(self, x):
        return by_hand(self.head, x)


class ByName(Around):
    def forward(self, x):
        return x @ self.get_parameter("head.weight")


class OnlyAsks(Around):
    def forward(self, x):
        if isinstance(self.head.weight, torch.Tensor):
            x = x.to(self.head.weight.dtype)
        return self.stack[1](self.block(self.head(x)))


scope = {"Around": Around}
exec("class NoSource(Around):\n def forward(self, x): return x @ self.head.weight", scope)
READS = {
    Grandparent: "block.second",
    Alias: "head",
    AliasOfABlock: "block.second",
    Item: "stack.1",
    Comprehension: "stack.1",
    Helper: "head",
    scope["NoSource"]: "head",
}


def adapted(kind):
    model = kind().requires_grad_(False)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.LoRA(2))
    params, buffers = fr.init(model, transforms)
    return model, (fr.apply(torch.randn_like, params), buffers), transforms


@pytest.mark.parametrize("kind", [*READS, ByName])
def test_a_run_names_the_layer(kind, tmp_path):
    three = adapted(kind)
    with pytest.raises(ValueError, match=f"reads the weight of '{READS.get(kind, 'head')}'"):
        fr.interop.to_peft(*three, tmp_path, example=X)
    three[0].dummy_inputs = {"x": X}
    with pytest.raises(ValueError, match="reads the weight"):
        fr.interop.to_peft(*three, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", READS)
def test_without_a_batch_the_code_names_it(kind, tmp_path):
    three = adapted(kind)
    with pytest.raises(
        ValueError, match=f"Judging by its code.*weight of .*'{READS[kind]}'.*example="
    ):
        fr.interop.to_peft(*three, tmp_path)
    fr.interop.to_peft(*adapted(OnlyAsks), tmp_path)
    with pytest.raises(ValueError, match=f"Judging by its code.*weight of .*'{READS[kind]}'"):
        fr.interop.from_peft(three[0], tmp_path)


def test_an_item_of_one_list_is_no_other_layer(tmp_path):
    model, transforms = Item().requires_grad_(False), {"head.weight": fr.LoRA(2)}
    fr.interop.to_peft(model, fr.init(model, transforms), transforms, tmp_path)
    assert fr.interop.from_peft(model, tmp_path)[1].keys() == transforms.keys()


def test_a_batch_that_does_not_fit(tmp_path):
    three = adapted(OnlyAsks)
    with pytest.raises(ValueError, match=r"does not run on example=.*shapes"):
        fr.interop.to_peft(*three, tmp_path, example=X.T)
    three[0].dummy_inputs = {"input_ids": X}  # As transformers gives a model of images.
    fr.interop.to_peft(*three, tmp_path)
    again = fr.reparametrize(three[0], *fr.interop.from_peft(three[0], tmp_path, example=X))
    torch.testing.assert_close(again(X), fr.materialize(*three)(X))
