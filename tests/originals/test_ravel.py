"""Flattening gradients and tangents as the weights are."""

import pytest
import torch
from torch import nn
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close

import functional_reparam as fr

MASK = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 0, 1]]).bool()


def pruned(chain=None):
    layer, transforms = nn.Linear(3, 3).double(), {"weight": chain or fr.Mask()}
    params, _ = fr.init(layer, transforms)
    return layer, (fr.apply(torch.randn_like, params), {"weight_mask": MASK}), transforms


def loss_of(layer, originals, transforms):
    def loss(params, x):
        return fr.reparametrize(layer, (params, originals[1]), transforms)(x).sin().sum()

    return loss


def test_of_takes_the_order_and_the_entries_of_the_originals():
    of = {"bias": torch.tensor([10.0, 11, 12]), "weight": torch.arange(9.0).view(3, 3)}
    vector, unravel = fr.ravel(*pruned(), of=of)
    assert vector.tolist() == [0, 4, 5, 6, 8, 10, 11, 12] and vector.dtype == torch.float32
    assert_close(unravel(vector), of)
    assert_close(unravel(vector, fill=-1)["weight"], of["weight"].where(MASK, -1))
    assert torch.equal(fr.ravel(*pruned(), of=of | {"weight": of["weight"].to_sparse()})[0], vector)


@pytest.mark.parametrize(
    "chain", [None, (fr.LoRA(3), fr.Mask()), (fr.WeightNorm(), fr.Mask())], ids=str
)
def test_per_sample_gradients_and_hessian_products_are_those_of_the_vector(chain):
    three, xs = pruned(chain), torch.randn(3, 3).double()
    params, loss = three[1][0], loss_of(*three)
    vector, unravel = fr.ravel(*three)

    def flat_loss(vector, x):
        return loss(unravel(vector), x)

    rows = vmap(lambda x: fr.ravel(*three, of=grad(loss)(params, x))[0])(xs)
    assert_close(rows, torch.stack([grad(flat_loss)(vector, x) for x in xs]))
    tangent = torch.randn_like(vector)
    product = jvp(lambda p: grad(loss)(p, xs), (params,), (unravel(tangent, fill=0),))[1]
    assert_close(fr.ravel(*three, of=product)[0], hessian(flat_loss)(vector, xs) @ tangent)


def test_with_zeros_unravel_is_linear_and_the_transpose_of_ravel():
    three = pruned()
    vector, unravel = fr.ravel(*three)
    vectors = torch.randn(3, len(vector)).double()
    stack = vmap(lambda v: unravel(v, fill=0))(vectors)
    assert_close({k: v.sum(0) for k, v in stack.items()}, unravel(vectors.sum(0), fill=0))
    pulled = grad(lambda of: fr.ravel(*three, of=of)[0] @ vectors[0])(three[1][0])
    assert_close(pulled, unravel(vectors[0], fill=0))


def test_of_needs_no_value_for_a_bool_tensor():
    layer, (params, buffers), transforms = pruned()
    vector, unravel = fr.ravel(layer, params | buffers, transforms, of=params)
    assert len(vector) == 8 and list(unravel(vector)) == list(params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: (p, {}), "one dict of tensors"),
        (lambda p: {"weight": p["weight"]}, "of is missing 'bias'"),
        (lambda p: p | {"wieght": p["weight"]}, "Did you mean 'weight'"),
        (lambda p: p | {"bias": None}, r"of\['bias'\] must be a floating-point tensor, not None"),
        (lambda p: p | {"bias": p["bias"].long()}, "not torch.int64"),
        (lambda p: p | {"weight": p["weight"].flatten()}, r"shape \(9,\), but \(3, 3\)"),
    ],
)
def test_a_bad_of_is_refused(change, message):
    three = pruned()
    with pytest.raises((TypeError, ValueError), match=message):
        fr.ravel(*three, of=change(three[1][0]))


def test_a_bad_fill_is_refused():
    vector, unravel = fr.ravel(*pruned())
    with pytest.raises(TypeError, match="fill must be a number"):
        unravel(vector, fill="zeros")
