import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import functional_reparam as fr


def test_results_carry_requires_grad_parameterness_and_grad():
    tree = {
        "z": nn.Parameter(torch.ones(2)),
        "a": [nn.Parameter(torch.ones(2), False), None, "text"],
    }
    tree["z"].grad = torch.full((2,), 3.0)
    for result in (fr.clone(tree), fr.to(tree, torch.float64), fr.apply(torch.abs, tree)):
        assert list(result) == ["z", "a"]
        assert result["a"][1:] == [None, "text"]
        assert (type(result["z"]), result["z"].requires_grad) == (nn.Parameter, True)
        assert (type(result["a"][0]), result["a"][0].requires_grad) == (nn.Parameter, False)
        assert result["z"].grad.tolist() == [3, 3]
        assert result["z"].grad.data_ptr() != tree["z"].grad.data_ptr()


def test_a_gradient_that_is_also_in_the_tree_is_mapped_once():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    fr.apply(lambda t: t.mul_(2), [weight, weight.grad])
    assert weight.grad.tolist() == [2, 2]


def test_apply_may_give_a_dtype_that_has_no_gradient():
    weight = nn.Parameter(torch.tensor([0.0, 2.0]))
    weight.grad = torch.ones(2)
    assert fr.apply(lambda t: t != 0, weight).tolist() == [False, True]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.float64, [torch.float64, torch.complex128]),
        (torch.bfloat16, [torch.bfloat16, torch.complex64]),
        (torch.complex128, [torch.complex128, torch.complex128]),
    ],
)
def test_to_never_casts_complex_to_real_or_exact_dtypes(dtype, expected):
    tree = [torch.ones(1), torch.tensor([1j]), torch.tensor([1]), torch.tensor([True])]
    assert [t.dtype for t in fr.to(tree, dtype=dtype)] == [*expected, torch.int64, torch.bool]


def test_to_spares_the_step_counter_and_excluded_keys():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam([weight, torch.ones(3, requires_grad=True)])
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.state[weight]["step"].fill_(1001)
    state = fr.to(optimizer.state_dict(), dtype=torch.bfloat16, exclude="*_sq")["state"][0]
    assert state["step"].item() == 1001
    assert (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (torch.bfloat16, torch.float32)
    assert fr.to(optimizer.state, dtype=torch.bfloat16)[weight]["step"].item() == 1001
    assert fr.to({"step": weight}, dtype=torch.float64)["step"].dtype == torch.float64


def test_exclude_matches_keys_inside_a_tuple_and_still_moves_them():
    moved = fr.to(
        ({"a.w": torch.ones(1)}, {"b.w": torch.ones(1)}), "meta", torch.half, exclude="b.*"
    )
    assert (moved[0]["a.w"].dtype, moved[1]["b.w"].dtype) == (torch.half, torch.float32)
    assert moved[1]["b.w"].is_meta


@pytest.mark.parametrize(
    "use", [fr.clone, lambda t: fr.to(t, "cpu"), lambda t: fr.apply(torch.neg, t)]
)
@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, x: grad(f)(x),
        lambda f, x: jvp(f, (x,), (x,)),
        lambda f, x: grad(lambda y: vmap(f)(y).sum())(x),
        lambda f, x: grad(lambda y: grad(lambda z: z * f(y))(torch.tensor(1.0)))(x),
    ],
)
def test_a_differentiated_tensor_is_refused(use, differentiate):
    with pytest.raises(RuntimeError, match=r"differentiating tree\['w'\]"):
        differentiate(lambda x: use({"w": x})["w"].sum(), torch.ones(2))


def test_constants_and_batches_may_be_mapped_under_torch_func():
    constant = torch.full((2,), 3.0)
    assert_close(grad(lambda x: (x * fr.clone(constant + 0)).sum())(torch.ones(2)), constant)
    assert vmap(lambda x: fr.to(x, torch.float64))(torch.ones(3, 2)).dtype == torch.float64


@dataclasses.dataclass
class State:
    weights: dict


def test_a_map_reaches_into_dataclasses_and_mappings():
    weights = {"w": torch.ones(1)}
    state, mapping = fr.to([State(weights), collections.UserDict(weights)], "meta")
    assert state.weights["w"].is_meta and mapping["w"].is_meta and not weights["w"].is_meta


def test_tensors_that_a_map_would_skip_are_refused():
    opaque = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"cannot reach the tensors in tree\['model'\]"):
        fr.to({"model": opaque}, "meta")


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"not to torch\.int8"):
        fr.to([torch.ones(1)], dtype=torch.int8)
    with pytest.raises(TypeError, match=r"tree\[0\] gave None"):
        fr.apply(lambda tensor: None, [torch.ones(1)])
