"""Properties over generated module trees, ties and chains."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import score, snapshot

WIDTH = 4
LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.GRUCell(WIDTH, WIDTH),
    nn.Tanh,
]
LINKS = [fr.Mask(), fr.WeightNorm(), fr.SpectralNorm(), torch.tanh, fr.Mask(name="second")]


class Residual(nn.Module):
    def __init__(self, *children):
        super().__init__()
        self.branches = nn.ModuleList(children)

    def forward(self, x):
        return x + sum(branch(x) for branch in self.branches)


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    pool = [make() for make in draw(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4))]
    tree = st.recursive(
        st.sampled_from(pool),
        lambda inner: st.builds(
            lambda kind, children: kind(*children),
            st.sampled_from([nn.Sequential, Residual]),
            st.lists(inner, min_size=1, max_size=3),
        ),
        max_leaves=6,
    )
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), draw(tree)).double()
    for layer in list(model.modules())[2:]:
        if isinstance(layer, nn.Linear) and draw(st.booleans()):
            layer.weight = model[0].weight
    aliases = {}
    for name, value in model.named_parameters(remove_duplicate=False):
        if value.ndim == 2:
            aliases.setdefault(id(value), []).append(name)
    transforms = {}
    for names in aliases.values():
        first = draw(st.sampled_from([(), (fr.LowRank(2),)]))
        rest = draw(st.lists(st.sampled_from(LINKS), max_size=3, unique=True))
        transforms[draw(st.sampled_from(names))] = (*first, *rest)
    params, buffers = fr.init(model, transforms)
    params = fr.apply(lambda t: t + 0.05 * torch.randn_like(t), params)
    buffers |= {k: torch.rand(v.shape) < 0.8 for k, v in buffers.items() if k.endswith("_mask")}
    return model, (params, buffers), transforms, torch.randn(3, WIDTH, dtype=torch.float64)


@given(cases(), st.booleans())
def test_a_call_changes_neither_the_module_nor_the_originals(case, training):
    model, originals, transforms, x = case
    before, values = snapshot(model), fr.clone(originals)
    net = fr.reparametrize(model, originals, transforms, training=training, return_updates=True)
    output, updates = net(x)
    score(output).backward()
    fr.materialize(model, originals, transforms)
    assert snapshot(model) == before
    assert_close(originals, values, atol=0, rtol=0)
    assert set(updates) <= set(originals[1]) if training else not updates


@given(cases())
def test_the_call_equals_the_materialised_module_and_one_written_by_hand(case):
    model, originals, transforms, x = case
    found = fr.reparametrize(model, originals, transforms, training=False)(x)
    assert_close(found, fr.materialize(model, originals, transforms).eval()(x))
    model.load_state_dict(fr.derive(model, originals, transforms))
    assert_close(found, model.eval()(x))


@given(cases(), st.booleans())
def test_vmap_equals_a_loop(case, training):
    model, (params, buffers), transforms, x = case
    members = [fr.apply(lambda t: t + 0.05 * torch.randn_like(t), params) for _ in range(2)]

    def call(params):
        options = {"training": training, "return_updates": True}
        return fr.reparametrize(model, (params, buffers), transforms, **options)(x)

    output, updates = vmap(call)({key: torch.stack([m[key] for m in members]) for key in params})
    for index, member in enumerate(members):
        assert_close((output[index], {k: v[index] for k, v in updates.items()}), call(member))


@given(cases(), st.booleans())
def test_assign_reproduces_the_weight_or_raises(case, derived):
    model, originals, transforms, _ = case
    weight = fr.derive(model, originals, transforms)["0.weight"].detach()
    weight = weight if derived else torch.randn_like(weight)
    before = fr.clone(originals)
    try:
        assigned = fr.assign(model, originals, transforms, {"0.weight": weight})
    except ValueError as error:
        assert "cannot reach" in str(error)
        projected = fr.assign(model, originals, transforms, {"0.weight": weight}, project=True)
        assert not torch.equal(fr.derive(model, projected, transforms)["0.weight"], weight)
    else:
        assert_close(fr.derive(model, assigned, transforms)["0.weight"], weight)
    assert_close(originals, before, atol=0, rtol=0)
