"""torch's own modules are the oracle: outputs, gradients and state must be theirs."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations as new
from torch.nn.utils import parametrize, prune
from torch.nn.utils import spectral_norm as old_spectral
from torch.nn.utils import weight_norm as old_weight

import functional_reparam as fr
from functional_reparam.interop import from_state_dict, from_torch, to_state_dict

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


class Symmetric(nn.Module):
    def forward(self, x):
        return x.triu() + x.triu(1).mT

    def right_inverse(self, weight):
        return weight.triu()


class RankOne(nn.Module):
    def forward(self, left, right):
        return left[:, None] * right

    def right_inverse(self, weight):
        return weight[:, 0].clone(), weight[0].clone()


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.tensor(0.25), persistent=False)

    def forward(self, x):
        return x * self.gain + self.shift


def cut(module, name="weight"):
    prune.random_unstructured(module, name, 0.4)
    return module


def cut_original(module, name):
    cut(module.parametrizations.weight, name)
    return module


def register(module, *links, name="weight", unsafe=False):
    for link in links:
        parametrize.register_parametrization(module, name, link, unsafe=unsafe)
    return module


LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), lambda: torch.randn(2, 5)),
    "tall": (lambda: nn.Linear(3, 5), lambda: torch.randn(2, 3)),
    "square": (lambda: nn.Linear(6, 6), lambda: torch.randn(2, 6)),
    "single": (lambda: nn.Linear(4, 1), lambda: torch.randn(2, 4)),
    "conv": (lambda: nn.Conv2d(2, 4, 3), lambda: torch.randn(1, 2, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose1d(6, 6, 2), lambda: torch.randn(1, 6, 3)),
    "grouped": (lambda: nn.ConvTranspose1d(4, 6, 2, groups=2), lambda: torch.randn(1, 4, 3)),
    "embedding": (lambda: nn.Embedding(6, 6), lambda: torch.arange(6)),
    "gru": (lambda: nn.GRU(3, 4), lambda: torch.randn(2, 3)),
}
M, W, S, O = fr.Mask, fr.WeightNorm, fr.SpectralNorm, fr.Orthogonal  # noqa: E741

# The layer, what torch does to it, the kinds of links that result, and what the keys cannot tell.
CASES = {
    "prune": ("linear", cut, [M], None),
    "prune twice": ("conv", lambda m: cut(cut(m)), [M], None),
    "prune bias": ("linear", lambda m: cut(m, "bias"), [M], None),
    "prune gru": ("gru", lambda m: cut(m, "weight_hh_l0"), [M], None),
    "v pruned": ("linear", lambda m: cut(old_weight(m), "weight_v"), [M, W], None),
    "g pruned": ("conv", lambda m: cut(old_weight(m), "weight_g"), [W, M], None),
    "both": ("conv", lambda m: cut(cut(old_weight(m), "weight_g"), "weight_v"), [M, W, M], None),
    "orig pruned": ("linear", lambda m: cut(old_spectral(m), "weight_orig"), [M, S], None),
    "orig normed": ("linear", lambda m: old_weight(cut(m), "weight_orig"), [W, M], None),
    "orig spectral": ("linear", lambda m: old_spectral(cut(m), "weight_orig"), [S, M], None),
    "orig listed": ("linear", lambda m: new.spectral_norm(cut(m), "weight_orig"), [S, M], None),
    "v spectral": ("linear", lambda m: old_spectral(old_weight(m), "weight_v"), [S, W], None),
    "original0": ("conv", lambda m: cut_original(new.weight_norm(m), "original0"), [W, M], None),
    "original1": ("conv", lambda m: cut_original(new.weight_norm(m), "original1"), [M, W], None),
    "original": ("conv", lambda m: cut_original(new.spectral_norm(m), "original"), [M, S], None),
    "two norms": ("conv", lambda m: new.spectral_norm(new.weight_norm(m)), [W, S], None),
    "spectral twice": ("conv", lambda m: new.spectral_norm(new.spectral_norm(m)), [S, S], None),
    "spectral vector": ("linear", lambda m: new.spectral_norm(m, "bias"), [S], {"bias": S()}),
    "old vector": ("linear", lambda m: old_spectral(m, "bias"), [S], None),
    "custom": ("square", lambda m: register(m, Symmetric()), [Symmetric], {"weight": Symmetric()}),
    "several": ("linear", lambda m: register(m, RankOne()), [RankOne], {"weight": RankOne()}),
    "owning": ("linear", lambda m: register(m, Gain()), [Gain], {"weight": Gain()}),
    "long": (
        "square",
        lambda m: new.spectral_norm(register(m, RankOne(), Symmetric(), Gain(), Gain())),
        None,
        {"weight": [RankOne(), Symmetric(), Gain(), Gain(), S()]},
    ),
}
for age, weight_norm, spectral_norm in (
    ("old", old_weight, old_spectral),
    ("new", new.weight_norm, new.spectral_norm),
):
    for kind in LAYERS:
        name = "weight_hh_l0" if kind == "gru" else "weight"
        CASES[f"{age} weight {kind}"] = (kind, lambda m, f=weight_norm, n=name: f(m, n), [W], None)
        CASES[f"{age} sn {kind}"] = (kind, lambda m, f=spectral_norm, n=name: f(m, n), [S], None)
    for dim in (None, -1, -2, 1, 3):
        CASES[f"{age} dim {dim}"] = ("conv", lambda m, f=weight_norm, d=dim: f(m, dim=d), [W], None)
    CASES[f"{age} weight bias"] = ("linear", lambda m, f=weight_norm: f(m, "bias"), [W], None)
    CASES[f"{age} sn dim"] = ("conv", lambda m, f=spectral_norm: f(m, dim=1), [S], None)
for kind in ("square", "linear", "tall", "conv"):
    for map in ("matrix_exp", "cayley", "householder", None):
        for based in (True, False):
            CASES[f"orthogonal {kind} {map} {based}"] = (
                kind,
                lambda m, a=map, b=based: new.orthogonal(m, "weight", a, use_trivialization=b),
                [O],
                {"weight": O(map)},
            )


def first(output):
    return output[0] if isinstance(output, tuple) else output


def trained(case):
    """torch's module after some training, in eval mode, and an input."""
    layer, example = LAYERS[CASES[case][0]]
    live, x = CASES[case][1](layer().double()), example()
    x = x.double() if x.is_floating_point() else x
    optimizer = torch.optim.SGD(live.parameters(), lr=0.05)
    for _ in range(2):
        live(x)  # A stacked hook of torch's sees its input one call late.
        optimizer.zero_grad()
        first(live(x)).sin().sum().backward()
        optimizer.step()
    live.eval()(x)
    return live, x


