"""The failures of torch's mutating tools that this library exists to end."""

import copy
import gc
import pickle
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune
from torch.testing import assert_close

import functional_reparam as fr
from tests.call.helpers import Containers
from tests.oracle import Pruned, mlp, score, snapshot

COPIERS = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)


class TestDeepcopyOfAPrunedModel:
    def test_torch_fails(self):
        model = mlp()
        weights = [(model[0], "weight"), (model[2], "weight")]
        torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=0.5)
        with pytest.raises(RuntimeError, match="graph leaves"):
            copy.deepcopy(model)

    @COPIERS
    def test_everything_copies_before_during_and_after_training(self, duplicate):
        model, x = mlp(), torch.randn(5, 4)
        transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
        params, buffers = fr.init(model, transforms)
        buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5, over="global")
        net = fr.reparametrize(model, (params, buffers), transforms)
        optimizer = torch.optim.SGD(params.values(), lr=0.1)
        copies = []

        def take_copies():
            expected = net(x).detach()
            copies.append((duplicate(net), expected))
            copies.append(
                (fr.reparametrize(*duplicate((model, (params, buffers), transforms))), expected)
            )

        take_copies()
        for _ in range(2):
            loss = score(net(x))
            take_copies()
            loss.backward()
            take_copies()
            optimizer.step()
        take_copies()
        buffers["0.weight_mask"].fill_(False)
        for twin, expected in copies:
            assert torch.equal(twin(x), expected)
        assert not torch.equal(copies[0][1], copies[-1][1])

    @COPIERS
    def test_a_copy_of_the_callable_follows_the_copy_of_its_originals(self, duplicate):
        case, x = Pruned(mlp), torch.randn(5, 4)
        net, params = duplicate((case.net(), case.params))
        assert net.originals[0] is params
        score(net(x)).backward()
        assert all(value.grad is not None for value in params.values())
        assert all(value.grad is None for value in case.params.values())

    def test_the_copy_has_its_own_mode(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0)).eval()
        twin = copy.deepcopy(fr.reparametrize(model, fr.init(model, {}), {}))
        model.train()
        assert twin(torch.ones(4)).any()

    @pytest.mark.parametrize("how", ["deepcopy", "pickle", "clone"])
    def test_originals_that_are_not_leaves(self, how):
        case, x = Pruned(mlp), torch.randn(5, 4)
        inner = {key: value - 0.1 * value for key, value in case.params.items()}
        net = case.net(inner)
        if how == "clone":
            twin = case.net(fr.clone(inner))
        else:
            twin = copy.deepcopy(net) if how == "deepcopy" else pickle.loads(pickle.dumps(net))
        assert torch.equal(twin(x), net(x))
        assert all(value.is_leaf and value.requires_grad for value in twin.originals[0].values())


class TestStaleRecurrentWeights:
    def test_a_derived_weight_equals_a_plain_gru(self):
        Pruned(lambda: nn.GRU(3, 4), ["weight_hh_l0"]).check(torch.randn(5, 2, 3))

    @pytest.mark.parametrize("is_leaf", [True, False])
    def test_a_weight_that_is_a_plain_attribute(self, is_leaf):
        gru, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
        plain = copy.deepcopy(gru)
        weight = gru.weight_hh_l0.detach().clone().requires_grad_()
        del gru.weight_hh_l0
        gru.weight_hh_l0 = weight if is_leaf else weight * 1
        transforms = {"weight_hh_l0": lambda w: 2 * w}
        before = snapshot(gru)
        params, buffers = fr.init(gru, transforms)
        with torch.no_grad():
            plain.weight_hh_l0.mul_(2)
        found = fr.reparametrize(gru, (params, buffers), transforms)(x)
        assert_close(found, plain(x))
        score(found).backward()
        score(plain(x)).backward()
        assert_close(params["weight_hh_l0"].grad, 2 * plain.weight_hh_l0.grad)
        assert_close(fr.materialize(gru, (params, buffers), transforms)(x), plain(x))
        assert snapshot(gru) == before


