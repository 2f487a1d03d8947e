"""`rows=` against a loop over single samples, with sizes that coincide."""

import collections
import contextlib
import gc
import itertools
import types
import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam._samples.rows.row_tracer import RowTracer

N = 4
ROWS = torch.tensor([2, -1, 0, 2])
LORA = {"layer.weight": fr.LoRA(2)}
SIZES = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": N}


class Around(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.layer, self.other, self.function = layer or nn.Linear(N, N), nn.Linear(N, N), function

    def forward(self, *args):
        return self.function(self, *args)

    def encode(self, x):
        return self.layer(x.transpose(0, 1)).transpose(0, 1)


def stacked(model, transforms):
    params, buffers = fr.init(model.eval().requires_grad_(False), transforms)
    return {
        k: (0.5 * torch.randn(3, *v.shape)).requires_grad_() for k, v in params.items()
    }, buffers


def loop(model, originals, transforms, *args, rows=ROWS, pick=lambda output: output):
    """Each sample alone, through the module with its member's weights written in."""
    found = []
    for row, member in enumerate(rows.tolist()):
        own = {key: value[member] for key, value in originals[0].items()}, originals[1]
        weights = {} if member < 0 else fr.derive(model, own, transforms)
        alone = tuple(each[row, None] for each in args)
        found.append(pick(torch.func.functional_call(model, weights, alone)))
    return torch.cat(found)


def check(model, transforms, *args, pick=lambda output: output, **options):
    originals = stacked(model, transforms)
    net = fr.reparametrize(model, originals, transforms, rows=ROWS, **options)
    expected = loop(model, originals, transforms, *args, pick=pick)
    for _ in ("traced", "remembered"):
        found, leaves = pick(net(*args)), list(originals[0].values())
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        if found.requires_grad:
            grads = [
                torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
                for y in (found, expected)
            ]
            assert_close(*grads, atol=1e-4, rtol=1e-4)


def into_a_buffer(m, x):
    buffer = x.new_zeros(N, len(x), N)
    for step in range(N):
        buffer[step] = x[:, step]
    return m.layer(buffer).transpose(0, 1)


def with_a_class_token(m, x):
    x = torch.cat([torch.ones(len(x), 1, N), x], 1)
    return m.layer(x.flatten(0, 1)).view_as(x)


def as_complex(m, x):
    turned = torch.view_as_complex(x.transpose(0, 1).reshape(N, -1, 2, 2).contiguous()) * 1j
    return m.layer(torch.view_as_real(turned).flatten(2)).transpose(0, 1)


ORDERS = {
    "time first": Around.encode,
    "time first, flat": lambda m, x: (
        m.layer(x.transpose(0, 1).flatten(0, 1)).view(N, -1, N).transpose(0, 1)
    ),
    "einsum": lambda m, x: m.layer(torch.einsum("bti,oi->tbo", x, m.other.weight)).transpose(0, 1),
    "steps": lambda m, x: torch.stack([m.layer(step) for step in x.unbind(1)], 1),
    "twice": lambda m, x: sum(m.layer(torch.cat([x, x.tanh()])).chunk(2)),
    "bilinear": lambda m, x: m.layer(F.bilinear(x, x, torch.ones(N, N, N) / N)),
    "distances": lambda m, x: m.layer(torch.cdist(x, x + 1)),
    "bags": lambda m, x: m.layer(F.embedding_bag(x.argmax(-1), m.other.weight)),
    "buffer": into_a_buffer,
    "class token": with_a_class_token,
    "complex": as_complex,
    "shared": lambda m, x: x + m.layer(torch.eye(N)[None]),
    "constant": lambda m, x: m.layer(torch.eye(N).expand(len(x), N, N)).softmax(-1) @ x,
    "constant, joined": lambda m, x: torch.cat([m.layer(torch.ones(len(x), 1, N)), x], 1),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("link", [fr.LoRA(2), fr.Shift()], ids=["acting", "built"])
def test_each_order_of_the_rows(order, link):
    check(Around(ORDERS[order]), {"layer.weight": link}, torch.randn(N, N, N))


@pytest.mark.parametrize("positions", [torch.arange(N), torch.arange(N)[None]])
def test_positions_that_all_rows_share(positions):
    model = Around(lambda m, x: m.other(x + m.layer(positions)), nn.Embedding(9, N))
    check(model, LORA | {"other.weight": fr.IA3()}, torch.randn(N, N, N))


@pytest.mark.parametrize(
    "options", [{"lazy": True}, {"remat": "inner"}, {"mode": torch.inference_mode}], ids=str
)
def test_with_other_options(options):
    model = nn.Sequential()
    model.inner = Around(lambda m, x: m.encode(F.linear(x, m.other.weight).softmax(-1)))
    options, transforms = dict(options), {"inner.layer.weight": (fr.Mask(), fr.DoRA(2))}
    with options.pop("mode", contextlib.nullcontext)():
        check(model, transforms, torch.randn(N, N, N), **options)


def test_a_generator_is_traced_step_by_step():
    model, x = Around(lambda m, x: (m.encode(each) for each in (x, -x))), torch.randn(N, N, N)
    originals, plain = stacked(model, LORA), Around(Around.encode, model.layer)
    found = list(fr.reparametrize(model, originals, LORA, rows=ROWS)(x))
    assert_close(found, [loop(plain, originals, LORA, each) for each in (x, -x)])


def test_a_method_has_places_of_its_own():
    model, x = Around(lambda m, x: m.layer(x)), torch.randn(N, N, N)
    originals = stacked(model, LORA)
    for method in (None, "encode"):
        found = fr.reparametrize(model, originals, LORA, rows=ROWS, method=method)(x)
        assert_close(found, loop(model, originals, LORA, x))


@pytest.mark.parametrize("link", [fr.LoRA(2), fr.Shift()], ids=["acting", "built"])
def test_under_torch_func(link):
    model, xs, transforms = Around(Around.encode), torch.randn(N, N, N, N), {"layer.weight": link}
    stacks, buffers = stacked(model, transforms)
    rows = torch.stack([ROWS.roll(shift) for shift in range(N)])

    def loss(stacks, x, rows):
        return fr.reparametrize(model, (stacks, buffers), transforms, rows=rows)(x).sin().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 1, 0))(stacks, xs, rows)
    alone = loop(model, (stacks, buffers), transforms, xs[:, 1], rows=rows[1]).sin().sum()
    expected = torch.autograd.grad(alone, list(stacks.values()))
    assert_close([value[1] for value in found.values()], list(expected), atol=1e-4, rtol=1e-4)