def snapshot(module):
    structure = [
        (type(m), {k: list(v) if isinstance(v, dict) else id(v) for k, v in vars(m).items()})
        for m in module.modules()
    ]
    values = {key: value.tolist() for key, value in module.state_dict().items()}
    return structure, values, torch.get_rng_state().tolist()


def kinds(transforms):
    (chain,) = transforms.values()
    return [type(link) for link in (chain if isinstance(chain, tuple) else [chain])]


def assert_runs_like(live, x, plain, originals, transforms):
    output = fr.reparametrize(plain, originals, transforms, training=False)(x)
    torch.testing.assert_close(first(output), first(live(x)))


@pytest.mark.parametrize("case", CASES)
def test_from_torch(case):
    live, x = trained(case)
    before = snapshot(live.train())
    plain, (params, buffers), transforms = from_torch(live)
    assert snapshot(live) == before and plain.training
    live.eval()
    assert CASES[case][2] in (None, kinds(transforms))
    assert_runs_like(live, x, plain, (params, buffers), transforms)
    assert sum(p.numel() for p in params.values()) == sum(p.numel() for p in live.parameters())
    assert all(value.dtype == torch.bool for key, value in buffers.items() if "mask" in key)

    fresh = LAYERS[CASES[case][0]][0]().double()
    assert type(plain) is type(fresh) and vars(plain).keys() == vars(fresh).keys()
    assert not any(value for key, value in vars(plain).items() if key.endswith("hooks"))
    fresh.load_state_dict(plain.state_dict())
    for each in (plain, fresh):
        torch.testing.assert_close(first(each(x)), first(live(x)))
    torch.save(plain, io.BytesIO())
    theirs = {tensor.data_ptr() for tensor in live.state_dict().values()}
    ours = [*params.values(), *buffers.values(), *plain.parameters()]
    assert theirs.isdisjoint(tensor.data_ptr() for tensor in ours)


