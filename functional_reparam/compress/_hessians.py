"""`XᵀX` of the inputs that each weight multiplies."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base.autocast import without_autocast
from .._base.dicts import Originals, Transforms
from .._base.errors import listing, suggest
from .._base.globs import Patterns, as_patterns, matches
from .._base.layout import member_of
from .._base.protocol import Tensors
from .._base.rows import known_layout, rows_shape
from .._base.tensors import refuse_sharded, widen
from .._samples.calibration.batches import each_batch, network_on, with_distinct_tensors
from .._samples.calibration.watching import Product, Use, Watcher
from .._weights.chain import Chain
from .._weights.derive import derive_all
from .._weights.plan import Plan, bind
from ..func._stand_ins.products import by_expert

_MATRIX_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv")


def hessians(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    batches: Iterable[Any],
    only: Patterns | None = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Return `XᵀX` for each transformed matrix or kernel, where `X` has a row for each input to it.

    The batches run in eval mode on the derived weights. Each token is followed from the batch to
    the layer, and those that an `attention_mask` marks as padding are left out. A layer whose input
    cannot be matched to the mask is an error. A convolution's rows are its patches. The result is
    (in, in), after one dimension for a convolution's groups or a stack's `batch_dims`.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: Each is a tensor (the only argument), a tuple (arguments) or a mapping (keywords).
        only: Names or globs of the tensors. None is all with a transform and two dimensions or
            more.
        progress: Show a progress bar.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> batches = [torch.tensor([[1.0, 2.0], [0.0, 3.0]])]
        >>> originals = fr.init(layer, transforms)
        >>> fr.compress.hessians(layer, originals, transforms, batches, progress=False)
        {'weight': tensor([[ 1.,  2.],
                [ 2., 13.]])}
    """
    plan, tensors = bound(module, originals, transforms, "compress.hessians")
    chains = chosen(plan, only, lambda chain: len(chain.shape) > 1, "a transform")
    with torch.no_grad():
        found = measure(
            plan, derive_all(plan, tensors), chains, each_batch(batches, "Hessians", progress)
        )
    return {plan.given[name]: value for name, value in found.items()}


def bound(
    module: nn.Module, originals: Originals, transforms: Transforms, caller: str
) -> tuple[Plan, Tensors]:
    plan, tensors = bind(module, originals, transforms)
    for key, tensor in tensors.items():
        refuse_sharded(tensor, caller, key)
    return plan, tensors


def chosen(
    plan: Plan, only: Patterns | None, fits: Callable[[Chain], bool], what: str
) -> list[Chain]:
    """Return the chains that fit and that `only` names, in the module's order."""
    slots = plan.survey.slots
    able = [plan.chains[name] for name in slots if name in plan.chains and fits(plan.chains[name])]
    patterns = ("*",) if only is None else as_patterns(only, "only")
    names = [alias for chain in able for alias in slots[chain.name].sites]
    for pattern in patterns or ("",):
        if not any(matches(name, [pattern]) for name in names):
            start = "transforms has" if only is None else f"only={pattern!r} matches"
            raise ValueError(f"{start} no matrix with {what}.{suggest(pattern, names)}")
    return [c for c in able if any(matches(alias, patterns) for alias in slots[c.name].sites)]


def hessian_shape(chain: Chain) -> tuple[int, ...]:
    layout = known_layout(chain.name, chain.shape, chain.layout, "A Hessian")
    if layout.lookup or min(layout.out_dim, layout.in_dim) > layout.batch_dims:
        problem = (
            "an embedding, whose inputs are indices"
            if layout.lookup
            else "a stack without batch_dims"
        )
        raise ValueError(
            f"{chain.name!r} is {problem}. Leave it out with only=, or state its layout."
        )
    inputs = rows_shape(*member_of(chain.shape, layout))[1]
    return (
        *chain.shape[: layout.batch_dims],
        *([layout.groups] if layout.groups > 1 else []),
        inputs,
        inputs,
    )


def measure(
    plan: Plan,
    weights: Tensors,
    chains: list[Chain],
    batches: Iterable[Any],
    fill: Callable[[Tensors], None] = lambda sums: None,
) -> Tensors:
    """Return the Hessians by first name, of the module on these very weights.

    One that is still zero after `fill` has seen them all is an error.
    """
    weights = with_distinct_tensors(plan, weights)
    net = network_on(plan, weights, training=False)
    watcher = _Products(plan.survey.modules[0], weights, chains)
    for batch in batches:
        watcher.watch(net, batch)
    fill(watcher.sums)
    unseen = [name for name, found in watcher.sums.items() if not found.any()]
    if unseen:
        raise ValueError(
            f"The batches bring {listing(unseen)} no inputs, or its layer does not pass it to a "
            "linear map or a convolution. Add batches that reach it, or leave it out with only=."
        )
    broken = [name for name, found in watcher.sums.items() if not found.isfinite().all()]
    if broken:
        raise ValueError(
            f"The inputs of {listing(broken)} hold NaN or infinity. Check the batches."
        )
    return watcher.sums


