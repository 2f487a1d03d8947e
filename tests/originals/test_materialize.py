import copy
import pickle

import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, mlp


def tied():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.BatchNorm1d(4), shared, nn.Linear(4, 4)).eval()
    model[3].weight = shared.weight
    model[3].bias.requires_grad_(False)
    model.notes = {"nested": [1]}
    return model


def test_the_result_is_an_ordinary_independent_module():
    case, x = Pruned(tied), torch.randn(3, 4)
    folded = fr.materialize(fr.skeleton(case.module), (case.params, case.buffers), case.transforms)
    assert_close(folded.state_dict(), case.plain.state_dict())
    assert folded[0] is folded[2]
    assert folded[0].weight is folded[3].weight
    assert [(type(p), p.requires_grad) for p in folded.parameters()] == [
        (nn.Parameter, p.requires_grad) for p in case.plain.parameters()
    ]
    for twin in (folded, copy.deepcopy(folded), pickle.loads(pickle.dumps(folded))):
        assert_close(twin(x), case.plain(x))
    folded.notes["nested"].append(2)
    folded.train()(x)
    fr.apply(torch.Tensor.zero_, list(folded.parameters()))
    assert case.module.notes == {"nested": [1]}
    case.check(x)


def test_dtype_follows_the_originals():
    case = Pruned(mlp)
    originals = fr.to((case.params, case.buffers), torch.float64)
    assert fr.materialize(case.module, originals, case.transforms)[0].weight.dtype == torch.float64


def test_a_skeleton_keeps_ties_and_constants():
    model = tied()
    model.constant = torch.ones(2)
    hollow = fr.skeleton(model)
    assert all(tensor.is_meta for tensor in hollow.state_dict().values())
    assert hollow[0].weight is hollow[3].weight
    assert hollow.constant.tolist() == [1, 1]
    assert not model[0].weight.is_meta


def test_derive_suits_a_plain_functional_call():
    case, x = Pruned(mlp), torch.randn(3, 4)

    def net(x):
        weights = fr.derive(case.module, (case.params, case.buffers), case.transforms)
        return torch.func.functional_call(case.module, weights, x, strict=True)

    case.check(x, net=net)


def test_derive_is_in_eval_mode():
    layer, transforms = nn.Linear(4, 4).train(), {"weight": fr.Dropout(0.9)}
    assert torch.equal(
        fr.derive(layer, fr.init(layer, transforms), transforms)["weight"], layer.weight
    )