@pytest.mark.parametrize("case", CASES)
def test_from_state_dict(case):
    live, x = trained(case)
    layer, _, expected, hint = CASES[case]
    plain = fr.skeleton(LAYERS[layer][0]())
    if hint:
        with pytest.raises(ValueError, match=r"cannot tell.*transforms="):
            from_state_dict(plain, live.state_dict())
    originals, transforms = from_state_dict(plain, live.state_dict(), transforms=hint)
    assert expected in (None, kinds(transforms))
    assert_runs_like(live, x, plain, originals, transforms)
    assert originals[0].keys() == from_torch(live)[1][0].keys()
    if not hint:
        again = from_state_dict(plain, live.state_dict(), transforms=transforms)
        assert again[1] == transforms
        torch.testing.assert_close(again[0], originals, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        *("prune", "old weight conv", "new weight embedding", "new sn transposed", "original1"),
        *("spectral vector", "owning"),
        *("two norms", "long", "orthogonal square cayley True", "orthogonal square None True"),
    ],
)
def test_training_goes_on_as_in_torch(case):
    live, x = trained(case)
    plain, (params, buffers), transforms = from_torch(live.train())
    net = fr.reparametrize(plain, (params, buffers), transforms, return_updates=True)
    optimizer = torch.optim.SGD([*params.values(), *live.parameters()], lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (ours, updates), theirs = net(x), live(x)
        torch.testing.assert_close(ours, theirs)
        (ours.sin().sum() + theirs.sin().sum()).backward()
        optimizer.step()
        buffers |= updates


def test_a_converted_weight_norm_has_right_second_derivatives():
    plain, (params, _), transforms = from_torch(new.weight_norm(nn.Linear(3, 2).double()))

    def weight(*values):
        return fr.derive(plain, dict(zip(params, values, strict=True)), transforms)["weight"]

    assert torch.autograd.gradgradcheck(weight, list(params.values()))


def test_frozen_tensors_buffers_soft_masks_and_the_users_hooks():
    live = nn.Sequential(old_weight(nn.Linear(3, 3)), nn.BatchNorm1d(3)).eval()
    live[0].weight_g.requires_grad_(False)
    live[0].register_forward_pre_hook(lambda module, args: (2 * args[0],))
    prune.custom_from_mask(live[1], "weight", torch.tensor([0.0, 0.5, 1.0]))
    register(live[1], nn.Softplus(), name="running_var")
    plain, (params, buffers), transforms = from_torch(live)
    assert {"0.weight_magnitude", "1.running_var", "1.weight_mask"} <= buffers.keys()
    assert "1.running_var" in dict(plain.named_buffers())
    assert_runs_like(live, torch.randn(4, 3), plain, (params, buffers), transforms)


def test_an_orthogonal_weight_that_decay_has_ruined_stays_as_it_is():
    live = new.orthogonal(nn.Linear(3, 5))
    live.parametrizations.weight.original.data[0, 0] *= 0.99
    with pytest.warns(UserWarning, match="keeps torch's own"):
        converted = from_torch(live)
    assert_runs_like(live, torch.randn(2, 3), *converted)


@pytest.mark.parametrize("size", [(4, 4), (3, 5)])
def test_unitary_weights(size):
    live = new.orthogonal(nn.Linear(*size, dtype=torch.complex128))
    live.parametrizations.weight.original.data += torch.randn(size[::-1], dtype=torch.complex128)
    converted = from_torch(live)
    assert kinds(converted[2]) == [O]
    assert_runs_like(live, torch.randn(2, size[0], dtype=torch.complex128), *converted)


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def tied_and_pruned():
    live, mask = tied(), torch.rand(5, 3) > 0.5
    for layer in live:
        prune.custom_from_mask(layer, "weight", mask)
    return live


def test_a_tie_that_is_treated_alike_stays_a_tie():
    layer = cut(nn.Linear(3, 3))
    for live, x in (
        (tied_and_pruned(), torch.arange(5)),
        (nn.Sequential(layer, layer), torch.ones(3)),
    ):
        plain, originals, transforms = from_torch(live)
        assert plain[0].weight is plain[1].weight and transforms == {"0.weight": M()}
        assert_runs_like(live, x, plain, originals, transforms)


@pytest.mark.parametrize("layers", [[0], [1], [0, 1]])
def test_a_tie_that_is_treated_differently_is_refused_and_works_untied(layers):
    live = tied()
    for index in layers:
        cut(live[index])
    with pytest.raises(ValueError, match=r"is tied.*Untie"):
        from_torch(live)
    with pytest.raises(ValueError, match=r"is tied.*Untie"):
        from_state_dict(tied(), live.state_dict())
    untied = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    assert_runs_like(live, torch.arange(5), untied, *from_state_dict(untied, live.state_dict()))


@pytest.mark.parametrize("dropped", [[], ["0.weight_orig"], ["1.weight_orig"]])
def test_aliases_present_or_missing(dropped):
    live = tied_and_pruned()
    state = {key: value for key, value in live.state_dict().items() if key not in dropped}
    assert_runs_like(live, torch.arange(5), tied(), *from_state_dict(tied(), state))


def test_an_alias_with_no_key_at_all():
    live = tied()
    state = {key: value for key, value in live.state_dict().items() if key != "0.weight"}
    assert_runs_like(live, torch.arange(5), tied(), *from_state_dict(tied(), state))
    live = tied_and_pruned()
    state = {key: value for key, value in live.state_dict().items() if key[0] == "1"}
    with pytest.raises(ValueError, match=r"nothing for the tied '0\.weight'"):
        from_state_dict(tied(), state)
    result = from_state_dict(tied(), state, transforms={"1.weight": M()})
    assert_runs_like(live, torch.arange(5), tied(), *result)


def test_what_a_chain_cannot_express_is_refused():
    shared = Gain()
    with pytest.raises(ValueError, match="one trainable tensor"):
        from_torch(nn.Sequential(*[register(nn.Linear(2, 2), shared) for _ in range(2)]))

    live, link = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Identity()
    link.others = [live[0]]
    register(live[1], link)
    with pytest.raises(ValueError, match="refers to another part"):
        from_torch(live)

    class Doubling(prune.Identity):
        def apply_mask(self, module):
            return 2 * super().apply_mask(module)

    Doubling.apply(layer := nn.Linear(2, 2), "weight")
    with pytest.raises(ValueError, match="computed by a Doubling"):
        from_torch(layer)
    with pytest.raises(ValueError, match="magnitude that is itself reparametrized"):
        from_torch(old_weight(old_weight(nn.Linear(2, 2)), "weight_g"))
    with pytest.raises(ValueError, match="complex"):
        from_torch(old_spectral(nn.Linear(2, 2, dtype=torch.complex64)))


class Net(nn.Module):
    """It has a child called `module`, and tensors whose names look like torch's."""

    def __init__(self):
        super().__init__()
        self.module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(3, 2)
        self.gate_g, self.gate_v = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))
        self.register_buffer("table", torch.arange(2.0), persistent=False)

    def forward(self, x):
        return self.head(self.module(x)) * self.gate_g + self.gate_v + self.table


