"""Each check fails on a transform that is wrong in its way, and passes its correct twin."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import functional_reparam as fr
from functional_reparam.testing import check_transform

LAYER = nn.Linear(3, 3)
LAYER.weight.data = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Adapter(fr.Transform):
    """`W + B A` with B starting at zero, and a switch for each mistake."""

    mistake: str = ""

    stackable = True

    def fields(self, ctx):
        return {"a": fr.Field((2, 3), "trainable"), "b": fr.Field((3, 2), "trainable")}

    def init(self, weight, ctx):
        return weight, {"a": ctx.randn((2, 3), weight), "b": weight.new_zeros(3, 2)}

    def right_inverse(self, weight, own, ctx):
        return weight if self.mistake == "inverse" else weight - own["b"] @ own["a"], own

    def forward(self, x, own, ctx):
        return x + own["b"] @ (own["a"].detach() if self.mistake == "gradient" else own["a"])

    def on_input(self, x, own, ctx, input, bias):
        hidden = input @ own["a"].mT
        if self.mistake == "linear value":
            hidden = 2 * hidden
        if self.mistake == "linear input gradient":
            hidden = input.detach() @ own["a"].mT
        if self.mistake == "linear second order":
            hidden = hidden + (hidden - hidden.detach()) ** 2
        if self.mistake == "linear vmap" and input.abs().sum() < 0:
            hidden = -hidden
        bias = None if self.mistake == "linear bias" else bias
        return x(input, bias) + hidden @ own["b"].mT


@dataclass(frozen=True)
class Stacking(fr.Transform):
    mistake: str = ""

    stackable = True

    def fields(self, ctx):
        return {"mean": fr.Field((), "state")}

    def init(self, weight, ctx):
        return weight, {"mean": weight.mean()}

    def forward(self, x, own, ctx):
        if self.mistake == "second order" and x.ndim == 3:
            x = x + (x - x.detach()) ** 2
        if self.mistake == "name":
            x = x * len(ctx.name)
        return x - x.mean(None if self.mistake == "value" else (-2, -1), keepdim=True)

    def step(self, x, own, ctx):
        old = own["mean"].flatten()[0] if self.mistake == "state" else own["mean"]
        state = {"mean": (old + x.detach().mean((-2, -1))) / 2}
        return self.forward(x, own, ctx), state if ctx.training else {}


class Resampling(fr.Transform):
    def right_inverse(self, weight, own, ctx):
        return ctx.randn(ctx.shape, weight), own

    def forward(self, x, own, ctx):
        return x


class SignOnTheDiagonal(fr.Transform):
    """As in torch's rectangular `orthogonal`, a stored 1 must stay exactly 1."""

    def right_inverse(self, weight, own, ctx):
        return torch.ones_like(weight), own

    def forward(self, x, own, ctx):
        return x.trunc()


class Remembering(fr.Transform):
    def __init__(self):
        self.seen = []

    def forward(self, x, own, ctx):
        if not self.seen or self.seen[-1][0] is not x:
            self.seen.append((x, x * 2))
        return self.seen[-1][1]


class Forgetful(fr.Transform):
    def __init__(self, scale=1):
        self.scale = scale

    def __reduce__(self):
        return Forgetful, ()

    def forward(self, x, own, ctx):
        return x * self.scale


def sign(x):
    return x.sign() + (x - x.detach())


def sign_definition(tensors, held):
    return held["weight"].sign() + tensors["weight"] - held["weight"]


def detached_norm(x):
    return x / x.detach().norm()


def nonzero(weight, tolerance):
    return weight != 0


@dataclass(frozen=True)
class Many(fr.Transform):
    each: object

    def forward(self, x, own, ctx):
        return x.clone()

    def forward_many(self, xs, owns):
        return list(map(self.each, xs))


def stating(function, **claims):
    class Stating(fr.Transform):
        traits = fr.Traits(**claims)

        def fields(self, ctx):
            return {"gate": fr.Field(ctx.shape, "fixed")}

        def init(self, weight, ctx):
            return weight, {"gate": torch.ones_like(weight)}

        def forward(self, x, own, ctx):
            return function(x)

    return Stating()