class TestInPlaceChangesAreVisible:
    def test_versions_of_tensors_and_gradients_go_up(self):
        case = Pruned(mlp)
        score(case.net()(torch.randn(5, 4))).backward()
        watched = [t for value in case.params.values() for t in (value, value.grad)]
        before = [(tensor._version, tensor.detach().clone()) for tensor in watched]
        result = fr.apply(lambda tensor: tensor.mul_(2), case.params)
        assert all(result[key] is case.params[key] for key in result)
        for tensor, (version, value) in zip(watched, before, strict=True):
            assert tensor._version > version
            assert torch.equal(tensor, 2 * value)

    def test_a_pending_backward_raises(self):
        case = Pruned(mlp, ["0.weight"])
        loss = score(case.net()(torch.randn(5, 4)))
        fr.apply(lambda tensor: tensor.mul_(2), case.params)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class TestMoves:
    def test_are_not_tracked_by_autograd(self):
        moved = fr.to(Pruned(mlp).params, dtype=torch.float64)
        assert all(
            t.is_leaf and t.requires_grad and t.dtype == torch.float64 for t in moved.values()
        )

    def test_reach_parameter_lists_and_dicts(self):
        case, x = Pruned(Containers), torch.randn(2, 3, dtype=torch.float64)
        moved = fr.to((case.params, case.buffers), dtype=torch.float64)
        assert_close(case.net(*moved)(x), case.plain.double()(x))

    def test_move_a_twice_registered_tensor_once(self):
        tensor, seen = torch.ones(2), []
        moved = fr.apply(lambda t: seen.append(t) or t + 1, {"a": tensor, "b": [tensor]})
        assert moved["a"] is moved["b"][0]
        assert len(seen) == 1

    def test_copy_nothing_needlessly(self):
        tree = {"w": torch.ones(2, requires_grad=True), "mask": torch.ones(2, dtype=torch.bool)}
        assert all(v is tree[k] for k, v in fr.to(tree, "cpu", torch.float32).items())
        assert fr.to(tree, dtype=torch.float64)["mask"] is tree["mask"]

    def test_keep_no_old_tensor_alive(self):
        case = Pruned(mlp)
        net = case.net()
        score(net(torch.randn(5, 4))).backward()
        old = [weakref.ref(t) for value in case.params.values() for t in (value, value.grad)]
        gc.disable()
        try:
            case.params |= fr.to(case.params, dtype=torch.float64)
            assert all(ref() is None for ref in old)
        finally:
            gc.enable()
        assert net(torch.randn(5, 4).double()).dtype == torch.float64

    def test_trust_no_remembered_device(self):
        tree = {
            "there": torch.ones(2, device="meta", dtype=torch.float64),
            "here": torch.ones(2, dtype=torch.float16),
            "count": torch.ones(2, dtype=torch.int64),
        }
        moved = fr.to(tree, "meta")
        assert moved["there"] is tree["there"]
        assert [(t.is_meta, t.dtype) for t in moved.values()] == [
            (True, t.dtype) for t in tree.values()
        ]
        cast = fr.to(tree, dtype=torch.float32)
        assert [t.device for t in cast.values()] == [t.device for t in tree.values()]
        assert [t.dtype for t in cast.values()] == [torch.float32, torch.float32, torch.int64]


class Parametrization(nn.Module):
    def __init__(self, forward, inverse):
        super().__init__()
        self.function, self.inverse = forward, inverse

    def forward(self, *inputs):
        return self.function(*inputs)

    def right_inverse(self, weight):
        return self.inverse(weight)


def rank_one():
    def inverse(weight):
        u, s, vh = torch.linalg.svd(weight)
        return [u[:, 0] * s[0], vh[0]]

    return Parametrization(torch.outer, inverse)


