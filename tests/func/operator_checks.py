"""Torch's own samples of each operator and module that has a stand-in, against a loop."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode

from functional_reparam.func._stand_ins import accessors, draws
from functional_reparam.func._stand_ins.mode import REPLACEMENTS
from tests.measure.operators import checks, samples

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = """scaled_dot_product_attention embedding embedding_bag hardsigmoid glu linear huber_loss
    soft_margin_loss hinge_embedding_loss multi_margin_loss multilabel_margin_loss ctc_loss
    layer_norm batch_norm instance_norm dropout dropout2d dropout3d"""
OTHERS = """linalg.det linalg.slogdet logdet linalg.solve linalg.solve_ex linalg.tensorsolve
    linalg.householder_product cdist native_layer_norm native_batch_norm select_scatter tril triu
    index_fill linalg.pinv roll bernoulli multinomial normal uniform exponential randn_like nn.RNN
    nn.GRU nn.LSTM nn.RNNCell nn.GRUCell nn.LSTMCell nn.MultiheadAttention"""
NAMES = [f"nn.functional.{name}" for name in LAYERS.split()] + OTHERS.split()
CHECKS = ["values", "strides", "autocast", "gradients", "recomputed", "higher_derivatives"]
# Torch has no samples for these. The other files of this folder test them.
WITHOUT_SAMPLES = """_grouped_mm _nested_tensor_from_mask_left_aligned _pack_padded_sequence
    _pad_packed_sequence _weight_norm as_strided_ index_fill_ orgqr rrelu"""


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_keeps_its_contract(name):
    cases = [(check, case) for check in CHECKS for case in samples.spread(samples.cases(name), 6)]
    compared = 0
    for check, case in cases + [("errors", case) for case in samples.bad_cases(name)]:
        with contextlib.suppress(checks.NoOracle):
            getattr(checks, check)(case)
            compared += 1
    assert compared >= 3


def test_the_samples_reach_every_stand_in():
    reached = set(WITHOUT_SAMPLES.split())

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reached.add(func.__name__.removeprefix("linalg_"))
            return func(*args, **(kwargs or {}))

    for name in NAMES:
        for case in samples.cases(name):
            with Noting(), contextlib.suppress(RuntimeError):
                case(*case.tensors)
    operators = REPLACEMENTS.keys() - accessors.REPLACEMENTS.keys() - draws.REPLACEMENTS.keys()
    assert {func.__name__.removeprefix("linalg_") for func in operators} <= reached


def test_the_checks_notice_a_stand_in_that_is_wrong(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "softplus", lambda x, threshold: x.relu())
    with pytest.raises(AssertionError):
        checks.values(samples.cases("nn.functional.soft_margin_loss")[-1])
