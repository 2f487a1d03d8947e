"""Taking the gradients of shared tensors back through their derivation, to the leaves."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.tensors import widen
from .._observing import may_not_be_linear
from .pieces import Outer, Piece, Rows, Tile
from .shared import ALL, Shared, as_matrix
from .taps import Cut

_ENTRYWISE = """Mul Div Add Sub Rsub Neg Where MaskedFill ToCopy Clone Alias Exp Log Softplus
    Sigmoid Tanh Relu Abs Clamp Hardtanh Pow Sqrt Sin Cos"""
_ENTRYWISE_NODES = {f"{name}Backward{n}" for name in _ENTRYWISE.split() for n in range(3)}


class Block:
    """Some leaves, and the shared tensors that derive from each of them.

    Attributes:
        leaves: By their place among the parameters.
        has_products: Whether some of those tensors were the weights of products.
        size: The entries of the leaves.
    """

    def __init__(self, leaves: dict[int, Tensor], shared: list[Shared], nodes: list[Any]) -> None:
        self.leaves, self._shared, self._first = leaves, shared, shared[0]
        self.has_products = any(each.has_products for each in shared)
        self.size = sum(leaf.numel() for leaf in leaves.values())
        forms = {(leaf.shape, leaf.device) for leaf in leaves.values()}
        is_alike = len(shared) == 1 and forms == {(self._first.shape, self._first.device)}
        self._is_leaf = is_alike and not nodes
        self._is_entrywise = is_alike and all(node.name() in _ENTRYWISE_NODES for node in nodes)
        # Members may go back together only if that is linear, and does not round their sum.
        functions = filter(None, map(private.function_of_node, nodes))
        self._is_linear = not any(map(may_not_be_linear, functions))
        dtypes = {leaf.dtype for leaf in leaves.values()} | set(map(private.dtype_of_node, nodes))
        self._rounds = not dtypes.isdisjoint([torch.float16, torch.bfloat16])

    def squared_norms(self, factor: float) -> Tensor:
        """Return those of the members' gradients times `factor`."""
        if self._is_leaf and self._first.pairs and factor == 1:
            found = self._first.squared_norms()
            if found is not None:
                return found
        total = self._zeros()
        for _, piece in self._pieces(may_square_factors=factor == 1):
            piece.add_squared_norms(total, factor)
        return total

    def sums(self, shares: Tensor) -> dict[int, Tensor]:
        """Return new tensors."""
        if self._is_leaf:
            return dict.fromkeys(self.leaves, self._first.weighted_sum(shares))
        if self._is_linear and not self._rounds:
            found = self._pull(*[each.weighted_sum(shares) for each in self._shared])
            # Autograd may give one tensor for two leaves, or an expanded one.
            found = [each.clone() if len(found) > 1 else each.contiguous() for each in found]
            return dict(zip(self.leaves, found, strict=True))
        if self._is_entrywise:
            total = self._first.weighted_sum(shares)
            scales = zip(self.leaves, self._scales(), strict=True)
            return {place: total * scale.view(total.shape) for place, scale in scales}
        totals = self._zeros_like_leaves()
        for place, tile in self._pulled_tiles():
            totals[place] += torch.tensordot(shares[tile.members].to(tile.values), tile.values, 1)
        return self._in_shape(totals)

    def squares(self) -> dict[int, Tensor]:
        totals = self._zeros_like_leaves()
        for place, piece in self._pieces():
            piece.add_squares(totals[place])
        return self._in_shape(totals)

    def dots(self, directions: Sequence[Tensor]) -> Tensor:
        count = len(directions[0])
        total = self._zeros(count)
        stacks = {
            place: directions[place].to(leaf.device).reshape(count, *as_matrix(leaf.shape))
            for place, leaf in self.leaves.items()
        }
        for place, piece in self._pieces():
            piece.add_dots(total, stacks[place])
        return total

    def _zeros(self, *shape: int) -> Tensor:
        return widen(next(iter(self.leaves.values())).new_zeros(self._first.count, *shape))

    def _zeros_like_leaves(self) -> dict[int, Tensor]:
        return {place: widen(x.new_zeros(as_matrix(x.shape))) for place, x in self.leaves.items()}

    def _in_shape(self, totals: dict[int, Tensor]) -> dict[int, Tensor]:
        return {place: totals[place].view(leaf.shape) for place, leaf in self.leaves.items()}

    def _pull(self, *cotangents: Tensor) -> list[Tensor]:
        edges, leaves = [each.edge for each in self._shared], list(self.leaves.values())
        found = torch.autograd.grad(edges, leaves, cotangents, retain_graph=True, allow_unused=True)
        pairs = zip(found, leaves, strict=True)
        return [widen(torch.zeros_like(leaf) if each is None else each) for each, leaf in pairs]

    def _scales(self) -> list[Tensor]:
        """Return each leaf's slopes in a derivation that works entry by entry."""
        ones = torch.ones((), device=self._first.device).expand(self._first.shape)
        return [each.reshape(as_matrix(ones.shape)) for each in self._pull(ones)]

    def _pieces(self, may_square_factors: bool = True) -> Iterator[tuple[int, Piece]]:
        """Yield pieces with the places of their leaves. All that they leave out is zero."""
        if not self._is_entrywise:
            yield from self._pulled_tiles()
            return
        scales: Sequence[Tensor | None] = [None] if self._is_leaf else self._scales()
        pairs = self._first.pairs
        for place, scale in zip(self.leaves, scales, strict=True):
            if pairs and all(pair.is_lookup for pair in pairs):
                yield place, _looked_up_rows(self._first, scale)
            elif may_square_factors and len(pairs) == 1 and pairs[0].left.shape[1] == 1:
                yield place, Outer(widen(pairs[0].left[:, 0]), widen(pairs[0].right[:, 0]), scale)
            else:
                for members, rows in self._first.tiles():
                    values = self._first.tile(members, rows)
                    if scale is not None:
                        values = values.mul_(scale[rows]) if pairs else values * scale[rows]
                    yield place, Tile(members, rows, values)

    def _pulled_tiles(self) -> Iterator[tuple[int, Tile]]:
        """Build a few members' gradients of the shared tensors at a time, and take them back."""
        size = self.size + sum(each.shape.numel() for each in self._shared)
        for members in self._first.spans(self._first.count, size):
            tiles = [each.tile(members, ALL) for each in self._shared]
            stacks = [x.reshape(len(x), *y.shape) for x, y in zip(tiles, self._shared, strict=True)]
            for (place, leaf), found in zip(self.leaves.items(), self._each(stacks), strict=True):
                yield place, Tile(members, ALL, found.reshape(len(found), *as_matrix(leaf.shape)))

    def _each(self, stacks: list[Tensor]) -> list[Tensor]:
        if len(stacks[0]) == 1:
            return [found[None] for found in self._pull(*[stack[0] for stack in stacks])]
        if self._is_linear:
            try:
                return torch.func.vmap(self._pull)(*stacks)
            except RuntimeError:  # If batching is not the cause, the loop raises it again.
                pass
        found = [self._pull(*member) for member in zip(*stacks, strict=True)]
        return list(map(torch.stack, zip(*found, strict=True)))


