import copy
import pickle
import warnings

import pytest
import torch
from torch import distributions as d
from torch import nn
from torch.distributions import constraints as c
from torch.testing import assert_close

import functional_reparam as fr
from tests.transforms.helpers import holder, projected, randn, start, with_eigenvalues

pytestmark = pytest.mark.filterwarnings("ignore:.*on the boundary")

WEIGHT = randn(3, 3) / 2
BOUNDS = torch.tensor([-1.0, 0.25, 2.0])
CONSTRAINTS = {
    "real": c.real,
    "positive": c.positive,
    "nonnegative": c.nonnegative,
    "greater_than": c.greater_than(1.5),
    "less_than": c.less_than(-0.5),
    "unit_interval": c.unit_interval,
    "interval": c.interval(-0.25, 0.5),
    "half_open": c.half_open_interval(0.125, 0.25),
    "tensor_bounds": c.interval(BOUNDS, BOUNDS + 0.5),
    "simplex": c.simplex,
    "independent": c.independent(c.positive, 1),
    "cat": c.cat([c.positive, c.simplex], 1, [1, 2]),
    "stack": c.stack([c.positive, c.simplex, c.less_than(0)], 0),
    "lower_cholesky": c.lower_cholesky,
    "corr_cholesky": c.corr_cholesky,
    "positive_definite": c.positive_definite,
    "positive_semidefinite": c.positive_semidefinite,
}
TRANSFORMS = {
    "softplus": d.SoftplusTransform(),
    "tanh": d.TanhTransform(),
    "sticks": d.StickBreakingTransform(),
    "power": d.ComposeTransform([d.ExpTransform(), d.PowerTransform(3.0)]),
    "cached": d.ComposeTransform([d.SigmoidTransform(), d.AffineTransform(BOUNDS, -2)], 1),
    "inverse": d.ComposeTransform([d.ExpTransform(), d.SoftplusTransform().inv]),
    "normal_cdf": d.CumulativeDistributionTransform(d.Normal(0.0, 1.0)),
    "reshape": d.ReshapeTransform((9,), (3, 3)),
}
SOURCES = CONSTRAINTS | TRANSFORMS


def holds(source):
    constraint = getattr(source, "codomain", source)
    if isinstance(constraint, c.cat):
        return lambda w, _: (w[:, 0] > 0).all() & c.simplex.check(w[:, 1:]).all()
    if isinstance(constraint, c.stack):
        return lambda w, _: (w[0] > 0).all() & c.simplex.check(w[1]) & (w[2] < 0).all()
    return lambda w, _: constraint.check(w)


# Compiling is slow. These take every path through the adapter.
COMPILED = ("tensor_bounds", "cat", "corr_cholesky", "cached", "inverse")


@pytest.mark.parametrize("name", SOURCES)
def test_contract(name):
    source = SOURCES[name]
    link = fr.as_transform(source)
    options = {"constraint": holds(source), "skip": () if name in COMPILED else "compile"}
    fr.testing.check_transform(link, WEIGHT, dtypes=[torch.float64], **options)
    checks = ["dtypes", "round_trip", "degenerate"]
    fr.testing.check_transform(link, WEIGHT, dtypes=[torch.float32, torch.bfloat16], checks=checks)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_values_and_gradients_are_those_of_transform_to(name):
    tensors, derive = start(CONSTRAINTS[name], WEIGHT)
    x = randn(*tensors["weight"].shape, seed=1).requires_grad_()
    ours, theirs = derive({"weight": x}), d.transform_to(CONSTRAINTS[name])(x)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, x, WEIGHT), torch.autograd.grad(theirs, x, WEIGHT))
    assert_close(projected(CONSTRAINTS[name], theirs.detach()), theirs)


def test_entries_outside_land_just_inside_and_the_others_stay():
    weight = torch.tensor([-3.0, 0.0, 1e-30, 0.5, 7.0])
    positive = projected(c.positive, weight)
    assert_close(positive, torch.tensor([0.021, 0.021, 1e-30, 0.5, 7]), rtol=1e-5, atol=0)
    bounded = projected(c.interval(0.25, 1.25), weight)
    assert_close(bounded, torch.tensor([0.26, 0.26, 0.26, 0.5, 1.24]))
    assert projected(c.interval(0, 1e6), weight.double())[0] == pytest.approx(0.021)


