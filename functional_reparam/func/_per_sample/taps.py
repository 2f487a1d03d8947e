"""Cutting the graph of a batched run wherever a shared tensor meets the members' own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.writes import written_by
from .._batched_run import BatchedRun
from .._run import Proceed, Stop
from .products import Pair, Product, product_of

# Attention is opened, and met again part by part. The others take no values from `other`.
_NEVER_CUT = {functional.multi_head_attention_forward, Tensor.to, Tensor.type_as, Tensor.view_as}


class Cut(NamedTuple):
    """One use of a shared tensor.

    Attributes:
        edge: Where its gradient would have gone on.
        shape: Its shape.
        probe: A leaf in its place, whose gradient has a row for each member.
        term: Turns that into this use's share of the members' gradients.
    """

    edge: GradientEdge
    shape: torch.Size
    probe: Tensor
    term: Callable[[Tensor], Tensor | Pair]


class TappedRun(BatchedRun):
    """A run under ordinary autograd. Under `vmap`, only a shared tensor says `requires_grad`.

    Attributes:
        size: The number of members.
        cuts: All that have been made.
        inputs: The products' inputs, each with its version.
    """

    intercepts = True
    size: int

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._given = set(map(private.memory_of, self.tensors))
        self.cuts: list[Cut] = []
        self.inputs: list[tuple[Tensor, int]] = []

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any], proceed: Proceed) -> Any:
        tensors = _tensors_among(*args, *kwargs.values())
        if any([tensor.requires_grad for tensor in tensors]) and self._may_cut(func, tensors):
            product = product_of(func, args, kwargs)
            if product is not None and self._can_factor(product):
                return self._cut_product(product, proceed)
            if any(map(self._is_batched, tensors)):
                written = written_by(func, args, kwargs)

                def own(tensor: Tensor) -> Tensor:
                    return tensor if any(tensor is each for each in written) else self.own(tensor)

                args, kwargs = private.pytree.tree_map_only(Tensor, own, (args, kwargs))
        return proceed(func, args, kwargs)

    def _is_batched(self, tensor: Tensor) -> bool:
        return self.levels[0] in private.batch_levels(tensor)

    def _may_cut(self, func: Any, tensors: list[Tensor]) -> bool:
        """Return False where an inner derivative or a recomputation would miss what is cut off."""
        if not torch.is_grad_enabled() or func in _NEVER_CUT:
            return False
        if self._is_innermost():
            return True
        shared = [tensor for tensor in tensors if not self._is_batched(tensor)]
        meets = len(shared) < len(tensors) and any(0 in private.gradient_levels(t) for t in shared)
        if meets and set(private.torch_func_stack()) != {"Vmap"}:  # Most weights will do the same.
            self.restart(Stop("takes an inner derivative"))
        return False

    def _is_innermost(self) -> bool:
        is_plain = not private.in_forward_mode() and private.saving_hook() is None
        return is_plain and private.in_torch_func() and private.current_level() == self.levels[-1]

    def for_each_member(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and self._is_innermost():
            return self.own(tensor)
        return super().for_each_member(tensor)

    def own(self, shared: Tensor) -> Tensor:
        """Return a view of a shared tensor for each member, whose gradient is kept whole."""
        if not shared.requires_grad:
            return shared
        if shared.is_complex():
            self.restart(Stop("derives a complex tensor"))
        probe = self._probe(shared)
        self.cuts.append(Cut(_edge_of(shared), shared.shape, probe, lambda gradients: gradients))
        return private.as_batched(probe, self.levels[0])

    @private.hidden
    def _probe(self, like: Tensor) -> Tensor:
        return nn.Parameter(like.detach().expand(self.size, *like.shape))

    def _can_factor(self, product: Product) -> bool:
        x, weight = product.input, product.weight
        is_dense = x.layout == weight.layout == torch.strided and x.numel() and weight.numel()
        is_real = not (x.is_complex() or weight.is_complex())
        # All members may look up the same positions, and that is a product too.
        is_own = self._is_batched(x) or not (x.is_floating_point() or private.batch_levels(x))
        return bool(weight.requires_grad and is_dense and is_real and is_own)

    def _cut_product(self, product: Product, proceed: Proceed) -> Tensor:
        """Run a product on a constant weight, and add a probe that no later write can lose."""
        x, weight, bias = product.input, product.weight, product.bias
        output: Tensor = proceed(*product.call(weight.detach()), {})
        inputs = self._by_member(x)
        self.inputs.append((inputs, private.version(inputs)))
        is_shared = bias is not None and not private.batch_levels(bias)
        shift = bias if bias is not None and is_shared else torch.zeros((), device=output.device)
        probe = self._probe(shift.to(output.dtype).expand(output.shape))  # The sum costs no more.

        edge, shape, is_transposed = _before_transposes(_edge_of(weight), weight.shape, x)

        def of_weight(gradients: Tensor) -> Pair:
            pair = product.pair(inputs, gradients)
            return Pair(pair.right, pair.left) if is_transposed else pair

        self.cuts.append(Cut(edge, shape, probe, of_weight))
        if shift.requires_grad:
            self.cuts.append(_bias_cut(shift, probe))
        probe = private.as_batched(probe, self.levels[0])
        output = output.add_(probe) if self._is_batched(x) else output + probe
        return output if bias is None or is_shared else output + bias.to(output.dtype)

    @private.hidden
    def _by_member(self, x: Tensor) -> Tensor:
        values = private.values_by_member(x)
        if private.memory_of(values) in self._given:  # The user may fill it with the next batch.
            values = values.clone()
        return values.reshape(-1, *x.shape).expand(self.size, *x.shape)


def _tensors_among(*arguments: Any) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif type(argument) in (list, tuple):
            tensors += [each for each in argument if isinstance(each, Tensor)]
    return tensors


@private.hidden
def _edge_of(tensor: Tensor) -> GradientEdge:
    return get_gradient_edge(tensor)


def _bias_cut(bias: Tensor, probe: Tensor) -> Cut:
    """Return the cut of a bias that the probe holds."""
    wide = len(probe), *[1] * (probe.ndim - 1 - bias.ndim), *bias.shape

    def term(gradients: Tensor) -> Tensor:
        return gradients.sum_to_size(wide)

    return Cut(_edge_of(bias), bias.shape, probe, term)


def _before_transposes(
    edge: GradientEdge, shape: torch.Size, x: Tensor
) -> tuple[GradientEdge, torch.Size, bool]:
    """Follow a matrix back through its transposes, so that all uses of one weight meet."""
    is_transposed = False
    while x.is_floating_point() and len(shape) == 2 and private.transposes_a_matrix(edge.node):
        edge = GradientEdge(*edge.node.next_functions[0])  # type: ignore[arg-type]
        shape, is_transposed = torch.Size(shape[::-1]), not is_transposed
    return edge, shape, is_transposed
