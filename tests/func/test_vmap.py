"""`fr.func.vmap` against a Python loop, and against torch's where that one works."""

import random
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from tests.call.helpers import interrupted
from tests.func.helpers import (
    READS,
    SIGNS,
    a_point,
    adds_in_place,
    branching,
    counted,
    looped,
    wrong_compositions,
)
from tests.measure.derivatives import compositions

vmap = fr.func.vmap
ROWS = SIGNS[:, None] * torch.arange(1.0, 16).view(5, 3)


@given(
    st.sampled_from([(0, 0), (1, None), (None, -1), ({"a": 1, "b": None}, 0)]),
    st.sampled_from([0, 1, -1, (0, {"y": 1}), (1, {"y": 0})]),
    st.sampled_from([None, 1, 2, 3, 9]),
    st.booleans(),
)
def test_dimensions_keywords_and_chunks_are_as_in_torch(in_dims, out_dims, chunk_size, branches):
    tree, x = {"a": torch.randn(3, 3), "b": torch.randn(3, 3)}, torch.randn(3, 3)

    def f(tree, x, scale, branches=False):
        total = scale * (tree["a"].sum() + x.sum())
        size = (total if total > 0 else -total) if branches else total.abs()
        return size * torch.ones(2), {"y": tree["b"].sum() * torch.ones(3)}

    found = vmap(f, in_dims, out_dims, chunk_size=chunk_size)(tree, x, scale=2, branches=branches)
    out_dims = 1 if out_dims == -1 else out_dims  # torch fails there on an unbatched output.
    assert_close(found, torch.func.vmap(f, in_dims, out_dims)(tree, x, scale=2))


@pytest.mark.parametrize(
    "call",
    [
        lambda vmap: vmap(torch.add)(torch.ones(2), torch.ones(3)),
        lambda vmap: vmap(torch.sin, (0, 0))(torch.ones(2)),
        lambda vmap: vmap(torch.sin, 1)(torch.ones(2)),
        lambda vmap: vmap(torch.sin, None)(torch.ones(2)),
        lambda vmap: vmap(torch.sin, out_dims=(0, 0))(torch.ones(2)),
        lambda vmap: vmap(torch.sin, out_dims=None)(torch.arange(2.0)),
        lambda vmap: vmap(torch.sin, out_dims="0")(torch.ones(2)),
        lambda vmap: vmap(torch.sin, chunk_size=0),
        lambda vmap: vmap(torch.sin, randomness="any"),
        lambda vmap: vmap(lambda x: (x, 1))(torch.ones(2)),
    ],
)
def test_bad_arguments_raise_as_in_torch(call):
    with pytest.raises((ValueError, RuntimeError)) as torchs:
        call(torch.func.vmap)
    with pytest.raises(torchs.type):
        call(vmap)


def test_an_empty_batch_and_outputs_that_are_not_mapped():
    assert vmap(torch.sin)(torch.ones(0, 2)).shape == (0, 2)
    found = vmap(lambda x: (branching(x), "name", torch.ones(2)), out_dims=(0, None, None))(ROWS)
    assert_close(found[::2], (looped(branching, ROWS), torch.ones(2)))
    assert found[1] == "name"
    with pytest.raises(ValueError, match=r"output\[1\] is None, but it differs"):
        vmap(lambda x: (x, bool(x[0] > 0)), out_dims=(0, None))(ROWS)


@pytest.mark.parametrize("name", READS)
def test_members_that_agree_stay_together(name):
    f = counted(READS[name])
    assert_close(vmap(f)(ROWS), looped(READS[name], ROWS))
    assert f.calls == 3  # The first try, and two groups.
    f.calls = 0
    assert_close(vmap(f)(ROWS[::2]), looped(READS[name], ROWS[::2]))
    assert f.calls == 1


def test_a_blank_tensor_takes_batched_values_without_a_loop():
    def fills(x):
        total, table = torch.zeros(3), torch.full((2, 3), 7.0)
        row = table[1]
        total += x
        table[1, :2] = x[1:]
        return (total * row).sum() * len(torch.zeros(2).tolist())

    f = counted(grad(fills))
    assert_close(vmap(f)(ROWS), looped(grad(fills), ROWS))
    assert f.calls == 2