def test_a_row_outside_the_simplex_goes_near_its_euclidean_projection():
    weight = torch.tensor([[0.9, 0.5, -1.0], [0.2, 0.3, 0.5]])
    nearest = torch.tensor([0.7, 0.3, 0.0])
    assert_close(projected(c.simplex, weight), torch.stack([nearest * 0.99 + 0.01 / 3, weight[1]]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("constraint", "member"),
    [
        (c.nonnegative, torch.eye(2)),
        (c.greater_than_eq(1), torch.tensor([1.0, 2.0])),
        (c.interval(0.1, 0.3), torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)),
        (c.unit_interval, torch.ones(2)),
        (c.simplex, torch.eye(3)),
        (c.positive_semidefinite, with_eigenvalues([2, 0, 0])),
        (d.TanhTransform(), torch.tensor([-1.0, 1.0])),
    ],
)
def test_a_member_on_a_closed_boundary_survives(constraint, member, dtype):
    member, transforms = member.to(dtype), {"weight": constraint}
    layer = holder(member)
    assigned = fr.assign(layer, fr.init(layer, transforms), transforms, {"weight": member})
    assert assigned[0]["weight"].isfinite().all()
    error = (projected(constraint, member) - member).abs().max()
    assert error <= max(4 * torch.finfo(dtype).eps, 1e-12)


def test_starting_on_the_boundary_warns_and_starting_outside_does_not():
    with pytest.warns(UserWarning, match="'weight' has values on the boundary"):
        assert projected(c.nonnegative, torch.zeros(2)).max() < 1e-36
    with warnings.catch_warnings(action="error"):
        assert_close(projected(c.positive, torch.zeros(2)), torch.full((2,), 0.01))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["positive", "greater_than", "less_than", "half_open"])
def test_open_bounds_hold_where_rounding_would_reach_them(name, dtype):
    _, derive = start(CONSTRAINTS[name], torch.ones(2, dtype=dtype))
    x = torch.tensor([-200, 200 if name == "half_open" else -30], dtype=dtype)
    assert CONSTRAINTS[name].check(derive({"weight": x}).double()).all()


def test_assign_refuses_a_weight_outside_the_support():
    layer, transforms = holder(torch.ones(2)), {"weight": c.positive}
    with pytest.raises(ValueError, match="cannot reach"):
        fr.assign(layer, fr.init(layer, transforms), transforms, {"weight": -torch.ones(2)})


def test_a_caching_transform_follows_in_place_steps_and_is_left_alone():
    source = d.ExpTransform(cache_size=1)
    tensors, derive = start(source, torch.ones(2))
    derive(tensors)
    tensors["weight"].detach().add_(1)
    assert_close(derive(tensors), torch.full((2,), torch.e))
    assert source._cached_x_y == (None, None)


class Doubling(d.Transform):
    domain = codomain = c.real

    def __init__(self, cache_size):
        super().__init__(cache_size)

    def _call(self, x):
        return 2 * x


def test_a_transform_without_an_inverse_takes_the_weight_as_its_input():
    assert_close(projected(Doubling(0), WEIGHT), 2 * WEIGHT)


def test_tensor_bounds_follow_the_originals_dtype_and_device():
    tensors, derive = start(c.greater_than(BOUNDS.double()), WEIGHT.float())
    assert derive(tensors).dtype == torch.float32
    assert derive(fr.to(tensors, "meta")).is_meta


def test_the_adapter_keeps_its_source_and_compares_by_value():
    one = fr.as_transform(c.interval(0, 2), name="a")
    assert isinstance(one.source, c.interval)
    assert {one} == {fr.as_transform(c.interval(0, 2), name="a")}
    assert one != fr.as_transform(c.interval(0, 3), name="a")
    assert one != fr.as_transform(c.interval(0, 2))
    links = [fr.as_transform(source) for source in SOURCES.values()]
    for twins in (copy.deepcopy(links), pickle.loads(pickle.dumps(links))):
        assert [[link == twin for twin in twins].index(True) for link in links] == list(
            range(len(links))
        )


def test_it_compiles_when_given_bare():
    layer, transforms = nn.Linear(3, 3), {"weight": c.simplex, "bias": c.interval(-1, 2)}
    net = fr.reparametrize(layer, fr.init(layer, transforms), transforms)
    compiled = torch.compile(lambda x: net(x), fullgraph=True, backend="aot_eager")
    assert_close(compiled(WEIGHT.float()), net(WEIGHT.float()))


@pytest.mark.parametrize(
    ("source", "weight", "message"),
    [
        (c.boolean, WEIGHT, "no transform onto Boolean"),
        (c.interval(1, 0), WEIGHT, "the lower below the upper"),
        (c.interval(0, torch.inf), WEIGHT, "needs finite bounds"),
        (c.positive_definite, randn(2, 3), "needs square matrices"),
        (c.lower_cholesky, randn(3), "needs square matrices"),
        (c.positive, WEIGHT * 1j, "needs real numbers"),
        (c.stack([c.real] * 2), WEIGHT, "needs size 2 in dimension 0"),
        (c.greater_than(nn.Parameter(torch.ones(()))), WEIGHT, "requires grad"),
        (Doubling(1), WEIGHT, "cache_size=0"),
        (copy.deepcopy(d.ExpTransform().inv), WEIGHT, "fr.as_transform before copying"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_makes_no_sense_is_refused(source, weight, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start(source, weight)