WRONG = [
    (
        "constraint",
        torch.relu,
        {"constraint": nonzero},
        "does not hold in torch.float32 after init",
    ),
    ("constraint", SignOnTheDiagonal(), {"constraint": nonzero}, "after 100 AdamW steps"),
    ("constraint", torch.abs, {"constraint": lambda w, _: w.norm()}, "must return bools"),
    ("round_trip", Resampling(), {}, "init of the weight that init gave"),
    ("round_trip", torch.zeros_like, {"members": [torch.eye(3)]}, r"of members\[0\]"),
    ("round_trip", Adapter("inverse"), {}, "assign of a weight that it derived"),
    ("dtypes", lambda x: x @ torch.eye(3), {}, "RuntimeError"),
    ("dtypes", lambda x: (x + 300) - 300, {}, "bfloat16 against double precision"),
    ("degenerate", lambda x: x / x.norm(), {}, "NaN or infinity"),
    ("degenerate", lambda x: x * x.square().sum().sqrt(), {}, "zeros gives a gradient that is not"),
    ("degenerate", lambda x: x * torch.linalg.svdvals(x)[0], {}, "a second derivative that is not"),
    ("purity", lambda x: x.data.mul_(2), {}, "changes 'weight' in place"),
    ("purity", lambda x: x * torch.rand_like(x), {}, "a second call"),
    ("purity", Remembering(), {}, "after an in-place step"),
    ("copies", lambda x: x, {}, "pickle"),
    ("copies", Forgetful(2), {}, "the weight of a deep copy"),
    ("derivatives", sign, {}, "a first derivative"),
    ("derivatives", detached_norm, {}, "a first derivative"),
    ("derivatives", Adapter("gradient"), {}, "a first derivative"),
    ("derivatives", lambda x: x + (x - x.detach()) ** 2, {}, "a second derivative"),
    ("derivatives", torch.sign, {"definition": sign_definition}, "of the definition"),
    ("derivatives", torch.clone, {"definition": sign_definition}, "against its definition"),
    (
        "derivatives",
        lambda x: x + 1j * (x.imag.detach() - x.imag),
        {"dtypes": [torch.complex128]},
        "a first derivative .* in torch.complex128",
    ),
    ("vmap", lambda x: x / x.abs().max().item(), {}, "vmap"),
    ("compile", lambda x: x if x.sum() > 0 else -x, {}, "Unsupported"),
    ("compile", lambda x: x * (2 if torch.compiler.is_compiling() else 1), {}, "against eager"),
    ("stackable", Stacking("value"), {}, "training=False, the result"),
    ("stackable", Stacking("name"), {}, "training=False, the result"),
    ("stackable", Stacking("state"), {}, "training=True, mean"),
    ("stackable", (fr.Mask(), Stacking("second order")), {}, "a second derivative"),
    ("linear", Adapter("linear value"), {}, r"on_input\(\) against forward\(\)"),
    ("linear", Adapter("linear bias"), {}, r"on_input\(\) against forward\(\)"),
    ("linear", Adapter("linear input gradient"), {}, "a first derivative"),
    ("linear", Adapter("linear second order"), {}, "a second derivative"),
    ("linear", Adapter("linear vmap"), {}, "vmap"),
    ("stackable", Many(lambda x: 2 * x), {}, "forward_many.*the result"),
    ("stackable", Many(lambda x: x + (x - x.detach()) ** 2), {}, "the second derivative"),
    ("traits", stating(torch.rand_like, deterministic=True), {}, "is not deterministic"),
    ("traits", stating(lambda x: x / x.norm(), entrywise=True), {}, "the other entries"),
    ("traits", stating(torch.neg, entrywise=True, mask="gate"), {}, "gives no zeros"),
    ("traits", stating(torch.neg, shared=("gait",)), {}, "has no field 'gait'"),
]


@pytest.mark.parametrize(("check", "transform", "options", "message"), WRONG)
def test_a_wrong_transform_fails(check, transform, options, message):
    with pytest.raises(AssertionError, match=f"\n  {check}: .*{message}"):
        check_transform(transform, LAYER, checks=check, **options)