def test_compiling_takes_the_places_from_an_eager_call():
    model, x = Around(Around.encode), torch.randn(N, N, N)
    originals = stacked(model, LORA)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    with pytest.raises(Exception, match="Call it once without"):
        torch.compile(lambda x: net(x), backend="eager", fullgraph=True)(x)
    expected = loop(model, originals, LORA, x)
    assert_close(torch.compile(lambda x: net(x), backend="eager")(x), expected)
    for dynamic in (False, True):
        compiled = torch.compile(lambda x: net(x), backend="eager", fullgraph=True, dynamic=dynamic)
        assert_close(compiled(x), expected)


@pytest.fixture
def traces(monkeypatch):
    runs, run = [], RowTracer.run
    monkeypatch.setattr(RowTracer, "run", lambda *args: runs.append(1) or run(*args))
    return runs


def test_only_the_first_call_of_a_kind_is_traced(traces):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
    transforms = dict.fromkeys(fr.select(model, "*proj.weight"), fr.LoRA(2))
    originals, mask = stacked(model, transforms), torch.ones(N, N).triu().long()
    net = fr.reparametrize(model, originals, transforms, rows=ROWS, method="generate")
    for beams in (1, 1, 2, 2):
        tokens = torch.randint(3, 50, (N, N))
        net(tokens, attention_mask=mask, max_new_tokens=2, num_beams=beams, pad_token_id=0)
    assert len(traces) == 2


def test_rows_that_data_routes_are_never_taken_on_trust():
    model = Around(lambda m, x, order: m.layer(x[order])[order.argsort()])
    originals, x = stacked(model, LORA), torch.randn(N, N)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    plain = Around(lambda m, x: m.layer(x), model.layer)
    assert_close(net(x, torch.arange(N)), loop(plain, originals, LORA, x))
    with pytest.raises(RuntimeError, match=r"'layer\.weight'.*routed.*fr\.func\.vmap"):
        net(x, torch.arange(N).flip(0))


