"""What each private torch name is relied on to do. Calls through them are tested elsewhere."""

import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

from functional_reparam._base import torch_private as private


def test_a_modules_bookkeeping_is_all_accounted_for():
    containers = {key for key, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}
    named = {private.PARAMETERS, private.BUFFERS, private.CHILDREN, private.NON_PERSISTENT}
    assert containers == named | set(private.HOOKS)
    assert {private.FORWARD_PRE_HOOKS_WITH_KWARGS, *private.BACKWARD_HOOKS} < set(private.HOOKS)
    assert {private.RNN_WEIGHTS, private.RNN_WEIGHT_REFS, private.RNN_NAMES} < set(
        vars(nn.GRU(1, 1))
    )


def test_the_stack_of_transforms():
    seen = []

    def probe(x):
        seen.append(
            (private.torch_func_stack(), private.any_in_batch(x > 1), private.same_in_batch(x))
        )
        return x.sum()

    vmap(grad(probe))(torch.tensor([[0.0], [2.0]]))
    jvp(probe, (torch.ones(1),), (torch.ones(1),))
    assert seen == [(["Vmap", "Grad"], True, None), (["Jvp"], False, [1])]
    assert not private.in_torch_func()


def test_a_graph_holds_its_leaves_and_numbers_its_nodes():
    leaf = nn.Parameter(torch.ones(1))
    assert not private.may_be_in_a_graph(leaf)
    number = private.next_node_number()
    result = leaf + 1
    assert private.may_be_in_a_graph(leaf)
    assert private.node_number(result.grad_fn) == number


def test_backward_is_recognised():
    leaf, seen = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda gradient: seen.append(private.in_backward()))
    (leaf * 2).backward()
    assert (seen, private.in_backward()) == ([True], False)


def test_a_checkpoint_has_its_own_saving_hook_and_recomputes_for_a_node():
    seen = []

    def probe(x):
        seen.append((private.saving_hook(), private.running_node()))
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    probe(x)
    first, second = (checkpoint(probe, x, use_reentrant=False) for _ in range(2))
    second.backward()
    hooks, nodes = zip(*seen, strict=True)
    assert hooks[0] is None and None not in hooks[1:] and hooks[1] is not hooks[2]
    assert nodes == (None, None, None, second.grad_fn) and first.grad_fn not in nodes


def test_versions_and_values():
    written = torch.ones(1).add_(1)
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert private.versions([written, uncounted]) == [1, 0]
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert [private.has_values(t) for t in (written, fake, written.to("meta"))] == [
        True,
        False,
        False,
    ]