def test_linear_is_checked_on_a_bare_matrix_too():
    with pytest.raises(AssertionError, match="linear: "):
        check_transform(Adapter("linear value"), LAYER.weight, checks="linear")


def test_every_check_has_a_wrong_transform():
    assert {case[0] for case in WRONG} == set(fr.testing.CHECKS)


def test_the_correct_twins_pass():
    check_transform(Adapter(), LAYER, members=[torch.eye(3)])
    check_transform(Stacking(), LAYER, checks="stackable")
    check_transform(sign, LAYER, definition=sign_definition, checks="derivatives")
    held_norm = lambda tensors, held: tensors["weight"] / held["weight"].norm()  # noqa: E731
    check_transform(detached_norm, LAYER, definition=held_norm, checks="derivatives")


class Square(torch.autograd.Function):
    """Right in reverse mode, and to first order in forward mode."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * ctx.saved_tensors[0].detach() * tangent


def test_only_the_nestings_that_are_wrong_are_named():
    with pytest.raises(AssertionError, match=r"by grad of jvp, .* by jvp of jvp") as caught:
        check_transform(lambda x: Square.apply(x), LAYER, checks="derivatives")
    assert "of grad" not in str(caught.value)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.GRU(2, 2), "weight_hh_l0"),
        (nn.Sequential(nn.ConvTranspose1d(2, 3, 2), nn.BatchNorm1d(3)), "0.weight"),
        (nn.BatchNorm1d(3), "running_var"),
        (nn.Embedding(4, 2), "weight"),
        (torch.tensor(2.0), "gain"),
    ],
)
def test_any_layer_serves_and_is_left_alone(layer, name):
    before = {} if isinstance(layer, torch.Tensor) else fr.clone(dict(layer.state_dict()))
    state = torch.get_rng_state()
    options = {"dtypes": [torch.float64], "skip": ["compile", "stackable"]}
    with torch.no_grad():
        check_transform(fr.WeightNorm(None), layer, name, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(layer.state_dict()[key], value) for key, value in before.items())


def test_all_failures_are_listed():
    with pytest.raises(
        AssertionError, match=r"fails 2 of 3 checks:\n  copies: .*\n  derivatives: "
    ):
        check_transform(lambda x: sign(x), LAYER, checks=["purity", "copies", "derivatives"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "vmpa"}, "Did you mean 'vmap'"),
        ({"checks": "vmap", "skip": "vmap"}, "leave nothing to check"),
        ({"name": "wieght"}, "Did you mean 'weight'"),
        ({"dtypes": [torch.int32]}, "dtypes must list"),
        ({"dtypes": torch.float32}, "dtypes must list"),
        ({"members": torch.eye(3)}, "Give a list of whole weights"),
        ({"overrides": {"mask": torch.ones(3, 3)}}, "keys are .*'weight_mask'"),
    ],
)
def test_a_wrong_call_is_an_error_and_not_a_failed_check(options, message):
    with pytest.raises(ValueError, match=message):
        check_transform(fr.Mask(), LAYER, **options)


def test_it_needs_no_pytest():
    code = (
        "import sys; sys.modules['pytest'] = None; import torch, functional_reparam as fr;"
        "fr.testing.check_transform(torch.exp, torch.ones(2), checks='round_trip')"
    )
    root = fr.__path__[0] + "/.."
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert "fails 1 of 1 checks" in done.stderr


def test_a_link_that_states_ties_must_serve_a_lookup():
    class Tying(fr.Transform):
        traits = fr.Traits(deterministic=True, ties=True)

        def forward(self, x, own, ctx):
            return 2 * x

        def on_input(self, x, own, ctx, input, bias):
            return 2 * x(input, None) + (0 if bias is None else bias)

    class Forgetting(Tying):
        def on_input(self, x, own, ctx, input, bias):
            is_lookup = x.layer.layout.lookup
            return x(input, bias) if is_lookup else super().on_input(x, own, ctx, input, bias)

    fr.testing.check_transform(Tying(), torch.nn.Linear(3, 3), checks="traits")
    with pytest.raises(AssertionError, match="states ties"):
        fr.testing.check_transform(Forgetting(), torch.nn.Linear(3, 3), checks="traits")