def test_rows_that_are_written_into_other_places():
    def function(m, x):
        buffer = torch.empty_like(x)
        buffer[torch.arange(N).flip(0)] = x
        return m.layer(buffer).flip(0)

    model = Around(function)
    with pytest.raises(RuntimeError, match="no dimension holds"):
        fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)(torch.randn(N, N))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_experts_between_adapted_layers_are_traced_once(implementation, traces):
    sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": N, "hidden_size": 16}
    model = hf.MixtralModel(hf.MixtralConfig(**sizes, experts_implementation=implementation))
    transforms = dict.fromkeys(fr.select(model, "*v_proj.weight"), fr.LoRA(2))
    with torch.no_grad():
        check(model, transforms, torch.randint(50, (N, N)), pick=lambda output: output[0])
    assert len(traces) == 1


def test_images_that_belong_to_another_prompt():
    sizes = {k: v for k, v in SIZES.items() if k != "vocab_size"}
    vision = hf.CLIPVisionConfig(**sizes, image_size=4, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**SIZES), image_token_index=49
    )
    model, images = hf.LlavaForConditionalGeneration(config), torch.randn(2, 3, 4, 4)
    one_each, both = torch.tensor([[49, 5], [49, 6]]), torch.tensor([[49, 49], [5, 6]])
    for pattern in ("*projector*.weight", "*language_model*_proj.weight"):
        transforms = dict.fromkeys(fr.select(model, pattern), fr.LoRA(2))
        stacks, buffers = stacked(model, transforms)
        net = fr.reparametrize(model, (stacks, buffers), transforms, rows=torch.tensor([1, 0]))
        first = fr.materialize(model, ({k: v[1] for k, v in stacks.items()}, buffers), transforms)
        assert_close(net(one_each, images).logits[0], first(one_each, images).logits[0])
        if "projector" in pattern:
            with pytest.raises(RuntimeError, match="ends up in another"):
                net(both, images)
        else:
            assert_close(net(both, images).logits[0], first(both, images).logits[0])


def attend_over_rows(m, x):
    x = m.layer(x).transpose(0, 1)
    return (x @ x.mT).softmax(-1) @ x


REFUSED = {
    "pooled": (lambda m, x: x + m.layer(x.mean(0)), "no dimension holds"),
    "reversed": (lambda m, x: m.layer(x.flip(0)).flip(0), "no dimension holds"),
    "two orders": (lambda m, x: m.layer(x) + m.encode(x), "two orders"),
    "a table": (lambda m, x: x + m.layer(torch.eye(N)), "all rows share"),
    "turned": (lambda m, x: x + m.layer(torch.eye(N)[None]).transpose(0, 1), "all rows share"),
    "returned": (lambda m, x: m.layer(torch.eye(N)[None]), "all rows share"),
    "summed": (lambda m, x: x + m.layer(torch.ones(N, N)).sum(0), "all rows share"),
    "time first": (attend_over_rows, "not the batch"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_the_evidence_does_not_settle(case):
    function, message = REFUSED[case]
    model = Around(function)
    net = fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)
    with pytest.raises(RuntimeError, match=rf"'layer\.weight'.*{message}.*fr\.func\.vmap"):
        net(torch.randn(N, N, N))


def test_a_loss_may_compare_the_rows():
    def contrast(y):
        return F.cross_entropy(y @ y.T, torch.arange(N))

    model, x = Around(lambda m, x: contrast(m.layer(x))), torch.randn(N, N)
    originals, plain = stacked(model, LORA), Around(lambda m, x: m.layer(x), model.layer)
    found = fr.reparametrize(model, originals, LORA, rows=ROWS)(x)
    assert_close(found, contrast(loop(plain, originals, LORA, x)))


def test_arguments_whose_rows_share_memory():
    model, x = Around(lambda m, a, b: m.layer(a) * m.layer(b)), torch.randn(N + 1, N)
    check(model, LORA, x[1:], x[:-1])
    check(Around(Around.encode), LORA, torch.randn(N, N).expand(N, N, N))


def test_arguments_without_the_batch_in_front():
    model = Around(Around.encode)
    with pytest.raises(ValueError, match="not the first dimension of any argument"):
        fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)(torch.ones(8, N, N))


JOINS = {
    "added": lambda x, p: x + p,
    "to the channels": lambda x, p: torch.cat([x, p.expand_as(x)], -1),
    "as a prefix": lambda x, p: torch.cat([p.expand_as(x), x], 1),
}


