"""The benchmark's rows for statistics of per-sample gradients."""

import copy
import functools
import warnings

import torch
from torch.func import grad
from torch.nn.functional import cross_entropy

import functional_reparam as fr
from tests.measure.benchmarks.harness import Side
from tests.measure.benchmarks.per_sample import TOKENS, distilbert, member_loss, stored

HEAD = "pre_classifier", "classifier"
WIDE = {"vocab_size": 30522, "dim": 768, "hidden_dim": 3072, "n_heads": 12}


class Problem:
    """A model and a padded batch, with the transforms of one `kind`."""

    def __init__(self, size, kind, device, times=1):
        count = times * (32 if size == "small" else 16)
        make = gpt2 if size == "GPT-2" else distilbert
        self.model, self.batch = make(device, count, **(WIDE if size == "wide" else {}))
        self.names = fr.select(self.model, "*.c_*.weight" if size == "GPT-2" else "*lin*.weight")
        links = {"masked": fr.Mask(), "LoRA": fr.LoRA(8), "dense": None}[kind]
        self.transforms = dict.fromkeys(self.names if links else [], links)
        trainable = ["*lora_*", *(f"{name}.*" for name in HEAD)] if kind == "LoRA" else None
        self.params, self.buffers = fr.init(self.model, self.transforms, trainable=trainable)
        if kind == "masked":
            self.buffers |= fr.prune.masks(self.model, self.originals, self.transforms, 0.5)
        self.kind, self.loss = kind, member_loss(self.model, self.buffers, self.transforms)

    @property
    def originals(self):
        return self.params, self.buffers

    def side(self, step):
        return Side(step, stored(*self.originals))

    def clipped(self):
        summed = fr.func.sum_grad(self.loss, max_norm=1)
        return self.side(lambda: summed(self.params, *self.batch))

    def plain(self):
        """One forward and backward pass on the whole batch."""
        tokens, mask, labels = self.batch

        def step():
            net = fr.reparametrize(self.model, self.originals, self.transforms)
            logits = net(tokens, attention_mask=mask).logits
            loss = cross_entropy(logits.flatten(0, -2), labels.flatten())
            return torch.autograd.grad(loss, list(self.params.values()))

        return self.side(step)

    def opacus(self):
        """Its faster mode, on a dense model or on peft's LoRA."""
        model = copy.deepcopy(self.model)
        if self.kind != "LoRA":
            return with_opacus(model, self.batch, "ghost")
        import peft

        targets = [name.removesuffix(".weight") for name in self.names]
        config = peft.LoraConfig(r=8, target_modules=targets, modules_to_save=list(HEAD))
        return with_opacus(peft.get_peft_model(model, config), self.batch, "hooks")


def gpt2(device, count):
    """Two layers, with the whole vocabulary in the tied head."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, use_cache=False))
    mask = (torch.arange(TOKENS) < torch.linspace(8, TOKENS, count)[:, None]).long()
    tokens = torch.randint(50257, mask.shape)
    labels = tokens.where(mask.bool(), -100).roll(-1, 1)
    return model.to(device).eval(), [each.to(device) for each in (tokens, mask, labels)]


def with_opacus(model, batch, mode):
    """A step that ends with the sum of the clipped gradients, as Opacus's optimizers take it."""
    import opacus

    tokens, mask, labels = batch
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch), len(tokens))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0)
    for layer in model.train().modules():  # Opacus records in training mode only.
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    with warnings.catch_warnings(action="ignore"):
        net, optimizer, *rest = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=0,
            max_grad_norm=1,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
    criterion = rest[0] if mode == "ghost" else cross_entropy
    positions = torch.arange(TOKENS, device=tokens.device).repeat(len(tokens), 1)

    def step():
        with warnings.catch_warnings(action="ignore"):
            logits = net(tokens, attention_mask=mask, position_ids=positions).logits
            criterion(logits, labels).backward()
        optimizer.accumulate() if mode == "ghost" else optimizer.clip_and_accumulate()
        optimizer.zero_grad(set_to_none=True)

    return Side(step, list(model.parameters()))


def clipping(size, kind, peer, device):
    problem = Problem(size, kind, device)
    return problem.clipped(), getattr(problem, peer)()


def statistic(name, device):
    problem = Problem("wide", "masked", device)
    of_each, params = fr.func.per_sample_grad(problem.loss), problem.params
    directions = [{k: torch.randn(4, *v.shape, device=device) for k, v in params.items()}]
    given = directions if name == "dots" else []

    def step():
        return getattr(of_each(params, *problem.batch)[0], name)(*given)

    return problem.side(step), problem.plain()


def ten_times(device):
    return [Problem("small", "masked", device, times).clipped() for times in (10, 1)]


def penalised(device):
    """A penalty on the input's gradient, through which nothing can be factored."""
    sizes = [(256, 256)] * 4
    params, x = [torch.randn(size, device=device) / 16 for size in sizes], torch.randn(32, 8, 256)

    def score(x, params):
        return functools.reduce(lambda h, w: (h @ w).tanh(), params, x).sum()

    def loss(params, x):
        return grad(score)(x, params).square().sum()

    def by_hand():
        rows = [g.flatten(1) for g in fr.func.vmap(grad(loss), (None, 0))(params, x.to(device))]
        shares = (1 / torch.stack([row.norm(dim=1) for row in rows]).norm(dim=0)).clamp(max=1)
        return [shares @ row for row in rows]

    summed = fr.func.sum_grad(loss, max_norm=1)
    return Side(lambda: summed(params, x.to(device)), params), Side(by_hand, params)


def rows():
    p, found = functools.partial, {}
    for size, kind in [
        ("small", "masked"),
        ("wide", "masked"),
        ("wide", "dense"),
        ("small", "LoRA"),
    ]:
        peer = "peft with Opacus's hooks" if kind == "LoRA" else "Opacus's ghost clipping"
        found[f"clipping, {size}, {kind}"] = peer, p(clipping, size, kind, "opacus")
        found[f"clipping, {size}, {kind}, beside plain"] = "plain", p(clipping, size, kind, "plain")
    return found | {
        "clipping, GPT-2, masked": ("plain", p(clipping, "GPT-2", "masked", "plain")),
        "clipping, ten times the batch": ("the small masked row", ten_times),
        "clipping, under a gradient penalty": ("vmap(grad)", penalised),
        "sum_of_squares, wide, masked": ("plain", p(statistic, "sum_of_squares")),
        "dots with 4 directions, wide, masked": ("plain", p(statistic, "dots")),
    }
