import dataclasses
import functools
import io
import json
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.distributions import constraints

import functional_reparam as fr

REQUIRED = {
    "rank": 2,
    "p": 0.25,
    "bits": 4,
    "sparsity": 0.5,
    "low": 0.5,
    "high": 2.0,
    "source": "x",
    "indices": [3, 1],
}
BUILTINS = [
    cls
    for namespace in (fr, fr.prune, fr.compress)
    for name, cls in vars(namespace).items()
    if isinstance(cls, type) and issubclass(cls, fr.Transform) and cls is not fr.Transform
]


def through_json(link, types=()):
    return fr.transforms_from_json(fr.transforms_to_json({"weight": link}), types=types)["weight"]


def assert_derives_alike(link, types=()):
    layer = nn.Linear(3, 3)
    nn.init.eye_(layer.weight)
    with torch.no_grad():
        originals = fr.init(layer, {"weight": link})
        for tensor in originals[0].values():
            tensor.uniform_(0.1, 0.9)
    links = (link, through_json(link, types))
    assert type(links[0]) is type(links[1])
    assert torch.equal(*[fr.derive(layer, originals, {"weight": each})["weight"] for each in links])


@pytest.mark.parametrize("cls", BUILTINS, ids=lambda cls: cls.__name__)
def test_every_builtin(cls):
    fields = [field for field in dataclasses.fields(cls) if not field.kw_only]
    arguments = {field.name: REQUIRED[field.name] for field in fields if field.name in REQUIRED}
    for link in (cls(**arguments), cls(**arguments, name="é", layout=fr.Layout(1, 0, known=False))):
        assert through_json(link) == link
        node = json.loads(fr.transforms_to_json({"w": link}))["transforms"]["items"][0][1]
        assert node["type"] == "builtin"
        assert set(node["fields"]) == {field.name for field in dataclasses.fields(cls)}


@pytest.mark.parametrize("chain", [(), [], (fr.Mask(),), [fr.WeightNorm(None), fr.Mask()]])
def test_a_chain_keeps_its_form(chain):
    assert through_json(chain) == chain


@pytest.mark.filterwarnings("ignore:.*on the boundary")
@pytest.mark.parametrize(
    "link",
    [
        *(constraints.real, constraints.real_vector, constraints.positive, constraints.nonnegative),
        *(constraints.unit_interval, constraints.simplex, constraints.lower_cholesky),
        *(constraints.corr_cholesky, constraints.positive_definite),
        constraints.greater_than(-1.5),
        constraints.greater_than_eq(torch.tensor([-1.0, -2.0, -3.0])),
        constraints.less_than(2),
        constraints.interval(-1, 2),
        constraints.half_open_interval(-1, 2),
        constraints.independent(constraints.greater_than(-1), 1),
        constraints.cat([constraints.real, constraints.less_than(3)], 1, [1, 2]),
        constraints.stack([constraints.real, constraints.less_than(3), constraints.real], 1),
        distributions.AffineTransform(1.0, torch.tensor(2.0), event_dim=1),
        distributions.ComposeTransform(
            [distributions.ExpTransform(), distributions.AffineTransform(-1, 2)]
        ),
        distributions.AffineTransform(1, 3).inv,
        distributions.ReshapeTransform(torch.Size([9]), torch.Size([3, 3])),
        distributions.PowerTransform(torch.tensor(2.0)),
        distributions.IndependentTransform(distributions.AffineTransform(1, 3), 1),
        distributions.LowerCholeskyTransform(),
        fr.as_transform(constraints.interval(-1, 2), name="box", layout=fr.Layout(1, 0)),
    ],
    ids=lambda link: type(link).__name__,
)
def test_distributions(link):
    assert_derives_alike(link)


@dataclass(frozen=True)
class Scale(fr.Transform):
    percent: float

    def __post_init__(self):
        object.__setattr__(self, "percent", self.percent / 100)

    def forward(self, x, own, ctx):
        return x * self.percent


class Shift(fr.Transform):
    def __init__(self, half):
        self.amount = 2 * half

    def forward(self, x, own, ctx):
        return x + self.amount


class Mixer(nn.Module):
    def __init__(self, size, power):
        super().__init__()
        self.powers, self.squash = (power, 1), torch.tanh
        self.gain = nn.Parameter(torch.randn(size))
        self.register_buffer("offset", torch.randn(size), persistent=False)
        self.inner = nn.Sequential(nn.Linear(size, size, bias=False), nn.LeakyReLU(0.3))

    def forward(self, x):
        return self.squash(self.inner(x ** self.powers[0]) * self.gain + self.offset)


class Cube(distributions.Transform):
    domain = codomain = constraints.real
    bijective = True

    def _call(self, x):
        return x**3

    def _inverse(self, y):
        return y ** (1 / 3)


def symmetric(x):
    return x + x.T


