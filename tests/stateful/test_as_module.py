import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from tests.stateful.models import KINDS, Blocks, Tied, flat, start, train, train_purely

EVERY = KINDS | {
    "low_rank": fr.LowRank(2),
    "dora": fr.DoRA(2),
    "chain": (fr.Mask(), fr.SpectralNorm(), fr.LoRA(2)),
    "function": torch.tanh,
}
every = pytest.mark.parametrize("transform", EVERY.values(), ids=EVERY)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(6, 4, 2, bidirectional=True), nn.GRUCell(8, 4)

    def forward(self, x):
        self.lstm.flatten_parameters()
        state = None
        for step in self.lstm(x)[0]:
            state = self.cell(step, state)
        return state


def shared_layer():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.BatchNorm1d(6), nn.Tanh(), layer)


MODELS = {
    "blocks": (Blocks, lambda: torch.randn(5, 6)),
    "tied": (Tied, lambda: torch.randint(7, (3, 5))),
    "recurrent": (Recurrent, lambda: torch.randn(3, 2, 6)),
    "shared": (shared_layer, lambda: torch.randn(5, 6)),
}


# Tracing takes time for each derived weight.
FEW = {"tied": ["head.weight", "layer.self_attn.out_proj.weight"], "shared": ["0.weight"]}


def build(transform, make=Blocks, names=None):
    model = make()
    originals, transforms = start(model, transform, names)
    return fr.as_module(model, fr.clone(originals), transforms), model, originals, transforms


@every
@pytest.mark.parametrize("name", MODELS)
def test_training_equals_the_functional_loop(name, transform):
    make, batch = MODELS[name]
    net, model, originals, transforms = build(transform, make)
    before = copy.deepcopy(model.state_dict())
    batches = [batch() for _ in range(3)]
    train(net, batches)
    expected = train_purely(model, originals, transforms, batches)
    assert_close(saved_originals(net), expected, rtol=1e-4, atol=1e-5)
    trained = {key for key, value in net.named_parameters() if value.requires_grad}
    assert trained == originals[0].keys()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    with torch.no_grad():
        plain = fr.materialize(model, net.originals(), transforms).eval()
        assert_close(copy.deepcopy(net).eval()(batches[0]), plain(batches[0]), rtol=1e-4, atol=1e-5)


def test_spectral_norm_follows_torch():
    theirs = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4))
    stored = theirs.parametrizations.weight
    originals = fr.clone(
        {
            "weight": stored.original,
            "bias": theirs.bias,
            "weight_u": stored[0]._u,
            "weight_v": stored[0]._v,
        }
    )
    ours = fr.as_module(nn.Linear(5, 4), originals, {"weight": fr.SpectralNorm()})
    batches = torch.randn(4, 3, 5)
    train(ours, batches), train(theirs, batches)
    assert_close(ours.eval()(batches), theirs.eval()(batches))


def test_it_holds_the_given_memory_and_nothing_of_the_module():
    model = Blocks()
    originals, transforms = start(model, fr.Mask())
    net = fr.as_module(model, originals, transforms)
    given = {key: tensor.data_ptr() for key, tensor in flat(originals).items()}
    assert {key: tensor.data_ptr() for key, tensor in flat(net.originals()).items()} == given
    assert net.originals()[0]["head.weight"] is net.get_parameter("head.weight")
    gone = [weakref.ref(item) for item in (*model.modules(), *model.parameters())]
    del model
    assert all(reference() is None for reference in gone)


@pytest.mark.parametrize("transform", [fr.Mask(), fr.SpectralNorm()])
def test_weights_are_freed_without_the_collector(transform):
    net, *_ = build(transform)
    derived = []
    net.stem.register_forward_hook(lambda layer, *_: derived.append(weakref.ref(layer.weight)))
    gc.disable()
    try:
        net(torch.randn(2, 6))
        assert derived[0]() is None
        stored = weakref.ref(net.get_parameter("stem.weight"))
        del net
        assert stored() is None
    finally:
        gc.enable()


def test_originals_that_share_the_modules_memory_never_write_it():
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.BatchNorm1d(3))
    transforms, before = {"0.weight": fr.LoRA(1)}, copy.deepcopy(model.state_dict())
    params, buffers = fr.init(model, transforms, copy=False)
    net = fr.as_module(model, (params | {"1.bias": model[1].bias}, buffers), transforms)
    assert net.get_parameter("0.weight").data_ptr() == model[0].weight.data_ptr()
    train(net, torch.randn(2, 5, 3))
    net.load_state_dict({key: value + 1 for key, value in net.state_dict().items()})
    assert_close(net.get_parameter("0.weight"), before["0.weight"] + 1)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [tuple, flat], ids=["pair", "flat"])