@pytest.mark.parametrize("join", JOINS)
def test_a_shared_argument_that_is_as_long_as_the_batch(join):
    model = Around(lambda m, x, positions: JOINS[join](x, m.layer(positions)), nn.Embedding(N, N))
    x, positions, originals = torch.randn(N, N, N), torch.arange(N), stacked(model, LORA)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    with pytest.raises(RuntimeError, match=r"'layer\.weight'.*expand it to the batch"):
        net(x, positions)
    expected = loop(model, originals, LORA, x, positions.expand(N, N))
    assert_close(net(x, positions.expand(N, N)), expected)


CROSSINGS = {
    "a product": lambda m, x, table: x @ m.layer(table).T,
    "the other side": lambda m, x, table: m.layer(x) @ table.T,
    "all pairs": lambda m, x, table: m.layer(x)[:, None] - m.layer(table),
    "distances": lambda m, x, table: torch.cdist(x, m.layer(table)),
    "pooled": lambda m, x, table: x + m.layer(table).mean(0),
    "looked up": lambda m, x, table: m.other(x).softmax(-1) @ m.layer(table),
    "attended": lambda m, x, table: F.scaled_dot_product_attention(
        x[None, None], *[m.layer(table)[None, None]] * 2
    )[0, 0],
    "in one pass": lambda m, x, table: torch.inner(*m.layer(torch.cat([x, table])).chunk(2)),
}


@pytest.mark.parametrize("case", CROSSINGS)
def test_a_second_argument_may_be_a_table_that_all_rows_share(case):
    model = Around(CROSSINGS[case])
    net = fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)
    with pytest.raises(RuntimeError, match=r"'layer\.weight'.*expand it to the batch"):
        net(torch.randn(N, N), torch.randn(N, N))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, table: torch.einsum("bi,bci->bc", x, m.layer(table)),
        lambda m, x, other: torch.stack([m.layer(x), m.layer(other[:, 0])], 1),
        lambda m, x, other: torch.sub(*m.layer(torch.cat([x, other[:, 0]])).chunk(2)),
    ],
    ids=["an expanded table", "side by side", "in one pass"],
)
def test_two_arguments_that_are_both_the_batch(function):
    check(Around(function), LORA, torch.randn(N, N), torch.randn(N, N, N))


def test_arguments_that_have_met_row_by_row_may_then_cross():
    def function(m, a, b):
        return (m.layer(a) + b) @ b.T

    model, a, b = Around(function), torch.randn(N, N), torch.randn(N, N)
    originals, plain = stacked(model, LORA), Around(lambda m, x: m.layer(x), model.layer)
    expected = (loop(plain, originals, LORA, a) + b) @ b.T
    assert_close(fr.reparametrize(model, originals, LORA, rows=ROWS)(a, b), expected)


SLOTS = {
    "attended": lambda m, x, slots: (x @ slots.T).softmax(-1) @ m.layer(slots),
    "as keys": lambda m, x, slots: x @ m.layer(slots).T,
    "fused": lambda m, x, slots: F.scaled_dot_product_attention(
        x[None, None], *[m.layer(slots)[None, None]] * 2
    )[0, 0],
    "pooled": lambda m, x, slots: x * m.layer(slots).amax(0),
}


@pytest.mark.parametrize("case", SLOTS)
@pytest.mark.parametrize("start", [torch.randn, torch.ones])
def test_a_learned_tensor_with_as_many_rows_as_the_batch(case, start):
    model = Around(lambda m, x: SLOTS[case](m, x, m.slots))
    model.slots = nn.Parameter(start(N, N))
    with pytest.raises(RuntimeError, match=r"'layer\.weight'.*all rows share"):
        fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)(torch.randn(N, N))


def test_a_learned_tensor_that_is_returned_beside_the_batch():
    model = Around(lambda m, x: (x, m.layer(m.other.weight)))
    with pytest.raises(RuntimeError, match="all rows share"):
        fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)(torch.randn(N, N))


def turned_if(flag, m, x):
    return m.encode(x) if flag else m.layer(x)


def chosen_if(flag, m, x):
    """Both ways call the same functions, and differ only in the tensor that they pass on."""
    both = x.clone(), x.transpose(0, 1).clone()
    y = m.layer(both[flag])
    return (y.clone(), y.transpose(0, 1))[flag]