def test_a_write_that_changes_no_integer_does_not_count():
    def f(tokens):
        tokens.masked_fill_(tokens == -100, 0)
        return branching(tokens.float())

    assert_close(vmap(f)(ROWS.long()), looped(f, ROWS.long()))


@pytest.mark.parametrize("size", [50, 200])
def test_the_work_is_linear_in_the_members(size):
    seen = []

    def peels(x):
        seen.append(torch.func.debug_unwrap(x).numel())
        return next(x * step for step in range(size) if x <= step)

    x, f = torch.arange(float(size)), counted(lambda x: x * x.item())
    assert_close(vmap(f)(x), x * x)
    assert f.calls == size + 1
    assert_close(vmap(peels)(x[:50]), x[:50] ** 2)
    assert sum(seen) <= 9 * 50


@pytest.mark.parametrize(
    "f",
    [adds_in_place, lambda x: torch.from_numpy(x.numpy() * 2), lambda x: x.unique().sum()],
)
def test_a_loop_warns_once_with_its_line(f):
    mapped = vmap(f, chunk_size=2)
    with pytest.warns(
        UserWarning, match=r"(test_vmap|helpers).py:\d+ cannot be batched: `.*(total|x\.)"
    ) as w:
        assert_close(mapped(ROWS), looped(f, ROWS))
        mapped(ROWS)
    assert [each.filename for each in w] == [__file__]


@pytest.mark.filterwarnings("ignore:fr.func.vmap")
@pytest.mark.parametrize("risky", [branching, adds_in_place])
def test_a_handler_in_the_function_catches_only_what_a_loop_would_raise(risky):
    def guarded(x):
        try:
            return risky(x)
        except Exception:
            return torch.zeros_like(x)

    assert_close(vmap(guarded)(ROWS), looped(risky, ROWS))


@pytest.mark.parametrize("bug", [lambda x: x @ torch.ones(2), lambda x: x[7], lambda x: {}["key"]])
def test_a_bug_is_raised_as_a_loop_would_raise_it(bug):
    with pytest.raises((RuntimeError, LookupError)) as expected:
        looped(bug, ROWS)
    with pytest.raises(expected.type) as found:
        vmap(bug)(ROWS)
    assert str(found.value) == str(expected.value)
    # Earlier tests may have left an exception in the thread, which then both have as context.
    assert found.value.__context__ is expected.value.__context__


def test_running_out_of_memory_is_not_tried_again():
    f = counted(lambda x: x.new_empty(2**55))
    with pytest.raises(RuntimeError, match="memory"):
        vmap(f)(ROWS)
    assert f.calls == 1


def test_the_first_try_is_freed_before_the_second():
    made, alive = [], []

    def f(x):
        alive.append(sum(ref() is not None for ref in made))
        made.append(weakref.ref(hidden := x * 2))
        return branching(hidden)

    vmap(f)(ROWS)
    assert alive == [0, 0, 0]


def test_outputs_that_cannot_be_stacked():
    with pytest.raises(
        ValueError, match=r"output\['kept'\].*\(3,\) for member 0.*\(0,\) for member 1"
    ):
        vmap(lambda x: {"all": x, "kept": x[x > 0]})(ROWS)
    with pytest.raises(ValueError, match="structure"):
        vmap(lambda x: {"a": x} if x[0] > 0 else {"b": x})(ROWS)


class Box:
    count = 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, shared, box: x.mul_(2),
        lambda x, shared, box: x[1:].zero_(),
        lambda x, shared, box: F.relu(x, inplace=True),
        lambda x, shared, box: shared.data.add_(1),
        lambda x, shared, box: torch.add(shared, 1, out=shared),
        lambda x, shared, box: F.batch_norm(ROWS, shared, shared.clone(), training=True),
        lambda x, shared, box: setattr(box, "count", box.count + 1),
    ],
)
def test_a_restart_after_a_write_into_an_argument_is_refused(write, mode):
    def f(x, shared, box):
        is_positive = x.sum() > 0
        write(x, shared, box)
        return x if is_positive else -x

    with mode(), pytest.raises(RuntimeError, match=r"wrote into .*argument"):
        vmap(f, (0, None, None))(ROWS.clone(), torch.ones(3), Box())