class TestAWeightFromSeveralTensors:
    def test_a_sequence_is_unpacked_and_its_shapes_are_free(self):
        layer, transforms = nn.Linear(4, 3), {"weight": (rank_one(), torch.tanh)}
        params, _ = fr.init(layer, transforms)
        u, v = params["weight_original0"], params["weight_original1"]
        assert (u.shape, v.shape, "weight" in params) == ((3,), (4,), False)
        assert_close(fr.derive(layer, params, transforms)["weight"], torch.outer(u, v).tanh())

    def test_a_later_link_does_not_claim_the_first_ones_inputs(self):
        layer, transforms = (
            nn.Linear(4, 3),
            {"weight": (rank_one(), Parametrization(torch.neg, torch.neg))},
        )
        params, _ = fr.init(layer, transforms)
        expected = -torch.outer(params["weight_original0"], params["weight_original1"])
        assert_close(fr.derive(layer, params, transforms)["weight"], expected)

    def test_a_sequence_of_one_stays_a_sequence(self):
        layer, transforms = nn.Linear(4, 3), {"weight": Parametrization(torch.neg, lambda w: (-w,))}
        params, _ = fr.init(layer, transforms)
        assert list(params) == ["weight_original0", "bias"]
        assert torch.equal(fr.derive(layer, params, transforms)["weight"], layer.weight)

    def test_one_input_may_have_another_shape(self):
        flat = Parametrization(lambda x: x.view(3, 4), torch.flatten)
        layer = nn.Linear(4, 3)
        assert fr.init(layer, {"weight": flat})[0]["weight"].shape == (12,)

    @pytest.mark.parametrize(
        "late", [rank_one(), fr.LowRank(1), Parametrization(lambda x: x.view(3, 4), torch.flatten)]
    )
    def test_only_the_first_link_takes_several(self, late):
        with pytest.raises(ValueError, match=r"'0\.weight'.*only the first link"):
            fr.init(nn.Sequential(nn.Linear(4, 3)), {"0.weight": (fr.Mask(), late)})

    @pytest.mark.parametrize(
        ("chain", "message"),
        [
            ((torch.t, torch.t), r"shape \(4, 3\).*\(3, 4\)"),
            ((torch.Tensor.double, torch.Tensor.float), "dtype torch.float64"),
            (Parametrization(lambda a, b: a + b, lambda w: (w.double(), w.double())), "float64"),
            (Parametrization(torch.Tensor.float, torch.Tensor.double), "one-to-one inverse"),
            (Parametrization(torch.neg, lambda w: 3), "tensor or a sequence"),
            (Parametrization(torch.neg, lambda w: (w, None)), "tensor or a sequence"),
            (lambda w: None, "not a tensor"),
            (torch.log, "NaN"),
        ],
    )
    def test_init_finds_a_wrong_result(self, chain, message):
        with pytest.raises((ValueError, TypeError), match=message) as caught:
            fr.init(nn.Sequential(nn.Linear(4, 3)), {"0.weight": chain})
        assert "'0.weight'" in str(caught.value)

    @pytest.mark.parametrize("trains", [True, False])
    def test_originals_follow_the_weights_trainability(self, trains):
        layer = nn.Linear(4, 3, bias=False).requires_grad_(trains)
        params, buffers = fr.init(layer, {"weight": rank_one()})
        assert list(params if trains else buffers) == ["weight_original0", "weight_original1"]
        assert all(value.requires_grad == trains for value in (params | buffers).values())

    @pytest.mark.parametrize(
        ("inverse", "message"),
        [
            (lambda w: (w / 3, w / 3, w / 3), "sequence of 3.*sequence of 2"),
            (lambda w: w, "single tensor.*sequence of 2"),
            (lambda w: (w / 2, (w / 2).half()), r"torch\.float16 for 'weight_original1'"),
        ],
    )
    def test_assign_rechecks_count_and_dtypes(self, inverse, message):
        halves = Parametrization(lambda *parts: sum(parts), lambda w: (w / 2, w / 2))
        layer, transforms = nn.Linear(4, 3), {"weight": halves}
        originals = fr.init(layer, transforms)
        halves.inverse = inverse
        with pytest.raises(ValueError, match=message):
            fr.assign(layer, originals, transforms, {"weight": torch.ones(3, 4)})

    def test_init_runs_each_forward_and_inverse_once(self):
        log = []

        def logging(tag):
            return Parametrization(
                lambda x: log.append(f"forward {tag}") or x,
                lambda w: log.append(f"inverse {tag}") or w,
            )

        fr.init(nn.Linear(4, 3), {"weight": (logging("a"), logging("b"))})
        assert log == ["inverse b", "inverse a", "forward a", "forward b"]

    def test_an_attribute_error_keeps_its_message_and_traceback(self):
        def misspelt(weight):
            return weight.tranpose(0, 1)

        with pytest.raises(AttributeError, match="tranpose") as caught:
            fr.init(mlp(), {"0.weight": Parametrization(misspelt, torch.clone)})
        assert traceback.extract_tb(caught.tb)[-1].name == "misspelt"
        assert "'0.weight'" in caught.value.__notes__[0]