def _looked_up_rows(table: Shared, scale: Tensor | None) -> Rows:
    """Add up the gradients of the tokens that one member has more than once."""
    tokens = torch.cat([pair.left for pair in table.pairs], 1)
    gradients = widen(torch.cat([pair.right for pair in table.pairs], 1)).flatten(0, 1)
    starts = torch.arange(table.count, device=table.device)[:, None] * table.rows
    keys, places = (starts + tokens).flatten().unique(return_inverse=True)
    values = gradients.new_zeros(len(keys), table.columns).index_add_(0, places, gradients)
    rows = keys % table.rows
    return Rows(keys // table.rows, rows, values if scale is None else values * scale[rows])


def blocks_of(cuts: list[tuple[Cut, Tensor]], leaves: list[Tensor]) -> list[Block]:
    """Sort cuts and their probes' gradients by shared tensor, and the leaves by what they reach.

    It empties `cuts`, so that a factor is freed if its product is the smaller of the two.
    """
    uses: dict[Any, list[tuple[Cut, Tensor]]] = {}
    while cuts:
        edge = cuts[-1][0].edge
        uses.setdefault((edge.node, edge.output_nr), []).append(cuts.pop())
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    reached: dict[int, list[Shared]] = {}
    derivations: dict[Shared, list[Any]] = {}
    while uses:
        own = uses.popitem()[1]
        edge, shape = own[0][0].edge, own[0][0].shape
        nodes = _nodes_behind(edge.node)
        ends = [id(node.variable) for node in nodes if hasattr(node, "variable")]
        if not places.keys().isdisjoint(ends):
            shared = Shared(edge, shape, [cut.term(gradients) for cut, gradients in own])
            derivations[shared] = [node for node in nodes if not hasattr(node, "variable")]
            for end in filter(places.__contains__, ends):
                reached.setdefault(places[end], []).append(shared)
    groups: dict[tuple[Shared, ...], dict[int, Tensor]] = {}
    for place, tensors in reached.items():
        groups.setdefault(tuple(tensors), {})[place] = leaves[place]
    return [
        Block(group, list(tensors), [node for each in tensors for node in derivations[each]])
        for tensors, group in groups.items()
    ]


def _nodes_behind(node: Any) -> list[Any]:
    found: dict[Any, None] = {}
    pending = [node]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(found)