@pytest.mark.parametrize(
    ("link", "types"),
    [
        (Scale(30), [Scale]),
        (Shift(2), Shift),
        (Mixer(3, 2), [Mixer, torch.tanh]),
        (fr.as_transform(Mixer(3, 2), name="mix"), [Mixer, torch.tanh]),
        (nn.Softplus(beta=3), []),
        (Cube(), [Cube]),
        (symmetric, [symmetric]),
        (fr.as_transform(symmetric, layout=fr.Layout(1, 0)), [symmetric]),
        (F.softplus, [F.softplus]),
        (torch.Tensor.exp, [torch.Tensor.exp]),
        (functools.partial(F.normalize, p=1.0, dim=0), [F.normalize]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_custom_transforms_come_through_types(link, types):
    assert_derives_alike(link, types)
    if types:
        with pytest.raises(ValueError, match=r"from your own code.*types="):
            through_json(link)


def test_a_loaded_module_draws_no_random_numbers_and_invents_no_values():
    text, state = fr.transforms_to_json({"weight": Mixer(3, 2)}), torch.get_rng_state()
    transforms = fr.transforms_from_json(text, types=[Mixer, torch.tanh])
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises((NotImplementedError, ValueError), match="meta"):
        fr.init(nn.Linear(3, 3), transforms)


def test_a_custom_class_and_a_builtin_of_one_name_stay_apart():
    Mask = type("Mask", (fr.Mask,), {})
    assert [type(link) for link in through_json([Mask(), fr.Mask()], [Mask])] == [Mask, fr.Mask]


@dataclass(frozen=True)
class WideLoRA(fr.LoRA):
    width: int = 1


class NamedLoRA(fr.LoRA):
    def __init__(self, rank, alpha=None, *, rank_stabilized=False, name=None, layout=None):
        super().__init__(rank, alpha, rank_stabilized=rank_stabilized, name=name, layout=layout)


@pytest.mark.parametrize("link", [WideLoRA(2, width=3), NamedLoRA(2, name="a")], ids=repr)
def test_a_subclass_with_more_fields_or_a_narrower_constructor(link):
    assert through_json(link, [WideLoRA, NamedLoRA]) == link


def test_a_field_that_the_constructor_cannot_restore_is_not_dropped():
    link = NamedLoRA(2)
    vars(link)["dropout"] = 0.5
    assert through_json(link, [NamedLoRA]).dropout == 0.5


def test_a_renamed_class_and_a_changed_one():
    @dataclass(frozen=True)
    class Percent(fr.Transform):
        percent: float

    assert through_json(Scale(50), {"Scale": Percent}) == Percent(0.5)
    with pytest.raises(ValueError, match=r"'Scale' that cannot be built.*percent"):
        through_json(Scale(50), {"Scale": fr.Mask})


def times(factor):
    def scaled(x):
        return x * factor

    return scaled


def hooked():
    module = nn.ReLU()
    module.register_forward_hook(lambda *args: 2 * args[-1])
    return module


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (lambda x: x, "a lambda.*top-level function"),
        (fr.as_transform(lambda x: x, name="a"), "a lambda"),
        (times(2), "inner function 'scaled'.*partial"),
        (torch.ones(3).mul, "bound method"),
        (nn.ReLU().forward, "bound method"),
        (hooked(), "hooks"),
        (nn.Sequential(*[nn.PReLU()] * 2), "tied"),
        (constraints.less_than(torch.ones(70_000)), "at most 65,536"),
        ((torch.tanh, F.tanh), "second class or function named 'tanh'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_name_cannot_describe_is_refused_at_save(tmp_path, link, message):
    with pytest.raises(TypeError, match=rf"transforms\['weight'\].*{message}"):
        fr.save(tmp_path / "f", {}, {"weight": link})
    assert not list(tmp_path.iterdir())


def test_the_text_goes_through_torch_save_and_an_editor():
    transforms, file = {"b": fr.LowRank(2), "a": fr.Mask()}, io.BytesIO()
    torch.save({"transforms": fr.transforms_to_json(transforms)}, file)
    text = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["transforms"]
    edited = "\ufeff" + json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n")
    for each in (text, edited, edited.encode(), edited.encode("utf-16-le")):
        assert list(fr.transforms_from_json(each).items()) == list(transforms.items())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2.*Upgrade"),
        ('"version":1', '"v":1', "no format version"),
        ('"LowRank"', '"Future"', "'Future'.*Upgrade"),
        ('"rank":2', '"rank":2,"future":1', "future.*Upgrade"),
        ('"rank":2', '"rank":0', "whole number"),
        ("]]}}", "", "not valid JSON"),
    ],
)
def test_bad_text(old, new, message):
    with pytest.raises(ValueError, match=message):
        fr.transforms_from_json(fr.transforms_to_json({"w": fr.LowRank(2)}).replace(old, new))


def test_bad_arguments():
    with pytest.raises(TypeError, match="not a transform"):
        fr.transforms_to_json({"w": 3})
    with pytest.raises(TypeError, match="classes and functions"):
        through_json(fr.Mask(), [Scale(1)])
    with pytest.raises(ValueError, match="two classes or functions named 'tanh'"):
        through_json(fr.Mask(), [torch.tanh, F.tanh])