def swapped_if(flag, m, x):
    """Both ways differ only in a number."""
    dim = 1 if flag else 0
    return m.layer(x.transpose(0, dim)).transpose(0, dim)


FLAGS = {
    "data": lambda m, x, switch: bool(x.mean() > 1),
    "a list of data": lambda m, x, switch: x.flatten().tolist()[0] > 5,
    "an attribute": lambda m, x, switch: m.flag,
    "a closure": lambda m, x, switch: switch[0],
}


@pytest.mark.parametrize("way", [turned_if, chosen_if, swapped_if])
@pytest.mark.parametrize("cause", FLAGS)
def test_a_branch_that_goes_the_other_way(way, cause, traces):
    switch = [False]
    model = Around(lambda m, x: way(FLAGS[cause](m, x, switch), m, x))
    model.flag = False
    originals, plain = stacked(model, LORA), Around(lambda m, x: m.layer(x), model.layer)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    for flag in (False, False, True, False, True):
        model.flag = switch[0] = flag
        x = torch.randn(N, N, N) + 10 * flag
        assert_close(net(x), loop(plain, originals, LORA, x), atol=1e-4, rtol=1e-4)
    assert len(traces) == 2


def by_data(m, x, *more):
    return turned_if(bool(x.mean() > 1), m, x)


def test_a_new_branch_repeats_no_draw_hook_or_write():
    def noisy(m, x):
        return by_data(m, x + torch.rand_like(x) / 9)

    model, x = Around(noisy), torch.randn(N, N, N)
    net = fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)
    net(x)
    outputs = [(torch.manual_seed(1), net(x + 3))[1] for _ in ("started again", "remembered")]
    assert_close(*outputs)

    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    net(x), net(x), net(x + 3)
    assert len(calls) == 3

    def logs(m, x, log):
        log.append(1)
        return by_data(m, x)

    model = Around(logs)
    net = fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)
    for shift, kind in itertools.product((0, 3), (list, collections.deque)):
        net(x + shift, log := kind())
        assert len(log) == 1


def test_a_new_branch_that_has_written_an_argument():
    model = Around(lambda m, x: m.encode(x.add_(1)) if x.mean() > 1 else m.layer(x))
    originals, x = stacked(model, LORA), torch.randn(N, N, N)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    net(x)
    with pytest.raises(RuntimeError, match="already changed one of its arguments"):
        net(x + 3)
    assert_close(net(x + 3), loop(model, originals, LORA, x + 3))


@pytest.mark.parametrize("source", ["a draw", "a buffer"])
def test_an_order_that_may_change_is_never_taken_on_trust(source):
    def function(m, x):
        order = m.order if source == "a buffer" else torch.rand(2).argsort()
        return m.layer(x[order])

    model = Around(function)
    model.register_buffer("order", torch.arange(2))
    stacks, buffers = stacked(model, LORA)
    net = fr.reparametrize(model, (stacks, buffers), LORA, rows=ROWS[:2])
    torch.manual_seed(0)  # The first order that it draws is the plain one.
    net(torch.randn(2, N, generator=torch.Generator()))
    buffers["order"] = torch.tensor([1, 0])
    with pytest.raises(RuntimeError, match="no dimension holds"):
        for _ in range(20):
            net(torch.randn(2, N))


def test_a_compiled_call_takes_no_places_from_another_branch():
    model, x = Around(by_data), torch.randn(N, N, N)
    originals = stacked(model, LORA)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    net(x)
    compiled = torch.compile(lambda x: net(x), backend="eager")
    for each in (x + 3, x, x + 3):
        assert_close(compiled(each), loop(model, originals, LORA, each), atol=1e-4, rtol=1e-4)

    model = Around(lambda m, x: turned_if(m.flag, m, x))
    model.flag = False
    net = fr.reparametrize(model, originals := stacked(model, LORA), LORA, rows=ROWS)
    net(x)
    compiled = torch.compile(lambda x: net(x), backend="eager")
    for model.flag in (False, True):
        assert_close(compiled(x), loop(model, originals, LORA, x), atol=1e-4, rtol=1e-4)


IS_TURNED, OPTIONS, SETTINGS = False, {"turned": False}, types.SimpleNamespace(turned=False)


def turned_by_a_global(m, x):
    return turned_if(IS_TURNED, m, x)


