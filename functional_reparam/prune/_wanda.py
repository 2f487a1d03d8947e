"""Wanda: each weight times the norm of the inputs that it multiplies.

Hooks on layers would miss a weight that is read from outside its layer, as attention reads its
projections, and would have to guess what a layer does to its argument. So the products themselves
are watched. For any product `f(x, W)`, the gradient of `f(x², W).sum()` in `W` is, entry by entry,
the sum of the squared inputs that the entry meets, whatever the layout, groups or padding.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, cast

import optree
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._base.autocast import without_autocast
from .._base.dicts import Originals, Transforms
from .._base.errors import listing
from .._base.globs import Patterns
from .._base.protocol import Tensors
from .._base.tensors import squared
from .._call import recurrent
from ._calibration import call, derived_weights, each, network
from ._targets import Targets, anywhere


def wanda_scores(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    batches: Iterable[Any],
    *,
    only: Patterns | None = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Return `|W| ⋅ ‖x‖₂`, where `x` is all the inputs that an entry multiplies (Sun et al. 2024).

    The batches run in eval mode on a replica, with the present masks. A shared or tied weight
    adds up all its uses, and an embedding's inputs are one-hot. The paper prunes these scores
    with `over="output"`.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: Each is a tensor (the only argument), a tuple or list (arguments) or a mapping
            (keywords).
        only: Names or globs of the tensors to score. None is all that have a `Mask`.
        progress: Show a progress bar.

    Raises:
        ValueError: If the batches never bring a tensor into a linear map, convolution, matrix
            product or embedding lookup.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> originals = {"weight": torch.tensor([[2.0, -1.0]]), "bias": torch.zeros(1)}
        >>> originals["weight_mask"] = torch.tensor([[True, True]])
        >>> batches = [torch.tensor([[1.0, 3.0], [0.0, 4.0]])]
        >>> fr.prune.wanda_scores(layer, originals, transforms, batches, progress=False)
        {'weight': tensor([[2., 5.]])}
    """
    targets = Targets(module, originals, transforms, only)
    weights = derived_weights(targets)
    chosen = {target.name: weights[target.chain.name] for target in targets.chosen}
    net, sums = network(targets, weights, training=False), dict[str, Tensor]()
    for batch in each(batches, "Wanda", progress):
        # A compiled submodule would try to trace the watcher.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _Watcher(chosen, sums):
            call(net, batch)
    unseen = [name for name in chosen if name not in sums or anywhere(~sums[name].any())]
    if unseen:
        raise ValueError(
            f"Wanda found no inputs for {listing(unseen)}: the batches bring the layer nothing, or "
            "it does not pass its weight unchanged to a linear map, convolution, matrix product or "
            "embedding lookup. Add batches that reach it, or leave it out with only=."
        )
    return {name: weight.abs() * sums.pop(name).sqrt() for name, weight in chosen.items()}


def _named(names: str, *spaces: Any) -> frozenset[Any]:
    found = [getattr(space, name, None) for space in spaces for name in names.split()]
    # A mode is told of a property, such as `T`, by its getter.
    return frozenset(f if callable(f) else f.__get__ for f in found if f is not None)


_PRODUCTS = _named(
    "linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "matmul __matmul__ __rmatmul__ mm bmm mv addmm baddbmm addmv einsum tensordot",
    functional,
    torch,
    Tensor,
)
# These take a bias, which multiplies nothing, at this position or under this keyword.
_BIAS = dict.fromkeys(_named("addmm baddbmm addmv", torch, Tensor), (0, "input"))
_BIAS[functional.bilinear] = (3, "bias")
# Operations that only move a weight's entries about, and those that do not even do that.
_VIEWS = _named(
    "T mT t transpose permute movedim view reshape flatten unflatten squeeze unsqueeze expand "
    "chunk split unbind narrow select __getitem__",
    torch,
    Tensor,
)
_COPIES = _named("to type type_as float double half bfloat16 contiguous clone detach data", Tensor)


@dataclass(frozen=True)
class _Use:
    """A tensor that is made of a weight's entries, and how to make it again from a stand-in."""

    tensor: Tensor
    name: str
    view: Callable[[Tensor], Tensor]