@pytest.mark.parametrize("rows", [ROWS, ROWS.sort(0).values])
def test_a_write_after_the_split_reaches_the_argument(rows):
    def f(x):
        return x.mul_(2 if x[0] > 0 else 3).sum()

    found, expected = rows.T.clone(), rows.clone()
    assert_close(vmap(f, 1)(found), looped(f, expected))
    assert_close(found.T, expected)


def test_members_may_add_to_an_argument_that_they_share():
    total = torch.zeros(3)
    with pytest.warns(UserWarning, match="as a loop"):
        found = vmap(lambda x, total: total.add_(x).clone(), (0, None))(ROWS, total)
    assert_close((found, total), (ROWS.cumsum(0), ROWS.sum(0)))
    with pytest.raises(RuntimeError, match=r"args\[1\]"):
        vmap(lambda x, total: branching(x) + total.add_(1), (0, None))(ROWS, total)


@pytest.mark.filterwarnings("ignore:fr.func.vmap")
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("rest", [branching, adds_in_place, lambda x: x * x[0].item()])
def test_groups_and_loops_honour_randomness(rest, explicit, chunk_size):
    generator = torch.Generator().manual_seed(1) if explicit else torch.default_generator

    def f(x):
        return torch.rand(4, generator=generator if explicit else None), rest(x)

    with pytest.raises(RuntimeError, match="randomness='error'"):
        vmap(f, chunk_size=chunk_size)(ROWS)
    generator.manual_seed(1)
    expected = [torch.rand(4, generator=generator) for _ in range(2)]
    generator.manual_seed(1)
    for draw in expected:  # An aborted try leaves no trace, and the next call draws anew.
        assert_close(vmap(f, randomness="same", chunk_size=chunk_size)(ROWS)[0], draw.expand(5, 4))
    noise, values = vmap(f, randomness="different", chunk_size=chunk_size)(ROWS)
    assert len(noise.unique()) == 20
    assert_close(values, looped(rest, ROWS))


def test_a_branch_on_a_draw_keeps_its_odds():
    def f(x):
        torch.rand(7)  # So that a second try would come upon other numbers.
        return x if torch.rand(()) < 0.2 else 0 * x

    mapped = vmap(f, randomness="different")
    share = torch.cat([mapped(torch.ones(2)) for _ in range(600)]).mean()
    assert 0.16 < share < 0.24  # To restart only on disagreement gives 0.10.


def test_dropout_before_a_branch_on_data_still_runs_in_groups():
    f = counted(lambda x: F.dropout(torch.ones(99) * x[0], 0.5) * (1 if x[0] > 0 else -1))
    found = vmap(f, randomness="different")(ROWS.sign().repeat(4, 1))
    assert (
        f.calls == 4 and len(found.unique(dim=0)) == 20 and set(found.unique().tolist()) == {0, 2}
    )


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["Python", "numpy"])
@pytest.mark.parametrize(("randomness", "count"), [("error", 5), ("different", 5), ("same", 1)])
@pytest.mark.filterwarnings("ignore:.*Python's or numpy's")
def test_members_share_a_draw_of_python_or_numpy_only_if_asked(randomness, count, draw, chunk_size):
    mapped = vmap(lambda x: branching(x) * 0 + draw(), 0, 0, randomness, chunk_size=chunk_size)
    assert len(mapped(ROWS).unique()) == count