def live_net():
    live = Net().eval()
    cut(live.module[0]), new.weight_norm(live.head), cut(live, "gate_v")
    return live


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: s,
        lambda s: prefixed("module.", s),
        lambda s: prefixed("module._orig_mod.", s),
        lambda s: prefixed("_orig_mod.module.", s),
        lambda s: {k.replace("head.", "head._orig_mod.module."): v for k, v in s.items()},
        lambda s: {k: v for k, v in s.items() if "num_batches" not in k},
        lambda s: {"epoch": 3, "model": prefixed("module.", s), "opt": {0: {"m": torch.ones(1)}}},
        lambda s: {
            "state_dict": prefixed("net._orig_mod.", s) | {"loss.weight": torch.ones(2)},
            "callbacks": {"ema": Net().state_dict()},
        },
    ],
)
def test_wrappers_and_prefixes(wrap):
    live = live_net()
    result = from_state_dict(Net(), wrap(live.state_dict()))
    assert result[1] == {"gate_v": M(), "module.0.weight": M(), "head.weight": W()}
    assert_runs_like(live, torch.randn(4, 3), Net(), *result)


def test_compiled_modules_on_either_side():
    live, plain = live_net(), Net()
    state = live.state_dict()
    plain.head = torch.compile(plain.head, backend="eager")
    live.head = torch.compile(live.head, backend="eager")
    expected = live.head.weight
    for module, originals, transforms in (
        (plain, *from_state_dict(plain, state)),
        from_torch(live),
    ):
        weights = fr.derive(module, originals, transforms)
        torch.testing.assert_close(weights["head._orig_mod.weight"], expected)