def test_originals_without_gradients_still_train(shape):
    model = shared_layer()
    model[0].requires_grad_(False)
    transforms = {"0.weight": (fr.SpectralNorm(), fr.LoRA(2))}
    params, buffers = fr.init(model, transforms, requires_grad=False)
    net = fr.as_module(fr.skeleton(model), shape((params, buffers)), transforms)
    assert [list(part) for part in net.originals()] == [list(params), list(buffers)]


def test_frozen_weights_as_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False)
    transforms = {"0.weight": (fr.Mask(), fr.LoRA(1))}
    params, buffers = fr.init(model, transforms)
    net = fr.as_module(model, (params, buffers), transforms)
    frozen = [key for key, weight in net.named_parameters() if not weight.requires_grad]
    assert frozen == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert [part.keys() for part in net.originals()] == [params.keys(), buffers.keys()]


def test_caches_and_plain_attributes_among_the_originals_are_saved():
    model = nn.Linear(2, 2)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.gain, model.constant = torch.zeros(2), torch.ones(1)
    transforms = {"gain": torch.exp}
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    assert set(net.state_dict()) == {"weight", "bias", "cache", "gain", "gain_is_original"}
    assert net.gain.tolist() == [1, 1]
    assert "cache" not in model.state_dict()


@every
def test_a_weight_read_outside_a_call_is_derived_and_moves_no_state(transform):
    net, model, originals, transforms = build(transform, Tied)
    expected = fr.derive(model, originals, transforms)
    assert_close(net.embed.weight, expected["embed.weight"])
    assert_close(net.head.weight, expected["embed.weight"])
    assert_close(net.layer.self_attn.out_proj.weight, expected["layer.self_attn.out_proj.weight"])
    assert_close(saved_originals(net), flat(originals), rtol=0, atol=0)


def test_wrappers_pass_on_the_derived_weight():
    net, model, originals, transforms = build(fr.Mask(), lambda: nn.Linear(4, 4))
    expected = fr.derive(model, originals, transforms)["weight"]
    for wrapper in (torch.compile(net, backend="eager"), checkpoint_wrapper(net)):
        assert_close(wrapper.weight, expected)
        assert wrapper.originals()[0]["weight"] is net.get_parameter("weight")


def test_an_attribute_error_in_a_transform_does_not_give_the_underived_weight():
    class Broken(fr.Mask):
        stackable = True

        def forward(self, x, own, ctx):
            return x.no_such_method()

    layer = nn.Linear(2, 2)
    net = fr.as_module(layer, fr.init(layer, {"weight": fr.Mask()}), {"weight": Broken()})
    with pytest.raises(RuntimeError, match=r"'weight'.*no_such_method"):
        net(torch.ones(2))


def test_lora_does_not_build_its_weight(monkeypatch):
    net, model, originals, transforms = build(fr.LoRA(2))
    x = torch.randn(2, 6)
    expected = fr.materialize(model, originals, transforms)(x)
    monkeypatch.setattr(fr.LoRA, "forward", lambda *args: pytest.fail("W + BA was built"))
    assert_close(net(x), expected)


def test_new_masks_keep_the_optimizer_valid():
    net, model, (params, buffers), transforms = build(fr.Mask())
    batches = torch.randn(4, 5, 6)
    masks = {key: mask & (torch.rand(mask.shape) < 0.5) for key, mask in buffers.items()}
    optimizer = train(net, batches[:2], torch.optim.AdamW(net.parameters(), 0.01))
    net.load_state_dict(masks, strict=False)
    train(net, batches[2:], optimizer)

    pure = fr.reparametrize(model, (params, buffers), transforms)
    optimizer = train(pure, batches[:2], torch.optim.AdamW(params.values(), 0.01))
    buffers |= masks
    train(pure, batches[2:], optimizer)
    assert_close(dict(net.state_dict()), params | buffers)


def test_a_real_mask_is_not_rounded_into_a_bool_one():
    net, _, originals, _ = build(fr.Mask())
    state = {"stem.bias": torch.zeros(6), "head.weight_mask": torch.full((3, 6), 0.5)}
    with pytest.raises(ValueError, match=r"'head.weight_mask'.*Mask\(real=True\)"):
        net.load_state_dict(state, strict=False)
    assert_close(saved_originals(net), flat(originals), rtol=0, atol=0)
    net.load_state_dict({"head.weight_mask": torch.zeros(3, 6)}, strict=False)
    assert not net.head.weight.any()