@pytest.mark.parametrize(
    "place", ["a global", "a dict", "an object", "a closure", "the class", "a nested attribute"]
)
def test_a_compiled_call_notices_a_setting_outside_the_module(place, monkeypatch):
    class Own(Around):
        turned = False

    switch = [False]
    model = Own(
        {
            "a global": lambda m, x: turned_by_a_global(m, x),
            "a dict": lambda m, x: turned_if(OPTIONS["turned"], m, x),
            "an object": lambda m, x: turned_if(SETTINGS.turned, m, x),
            "a closure": lambda m, x: turned_if(switch[0], m, x),
            "the class": lambda m, x: turned_if(m.turned, m, x),
            "a nested attribute": lambda m, x: turned_if(m.options["inner"].turned, m, x),
        }[place]
    )
    model.options = {"inner": types.SimpleNamespace(turned=False)}
    x, originals = torch.randn(N, N, N), stacked(model, LORA)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    expected = loop(model, originals, LORA, x)
    net(x)
    compiled = torch.compile(lambda x: net(x), backend="eager")
    assert_close(compiled(x), expected, atol=1e-4, rtol=1e-4)
    monkeypatch.setitem(globals(), "IS_TURNED", True)
    monkeypatch.setitem(OPTIONS, "turned", True)
    monkeypatch.setattr(SETTINGS, "turned", True)
    switch[0] = True
    if place == "the class":
        Own.turned = True
    if place == "a nested attribute":
        model.options["inner"].turned = True
    assert_close(compiled(x), expected, atol=1e-4, rtol=1e-4)


class Switch:
    is_on = False

    def __call__(self):
        return self.is_on


@pytest.mark.parametrize("place", ["a callable helper", "a long list", "a key"])
def test_a_compiled_call_notices_a_setting_in_any_attribute(place):
    model = Around(lambda m, x: turned_if(m.switch() or m.flags[-1] or "on" in m.table, m, x))
    model.switch, model.flags, model.table = Switch(), [False] * 300, {"off": 1}
    model.switch.is_on = False
    x, originals = torch.randn(N, N, N), stacked(model, LORA)
    net = fr.reparametrize(model, originals, LORA, rows=ROWS)
    expected = net(x)
    compiled = torch.compile(lambda x: net(x), backend="eager")
    assert_close(compiled(x), expected, atol=1e-4, rtol=1e-4)
    model.switch.is_on, model.flags[-1] = place == "a callable helper", place == "a long list"
    if place == "a key":
        model.table = {"on": 1}
    assert_close(compiled(x), expected, atol=1e-4, rtol=1e-4)


def test_a_weak_proxy_whose_object_is_gone_is_no_setting():
    model, x = Around(lambda m, x: m.layer(x)), torch.randn(N, N, N)
    originals = stacked(model, LORA)
    expected = loop(model, originals, LORA, x)
    vars(model)["trainer"] = weakref.proxy({1})
    assert_close(fr.reparametrize(model, originals, LORA, rows=ROWS)(x), expected)


def test_a_global_that_the_forward_does_not_read_is_no_setting(monkeypatch):
    class Logs(Around):
        def log(self):
            print(IS_TURNED)

    model, x = Logs(lambda m, x: m.layer(x)), torch.randn(N, N, N)
    net = fr.reparametrize(model, stacked(model, LORA), LORA, rows=ROWS)
    expected = net(x)
    monkeypatch.setitem(globals(), "IS_TURNED", True)
    assert_close(torch.compile(net, fullgraph=True, backend="eager")(x), expected)


@pytest.mark.parametrize(
    "link", [fr.LoRA(2), fr.DoRA(2), fr.IA3(), fr.IA3("in"), fr.Shift()], ids=repr
)
@pytest.mark.parametrize("rows", [ROWS, ROWS.abs()], ids=["with the base", "without"])
def test_autocast_gives_the_dtype_of_the_layer(link, rows):
    model, transforms, x = Around(Around.encode), {"layer.weight": link}, torch.randn(N, N, N)
    originals = stacked(model, transforms)
    with torch.autocast("cpu"):
        found = fr.reparametrize(model, originals, transforms, rows=rows)(x)
        expected = loop(model, originals, transforms, x, rows=rows)
    assert_close(found, expected, atol=0.05, rtol=0.05)