class _Products(Watcher):
    def __init__(self, module: nn.Module, weights: Tensors, chains: list[Chain]) -> None:
        watched = {chain.name: weights[chain.name] for chain in chains}
        super().__init__(module, watched, "No Hessian can be taken for")
        self.chains = {chain.name: chain for chain in chains}
        self.sums = {
            chain.name: widen(weights[chain.name].new_zeros(())).new_zeros(hessian_shape(chain))
            for chain in chains
        }

    def lookup(self, use: Use, pick: Callable[[Tensor], Tensor]) -> None:
        """Ignore a lookup, since a tied embedding adds nothing to the Hessian of its head."""

    def product(self, use: Use, product: Product) -> None:
        total = self.sums[use.name].view(-1, *self.sums[use.name].shape[-2:])

        def add() -> None:
            for index, rows in self._inputs(use, product):
                rows = rows.to(total.dtype)
                total[index].addmm_(rows.mH, rows)

        without_autocast(total.device.type, add)

    def _inputs(self, use: Use, product: Product) -> Iterator[tuple[int, Tensor]]:
        """Return each member or group that the product reaches, with its rows of inputs."""
        name, chain = product.func.__name__, self.chains[use.name]
        args, kwargs = product.arguments(product.leaves)
        operands = [i for i, leaf in enumerate(product.leaves) if isinstance(leaf, Tensor)][-2:]
        is_first = name in _MATRIX_PRODUCTS and product.position == operands[0]
        x = product.leaves[operands[1] if is_first else product.position - 1]
        x = x if is_first or product.position else None
        if name.startswith("conv") and isinstance(x, Tensor) and use.tensor.shape == chain.shape:
            return enumerate(_patches(product.func, x, chain, args[3:], kwargs))
        members, inputs = self._coordinates(use, chain)
        if product.func is functional.linear:
            members, inputs = members.mT, inputs.mT
        elif is_first and x is not None and inputs.ndim > 1:  # W x is the transpose of xᵀ Wᵀ.
            members, inputs, x = members.mT, inputs.mT, x.mT if x.ndim > 1 else x
        is_known = product.func in (functional.linear, by_expert) or name in _MATRIX_PRODUCTS
        size = chain.shape[chain.layout.in_dim]
        if not (
            is_known
            and isinstance(x, Tensor)
            and inputs.ndim > 1
            and inputs.shape[-2] == size
            and (inputs[..., 0] == torch.arange(size, device=inputs.device)).all()
        ):
            raise ValueError(
                f"{self.refusal} {use.name!r}: {name} does not multiply the layer's inputs by it "
                f"as {chain.layout} says. State its layout, or leave it out with only=."
            )
        indices = members[..., 0, 0].flatten().tolist()
        if product.func is by_expert:
            return zip(indices, x[: args[2][-1]].tensor_split(args[2][:-1]), strict=True)
        if members.ndim > 2:
            stack = torch.broadcast_shapes(members.shape[:-2], x.shape[:-2])
            parts = x.expand(*stack, *torch.atleast_2d(x).shape[-2:]).flatten(0, -3)
            return zip(members[..., 0, 0].expand(stack).flatten().tolist(), parts, strict=True)
        return iter([(indices[0], x.reshape(-1, size))])

    def _coordinates(self, use: Use, chain: Chain) -> tuple[Tensor, Tensor]:
        """Return, for each entry of the operand, which member and which input it belongs to."""
        shape, layout = chain.shape, chain.layout
        stack, rest = shape[: layout.batch_dims], len(shape) - layout.batch_dims
        members = torch.arange(math.prod(stack)).view(*stack, *[1] * rest)
        inputs = torch.arange(shape[layout.in_dim]).view(
            -1, *[1] * (len(shape) - 1 - layout.in_dim)
        )
        device = use.tensor.device
        members, inputs = (use.view(t.to(device).expand(shape)) for t in (members, inputs))
        return members, inputs


def _patches(
    convolve: Any, x: Tensor, chain: Chain, settings: Any, named: dict[str, Any]
) -> Tensor:
    """Return (groups, patches, inputs), by convolving each channel with kernels that pick one
    place.
    """
    kernel, groups = chain.shape[2:], chain.layout.groups
    x = widen(x if x.ndim == len(chain.shape) else x[None])
    picks = torch.eye(math.prod(kernel), dtype=x.dtype, device=x.device).view(-1, 1, *kernel)
    names = ["stride", "padding", "dilation", "groups"]
    if chain.layout.out_dim:
        picks, names = (
            picks.transpose(0, 1),
            ["stride", "padding", "output_padding", "groups", "dilation"],
        )
    options = dict(zip(names, settings, strict=False)) | {
        k: v for k, v in named.items() if k in names
    }
    found: Tensor = convolve(x.flatten(0, 1)[:, None], picks, None, **options | {"groups": 1})
    found = found.reshape(len(x), groups, -1, math.prod(found.shape[2:]))
    return found.permute(1, 0, 3, 2).flatten(1, 2)
