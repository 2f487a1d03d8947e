import enum
import math
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import functional_reparam as fr
from functional_reparam.checkpoint import _entries
from tests.checkpoint.helpers import assert_same, round_trip, split

DTYPES = [
    getattr(torch, name)
    for name in (  # noqa: SIM905
        "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
        "complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
    ).split()
]


def noise(shape, dtype, seed=0):
    """Every bit pattern, NaNs with payloads included."""
    size, top = math.prod(shape) * dtype.itemsize, 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randint(top, (size,), dtype=torch.uint8, generator=generator).view(dtype).view(shape)
    )


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(0, 5), max_size=3)))
    tensor = noise(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if shape and draw(st.booleans()):
        tensor = tensor[1::2]
    if tensor.is_floating_point() or tensor.is_complex():
        tensor = tensor.detach().requires_grad_(draw(st.booleans()))
    return nn.Parameter(tensor, tensor.requires_grad) if draw(st.booleans()) else tensor


TEXT = st.text(st.characters(), max_size=4) | st.sampled_from(["__metadata__", "type", "\ud800"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | TEXT
KEYS = TEXT | st.integers() | st.tuples(st.integers(), TEXT)
TREES = st.recursive(
    tensors() | SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=8,
)


@given(TREES, tensors())
def test_any_tree_comes_back_and_is_a_valid_safetensors_file(tmp_path, tree, tensor):
    assert_same(round_trip(tmp_path, [tree, tensor, tree]), [tree, tensor, tree])
    assert safetensors.torch.load_file(tmp_path / "run.safetensors")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_of_many_pieces(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(_entries, "PIECE", 11)
    tree = [noise((3, 5, 7), dtype), noise((3, 5, 7), dtype).permute(2, 0, 1), noise((), dtype)]
    loaded = round_trip(tmp_path, tree)
    assert_same(loaded, tree)
    assert [each.stride() for each in loaded] == [each.stride() for each in tree]


def test_safetensors_reads_the_same_values_under_the_same_keys(tmp_path):
    params = {"0.weight": torch.randn(3, 5).T, "é": torch.randn(3).double()}
    buffers = {"half": torch.randn(3).bfloat16(), "count": torch.tensor(3)}
    fr.save(tmp_path / "f", (params, buffers), {})
    theirs = safetensors.torch.load_file(tmp_path / "f")
    torch.testing.assert_close(theirs, params | buffers, rtol=0, atol=0)


def test_a_file_that_safetensors_rewrote_still_loads(tmp_path):
    tree = {"z": torch.randn(3), "mask": torch.rand(9) > 0.5, "a": torch.randn(2)}
    fr.save(tmp_path / "f", tree, {})
    metadata = split((tmp_path / "f").read_bytes())[0]["__metadata__"] | {"format": "pt"}
    safetensors.torch.save_file(
        safetensors.torch.load_file(tmp_path / "f"), tmp_path / "g", metadata
    )
    assert_same(fr.load(tmp_path / "g")[0], tree)


def test_other_plain_values(tmp_path):
    tree = [
        *(Counter({3: 1}), defaultdict(list, a=[1]), deque([1, 2], maxlen=5), {1, 2}, frozenset()),
        *(torch.Size([2]), torch.bfloat16, torch.device("cpu"), b"\0\xff", 2**200, -0.0),
        *(np.float32(0.1), np.float64("inf"), np.int64(3), np.bool_(True), np.complex64(1j)),
    ]
    assert_same(round_trip(tmp_path, tree), tree)


def test_a_state_dict_keeps_its_module_versions(tmp_path):
    state = nn.BatchNorm1d(2).state_dict()
    loaded = round_trip(tmp_path, state)
    assert_same(loaded, state)
    assert loaded._metadata == state._metadata


def test_named_tuples_dataclasses_and_enums_come_through_types(tmp_path):
    State, Phase = namedtuple("State", "mu count"), enum.Enum("Phase", "warm cool")

    @dataclass
    class Run:
        state: State
        phase: Phase

    tree = Run(State([torch.randn(2)], 3), Phase.cool)
    assert_same(round_trip(tmp_path, tree, types=[Run, State, Phase]), tree)
    with pytest.raises(ValueError, match=r"'Run', 'State', 'Phase'.*types="):
        fr.load(tmp_path / "run.safetensors")


def test_lazy_conjugates_expansions_and_results_of_autograd(tmp_path):
    z = torch.randn(3, dtype=torch.complex64)
    tree = [z, z.conj(), z.conj().imag, torch.randn(2).expand(3, 2), z.clone().requires_grad_() * 2]
    assert_same(round_trip(tmp_path, tree), tree)


def test_channels_last_is_kept(tmp_path):
    tree = [torch.randn(4, 3, k, k).to(memory_format=torch.channels_last) for k in (1, 2)]
    assert [each.stride() for each in round_trip(tmp_path, tree)] == [t.stride() for t in tree]


def test_a_tie_is_stored_once_and_stays_one_tensor(tmp_path):
    weight = torch.randn(100, 100, requires_grad=True)
    a, b, c, d = round_trip(tmp_path, [weight, weight, weight.detach(), weight.detach().clone()])
    assert a is b and a is not c and a.data_ptr() == c.data_ptr() != d.data_ptr()
    assert a.requires_grad and not c.requires_grad
    assert (tmp_path / "run.safetensors").stat().st_size < 2.1 * weight.nbytes


VIEWS = [
    lambda t: t,
    lambda t: t.T,
    lambda t: t[0],
    lambda t: t[1:3],
    lambda t: t[2:, 1::2],
    lambda t: t[:, 0],
    lambda t: t[3, 3],
    lambda t: t[1].expand(2, 6),
    lambda t: t.view(torch.int64)[1:],
    lambda t: t.view(torch.uint8)[0, 3:],
]


@given(st.lists(st.sampled_from(VIEWS), min_size=2, max_size=4), st.booleans())
def test_a_write_through_one_view_shows_in_the_others_as_before(tmp_path, views, transposed):
    base = torch.randn(6, 6)
    tree = [view(base) for view in views] + [base.T] * transposed
    loaded = round_trip(tmp_path, tree)
    assert_same(loaded, tree)
    for value, pair in enumerate(zip(tree, loaded, strict=True)):
        for tensor in pair:
            tensor.fill_(value)
        assert_same(loaded, tree)


def test_slices_do_not_bring_their_whole_storage(tmp_path):
    big = torch.randn(1000, 100)
    assert_same(round_trip(tmp_path, [big[0], big[-1]]), [big[0], big[-1]])
    assert (tmp_path / "run.safetensors").stat().st_size < 2000


def test_loaded_tensors_do_not_depend_on_the_file(tmp_path):
    loaded = round_trip(tmp_path, torch.ones(5000))
    with open(tmp_path / "run.safetensors", "r+b") as file:
        file.write(bytes(30000))
    assert loaded.sum() == 5000


def test_device_moves_everything_and_keeps_ties(tmp_path):
    weight = torch.randn(2, 3, requires_grad=True)
    fr.save(tmp_path / "f", [weight, weight, weight.detach().T], {})
    a, b, c = fr.load(tmp_path / "f", device="meta")[0]
    assert a is b and a.is_meta and a.is_leaf and a.requires_grad and c.is_meta
    with torch.device("meta"):
        fr.save(tmp_path / "f", weight, {})
        loaded = fr.load(tmp_path / "f")[0]
    assert_same(loaded, weight)


@pytest.mark.parametrize("real", [False, True])
def test_a_mask_takes_one_bit_an_entry(tmp_path, real):
    transforms = {"weight": fr.Mask(real=real)}
    params, buffers = fr.init(nn.Linear(100, 80, bias=False), transforms)
    buffers["weight_mask"][::3] = 0
    assert_same(round_trip(tmp_path, (params, buffers), transforms), (params, buffers))
    assert len(split((tmp_path / "run.safetensors").read_bytes())[2]) == 8000 * 4 + 1000


@pytest.mark.parametrize("value", [0.5, -0.0, 2.0, math.nan])
def test_a_soft_mask_keeps_its_values(tmp_path, value):
    tree = {"w_mask": torch.tensor([0.0, 1.0, value])}
    assert_same(round_trip(tmp_path, tree, {"w": fr.Mask()}), tree)


def test_a_large_tensor_is_streamed(tmp_path):
    tree = [torch.randn(2000, 1000).T, torch.rand(2000, 4000) > 0.5]
    given, sizes = {tensor.untyped_storage().data_ptr() for tensor in tree}, []

    class Allocations(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                storage = result.untyped_storage()
                sizes.append(0 if storage.data_ptr() in given else storage.nbytes())
            return result

    with Allocations():
        fr.save(tmp_path / "f", tree, {})
    tracemalloc.start()  # It sees numpy's memory and Python's, but not torch's.
    loaded = fr.load(tmp_path / "f")[0]
    fr.save(tmp_path / "f", loaded, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < max(sizes) < 2e6 and 0 < peak < 2e6
    assert all(map(torch.equal, loaded, tree))


def test_a_stacked_ensemble_and_adapter_factors_alone(tmp_path):
    transforms = {"weight": (fr.LoRA(2), fr.Mask())}
    members = [fr.init(nn.Linear(4, 3).requires_grad_(False), transforms) for _ in range(3)]
    stacked = [
        {key: torch.stack([m[i][key] for m in members]) for key in members[0][i]} for i in (0, 1)
    ]
    assert_same(round_trip(tmp_path, stacked, transforms), stacked)
    assert_same(round_trip(tmp_path, members[0][0], transforms), members[0][0])


def test_resumed_training_is_bit_identical(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    model.to(memory_format=torch.channels_last)

    def tools(params):
        optimizer = torch.optim.AdamW(params.values(), lr=0.1)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    def train(params, buffers, transforms, optimizer, scheduler):
        net = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)
        for _ in range(3):
            output, updates = net(torch.randn(5, 2, 3, 3))
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
            scheduler.step()
            buffers |= updates
        return params, buffers, optimizer.state_dict()

    transforms = {"0.weight": (fr.Mask(), fr.SpectralNorm()), "3.weight": fr.Dropout(0.3)}
    params, buffers = fr.init(model, transforms)
    buffers["0.weight_mask"][0] = False
    first = tools(params)
    train(params, buffers, transforms, *first)
    states = [each.state_dict() for each in first]
    fr.save(tmp_path / "f", [params, buffers, states, torch.get_rng_state()], transforms)
    expected = train(params, buffers, transforms, *first)

    (params, buffers, states, rng), transforms = fr.load(tmp_path / "f")
    second = tools(params)
    for each, state in zip(second, states, strict=True):
        each.load_state_dict(state)
    torch.set_rng_state(rng)
    assert_same(train(params, buffers, transforms, *second), expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (nn.Linear(1, 1), r"state_dict\(\)"),
        (torch.Generator(), "get_state"),
        (torch.empty(2, device="meta"), "no values"),
        (torch.eye(2).to_sparse(), "sparse"),
        (nn.UninitializedParameter(), "UninitializedParameter"),
        (defaultdict(lambda: 1), "factory"),
        (lambda: 1, "function"),
    ],
)
def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, value, message):
    with pytest.raises(TypeError, match=rf"originals\['a'\]\[0\] is .*{message}"):
        fr.save(tmp_path / "f", {"a": [value]}, {})
    assert not list(tmp_path.iterdir())


def test_wrong_calls(tmp_path):
    with pytest.raises(TypeError, match="path comes first"):
        fr.save({"w": torch.ones(1)}, tmp_path / "f", {})
    with pytest.raises(TypeError, match="transforms must be a dict"):
        fr.save(tmp_path / "f", {}, fr.Mask())
    with pytest.raises(TypeError, match=r"inside a torch\.func transform"):
        torch.func.vmap(lambda x: fr.save(tmp_path / "f", x, {}))(torch.ones(2))


def test_accelerate_loads_a_file_into_a_module(tmp_path):
    import accelerate

    saved, loaded = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    fr.save(tmp_path / "model.safetensors", fr.init(saved, {}), {})
    accelerate.load_checkpoint_in_model(loaded, str(tmp_path / "model.safetensors"))
    assert_same(loaded.state_dict(), saved.state_dict())
