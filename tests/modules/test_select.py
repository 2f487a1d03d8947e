import pytest
from torch import nn

import functional_reparam as fr


@pytest.fixture
def model():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(5, 4),
            "body": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
            "head": nn.Linear(4, 5, bias=False),
        }
    )
    model["head"].weight = model["embed"].weight
    return model


def test_select_gives_parameters_in_order(model):
    assert fr.select(model) == [name for name, _ in model.named_parameters()]
    assert fr.select(model, ["*.1.bias", "body.0.*"]) == [
        "body.0.weight",
        "body.0.bias",
        "body.1.bias",
    ]


def test_select_names_a_tie_once_by_the_alias_that_matches(model):
    assert fr.select(model, "*.weight", types=nn.Linear) == ["head.weight", "body.0.weight"]
    assert fr.select(model, "*.weight", types=(nn.Linear, nn.Embedding))[0] == "embed.weight"


def test_excluding_one_alias_excludes_the_tie(model):
    assert fr.select(model, "*.weight", exclude=["head.*", "*.1.*", "*absent*"]) == [
        "body.0.weight"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patterns": "head.wieght"}, "Did you mean 'head.weight'"),
        ({"patterns": ["*.weight", "*running_mean"]}, "running_mean"),
        ({"types": nn.Conv2d}, "Conv2d"),
        ({"exclude": "*"}, "exclude"),
        ({"exclude": "head"}, r"write 'head\.\*'"),
        ({"exclude": "*.1"}, r"write '\*\.1\.\*'"),
        ({"exclude": "head.wieght"}, "Did you mean 'head.weight'"),
    ],
)
def test_select_raises_when_nothing_matches(model, options, message):
    with pytest.raises(ValueError, match=message):
        fr.select(model, **options)


def test_select_refuses_a_class_as_a_pattern(model):
    with pytest.raises(TypeError, match="class Linear"):
        fr.select(model, nn.Linear)
