"""Five uses of torch.func on a masked model, and the same by loops with ordinary autograd."""

import copy
import warnings

import torch
from torch import nn
from torch.func import functional_call, grad, jvp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map

import functional_reparam as fr
from tests.func.helpers import looped, of_gradients, of_stacks
from tests.measure.architectures import catalogue
from tests.oracle import snapshot

JOBS = ["per_sample", "statistics", "ensemble", "hessian_product", "maml"]
RATE, TOLERANCE = 0.01, 2e-3
# One has a surrogate gradient and one a part under no_grad. Forward over reverse then rightly
# differs from the loop's double backward, so these take the Hessian product in reverse mode.
INEXACT_GRADIENT = {"yoso", "hrm_text"}


def dot(one, other):
    return sum((one[key] * other[key]).sum() for key in one)


class Case:
    """One architecture, with a mask on each matrix.

    A member is one sequence or, since batch norm of one image is no oracle, two images.

    Attributes:
        factored: The share of the matrices' entries that `per_sample_grad` has factored.
    """

    factored = 0.0

    def __init__(self, name):
        torch.manual_seed(0)
        self.model = model = catalogue.build(name)
        self.name, self.twin = name, copy.deepcopy(model)
        trained = {key: value for key, value in model.named_parameters() if value.requires_grad}
        self.transforms = {key: fr.Mask() for key, value in trained.items() if value.ndim > 1}
        params, self.buffers = fr.init(model, self.transforms, requires_grad=False)
        # Noise, because many layers start at zero and would hide what lies behind them.
        self.params = tree_map(lambda value: value + 0.02 * torch.randn_like(value), params)
        self.masks = {key: torch.rand(params[key].shape) < 0.8 for key in self.transforms}
        self.buffers |= {f"{key}_mask": mask for key, mask in self.masks.items()}

        self.batch = catalogue.batch(name)
        self.members = tree_map(lambda x: x[:, None], self.batch)
        if "pixel_values" in self.batch:
            self.members = tree_map(lambda x: torch.stack([x, x.roll(1, 0)], 1), self.batch)
        self.tasks = self.members, tree_map(lambda x: x.roll(1, 0), self.members)
        self.stack = tree_map(lambda x: x + 0.02 * torch.randn(3, *x.shape), self.params)
        self.direction = tree_map(torch.randn_like, self.params)
        # Along a padding row, forward over reverse and a double backward rightly differ.
        for key, value in trained.items():
            for layer in model.modules():
                if isinstance(layer, nn.Embedding) and layer.weight is value:
                    self.direction[key][layer.padding_idx or 0] = 0

    def ours(self, params, batch):
        return fr.reparametrize(self.model, (params, self.buffers), self.transforms)(**batch).loss

    def torchs(self, params, batch):
        """A deep copy, with the masked weights put in by hand."""
        weights = {key: value * self.masks.get(key, 1) for key, value in params.items()}
        return functional_call(self.twin, weights, (), batch).loss

    def with_torch_func(self, job, loss, vmap):
        def mapped(f, in_dims=0):  # Some models draw a number for LayerDrop even in eval mode.
            return vmap(f, in_dims, randomness="same")

        def after_a_step(params, support, query):
            step = grad(loss)(params, support)
            return loss({key: params[key] - RATE * step[key] for key in params}, query)

        if job == "per_sample":
            return mapped(grad(loss), (None, 0))(self.params, self.members)
        if job == "statistics":
            gradients, _ = fr.func.per_sample_grad(loss, randomness="same")(
                self.params, self.members
            )
            sizes = {key: self.params[key].numel() for key in self.masks}
            self.factored = sum(sizes[k] for k in sizes if gradients.factored[k]) / sum(
                sizes.values()
            )
            return of_gradients(gradients)
        if job == "ensemble":
            return mapped(torch.func.grad_and_value(loss), (0, None))(self.stack, self.batch)
        if job == "hessian_product" and self.name in INEXACT_GRADIENT:
            return grad(lambda p: dot(grad(loss)(p, self.batch), self.direction))(self.params)
        if job == "hessian_product":
            return jvp(lambda p: grad(loss)(p, self.batch), (self.params,), (self.direction,))[1]
        tasks = mapped(after_a_step, (None, 0, 0))
        return grad(lambda params: tasks(params, *self.tasks).sum())(self.params)

    def with_loops(self, job):
        def gradient(f, params, **options):
            params = tree_map(
                lambda x: x if x.requires_grad else x.detach().requires_grad_(), params
            )
            value = f(params)
            found = torch.autograd.grad(
                value, tree_leaves(params), materialize_grads=True, **options
            )
            return dict(zip(params, found, strict=True)), value

        def of_loss(params, batch, **options):
            return gradient(lambda params: self.torchs(params, batch), params, **options)

        def slope(params):
            return dot(of_loss(params, self.batch, create_graph=True)[0], self.direction)

        def after_a_step(params, support, query):
            step = of_loss(params, support, create_graph=True)[0]
            return self.torchs({key: params[key] - RATE * step[key] for key in params}, query)

        with sdpa_kernel(SDPBackend.MATH):
            if job == "per_sample":
                return looped(lambda member: of_loss(self.params, member)[0], self.members)
            if job == "statistics":
                return of_stacks(self.with_loops("per_sample"))
            if job == "ensemble":
                return looped(lambda params: of_loss(params, self.batch), self.stack)
            if job == "hessian_product":
                return gradient(slope, self.params)[0]
            each = looped(
                lambda *t: gradient(lambda p: after_a_step(p, *t), self.params)[0], *self.tasks
            )
            return tree_map(lambda stack: stack.sum(0), each)


def error(found, expected):
    """The worst leaf's distance, as a share of its norm or of a hundredth of the largest norm."""
    if isinstance(found, dict) and "norms" in found:  # Each statistic has a scale of its own.
        return max(error(found[name], expected[name]) for name in found)
    pairs = [
        (a.detach(), b.detach()) for a, b in zip(*map(tree_leaves, (found, expected)), strict=True)
    ]
    floor = max(b.norm() for _, b in pairs) / 100
    return torch.stack([(a - b).norm() / max(b.norm(), floor) for a, b in pairs]).max().item()


def verdict(case, job, expected, loss, vmap):
    """One of "right", "loops", "WRONG ..." and "raises ..."."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            distance = error(case.with_torch_func(job, loss, vmap), expected)
        except Exception as problem:
            return f"raises {str(problem).splitlines()[0][:200]}"
    if not distance < TOLERANCE:
        return f"WRONG by {distance:.1e}"
    ours = [
        each
        for each in caught
        if "fr." in str(each.message) and "as a loop" not in str(each.message)
    ]
    if ours:
        return f"raises a warning: {ours[0].message}"
    loops = [str(each.message) for each in caught if "ran as a loop" in str(each.message)]
    return f"loops {loops[0].partition('because')[2][:200]}" if loops else "right"


def our_verdict(case, job, expected):
    """Our verdict, through `fr.func.eager` if it raises without."""
    before = snapshot(case.model)
    found = verdict(case, job, expected, case.ours, fr.func.vmap)
    if snapshot(case.model) != before:
        return "WRONG, as the module has changed"
    if not found.startswith("raises"):
        return found
    again = verdict(case, job, expected, fr.func.eager(case.ours), fr.func.vmap)
    return f"eager, as it {found}" if again.startswith(("right", "loops")) else again
