"""The containers that users have, as arguments and results of `vmap` and `sum_grad`."""

import collections
import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import BatchEncoding

import functional_reparam as fr
from tests.func.helpers import branching, looped

vmap, sum_grad = fr.func.vmap, fr.func.sum_grad
X, Y = torch.tensor([[1.0, 2, 3], [-4, -5, -6], [7, 8, 9]]), torch.arange(9.0).view(3, 3)


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    y: torch.Tensor
    name: str = "train"

    def __getitem__(self, key):
        return getattr(self, key)


CONTAINERS = {
    "BatchEncoding": BatchEncoding,
    "UserDict": collections.UserDict,
    "read-only": types.MappingProxyType,
    "dataclass": lambda parts: Batch(**parts),
    "TensorDict": lambda parts: TensorDict(parts, parts["x"].shape[:-1]),
}
containers = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


@containers
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_container_goes_in_and_comes_out(make, chunk_size):
    batch = make({"x": X, "y": Y})

    def f(member):
        assert type(member) is type(batch)
        return make({"x": branching(member["x"]) * member["y"], "y": member["y"]})

    found = vmap(f, chunk_size=chunk_size)(batch)
    assert type(found) is type(batch) and batch["x"].shape == (3, 3)
    assert_close((found["x"], found["y"]), (looped(branching, X) * Y, Y))
    total, _ = sum_grad(lambda w, member: w @ (member["x"] * member["y"]))(torch.ones(3), batch)
    assert_close(total, (X * Y).sum(0))


def test_a_member_of_a_tensordict_has_lost_its_batch_dimension():
    sizes = []
    batch = TensorDict({"x": torch.zeros(3, 3, 3)}, [3, 3])
    found = vmap(lambda member: sizes.append(member.batch_size) or member, 1)(batch)
    assert sizes == [(3,)] and found.batch_size == (3, 3)


def test_dimensions_are_matched_by_key():
    def f(pair):
        return {"product": pair["x"] @ pair["y"], "x": pair["x"]}

    found = vmap(f, ({"y": 0, "x": None},), {"x": None, "product": 1})({"x": X, "y": Y})
    assert_close(found, {"product": X @ Y.T, "x": X})
    with pytest.raises(ValueError, match=r"in_dims\[0\] has the keys .*z.*where args\[0\] has"):
        vmap(f, ({"z": 0, "x": None},))({"x": X, "y": Y})


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("f", [torch.sin, branching])
def test_an_empty_batch_gives_an_empty_result(f, chunk_size):
    assert vmap(f, chunk_size=chunk_size)(X[:0]).shape == (0, 3)


def test_a_shared_result_may_be_any_equal_value():
    mapped = vmap(lambda x: (branching(x), [np.ones(2), float("nan")]), out_dims=(0, None))
    assert_close(mapped(X)[1][0], np.ones(2))


@pytest.mark.parametrize("f", [torch.sin, branching, fr.func.eager(torch.sin)])
def test_the_arguments_are_freed_without_a_collection(f):
    x = X.clone()
    memory = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        vmap(f)(x)
        del x
        assert memory() is None
    finally:
        gc.enable()


def test_a_write_that_a_view_of_the_argument_would_miss_is_refused():
    def f(x, view):
        return view.sum() if x[0] < 0 else x.mul_(2).sum() + view.sum()

    x = X.clone()
    with pytest.raises(RuntimeError, match=r"args\[0\], which shares its memory with args\[1\]"):
        vmap(f)(x, x[:, 1:])


BAD_INPUT = {
    "a token beyond the table": (F.embedding, torch.tensor([[3], [0], [1]]), X.expand(3, 3, 3)),
    "offsets beyond the input": (
        lambda offsets, table: F.embedding_bag(torch.arange(3), table, offsets),
        torch.tensor([[0, 1], [0, 7], [0, 2]]),
        X.expand(3, 3, 3),
    ),
    "more lengths than targets": (
        lambda x, lengths: F.ctc_loss(x, torch.tensor([1, 2, 1]), torch.tensor([3, 3]), lengths),
        torch.zeros(3, 3, 2, 3),
        torch.tensor([[1, 2], [2, 2], [2, 1]]),
    ),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_one_members_bad_input_raises_what_the_loop_raises(name):
    f, *batch = BAD_INPUT[name]
    with pytest.raises((IndexError, RuntimeError)) as expected:
        looped(f, *batch)
    with pytest.raises(expected.type) as found:
        vmap(f)(*batch)
    assert str(found.value) == str(expected.value)
