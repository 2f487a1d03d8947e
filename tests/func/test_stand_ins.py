"""The stand-ins against torch's own operators, run in a loop with ordinary autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import grad, grad_and_value, hessian, jacfwd, jacrev, jvp
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import functional_reparam as fr
from tests.func.helpers import looped
from tests.measure.derivatives.layers import Calls

vmap = fr.func.vmap
pytestmark = pytest.mark.filterwarnings("error:fr.func.vmap ran as a loop")
REDUCTIONS = st.sampled_from(["none", "mean", "sum"])


def in_module(f):
    return fr.reparametrize(Calls(f), {}, {})


def assert_as_in_a_loop(f, xs, *more):
    """Values and gradients in `xs`, with the derivative inside vmap and outside."""

    def loss(*member, f=f):
        return f(*member).sin().sum()

    def by_autograd(x, *more):
        value = loss(x := x.clone().requires_grad_(), *more)
        return torch.autograd.grad(value, x)[0], value.detach()

    def ours(*member):
        return loss(*member, f=in_module(f))

    expected = looped(by_autograd, xs, *more)
    assert_close(torch.vmap(grad_and_value(ours))(xs, *more), expected)
    assert_close(grad(lambda xs: torch.vmap(ours)(xs, *more).sum())(xs), expected[0])


@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize("padding", [None, 0, -1])
def test_embeddings_with_tables_and_tokens_for_each_member(padding, by_frequency):
    def f(table, tokens):
        return F.embedding(tokens, table, padding, scale_grad_by_freq=by_frequency)

    tables, tokens = torch.randn(4, 4, 4), torch.randint(4, (4, 4))
    assert_as_in_a_loop(f, tables, tokens)
    tangent = jvp(lambda tables: vmap(f)(tables, tokens), (tables,), (tables.cos(),))[1]
    assert_close(tangent, looped(lambda table, x: table[x], tables.cos(), tokens))


@pytest.mark.parametrize("link", [fr.LoRA(2), fr.IA3()])
def test_the_padding_row_has_a_tangent_and_no_gradient_under_an_adapter(link):
    layer, transforms = nn.Embedding(4, 4, padding_idx=0).double(), {"weight": link}
    params, _ = fr.init(layer, transforms, requires_grad=False)
    params, tokens = fr.apply(torch.randn_like, params), torch.tensor([0, 0])

    def f(params):
        return fr.reparametrize(layer, params, transforms)(tokens)

    built = jvp(lambda p: fr.derive(layer, p, transforms)["weight"][tokens], (params,), (params,))
    assert_close(jvp(f, (params,), (params,)), built)
    assert not any(each.any() for each in grad(lambda p: f(p).sum())(params).values())


@given(
    st.sampled_from(["sum", "mean", "max", "weighted"]),
    st.sampled_from([None, 0, -2]),
    st.sampled_from(["matrix", "offsets", "last offset"]),
)
def test_embedding_bags(mode, padding, form):
    def f(table, tokens, offsets):
        tokens = tokens.view(2, 2) if form == "matrix" else tokens
        offsets = {"matrix": None, "offsets": offsets[:-1], "last offset": offsets}[form]
        shares = tokens.double().cos() if mode == "weighted" else None
        options = mode.replace("weighted", "sum"), False, shares, form == "last offset", padding
        return F.embedding_bag(tokens, table, offsets, None, 2, False, *options)

    offsets = torch.randint(5, (4, 4)).sort().values
    offsets[:, 0], offsets[:, -1] = 0, 4
    tables = torch.randn(4, 4, 4).double().round()  # With ties for the largest.
    assert_as_in_a_loop(f, tables, torch.randint(4, (4, 4)), offsets)


@given(REDUCTIONS, st.booleans(), st.sampled_from([0, 3]), st.booleans())
def test_ctc(reduction, is_joined, blank, normalises):
    def f(x, targets, steps, sizes):
        targets = targets.flatten()[:5] if is_joined else targets
        scores = x.log_softmax(2) if normalises else -x.abs()
        return F.ctc_loss(scores, targets, steps, sizes, blank, reduction, zero_infinity=True)

    sizes = torch.stack([torch.tensor([0, 2, 3])[torch.randperm(3)] for _ in range(3)])
    steps, targets = torch.randint(1, 5, (3, 3)), torch.randint(1, 3, (3, 3, 3))
    assert_as_in_a_loop(f, torch.randn(3, 4, 3, 4).double(), targets, steps, sizes)


def test_ctc_of_one_sequence_and_of_an_impossible_one():
    x = torch.randn(2, 2, 4).log_softmax(2)

    def f(x, targets):
        return F.ctc_loss(x, targets, (2,), (2,), reduction="none")

    targets = torch.tensor([[1, 2], [1, 1]])
    assert_close(vmap(f)(x, targets), looped(f, x, targets))
    assert vmap(f)(x, targets)[1] == torch.inf


LOSSES = {
    "huber": lambda x, y, **k: F.huber_loss(x, y.to(x), delta=0.7, **k),
    "soft margin": lambda x, y, **k: F.soft_margin_loss(x, (y % 2 * 2 - 1).to(x), **k),
    "hinge": lambda x, y, **k: F.hinge_embedding_loss(x, y % 2 * 2 - 1, 0.5, **k),
    "multi-margin": lambda x, y, **k: F.multi_margin_loss(x, y[0], 2, 0.5, y[1].to(x), **k),
    "multi-margin of one": lambda x, y, **k: F.multi_margin_loss(x[0], y[0, 0], **k),
    "multilabel": lambda x, y, **k: F.multilabel_margin_loss(x, y - 1, **k),
    "multilabel of one": lambda x, y, **k: F.multilabel_margin_loss(x[0], y[0] - 1, **k),
}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name, reduction):
    def f(x, y):
        return LOSSES[name](x, y, reduction=reduction)

    x, y = torch.randn(4, 4, 4).double(), torch.randint(4, (4, 4, 4))
    assert_as_in_a_loop(f, x, y)
    assert vmap(f)(x, y).shape == looped(f, x, y).shape


@pytest.mark.parametrize("p", [1, 2, 3, torch.inf])
def test_cdist_in_forward_mode_and_to_second_order(p):
    x = torch.randn(3, 3).double()

    def f(x):
        return torch.cdist(x, x, p).sin().sum()

    def gradient(x):
        return torch.autograd.grad(f(x.requires_grad_()), x)[0]

    step = torch.randn_like(x)
    assert_close(jacfwd(in_module(f))(x), gradient(x.clone()))
    assert_close(jacrev(in_module(f))(x), gradient(x.clone()))
    expected = (gradient(x + 1e-6 * step) - gradient(x - 1e-6 * step)) / 2e-6
    assert_close(torch.tensordot(hessian(in_module(f))(x), step), expected, atol=1e-5, rtol=1e-5)


def test_forward_mode_through_experts_whose_routing_differs_by_member():
    tokens, experts = torch.randn(4, 4), torch.randn(4, 4, 4)
    ends = torch.tensor([[1, 1, 3, 4], [0, 2, 2, 4]], dtype=torch.int32)

    def f(experts, ends):
        return F.grouped_mm(tokens, experts, offs=ends)

    def tangent(ends):
        return jvp(lambda experts: in_module(f)(experts, ends), (experts,), (experts.cos(),))[1]

    expected = looped(lambda ends: f(experts.cos(), ends), ends)
    assert_close((torch.vmap(tangent)(ends), looped(tangent, ends)), (expected, expected))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("norm", "count"), [(nn.BatchNorm2d, 1), (nn.InstanceNorm2d, 1), (nn.InstanceNorm2d, 2)]
)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (2, 3, 0, 1)])
def test_norms_of_one_image_with_a_permuted_gradient(order, norm, count, memory, training):
    layer = norm(3, affine=True, track_running_stats=not training).train(training)
    x = torch.randn(count, 3, 2, 2).contiguous(memory_format=memory)
    (params, buffers), w = fr.init(layer, {}, requires_grad=False), torch.randn_like(x)

    def loss(params):
        y = fr.reparametrize(layer, (params, buffers), {})(x)
        return (y.permute(order).contiguous() * w.permute(order).contiguous()).sum()

    expected = {"weight": (layer(x).detach() * w).sum((0, 2, 3)), "bias": w.sum((0, 2, 3))}
    assert_close(grad(loss)(params), expected)


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(3), nn.BatchNorm1d(3), nn.InstanceNorm1d(3, affine=True)]
)
def test_a_norm_whose_cotangent_alone_is_differentiated_twice(norm):
    params, buffers = fr.init(norm.double(), {}, requires_grad=False)
    xs, head = torch.randn(3, 3, 3, 3).double(), torch.randn(3, 3).double()

    def total(head):
        def loss(params, x):
            net = fr.reparametrize(norm, (params, buffers), {}, return_updates=True)
            return (net(x)[0] @ head).sin().sum()

        first, second = torch.vmap(grad(loss, (0, 1)), (None, 0))(params, xs)
        return first["weight"].sin().sum() + first["bias"].sin().sum() + second.sin().sum()

    assert torch.autograd.gradcheck(total, head.clone().requires_grad_())
    step = torch.randn_like(head)
    expected = (total(head + 1e-6 * step) - total(head - 1e-6 * step)) / 2e-6
    assert_close((grad(total)(head) * step).sum(), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_attention_with_torchs_causal_bias(make):
    keys = torch.randn(1, 3, 5, 3).double()

    def f(queries):
        return F.scaled_dot_product_attention(queries, keys, keys, make(3, 5))

    assert_as_in_a_loop(f, torch.randn(3, 1, 3, 3, 3).double())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_under_autocast_adds_up_in_single_precision(dtype):
    def f(x):
        return F.scaled_dot_product_attention(x, x.flip(1), x.sin())

    x = (60 * torch.randn(3, 1, 2, 16, 32)).to(dtype).float()
    with torch.autocast("cpu", dtype):
        assert_close(vmap(f)(x), looped(f, x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("matrix", [2 * torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3)])
def test_the_hessian_of_a_determinant_where_singular_values_repeat(matrix):
    def by_formula(a):
        return a[0] @ torch.linalg.cross(a[1], a[2])

    assert_close(hessian(in_module(torch.det))(matrix), hessian(by_formula)(matrix))


@pytest.mark.parametrize("dim", [0, -2, None])
def test_torchs_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 3), dim=dim)
    assert_close(vmap(layer)(x := torch.randn(3, 3, 3)), looped(layer, x))


def test_forward_mode_through_a_custom_operator_names_eager():
    @torch.library.custom_op("functional_reparam_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda ctx, gradient: 2 * gradient)
    with pytest.raises(RuntimeError, match=r"fr\.func\.eager"):
        jacfwd(in_module(double))(torch.ones(2))
    assert_close(jacfwd(in_module(fr.func.eager(double)))(torch.ones(2)), 2 * torch.eye(2))


def test_a_search_in_a_codebook_holds_no_differences():
    x, codes = torch.randn(2, 50, 64), torch.randn(50, 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        vmap(lambda x: torch.cdist(x, codes).argmin(-1))(x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * x.nbytes


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_stack_of_wide_masked_layers(shape):
    layer, transforms = nn.Linear(128, 256).double(), {"weight": fr.Mask()}
    weights, x = torch.randn(3, 256, 128).double() / 9, torch.randn(*shape, 128).double()
    masks = torch.rand(weights.shape) < 0.5

    def ours(weight, mask):
        originals = {"weight": weight, "weight_mask": mask, "bias": layer.bias.detach()}
        return fr.reparametrize(layer, originals, transforms)(x)

    found = vmap(ours)(weights.requires_grad_(), masks)
    expected = looped(lambda weight, mask: F.linear(x, weight * mask, layer.bias), weights, masks)
    gradients = [torch.autograd.grad(each.sin().sum(), weights)[0] for each in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]))
    assert gradients[0].is_contiguous()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sum().roll(1),
        lambda x: torch.roll(x[0], shifts=2),
        lambda x: torch.ones(3).index_fill(0, torch.tensor([1]), x[0]),
    ],
    ids=["roll", "roll by keyword", "index_fill"],
)
def test_operators_whose_batching_rule_gives_other_members_values(f):
    rows = torch.randn(3, 3)
    assert_close(fr.func.vmap(f)(rows), torch.stack([f(row) for row in rows]))


def test_new_strides_in_place_are_left_to_a_loop():
    def f(x):
        return x.clone().as_strided_((2, 2), (1, 1))

    rows = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="as_strided_"):
        assert_close(vmap(f)(rows), looped(f, rows))


@pytest.mark.parametrize("name", ["index_fill", "index_fill_"])
@pytest.mark.parametrize("value", [2.5, torch.tensor(2.5)])
def test_index_fill_keeps_to_its_own_member(name, value):
    def f(x, index):
        return getattr(x.clone(), name)(0, index, value)

    rows, indices = torch.randn(3, 3, 3), torch.tensor([[0], [-1], [-3]])
    assert_close(vmap(f)(rows, indices), looped(f, rows, indices))
    with pytest.raises(IndexError):
        vmap(f)(rows, torch.tensor([[0], [3], [0]]))