def through_torch_save(net):
    file = io.BytesIO()
    torch.save(net, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize("name", MODELS)
def test_copies_are_independent(name, duplicate):
    make, batch = MODELS[name]
    net, *_ = build(EVERY["chain"], make)
    batches = [batch(), batch()]
    train(net, batches)
    twin, before = duplicate(net), copy.deepcopy(net.state_dict())
    train(twin, batches)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    train(net, batches)
    assert_close(twin.state_dict(), net.state_dict())


def test_a_pickle_loads_in_a_new_process():
    net, *_ = build(fr.WeightNorm(), shared_layer)
    x = torch.randn(4, 6)
    code = "import pickle, sys; n, x, y = pickle.load(sys.stdin.buffer); assert n(x).allclose(y)"
    data = pickle.dumps((net, x, net(x).detach()))
    subprocess.run([sys.executable, "-c", code], input=data, check=True, timeout=120)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_load_state_dict(name, assign):
    make, batch = MODELS[name]
    source, target, x = build(EVERY["chain"], make)[0], build(EVERY["chain"], make)[0], batch()
    outer = nn.Sequential(target.to("meta") if assign else target)
    outer.load_state_dict(nn.Sequential(source).state_dict(), assign=assign)
    assert_close(outer.eval()(x), source.eval()(x))


@pytest.mark.parametrize("name", MODELS)
def test_to_and_modes(name):
    make, batch = MODELS[name]
    net, model, originals, transforms = build((fr.Mask(), fr.Dropout(0.5)), make)
    x = fr.to(batch(), dtype=torch.float64)
    plain = fr.materialize(model, fr.to(originals, dtype=torch.float64), transforms).eval()
    assert_close(net.to(torch.float64).eval()(x), plain(x))
    assert model.training
    assert not torch.equal(net.train()(x), net(x))


def test_autocast_leaves_the_derivation_alone():
    net, model, originals, transforms = build(fr.LowRank(2))
    plain, x = fr.materialize(model, originals, transforms), torch.randn(3, 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(net(x), plain(x), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "kind"), [("tied", "chain"), ("shared", "mask")])
def test_compile_as_one_graph(name, kind):
    make, batch = MODELS[name]
    net, model, originals, transforms = build(EVERY[kind], make, FEW[name])
    batches = [batch() for _ in range(3)]
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    optimizer = train(compiled, batches[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        train(compiled, batches[1:], optimizer)
    expected = train_purely(model, originals, transforms, batches)
    assert_close(saved_originals(net), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["mask", "spectral_norm"])
@pytest.mark.parametrize("how", ["graph break", "blocks", "checkpoint", "checkpointed blocks"])
def test_compile_in_pieces(how, kind):
    net, model, originals, transforms = build(
        EVERY[kind], lambda: Blocks(depth=1), ["blocks.0.up.weight"]
    )
    net.reentrant = False if "checkpoint" in how else None
    if how == "graph break":
        net.blocks[0].up.register_forward_hook(torch.compiler.disable(lambda *args: None))
    for module in net.blocks if "blocks" in how else [net]:
        module.compile(backend="aot_eager", fullgraph=how == "checkpoint")
    batches = torch.randn(3, 5, 6)
    train(net, batches)
    assert_close(dict(net.state_dict()), train_purely(model, originals, transforms, batches))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("name", "training"), [("tied", False), ("shared", True)])
def test_export(name, training, strict):
    make, batch = MODELS[name]
    net, _, originals, _ = build(EVERY["chain"], make, FEW[name])
    twin, x = copy.deepcopy(net.train(training)), batch()
    program = torch.export.export(net, (batch(),), strict=strict)
    assert_close(saved_originals(net), flat(originals), rtol=0, atol=0)
    exported = program.module()
    for _ in range(2):
        assert_close(exported(x), twin(x), rtol=1e-4, atol=1e-5)


def test_a_stateful_block_is_not_one_graph():
    net, *_ = build(fr.SpectralNorm())
    net.blocks[0].compile(backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="Compile the whole module"):
        net(torch.randn(2, 6))


def test_a_deepcopy_that_would_drop_the_transforms_is_refused():
    net, *_ = build(fr.Mask(), lambda: torch.fx.symbolic_trace(Blocks()))
    with pytest.raises(TypeError, match="drops the transforms"):
        copy.deepcopy(net)


def test_torch_func_works_on_it_as_on_any_module():
    net, model, (params, buffers), transforms = build(fr.WeightNorm(), Tied)
    other, x = fr.apply(lambda t: 1.5 * t, params), torch.randint(7, (2, 3))
    expected = fr.reparametrize(model, (other, buffers), transforms)(x)
    assert_close(torch.func.functional_call(net, other, x), expected)
    assert_close(fr.reparametrize(net, (other, buffers), {})(x), expected)


def test_it_is_still_the_users_class():
    net, model, originals, transforms = build(fr.Mask(), shared_layer)
    assert isinstance(net, nn.Sequential) and repr(net) == repr(model) and net[0] is net[3]
    x = torch.randn(4, 6)
    assert_close(net[:2](x), fr.materialize(model, originals, transforms)[:2](x))
    assert type(net[0])(2, 3).weight.shape == (3, 2)


def test_references_lead_to_the_new_module():
    model = Blocks()
    model.forward = model.head.forward
    model.blocks[0].forward = lambda x: model.stem(x)
    originals, transforms = start(model, fr.LoRA(2))
    net, x = fr.as_module(model, originals, transforms), torch.randn(2, 6)
    weights = fr.derive(model, originals, transforms)
    assert_close(net(x), x @ weights["head.weight"].T + weights["head.bias"])
    assert_close(net.blocks[0](x), x @ weights["stem.weight"].T + weights["stem.bias"])


def test_what_a_forward_writes_reaches_the_originals():
    layer, transforms = nn.Embedding(4, 3, max_norm=0.1), {"weight": fr.Dropout(0.5)}
    net = fr.as_module(layer, fr.init(layer, transforms), transforms).eval()
    assert_close(net(torch.arange(4)).norm(dim=1), torch.full((4,), 0.1))
    assert_close(net.get_parameter("weight"), layer.weight.renorm(2, 0, 0.1))
    with pytest.raises(RuntimeError, match="cannot be stored"):
        net.train()(torch.arange(4))


class Clamps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.checkpointed = nn.Linear(6, 6), False

    def forward(self, x):
        with torch.no_grad():
            self.layer.weight.clamp_(-0.1, 0.1)
        if self.checkpointed:
            return checkpoint(self.layer, x, use_reentrant=False)
        return self.layer(input=x)


@pytest.mark.parametrize("kind", ["mask", "lora"])
def test_what_a_forward_writes_lasts(kind):
    net, model, originals, transforms = build(EVERY[kind], Clamps)
    plain, x = fr.materialize(model, originals, transforms), torch.randn(2, 6)
    before = fr.clone(originals)
    with pytest.raises(RuntimeError, match="cannot be stored"):
        torch.compile(net, backend="eager", fullgraph=True)(x)
    assert_close(net(x), plain(x))
    assert net(x).requires_grad
    assert_close(net.layer.weight, plain.layer.weight)
    net.load_originals(before)
    net.checkpointed = True
    with pytest.raises(RuntimeError, match=r"writes the derived 'layer.weight'"):
        net(x)


class Counter(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("count", torch.ones(1))

    def forward(self):
        if self.in_place:
            self.count.add_(1)
        else:
            self.count = self.count + 1


@pytest.mark.parametrize("in_place", [False, True])
def test_writing_a_derived_buffer_is_refused(in_place):
    model, transforms = Counter(in_place), {"count": torch.exp}
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    with pytest.raises(RuntimeError, match="writes the derived buffer 'count'"):
        net()


def test_a_tie_cannot_be_set_apart():
    net, *_ = build(fr.Mask(), Tied)
    net.head.weight = net.get_parameter("embed.weight")
    for value in (nn.Parameter(torch.ones(7, 4)), torch.ones(7, 4)):
        with pytest.raises(RuntimeError, match=r"tied to 'embed.weight'"):
            net.head.weight = value
    assert "head.weight" not in net.state_dict()


def with_attribute(name, value):
    layer = nn.Linear(2, 2)
    setattr(layer, name, value(layer))
    return layer


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: with_attribute("all", lambda m: [m.weight]), ValueError, "stay underived"),
        (lambda: with_attribute("weight_mask", lambda m: 1), ValueError, "already an attribute"),
        (lambda: with_attribute("originals", lambda m: 1), ValueError, "would hide"),
    ],
)
def test_modules_that_cannot_be_right_are_refused(make, error, message):
    layer, transforms = make(), {"weight": fr.Mask()}
    with pytest.raises(error, match=message):
        fr.as_module(layer, fr.init(layer, transforms), transforms)