def test_two_copies_of_the_module_need_a_prefix():
    live = live_net()
    state = prefixed("student.", live.state_dict()) | prefixed("teacher.", Net().state_dict())
    with pytest.raises(ValueError, match=r"'student\.', 'teacher\.'.*prefix="):
        from_state_dict(Net(), state)
    result = from_state_dict(Net(), state, prefix="student")
    assert_runs_like(live, torch.randn(4, 3), Net(), *result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head.bias": None}, "nothing.* for 'head.bias'"),
        ({"module.0.weight_mask": None}, "'module.0.weight_orig'.*not one of torch's forms"),
        ({"module.0.weight": torch.ones(3, 3)}, "not one of torch's forms"),
        ({"head.bias": None, "head.bais": torch.ones(2)}, "Did you mean 'head.bias'"),
        ({"head._extra_state": {"a": 1}}, "'head._extra_state'"),
        ({"module.0.weight_mask": torch.ones(3)}, r"shape \(3,\) for the mask"),
        ({"head.bias": torch.ones(3)}, r"'head.bias'.*\(3,\)"),
        ({"head.parametrizations.weight.original0": torch.ones(2, 2)}, "cannot tell"),
    ],
)
def test_a_checkpoint_that_does_not_fit(change, message):
    state = {k: v for k, v in (live_net().state_dict() | change).items() if v is not None}
    for prefix in ("", "module."):
        with pytest.raises(ValueError, match=message.replace("'", "'(module.)?", 1)):
            from_state_dict(Net(), prefixed(prefix, state))


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"module.0.weight": W()}, "with a Mask as link 0"),
        ({"module.0.weight": (M(), W())}, "stores no such link"),
        ({"head.bias": M()}, "stores no such link"),
        ({"head.weight": W(dim=1)}, "weight_magnitude"),
        ({"head.weight": torch.tanh}, "as 2 originals"),
        ({"head.weight": (W(), Gain())}, "owns"),
        ({"head.weight": ()}, "too few links"),
        ({"head.wieght": W()}, "Did you mean"),
    ],
)
def test_transforms_that_do_not_fit(transforms, message):
    with pytest.raises(ValueError, match=message):
        from_state_dict(Net(), live_net().state_dict(), transforms=transforms)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="takes the plain module"):
        from_state_dict(live_net(), live_net().state_dict())
    with pytest.raises(TypeError, match=r"torch\.load"):
        from_state_dict(Net(), "model.pt")


def test_transforms_overrule_the_shapes_of_a_weight_norm():
    class Rows(nn.Module):
        def forward(self, scale, rest):
            return scale * rest

        def right_inverse(self, weight):
            return torch.ones(len(weight), 1), weight

    live = register(nn.Linear(3, 2), Rows())
    result = from_state_dict(nn.Linear(3, 2), live.state_dict(), transforms={"weight": Rows()})
    assert_runs_like(live, torch.randn(3), nn.Linear(3, 2), *result)


@pytest.mark.parametrize("spectral_norm", [old_spectral, new.spectral_norm])
def test_a_square_spectral_norm_along_the_other_dimension_is_not_guessed(spectral_norm):
    live, plain, x = spectral_norm(nn.Linear(8, 8), dim=1), nn.Linear(8, 8), torch.randn(8)
    live(x)
    with pytest.raises(ValueError, match=r"SpectralNorm\(dim=1\)"):
        from_state_dict(plain, live.state_dict())
    result = from_state_dict(plain, live.state_dict(), transforms={"weight": S(dim=1)})
    assert_runs_like(live.eval(), x, plain, *result)


def test_a_conversion_can_be_saved(tmp_path):
    live, x = trained("long")
    plain, originals, transforms = from_torch(live)
    fr.save(tmp_path / "f", originals, transforms)
    assert_runs_like(live, x, plain, *fr.load(tmp_path / "f", types=[RankOne, Symmetric, Gain]))


