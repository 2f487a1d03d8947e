"""A sample of the derivative sweep: the compositions in which torch's own kernels err."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.func import functional_call, grad, hessian, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from tests.compress.helpers import SMALL
from tests.measure.derivatives.layers import LAYERS
from tests.measure.derivatives.subject import TOLERANCE, Subject
from tests.oracle import Pruned

COMPOSITIONS = ["backward vmap:inputs grad", "jvp grad", "jvp jvp", "backward grad", "grad jvp"]
WORDS = ("Norm1d", "LayerNorm", "_norm", "sdpa(mask)", "EncoderLayer", "Hardsigmoid", "GLU")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in LAYERS if any(word in name for word in WORDS)])
def test_second_derivatives_match_finite_differences(name):
    subject = Subject(name)
    errors = {each: subject.error(subject.ours, each) for each in COMPOSITIONS}
    assert {each: error for each, error in errors.items() if not error < TOLERANCE} == {}


def test_the_sweep_can_tell_wrong_from_right():
    subject = Subject("LayerNorm")

    def skewed(point):
        return subject.ours((point[0], [0.9 * x + 0.1 * x.detach() for x in point[1]]))

    assert subject.error(skewed, "jvp grad") > 100 * TOLERANCE


def normed(norm):
    return Pruned(lambda: nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh()).double())


def test_plain_batch_norm_keeps_torchs_statistics():
    case, x = normed(nn.BatchNorm1d), torch.randn(5, 3).double()

    def loss(params):
        output, updates = case.net(params, return_updates=True)(x)
        return output.sum(), updates

    _, updates = grad(loss, has_aux=True)(case.params)
    case.plain(x)
    assert_close(updates, dict(case.plain.named_buffers()))


@pytest.mark.parametrize("way", ["as_module", "compiled"])
def test_the_other_ways_to_run_have_the_same_hessian(way):
    case, x = normed(nn.LayerNorm), torch.randn(5, 3).double()
    net = fr.as_module(case.module, (case.params, case.buffers), case.transforms)

    def loss(params):
        output = functional_call(net, params, x) if way == "as_module" else case.net(params)(x)
        return output.sin().sum()

    second = hessian(loss)
    if way == "compiled":
        if torch.__version__ < "2.13":
            pytest.skip("dynamo cannot trace hessian")
        second = torch.compile(second, backend="eager", fullgraph=True)
    found = second(fr.apply(torch.clone, {k: v.detach() for k, v in case.params.items()}))
    assert_close(found["0.bias"]["1.weight"], found["1.weight"]["0.bias"].T)
    assert_close(found, hessian(lambda p: case.net(p)(x).sin().sum())(case.params))


def test_a_single_derivative_keeps_the_fused_kernel():
    case, x = normed(nn.LayerNorm), torch.randn(5, 3).double()
    params = {key: value.detach() for key, value in case.params.items()}
    with torch.profiler.profile() as profile:
        vmap(grad(lambda p, x: case.net(p)(x).sum()), (None, 0))(params, x)
    assert "aten::native_layer_norm_backward" in {event.name for event in profile.events()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_under_grad_is_refused_in_our_words(reentrant):
    class Saves(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    case = Pruned(lambda: Saves(nn.Linear(3, 3), nn.Linear(3, 3)))
    with pytest.raises(RuntimeError, match=r"activation checkpointing.*backward\(\)"):
        grad(lambda params: case.net(params)(torch.ones(3)).sum())(case.params)


def test_transformers_checkpointing_works_under_grad():
    config = hf.LlamaConfig(**SMALL)
    case, ids = Pruned(lambda: hf.LlamaForCausalLM(config)), torch.tensor([[1, 2, 3]])
    case.module.gradient_checkpointing_enable()
    found = grad(lambda params: case.net(params)(ids, labels=ids).loss)(case.params)
    assert_close(found, case.plain_gradients(case.plain(ids, labels=ids).loss))