def test_bad_arguments():
    net, model, originals, transforms = build(fr.Mask())
    with pytest.raises(ValueError, match=r"missing 'stem.weight_mask'"):
        fr.as_module(model, originals[0], transforms)
    with pytest.raises(TypeError, match="True or False"):
        fr.as_module(model, originals, transforms, frozen_as_parameters="no")
    with pytest.raises(TypeError, match="Pass the plain module"):
        fr.as_module(net, originals, {})
    compiled = torch.compile(model, backend="eager")
    with pytest.raises(TypeError, match="compile the result"):
        fr.as_module(compiled, fr.init(compiled, {}), {})
    norm, transforms = nn.BatchNorm1d(2), {"running_var": torch.abs}
    with pytest.raises(ValueError, match="derived buffer 'running_var'"):
        fr.as_module(norm, fr.init(norm, transforms), transforms)


@pytest.mark.parametrize("links", [(), fr.WeightNorm()], ids=repr)
def test_freezing_the_second_name_of_a_tie_freezes_the_tie(links):
    model, transforms = Tied(), {"head.weight": links}
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    for trains in (False, True):
        for each in (model, net):
            each.requires_grad_(not trains).head.requires_grad_(trains)
        found = {key.removesuffix("_magnitude") for key in net.originals()[0]}
        assert found == {name for name, p in model.named_parameters() if p.requires_grad}
    assert len(list(net.parameters())) == len(list(net.named_parameters()))


