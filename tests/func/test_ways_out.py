"""Errors under torch's own transforms name the function that solves them, and it does."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from tests.compress.helpers import SMALL
from tests.func.helpers import READS, Cube, adds_in_place, looped
from tests.measure.derivatives.layers import Around
from tests.oracle import Pruned


def rounds_data(x):
    x.data = x.data.round()
    return x


ONLY_EAGER = {
    "autograd.Function": Cube.apply,
    "checkpointing": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "activation checkpointing": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    r"\.data": rounds_data,
    "numpy": lambda x: x * torch.from_numpy(x.detach().numpy()),
}
ONLY_VMAP = {name: READS[name] for name in ("if", "item", "boolean index", "slice", "tolist")}


def losses(after, shell):
    case = Pruned(lambda: Around(nn.Linear(3, 3), lambda layer, x: after(layer(x))))
    params = {key: value.detach() for key, value in case.params.items()}
    net = fr.as_module(case.module, fr.clone((case.params, case.buffers)), case.transforms)

    def loss(params, x):
        output = case.net(params)(x) if shell == "callable" else functional_call(net, params, x)
        return output.square().sum()

    return params, loss, lambda x: case.plain_gradients(case.plain(x).square().sum())


SHELLS = pytest.mark.parametrize("shell", ["callable", "as_module"])


@SHELLS
@pytest.mark.filterwarnings("ignore:fr.func.vmap")
@pytest.mark.parametrize("after", [*ONLY_VMAP.values(), adds_in_place], ids=[*ONLY_VMAP, "+="])
def test_torchs_vmap_names_ours(after, shell):
    (params, loss, plain), xs = losses(after, shell), torch.randn(3, 3)
    with pytest.raises(RuntimeError) as caught:
        torch.vmap(grad(loss), (None, 0))(params, xs)
    assert "fr.func.vmap" in str(caught.value) and "checkpoint" not in str(caught.value)
    assert_close(fr.func.vmap(grad(loss), (None, 0))(params, xs), looped(plain, xs))


@SHELLS
@pytest.mark.parametrize("cause", ONLY_EAGER)
def test_grad_names_eager(cause, shell):
    (params, loss, plain), xs = losses(ONLY_EAGER[cause], shell), torch.randn(3, 3)
    for f in (grad(loss), fr.func.vmap(grad(loss), (None, 0))):
        with pytest.raises(RuntimeError, match=rf"{cause}.*fr\.func\.eager") as caught:
            f(params, xs)
        assert ("checkpointing" in str(caught.value)) == ("checkpointing" in cause)
    if cause == "activation checkpointing":  # The oracle cannot take autograd.grad through it.
        plain = losses(torch.sin, shell)[2]
    found = fr.func.vmap(grad(fr.func.eager(loss)), (None, 0))(params, xs)
    assert_close(found, looped(plain, xs))


def test_other_errors_pass_unchanged():
    params, loss, _ = losses(lambda x: x @ torch.ones(2), "callable")
    with pytest.raises(RuntimeError) as caught:
        torch.vmap(grad(loss), (None, 0))(params, torch.ones(3, 3))
    assert "fr.func" not in str(caught.value)


def test_data_is_a_constant_to_second_order():
    params, loss, _ = losses(lambda x: x * x.data, "callable")
    _, detached, _ = losses(lambda x: x * x.detach(), "callable")
    x = torch.randn(3)
    assert_close(torch.func.hessian(loss)(params, x), torch.func.hessian(detached)(params, x))


@pytest.mark.parametrize("members", [None, 0])
def test_a_hook_that_makes_the_embeddings_need_a_gradient(members):
    case, ids = Pruned(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))), torch.tensor([[1, 2]])
    case.module.enable_input_require_grads()
    key = "lm_head.weight"
    frozen = {name: value.detach() for name, value in case.params.items()}

    def loss(head):
        return case.net(frozen | {key: head})(ids, labels=ids).loss

    expected = case.plain_gradients(case.plain(ids, labels=ids).loss)[key]
    f = loss if members is None else lambda head: torch.vmap(loss)(head[None])[0]
    assert_close(grad(f)(frozen[key]), expected)
