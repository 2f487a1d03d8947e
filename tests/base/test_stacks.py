"""`fr.stack` and `fr.unstack`, and the one meaning of "pytree" that all maps share."""

import collections
import dataclasses
import pathlib
import pickle

import numpy as np
import optree
import pytest
import torch
import torchopt
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr


def members(count=3):
    transforms = {"weight": (fr.Mask(), fr.WeightNorm(dim=None))}  # With a scalar parameter.
    return [fr.init(nn.Linear(3, 3), transforms) for _ in range(count)]


def test_members_come_back_as_independent_leaves():
    trees = [{"a": each, "tied": each[0]["weight"], "step": 7} for each in members()]
    trees[1] = dict(reversed(trees[1].items()))
    stacked = fr.stack(iter(trees))
    assert stacked["tied"] is stacked["a"][0]["weight"] and stacked["tied"].is_leaf
    assert stacked["tied"].requires_grad and stacked["step"] == 7
    parted = fr.unstack(stacked)
    stacked["tied"].data.zero_()
    assert_close(parted, trees)
    assert all(each["tied"] is each["a"][0]["weight"] and each["tied"].is_leaf for each in parted)


def descend(optimizer, params, steps=2):
    for _ in range(steps):
        for value in params.values():
            value.grad = value.detach().sin()
        optimizer.step()


@pytest.mark.parametrize("kind", ["Adam", "NAdam", "ASGD", "RMSprop", "Adagrad", "Rprop"])
def test_torchs_optimizers_go_on_stacked_and_then_alone(kind):
    make, alone = getattr(torch.optim, kind), [params for params, _ in members()]
    optimizers = [make(params.values()) for params in alone]
    list(map(descend, optimizers, alone))
    stacked = fr.stack(alone)
    together = make(stacked.values())
    together.load_state_dict(fr.stack(each.state_dict() for each in optimizers))
    descend(together, stacked)
    last = fr.unstack(stacked)[2]
    optimizer = make(last.values())
    optimizer.load_state_dict(fr.unstack(together.state_dict())[2])
    descend(optimizer, last)
    descend(optimizers[2], alone[2], 4)
    assert_close(last, alone[2])


def test_torchopts_states_run_under_vmap():
    adam, alone = torchopt.adam(), [fr.apply(torch.sin, params) for params, _ in members()]
    alone = [{key: value.detach() for key, value in params.items()} for params in alone]

    def update(params, state):
        return adam.update(params, state, inplace=False)[1][0]

    states = [adam.init(params) for params in alone]
    found = fr.func.vmap(lambda p, s: update(p, (s, *states[0][1:])))(
        fr.stack(alone), fr.stack(states)[0]
    )
    assert_close(fr.unstack(found), list(map(update, alone, states)))


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a": [ONE], "rate": 0.1, "b": ONE}, r"only 1 has .*tree\['b'\]"),
        ({"a": [ONE, ONE], "rate": 0.1}, r"only 1 has .*tree\['a'\]\[1\]"),
        ({"a": (ONE,), "rate": 0.1}, r"tree\['a'\] is .* list in tree 0, but .* tuple in tree 1"),
        ({"a": [ONE[:1]], "rate": 0.1}, r"tree\['a'\]\[0\] is .*\(2,\).*\(1,\)"),
        ({"a": [ONE.double()], "rate": 0.1}, "float32.*float64"),
        ({"a": [ONE], "rate": 0.2}, r"tree\['rate'\] is 0.1 .* make it a tensor"),
    ],
)
def test_trees_that_differ(other, words):
    with pytest.raises(ValueError, match=words):
        fr.stack([{"a": [ONE], "rate": 0.1}, other])


def test_optimizers_at_different_steps_and_stacks_of_different_sizes():
    states = [{"state": {0: {"step": torch.tensor(step)}}} for step in (1.0, 2.0)]
    with pytest.raises(ValueError, match=r"\['step'\] is 1.0 in tree 0, but 2.0"):
        fr.stack(states)
    with pytest.raises(ValueError, match=r"tree\['a'\] has 2 and tree\['b'\] has 3"):
        fr.unstack({"a": ONE, "b": torch.ones(3)})


@dataclasses.dataclass(frozen=True)
class State:
    value: torch.Tensor
    step: int = 3


@optree.register_pytree_node_class(namespace=optree.registry.__dict__["__GLOBAL_NAMESPACE"])
class Registered:
    def __init__(self, value):
        self.value = value

    def __tree_flatten__(self):
        return (self.value,), None

    @classmethod
    def __tree_unflatten__(cls, metadata, children):
        return cls(*children)


Named = collections.namedtuple("Named", "value")
TREES = {
    "dataclass": (State, lambda tree: tree.value),
    "named tuple": (Named, lambda tree: tree.value),
    "deque": (lambda x: collections.deque([x], 2), lambda tree: tree[0]),
    "set": (lambda x: {x}, lambda tree: next(iter(tree))),
    "Counter": (lambda x: collections.Counter(a=x), lambda tree: tree["a"]),
    "defaultdict": (lambda x: collections.defaultdict(list, a=x), lambda tree: tree["a"]),
    "optree's": (Registered, lambda tree: tree.value),
}


@pytest.mark.parametrize("name", TREES)
def test_what_is_saved_can_be_mapped(name, tmp_path):
    (make, read), x = TREES[name], torch.arange(4.0).view(2, 2)
    tree = make(x)
    if name != "optree's":
        fr.save(tmp_path / "tree", tree, {})
        tree = fr.load(tmp_path / "tree", types=[State, Named])[0]
    found = [
        fr.to(tree, torch.float64),
        fr.clone(tree),
        fr.apply(torch.neg, tree),
        fr.stack([tree]),
        fr.unstack(tree)[1],
        fr.func.vmap(lambda member: make(2 * read(member)))(tree),
    ]
    assert {type(each) for each in found} == {type(tree)}
    assert_close(list(map(read, found)), [x.double(), x, -x, x[None], x[1], 2 * x])


def test_a_state_dict_keeps_its_versions():
    state = nn.BatchNorm1d(2).state_dict()
    assert fr.clone(state)._metadata == state._metadata


def test_arrays_generator_states_and_paths_are_saved(tmp_path):
    arrays = [np.arange(6, dtype=">u2").reshape(2, 3)[::-1].T, np.array(True), np.ones(0, complex)]
    paths = [tmp_path / "données", pathlib.PureWindowsPath("a/b")]
    generator = np.random.default_rng(0)
    tree = [arrays, paths, np.random.get_state(), generator.bit_generator.state]
    fr.save(tmp_path / "tree", tree, {})
    expected = np.random.rand(), generator.random()
    found = fr.load(tmp_path / "tree")[0]
    for array, original in zip(found[0], arrays, strict=True):
        assert (array.dtype.name, array.tolist()) == (original.dtype.name, original.tolist())
    assert found[1] == paths
    np.random.set_state(found[2])
    generator.bit_generator.state = found[3]
    assert (np.random.rand(), generator.random()) == expected
    with pytest.raises(TypeError, match=r"originals\[0\] is .* cannot be saved"):
        fr.save(tmp_path / "tree", [np.array(["text"])], {})


def test_unravel_pickles():
    layer, transforms = nn.Linear(3, 3), {"weight": fr.Mask()}
    params, buffers = fr.init(layer, transforms)
    buffers["weight_mask"] = torch.eye(3).bool()
    vector, unravel = fr.ravel(layer, (params, buffers), transforms)
    assert_close(pickle.loads(pickle.dumps(unravel))(2 * vector), unravel(2 * vector))