def test_load_originals_reaches_through_wrappers_and_spares_the_users_module():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).requires_grad_(False), torch.ones(4)
    transforms, before = {"0.weight": fr.Mask()}, copy.deepcopy(model.state_dict())
    net = fr.as_module(model, fr.init(model, transforms, copy=False), transforms)
    net[0] = torch.compile(net[0], backend="eager")
    net = torch.compile(net, backend="eager")
    mask, weight = torch.rand(4, 4) < 0.5, torch.randn(2, 4)
    net.load_originals({"0.weight_mask": mask, "1.weight": weight})
    hidden = (model[0].weight * mask) @ x + model[0].bias
    assert_close(net(x), weight @ hidden + model[1].bias)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weight_maks": torch.ones(2, 2)}, "Did you mean 'weight_mask'"),
        ({"weight_mask": torch.ones(2)}, r"shape \(2,\)"),
        ({"weight_mask": torch.full((2, 2), 0.5)}, "real=True"),
        ({"weight_mask": True}, "must be a tensor"),
    ],
)
def test_load_originals_loads_all_or_nothing(wrong, message):
    layer, transforms = nn.Linear(2, 2), {"weight": fr.Mask()}
    net = fr.as_module(layer, fr.init(layer, transforms), transforms)
    with pytest.raises((ValueError, TypeError), match=message):
        net.load_originals({"bias": torch.ones(2)} | wrong)
    assert torch.equal(net.bias, layer.bias)


def test_originals_has_what_was_added_later():
    model, transforms = nn.Sequential(nn.Linear(2, 2)), {"0.weight": fr.Mask()}
    net = fr.as_module(model, fr.init(model, transforms), transforms).append(nn.Linear(2, 2))
    net.register_buffer("cache", torch.ones(1), persistent=False)
    assert flat(net.originals()).keys() == net.state_dict().keys() > {"1.weight"}


def test_the_result_in_place_of_the_plain_module():
    layer, transforms = nn.Linear(2, 2), {"weight": fr.Mask()}
    net = fr.as_module(layer, fr.init(layer, transforms), transforms)
    with pytest.raises(ValueError, match=r"as_module already derives.*plain module"):
        fr.materialize(net, net.originals(), transforms)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_mask_can_be_traced():
    layer, transforms, x = nn.Linear(2, 2, bias=False), {"weight": fr.Mask()}, torch.randn(2)
    originals = {"weight": layer.weight, "weight_mask": torch.eye(2).bool()}
    traced = torch.jit.trace(fr.as_module(layer, originals, transforms), torch.ones(2))
    assert_close(traced(x), layer.weight.diag() * x)


def test_a_compiled_layer_may_ask_for_its_tied_parameters():
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))

    model, x = nn.Sequential(nn.Embedding(3, 2), Head(2, 3, bias=False)), torch.arange(3)
    model[1].weight, transforms = model[0].weight, {"0.weight": fr.Mask()}
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    assert_close(torch.compile(net, fullgraph=True, backend="eager")(x), model(x))


def saved_originals(net):
    return {k: value for k, value in net.state_dict().items() if not k.endswith("_is_original")}
