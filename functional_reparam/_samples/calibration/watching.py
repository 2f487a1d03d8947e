"""Watching the products that weights enter during a forward pass.

Hooks on layers would miss a weight that is read from outside its layer, as attention reads its
projections, and would have to guess what a layer does to its argument. So the products themselves
are watched, and each weight is followed through the views and casts on its way to them.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import optree
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._base.protocol import Tensors
from ...func._stand_ins import recurrent
from ...func._stand_ins.attention import open_multi_head_attention
from ...func._stand_ins.products import by_expert
from .batches import call
from .padding import Padding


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
_SELECTS, _INDICES = _named("index_select", torch, Tensor), (torch.int32, torch.int64)
# By name, since torch has two spellings and the third exists only once transformers is imported.
_GROUPED = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


@dataclass(frozen=True)
class Use:
    """A tensor that is made of a weight's entries, and how to make it again from a stand-in."""

    tensor: Tensor
    name: str
    view: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Product:
    """A call that is linear in a weight.

    Attributes:
        func: What was called.
        leaves: Its arguments, flattened.
        position: The weight's place among the leaves.
        path: Its place in `(args, kwargs)`.
        arguments: From such leaves back to `(args, kwargs)`.
    """

    func: Any
    leaves: list[Any]
    position: int
    path: tuple[Any, ...]
    arguments: Callable[[list[Any]], tuple[tuple[Any, ...], dict[str, Any]]]


class Watcher(TorchFunctionMode):
    """Tells a subclass of each use of `weights`.

    A mode is private to its thread, and turns off attention's fused path.

    Args:
        module: The program, whose interface says what a batch's masks go with.
        weights: By name, the very tensors that the module runs on.
        refusal: How an error begins, before the name of a weight that cannot be followed.
    """

    def __init__(self, module: nn.Module, weights: Tensors, refusal: str) -> None:
        super().__init__()
        self.module, self.weights, self.refusal = module, weights, refusal
        self.padding: Padding | None = None
        self.uses: dict[int, Use] = {}
        self.altered: dict[int, Use] = {}

    def product(self, use: Use, product: Product) -> None:
        """Take note of a product with a weight. Inputs that are padding have been set to zero."""
        raise NotImplementedError

    def lookup(self, use: Use, pick: Callable[[Tensor], Tensor]) -> None:
        """Take note of a lookup in a weight. `pick` takes the same rows from any such matrix."""
        raise NotImplementedError

    def watch(self, net: Callable[..., Any], batch: Any) -> None:
        """Run one batch."""
        self.uses = {id(w): Use(w, name, lambda x: x) for name, w in self.weights.items()}
        self.altered = {}
        padding = Padding(self.refusal)
        marked = padding.mark(self.module, batch)
        self.padding = None if marked is None else padding
        tracer = self.padding or contextlib.nullcontext()
        # A compiled submodule would try to trace the watcher.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), tracer, self:
            call(net, batch if marked is None else marked)
        padding.require_even()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPENED:
            with self:
                result = _OPENED[func](*args, **kwargs)
            if self.padding is not None and func in _RECURRENT and args[0].ndim == 3:
                self.padding.follow_steps(args[0], *result)
            return result
        result = func(*args, **kwargs)
        if getattr(func, "__name__", None) in _GROUPED:
            self._grouped(*args, **kwargs)
            return result
        if func in _PRODUCTS or func is functional.embedding:
            self._refuse_altered(args[1:2] if func is functional.embedding else args)
        if func in _PRODUCTS:
            self._product(func, args, kwargs)
        elif func is functional.embedding and id(args[1]) in self.uses:
            self._lookup(self.uses[id(args[1])], args[0], lambda weight: weight[args[0]])
        elif args and id(args[0]) in self.uses and _is_lookup(func, args):
            self._lookup(self.uses[id(args[0])], args[-1], lambda w: func(w, *args[1:], **kwargs))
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
                    f"{self.refusal} {self.altered[id(argument)].name!r}: the module computes "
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
                self.uses.setdefault(id(part), Use(part, source.name, view))

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        paths, leaves, structure = cast(Any, optree.tree_flatten_with_path)((args, kwargs))
        has_bias = func in _BIAS or func.__name__.startswith(("linear", "conv"))
        bias = _BIAS.get(func, (2, "bias")) if has_bias else ()
        for position, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            if id(leaf) in self.uses and path[1] not in bias:
                use, inputs = self.uses[id(leaf)], list(leaves)
                for other, x in enumerate(leaves):
                    if isinstance(x, Tensor) and other != position and paths[other][1] not in bias:
                        dims = _summed(func, x, leaf, is_left=other < position)
                        inputs[other] = self._without_padding(use, x, dims)
                with self._unlabelled():
                    self.product(use, Product(func, inputs, position, path, structure.unflatten))

    def _without_padding(self, use: Use, x: Tensor, dims: list[int] | None) -> Tensor:
        if self.padding is None:
            return x
        is_real = self.padding.is_real(x, dims, use.name)
        with self._unlabelled():
            return torch.where(is_real, x, 0)

    def _lookup(self, use: Use, indices: Tensor, pick: Callable[[Tensor], Tensor]) -> None:
        def of_real(weight: Tensor) -> Tensor:
            assert self.padding is not None
            return pick(weight) * self.padding.is_real(indices, [], use.name)[..., None]

        with self._unlabelled():
            self.lookup(use, pick if self.padding is None else of_real)

    def _unlabelled(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.padding is None else self.padding.paused()

    def _grouped(self, *args: Any, offs: Tensor | None = None, **kwargs: Any) -> None:
        """Report torch's product of sorted tokens and stacked experts in plain operators."""
        self._refuse_altered(args)
        if len(args) < 2:
            return
        tokens, experts, ends = args[0], args[1], args[2] if len(args) > 2 else offs
        if ends is None:
            self._product(torch.bmm, (tokens, experts), {})
        elif (tokens.ndim, experts.ndim) == (2, 3):
            self._product(by_expert, (tokens, experts, ends.tolist()), {})


def _summed(func: Any, x: Tensor, weight: Tensor, is_left: bool) -> list[int] | None:
    """Return the dimensions of `x` that make up one input to the weight, or None if they vary."""
    name = func.__name__
    if name in ("einsum", "tensordot"):
        return None
    if name.startswith("conv"):  # A wider kernel takes in real tokens and padding together.
        channels = x.ndim - weight.ndim + 1
        return list(range(channels, x.ndim)) if max(weight.shape[2:]) > 1 else [channels]
    is_left = is_left != (name == "__rmatmul__") or name in ("linear", "bilinear")
    return [-1] if is_left or x.ndim < 2 else [-2]


def _is_lookup(func: Any, args: Any) -> bool:
    """Return whether rows of a matrix are picked by a tensor of indices, as an embedding's are."""
    picks = func is Tensor.__getitem__ or (func in _SELECTS and args[1:2] == (0,))
    index = args[-1]
    return picks and args[0].ndim == 2 and isinstance(index, Tensor) and index.dtype in _INDICES


# Operations that hide their products, and versions of them that do not.
_RECURRENT = {func: stand_in.plain for func, stand_in in recurrent.REPLACEMENTS.items()}
_OPENED = _RECURRENT | {functional.multi_head_attention_forward: open_multi_head_attention}