def test_a_whole_head_a_norm_and_tokens_for_each_row():
    model = hf.BertForSequenceClassification(hf.BertConfig(**SIZES))
    transforms = dict.fromkeys(fr.select(model, ["classifier.*", "*LayerNorm.*"]), fr.Shift())
    transforms |= dict.fromkeys(fr.select(model, "*.query.weight"), fr.LoRA(2))
    transforms |= dict.fromkeys(fr.select(model, "*.query.bias"), fr.IA3())
    transforms["bert.embeddings.word_embeddings.weight"] = fr.TrainableTokens([3, 4])
    check(model, transforms, torch.randint(3, 6, (N, N)), pick=lambda output: output.logits)


def test_an_adapter_that_is_no_stack_serves_all_rows_but_the_base():
    model, x = Around(Around.encode), torch.randn(N, N, N)
    transforms = LORA | {"layer.bias": fr.Shift()}
    stacks, buffers = stacked(model, transforms)
    stacks["layer.bias_shift"] = torch.ones(3, N)
    given = stacks | {"layer.bias_shift": torch.ones(N)}, buffers
    for rows in (ROWS, ROWS.abs()):
        found = fr.reparametrize(model, given, transforms, rows=rows)(x)
        assert_close(found, loop(model, (stacks, buffers), transforms, x, rows=rows))


@pytest.mark.parametrize("link", [fr.LoRA(2), fr.DoRA(2), fr.Shift()], ids=repr)
@pytest.mark.parametrize("rows", [[1, -1], [-1, -1]], ids=str)
def test_an_unused_member_reaches_nothing(link, rows):
    layer, x = nn.Linear(N, N), torch.ones(2, N, requires_grad=True)
    stacks, buffers = stacked(layer, {"weight": link})
    for stack in stacks.values():
        stack.data[[0, 2]] = torch.nan
    buffers["weight"].requires_grad_()
    net = fr.reparametrize(layer, (stacks, buffers), {"weight": link}, rows=torch.tensor(rows))
    net(x).sum().backward()
    assert_close(x.grad[1], layer.weight.sum(0))
    assert buffers["weight"].grad.isfinite().all()
    assert not any(s.grad is not None and s.grad[[0, 2]].any() for s in stacks.values())


def test_a_convolution_under_autocast():
    model, transforms = (
        nn.Sequential(nn.Conv1d(N, N, 1), nn.Conv1d(N, N, 1)),
        {"1.weight": fr.DoRA(2)},
    )
    originals, x = stacked(model, transforms), torch.randn(N, N, N)
    with torch.autocast("cpu"):
        found = fr.reparametrize(model, originals, transforms, rows=ROWS)(x)
    assert found.dtype == torch.bfloat16
    assert_close(found.float(), loop(model, originals, transforms, x), atol=0.05, rtol=0.05)


def test_over_layers_that_are_packed_or_compiled():
    model = Around(lambda m, x: m.encode(m.other(x)))
    transforms, x = LORA | {"other.weight": fr.Quantize(4)}, torch.randn(N, N, N)
    originals = stacked(model, transforms)
    expected = loop(model, originals, transforms, x, rows=ROWS.abs())
    first = {key: value[0] for key, value in originals[0].items()}, originals[1]
    (_, buffers), packed = fr.compress.pack(model, first, transforms)
    assert_close(
        fr.reparametrize(model, (originals[0], buffers), packed, rows=ROWS.abs())(x), expected
    )
    model.other = torch.compile(model.other, backend="eager", fullgraph=True)
    check(model, LORA, x)


@pytest.mark.parametrize(
    "transforms",
    [
        {"layer.weight": fr.IA3(), "layer.bias": fr.From("layer.weight_ia3_l")},
        {"layer.weight": fr.Shift(), "other.weight": fr.From("layer.weight")},
        {"layer.weight": (fr.LoRA(2), torch.tanh)},
        {"other.weight": fr.Shift()},
    ],
    ids=["a field", "a weight", "a later link", "code"],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_readers_of_a_weight_that_differs_by_row(transforms, lazy):
    model = Around(lambda m, x: m.layer(x) @ m.other.weight)
    net = fr.reparametrize(model, stacked(model, transforms), transforms, rows=ROWS, lazy=lazy)
    with pytest.raises((ValueError, RuntimeError), match=r"no single weight.*fr\.func\.vmap"):
        net(torch.ones(N, N))


def test_what_is_remembered_keeps_no_module_alive():
    model = Around(Around.encode)
    check(model, LORA, torch.randn(N, N, N))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