@pytest.mark.parametrize(
    ("chain", "is_masked"),
    [
        (M(), True),
        (M(real=True), True),
        ((fr.LoRA(2), M()), True),
        ((M(), W()), True),
        ((M(name="a"), W(), M()), True),
        ((M(), fr.LoRA(2)), False),
        (S(), False),
    ],
    ids=repr,
)
def test_exports_load_strictly(chain, is_masked):
    model, transforms, x = tied(), {"1.weight": chain}, torch.arange(5)
    params, buffers = fr.init(model, transforms, requires_grad=False)
    params = {key: torch.randn_like(value) for key, value in params.items()}
    for key in [key for key in buffers if key.endswith("mask")]:
        buffers[key] = ((torch.rand(5, 3) > 0.4) * torch.rand(5, 3)).to(buffers[key].dtype)
    arguments = (fr.skeleton(model), (params, buffers), transforms)
    for pruned in (False, True):
        target = tied()
        for layer in target if pruned and is_masked else ():
            prune.identity(layer, "weight")
        state = to_state_dict(*arguments, pruned=pruned)
        target.load_state_dict(state)
        assert_runs_like(target, x, *arguments)
        assert_runs_like(target, x, model, *from_state_dict(model, state))
    if chain == M():
        assert torch.equal(state["0.weight_orig"], params["0.weight"])


def test_an_export_has_the_modules_own_keys_and_versions():
    state = to_state_dict(*from_torch(live_net()))
    assert state.keys() == Net().state_dict().keys()
    assert to_state_dict(*from_torch(live_net()), pruned=True)._metadata == state._metadata


def test_a_parametrization_whose_tensor_has_the_weights_name():
    live, plain = register(nn.Linear(3, 2, bias=False), nn.PReLU()), nn.Linear(3, 2, bias=False)
    result = from_state_dict(plain, live.state_dict(), transforms={"weight": nn.PReLU()})
    assert_runs_like(live, torch.randn(3), plain, *result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_layer_with_everything(dtype):
    def make():
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    live, x = make(), torch.randn(3, 8, dtype=dtype)
    cut(live.self_attn, "in_proj_weight"), new.weight_norm(live.self_attn.out_proj)
    old_spectral(live.linear1), cut(live.norm1), new.spectral_norm(live.linear2)
    live.to(dtype)(x)
    live.eval()
    for plain, originals, transforms in (
        from_torch(live),
        (make(), *from_state_dict(make(), live.state_dict())),
    ):
        output = fr.reparametrize(plain, originals, transforms, training=False)(x)
        torch.testing.assert_close(output, live(x), rtol=0, atol=16 * torch.finfo(dtype).eps)


def test_an_unsafe_parametrization_that_changes_the_shape():
    class Tile(nn.Module):
        def forward(self, x):
            return x.repeat(2, 1)

    def right_inverse(self, weight):
        raise NotImplementedError

    live = register(nn.Linear(3, 2, bias=False), Tile(), unsafe=True)
    with pytest.raises(ValueError, match="give Tile one"):
        from_torch(live)
    Tile.right_inverse = right_inverse
    assert_runs_like(live, torch.randn(3), *from_torch(live))


def test_a_builtin_in_place_of_the_users_parametrization_is_refused():
    state = register(nn.Linear(3, 3), Symmetric()).state_dict()
    with pytest.raises(ValueError, match="another formula"):
        from_state_dict(nn.Linear(3, 3), state, transforms={"weight": fr.Symmetric()})


def test_a_prefix_beside_a_trainers_state_dict():
    student, average = nn.Linear(2, 2), nn.Linear(2, 2)
    checkpoint = {"state_dict": student.state_dict(), "ema": average.state_dict()}
    for prefix, wanted in {None: student, "state_dict": student, "ema": average}.items():
        (params, _), _ = fr.interop.from_state_dict(student, checkpoint, prefix=prefix)
        assert torch.equal(params["weight"], wanted.weight)


@pytest.mark.parametrize(
    "first", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
)
def test_a_parametrization_without_tensors_is_not_dropped(first):
    live = first(nn.Linear(4, 4)).eval()
    nn.utils.parametrize.register_parametrization(live, "weight", nn.Softplus())
    for saved in (live.state_dict(), {"model": live.state_dict()}):
        with pytest.raises(ValueError, match=r"parametrizations\.weight\.1"):
            fr.interop.from_state_dict(nn.Linear(4, 4), saved)