class _Watcher(TorchFunctionMode):
    """Adds to `sums`. A mode is private to its thread, and turns off attention's fused path."""

    def __init__(self, weights: Tensors, sums: Tensors) -> None:
        super().__init__()
        self.weights, self.sums = weights, sums
        self.uses = {id(w): _Use(w, name, lambda x: x) for name, w in weights.items()}
        self.altered: dict[int, _Use] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _PRODUCTS or func is functional.embedding:
            self._refuse_altered(args[1:2] if func is functional.embedding else args)
        if func in _PRODUCTS:
            self._product(func, args, kwargs)
        elif func is functional.embedding and id(args[1]) in self.uses:
            self._add(self.uses[id(args[1])], lambda weight: weight[args[0]])
        elif args and id(args[0]) in self.uses and _is_lookup(func, args):
            self._add(self.uses[id(args[0])], lambda weight: func(weight, *args[1:], **kwargs))
        elif args and id(args[0]) in self.uses and (func in _VIEWS or func in _COPIES):
            self._follow(func, args, kwargs, result)
        elif isinstance(result, Tensor):
            self._note_altered(args[:1] if func in _VIEWS or func in _COPIES else args, result)
        return result

    def _note_altered(self, args: Any, result: Tensor) -> None:
        """Remember a tensor of a weight's size that is computed from it, such as its multiple."""
        for argument in args:
            source = self.uses.get(id(argument)) or self.altered.get(id(argument))
            if source is not None and argument.ndim > 1 and result.numel() == argument.numel():
                self.altered.setdefault(id(result), replace(source, tensor=result))

    def _refuse_altered(self, args: Any) -> None:
        for argument in args:
            if id(argument) in self.altered and id(argument) not in self.uses:
                raise ValueError(
                    f"Wanda cannot score {self.altered[id(argument)].name!r}: the module computes "
                    "with it before it enters a product. Leave it out with only=."
                )

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        source, several = self.uses[id(args[0])], isinstance(result, (tuple, list))
        for index, part in enumerate(result if several else [result]):

            def view(x: Tensor, index: int = index) -> Any:
                x = source.view(x)
                made = x if func in _COPIES else func(x, *args[1:], **kwargs)
                return made[index] if several else made

            if isinstance(part, Tensor):
                self.uses.setdefault(id(part), _Use(part, source.name, view))

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        paths, leaves, structure = cast(Any, optree.tree_flatten_with_path)((args, kwargs))
        has_bias = func in _BIAS or func.__name__.startswith(("linear", "conv"))
        bias = _BIAS.get(func, (2, "bias")) if has_bias else ()
        for position, leaf in enumerate(leaves):
            if id(leaf) not in self.uses or paths[position][1] in bias:
                continue

            def product(weight: Tensor, position: int = position) -> Any:
                inputs = [
                    weight if i == position else _square(x, weight.dtype)
                    for i, x in enumerate(leaves)
                ]
                # Where only the last dimension matters, one row of sums does for the whole batch.
                if (func, paths[position]) in _ROWWISE:
                    rows = inputs[position - 1]
                    inputs[position - 1] = rows.reshape(-1, rows.shape[-1]).sum(0, keepdim=True)
                    if func is torch.addmm:
                        inputs[0] = weight.new_zeros(())
                new_args, new_kwargs = structure.unflatten(inputs)
                return func(*new_args, **new_kwargs)

            self._add(self.uses[id(leaf)], product)

    def _add(self, use: _Use, product: Callable[[Tensor], Tensor]) -> None:
        weight = self.weights[use.name]
        dtype = torch.promote_types(weight.real.dtype, torch.float32)
        stand_in = torch.zeros(weight.shape, dtype=dtype, device=weight.device)
        gradient = torch.func.grad(lambda x: product(use.view(x)).sum())
        with torch.inference_mode(False), torch.no_grad():  # Or torch 2.11's grad gives zeros.
            found = without_autocast(weight.device.type, lambda: gradient(stand_in))
        self.sums[use.name] = self.sums[use.name] + found if use.name in self.sums else found


_SELECTS, _INDICES = _named("index_select", torch, Tensor), (torch.int32, torch.int64)
_ROWWISE = {(functional.linear, (0, 1)), (torch.addmm, (0, 2))}


def _is_lookup(func: Any, args: Any) -> bool:
    """Whether rows of a matrix are picked by a tensor of indices, as an embedding's are."""
    picks = func is Tensor.__getitem__ or (func in _SELECTS and args[1:2] == (0,))
    index = args[-1]
    return picks and args[0].ndim == 2 and isinstance(index, Tensor) and index.dtype in _INDICES


def _square(value: Any, dtype: torch.dtype) -> Any:
    return squared(value).to(dtype) if isinstance(value, Tensor) else value


def _attention(*args: Any, **kwargs: Any) -> Any:
    """A copy of torch's attention that does not hand itself to the mode once more."""
    whole: Any = functional.multi_head_attention_forward
    scope = whole.__globals__ | {"has_torch_function": lambda tensors: False}
    return FunctionType(whole.__code__, scope, None, whole.__defaults__)(*args, **kwargs)


# Operations that hide their products, and versions of them that do not.
_OPENED: dict[Any, Callable[..., Any]] = recurrent.REPLACEMENTS | {
    functional.multi_head_attention_forward: _attention
}