@pytest.mark.filterwarnings("ignore:fr.func.vmap")
@pytest.mark.parametrize("f", [branching, adds_in_place, READS["boolean index"]])
@pytest.mark.parametrize("dims", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("signs", [(3, 1), (1, 3), (3, 3)])
def test_it_nests_with_itself_at_equal_sizes(f, dims, signs):
    x = torch.rand(3, 3, 3) * torch.randn(*signs, 1).sign()
    ordered = x.movedim(dims[0], 0).movedim(dims[1] + 1, 1)
    assert_close(vmap(vmap(f, dims[1]), dims[0])(x), looped(lambda y: looped(f, y), ordered))


def test_a_disagreement_in_torchs_vmap_names_ours():
    x = ROWS.abs()[None] * torch.tensor([1.0, -1.0]).view(2, 1, 1)
    with pytest.raises(RuntimeError, match=r"Use fr.func.vmap in place of that one"):
        torch.func.vmap(vmap(branching))(x)
    assert_close(vmap(torch.func.vmap(branching))(x), looped(lambda y: looped(branching, y), x))


@pytest.mark.filterwarnings("ignore:fr.func.vmap")
@pytest.mark.parametrize("inner", [branching, adds_in_place])
def test_it_nests_with_every_derivative(inner, monkeypatch):
    def f(point, mapped=vmap):
        rows = torch.cat([point[1][0], -point[1][0]])[[0, 2, 1, 3]] @ point[0]["w"]
        return mapped(lambda x: inner(x).cos() @ point[0]["w"])(rows).sin().sum()

    monkeypatch.setattr(compositions, "BATCHED", vmap)
    plain = lambda point: f(point, lambda g: lambda rows: looped(g, rows))  # noqa: E731
    assert wrong_compositions(f, plain, a_point()) == {}


def test_stand_ins_serve_any_function():
    layer, tables = nn.Embedding(4, 4, padding_idx=1), torch.randn(4, 4, 4, requires_grad=True)
    tokens = torch.randint(3, (4, 4))

    def f(table, x):
        return functional_call(layer, {"weight": table}, x).sin()

    found, expected = (y.sum() for y in (vmap(f)(tables, tokens), looped(f, tables, tokens)))
    assert_close(torch.autograd.grad(found, tables), torch.autograd.grad(expected, tables))


def test_it_compiles_as_torchs():
    mapped = vmap(grad(lambda x: x.sin().sum()))
    for f in (mapped, lambda x: vmap(torch.cos)(x)):
        assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(ROWS), ROWS.cos())


def test_no_mode_or_level_is_left_behind():
    with pytest.raises(ZeroDivisionError):
        vmap(lambda x: branching(x) + 1 / 0)(ROWS)
    assert not torch.overrides.has_torch_function((ROWS,))
    assert not torch._C._are_functorch_transforms_active()


def test_a_read_that_parts_all_members_warns_with_its_line():
    def f(x):
        return x * x.sum().item()

    with pytest.warns(UserWarning, match=r"test_vmap.py:\d+ reads a value.*item\(\)") as caught:
        vmap(f)(ROWS)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:fr.func.vmap ran as a loop")
@pytest.mark.parametrize("chunk_size", [None, 2, 1])
def test_a_modules_backward_hook_sees_each_members_gradient(chunk_size):
    layer = nn.Linear(3, 3)
    layer.register_full_backward_pre_hook(lambda _, out: (out[0] / out[0].norm(),))
    found, expected = (
        torch.autograd.grad(each.sin().sum(), layer.weight)
        for each in (vmap(layer, chunk_size=chunk_size)(ROWS), looped(layer, ROWS))
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["BertModel", "LlamaModel"])
def test_a_padded_batch_of_transformers_runs_as_one_group(name):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    model = kind(kind.config_class(num_hidden_layers=1, **sizes)).eval()
    f = counted(lambda tokens, mask: model(tokens[None], mask[None])[0])
    batch = torch.randint(8, (4, 4)), torch.ones(4, 4, dtype=torch.long).tril()
    found = vmap(f)(*batch)
    assert f.calls == 1
    assert_close(found, looped(f, *batch))


def test_an_interrupt_leaves_torch_func_on():
    """Were it left off, `grad` would give zeros. A notebook keeps the traceback alive."""

    def job():
        try:
            vmap(branching)(ROWS[:3])
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)

    def attempt(at):
        interrupted(job, at)
        slopes.append(grad(torch.sum)(torch.ones(1)))

    kept, slopes = [], []
    for at in range(0, 4000, 41):  # Each in a thread, which takes torch's own leftovers with it.
        thread = threading.Thread(target=attempt, args=(at,))
        thread.start()
        thread.join()
    assert len(kept) > 20
    assert_close(torch.cat(slopes), torch.ones(98))
