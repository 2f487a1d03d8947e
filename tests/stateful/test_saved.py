"""What an `as_module` saves loads as the same model, or raises."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributions import constraints
from torch.testing import assert_close

import functional_reparam as fr

X = torch.linspace(-1, 1, 12).view(3, 4)


def positive(**more):
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    plain[0].weight.data.abs_()
    transforms = {"0.weight": constraints.positive} | more
    return plain, fr.as_module(plain, fr.init(plain, transforms), transforms)


def test_state_dicts_with_the_same_keys_do_not_mix():
    (plain, net), (_, other) = positive(), positive()
    for part in (lambda module: module, lambda module: module[0]):
        with pytest.raises(RuntimeError, match="weight_is_original"):
            copy.deepcopy(part(plain)).load_state_dict(part(net).state_dict())
    with pytest.raises(RuntimeError, match="weight_is_original"):
        copy.deepcopy(net)[0].load_state_dict(plain[0].state_dict())
    with pytest.raises(ValueError, match="load_originals"):
        net.load_state_dict(plain.state_dict(), strict=False)
    other.load_state_dict(net.state_dict())
    assert_close(other(X), plain(X))
    assert_close(
        fr.reparametrize(plain, net.originals(), {"0.weight": constraints.positive})(X), net(X)
    )


def test_a_state_dict_without_markers_opens_with_load_originals():
    (_, net), (_, other) = positive(), positive()
    earlier = net.originals()[0]
    with pytest.raises(ValueError, match="load_originals"):
        other.load_state_dict(earlier)
    other.load_originals(earlier)
    other.load_state_dict(earlier)
    other.load_originals(net.state_dict())
    assert_close(other(X), net(X))


def test_another_chains_key_tells_the_two_apart():
    (plain, net), (_, other) = (positive(**{"1.weight": fr.Mask()}) for _ in range(2))
    assert not any("is_original" in key for key in net.state_dict())
    with pytest.raises(ValueError, match="load_originals"):
        other.load_state_dict(plain.state_dict(), strict=False)
    other.load_state_dict(net.state_dict())
    assert_close(other(X), net(X))


@pytest.mark.parametrize("path", ["0", "0.0"])
def test_a_part_with_the_same_keys_does_not_mix_though_the_whole_has_others(path):
    def build():
        plain = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4))
        transforms = {"0.0.weight": constraints.positive, "1.weight": fr.Mask()}
        net = fr.as_module(plain, fr.init(plain, transforms), transforms)
        return plain.get_submodule(path), net.get_submodule(path), net

    (plain, part, net), (_, other, other_net) = build(), build()
    with pytest.raises(RuntimeError, match="weight_is_original"):
        plain.load_state_dict(part.state_dict())
    with pytest.raises(ValueError, match="load_originals"):
        other.load_state_dict(plain.state_dict())
    other.load_state_dict(saved := part.state_dict())
    assert_close(other(X), part(X))
    assert saved.keys() == part.state_dict().keys()
    set_model_state_dict(other, get_model_state_dict(part))
    other_net.load_state_dict(net.state_dict() | part.state_dict(prefix=f"{path}."))
    assert_close(other_net(X), net(X))


@pytest.mark.parametrize("link", [fr.Mask(), fr.Quantize(4)], ids=repr)
@pytest.mark.parametrize("saved", ["0", "0.bert"])
def test_from_pretrained_refuses_the_originals(saved, link, tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1)
    model = nn.Sequential(transformers.BertForSequenceClassification(config)).eval()
    transforms = dict.fromkeys(fr.select(model, "*.query.weight"), link)
    originals = fr.init(model, transforms)
    fr.as_module(model, originals, transforms).get_submodule(saved).save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"fr\.materialize"):
        transformers.AutoModel.from_pretrained(tmp_path)
    plain, tokens = fr.materialize(model, originals, transforms), torch.arange(6).view(2, 3)
    plain.get_submodule(saved).save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert_close(loaded(tokens)[0], plain[0].bert(tokens)[0])
