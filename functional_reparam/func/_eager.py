"""Running under `torch.func` what only ordinary autograd can differentiate."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .._base import torch_private as private
from .._base.tensors import is_inexact, tensors_in
from ._entry import outside_the_graph, require_callable
from ._observing import for_each_member, observe
from ._recompute import Dims, Flat, call_recomputed
from ._replay import closure_error
from ._replayed import Replayed, eager_style
from ._run import Run
from ._stand_ins.mode import in_mode
from ._stand_ins.style import Style, current_style, in_style

_NO_FORWARD_MODE = (
    "A backward in the function under fr.func.eager cannot itself be differentiated, so there is "
    "no forward mode. Write it with torch's operators, or use grad, vjp or jacrev."
)


def eager(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return `f`, hidden from `torch.func`, which then takes whatever ordinary autograd takes.

    It is for an `autograd.Function` without `setup_context`, `torch.utils.checkpoint`, numpy and
    writes to `.data`. Under `vmap` it runs member by member, and each derivative runs it again, so
    wrap the smallest part that needs it. With no transform running it runs once.

    Args:
        f: A function of pytrees. Every tensor that is differentiated or batched must be among its
            arguments. It gets copies of them, so a write to their `.data` lasts for that call.

    Raises:
        RuntimeError: When `f` reads such a tensor from its closure, changes an argument in any
            other way, or has a backward without the derivative that is asked of it.

    Examples:
        >>> class RoundThrough(torch.autograd.Function):
        ...     forward = staticmethod(lambda ctx, x: x.round())
        ...     backward = staticmethod(lambda ctx, gradient: gradient)
        >>> square = fr.func.eager(lambda x: RoundThrough.apply(x) ** 2)
        >>> fr.func.vmap(torch.func.grad(square))(torch.tensor([0.8, 2.3]))
        tensor([2., 4.])
    """
    require_callable(f, "eager")

    def hidden(*args: Any, **kwargs: Any) -> Any:
        if not (private.in_torch_func() or private.in_forward_mode()):
            return f(*args, **kwargs)
        call = _Call(f, (args, kwargs))
        tensors = [*for_each_member(call.replayed.take_tensors()), _stream()]
        result = call_recomputed(_WithAutograd(), call.replayed, call, tensors)
        if call.replayed.drew and "error" in private.vmap_randomness().values():
            raise RuntimeError(
                "The function under fr.func.eager draws random numbers, which vmap's "
                "randomness='error' forbids. Pass randomness='different' or 'same' to vmap."
            )
        return result

    return outside_the_graph(hidden, f, "eager")


def _stream() -> Tensor:
    """Return an id for this member's random stream."""
    allowed = set(private.vmap_randomness().values())
    if "different" not in allowed or "error" in allowed:
        return torch.zeros((), dtype=torch.long, device="cpu")
    return torch.randint(2**62, (), generator=torch.Generator(), device="cpu")


class _Call:
    """The user's function on ordinary tensors, which need a gradient as they would in a loop."""

    def __init__(self, f: Callable[..., Any], arguments: Any) -> None:
        self.replayed = Replayed(f, arguments, is_eager=True)
        self._has_gradients = torch.is_grad_enabled()

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        *given, stream = tensors
        pairs = zip(given, self.replayed.is_tracked, strict=True)
        given = [
            t.detach().requires_grad_() if is_on and not t.requires_grad else t
            for t, is_on in pairs
        ]
        mode = _Unwrapping()
        with torch.enable_grad():
            copies = [tensor.clone() for tensor in given]
        with torch.set_grad_enabled(self._has_gradients or private.in_forward_mode()):
            results = in_mode(mode, lambda: self.replayed(copies, int(stream)))
        for node in _nodes(results, until=copies):
            if hasattr(node, "variable") and id(node.variable) not in mode.leaves:
                raise closure_error("eager", "being differentiated")
        return results


class _Unwrapping(TorchFunctionMode):
    """Takes the closure's constants out of torch.func's wrappers, and refuses its other tensors.

    Attributes:
        leaves: By id, the tensors that the function itself has made to need a gradient.
    """

    def __init__(self) -> None:
        self.leaves: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_wrapped = any(private.unwrapped(t) is not t for t in tensors_in((args, kwargs)))
        if is_wrapped and not private.in_torch_func():
            is_cut = func is Tensor.detach
            unwrap = functools.partial(_constant, is_cut=is_cut)
            args, kwargs = private.pytree.tree_map_only(Tensor, unwrap, (args, kwargs))
        result = func(*args, **kwargs)
        if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            self.leaves[id(args[0])] = args[0]
        elif kwargs.get("requires_grad"):
            self.leaves[id(result)] = result
        return result


def _constant(tensor: Tensor, is_cut: bool) -> Tensor:
    *layers, plain = private.wrappers(tensor)
    if private.batch_levels(tensor):
        raise closure_error("eager", "batched")
    may_be_dual = bool(layers) and private.in_forward_mode() and is_inexact(plain)
    if not is_cut and (may_be_dual or any(layer.requires_grad for layer in layers)):
        raise closure_error("eager", "being differentiated")
    return plain


def _nodes(results: Sequence[Tensor], until: Sequence[Tensor] = ()) -> Iterator[Any]:
    """Yield the autograd nodes behind `results`."""
    pending: list[Any] = [
        get_gradient_edge(tensor).node for tensor in results if tensor.requires_grad
    ]
    seen = {None, *(tensor.grad_fn for tensor in until)}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            yield node


class _Hidden(torch.autograd.Function):
    """Runs a function with no transform running, once for each member. It has no derivative."""

    @staticmethod
    def forward(f: Flat, *tensors: Tensor) -> tuple[Tensor, ...]:
        with private.allowing_saving_hooks(), torch.inference_mode(False), torch.no_grad():
            tensors = tuple([x.clone() if x.is_inference() else x for x in tensors])
            return tuple([result.detach() for result in f(*tensors)])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Dims, f: Flat, *tensors: Tensor) -> Any:
        return _Hidden.apply(functools.partial(_loop, f, dims[1:], info.batch_size), *tensors), 0  # type: ignore[no-untyped-call]


def _loop(f: Flat, dims: Dims, size: int, *tensors: Tensor) -> list[Tensor]:
    columns = [[t] * size if d is None else t.unbind(d) for t, d in zip(tensors, dims, strict=True)]
    is_recorded = any(tensor.requires_grad for tensor in tensors)
    members = []
    for member in zip(*columns, strict=True):
        members.append([result if is_recorded else result.detach() for result in f(*member)])
        shapes = [[tuple(result.shape) for result in members[place]] for place in (0, -1)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"vmap cannot stack the outputs of fr.func.eager, which have the shapes "
                f"{shapes[0]} for member 0 and {shapes[1]} for member {len(members) - 1}."
            )
    return [torch.stack(column) for column in zip(*members, strict=True)]


class _WithAutograd:
    """Runs a function outside the transforms, and differentiates it with ordinary autograd."""

    name = "eager"

    def __init__(self) -> None:
        self._style = Style(is_repeated=True, draw_order=eager_style().draw_order)

    def run(self, f: Flat, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return _Hidden.apply(f, *tensors)  # type: ignore[no-any-return, no-untyped-call]

    def mapped(self, f: Flat, in_dims: Dims, out_dims: Dims, size: int, randomness: str) -> Flat:
        return functools.partial(_loop, f, in_dims, size)  # `_Hidden` stacks all along dimension 0.

    def vjp(self, f: Any, xs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
        return in_style(self._style, lambda: self._vjp(f, xs, cotangents))

    def jvp(self, f: Any, xs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
        return in_style(self._style, lambda: self._jvp(f, xs, tangents))

    def _vjp(self, f: Any, xs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            xs = [_tracked(x) for x in xs]
            results, digest = f(*xs)
            return _pull_if_used(results, xs, cotangents, is_nested), digest

    def _jvp(self, f: Any, xs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
        """Take the vjp of the vjp, which is linear in its cotangents."""
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            xs = [_tracked(x) for x in xs]
            results, digest = f(*xs)
            probes = [_probe(result).requires_grad_() for result in results]
            pulled = _pull(results, xs, probes, True)
            pushed = _pull(pulled, probes, tangents, is_nested)
        # Both sides are probes · Jacobian · tangents, unless a backward has left autograd.
        left, right = _products(pulled, tangents), _products(probes, pushed)
        rounding = max(1e-4, 8 * max(torch.finfo(tensor.dtype).eps for tensor in (*xs, *probes)))
        if (left.sum() - right.sum()).abs() > rounding * (left.norm() + right.norm()):
            raise RuntimeError(_NO_FORWARD_MODE)
        return pushed, digest


def _tracked(x: Tensor) -> Tensor:
    """Return a tensor whose gradient is that of this use alone, and passes on to an outer
    derivative.
    """
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _probe(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).cos().reshape(like.shape).to(like.dtype)


def _products(these: Sequence[Tensor], those: Sequence[Tensor]) -> Tensor:
    pairs = zip(these, those, strict=True)
    return torch.cat([(a.conj() * b).detach().real.flatten().cpu().double() for a, b in pairs])


def _pull(
    results: Sequence[Tensor], xs: list[Tensor], cotangents: Sequence[Tensor], create_graph: bool
) -> Sequence[Tensor]:
    found = _pull_if_used(results, xs, cotangents, create_graph)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(xs, found, strict=True)]


def _pull_if_used(
    results: Sequence[Tensor], xs: list[Tensor], cotangents: Sequence[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    """Run `autograd.grad`, with None for what is unused. Refuse where that would be wrong."""
    pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(xs)
    outputs, cotangents = zip(*pairs, strict=True)
    names = {node.name() for node in _nodes(outputs)}
    if private.ONCE_DIFFERENTIABLE in names:  # `autograd.grad` would go round it.
        raise RuntimeError(
            "A backward in the function under fr.func.eager is marked once_differentiable, so it "
            "has no second derivative and no forward mode."
        )
    if private.REENTRANT_CHECKPOINT in names:
        if create_graph:
            raise RuntimeError(
                "A checkpoint with use_reentrant=True has no second derivative and no forward "
                "mode. Pass use_reentrant=False."
            )
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_backward_here, outputs, cotangents).result()
        found: Sequence[Tensor | None] = [x.grad for x in xs]
    else:
        # Given edges and no tensors, torch leaves the mode on, which a checkpoint needs again.
        ends: Any = [list(map(get_gradient_edge, tensors)) for tensors in (outputs, xs)]
        pull = functools.partial(torch.autograd.grad, create_graph=create_graph, allow_unused=True)
        run = Run([], current_style(), owns_backward=True)
        found = observe(run, lambda: pull(ends[0], ends[1], cotangents))
    return found


def _backward_here(outputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> None:
    """Run `backward`, since a reentrant checkpoint refuses `autograd.grad` and any thread inside
    one.

    The device's own thread may be the one that waits for this.
    """
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.backward(outputs, cotangents)
