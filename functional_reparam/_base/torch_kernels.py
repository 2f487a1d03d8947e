"""The private torch names behind packed weights, each with the reason."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# The only CPU kernels that add up rows of 4-bit or 8-bit codes in float32.
_BAGS = {
    4: torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default,
    8: torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default,
}
_METADATA = [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")]
_METADATA += [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point]


def bag_table(codes: Tensor, bits: int, zero: int) -> Tensor:
    """Lay out rows of an even number of 4-bit or 8-bit codes, each less `zero`, for `bag_sums`."""
    tail = torch.tensor([1, -zero], dtype=torch.half if bits == 4 else torch.float, device="cpu")
    codes = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return torch.cat([codes, tail.view(torch.uint8).expand(len(codes), -1)], 1).contiguous()


def bag_sums(table: Tensor, bits: int, rows: Tensor, starts: Tensor, gains: Tensor) -> Tensor:
    """Add up `gains[i] * table[rows[i]]` from each of `starts` to the next."""
    return _BAGS[bits](table, rows, starts, False, 0, False, gains)  # type: ignore[no-any-return]


def int4_table(codes: Tensor) -> Tensor:
    """Lay out (out, in) codes for `int4_linear`. It depends on the processor, so never store it."""
    return torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)


def int4_linear(input: Tensor, table: Tensor, group: int, grid: Tensor) -> Tensor:
    """Multiply by `(codes − 8) · grid[..., 0] + grid[..., 1]`. Only bfloat16 is fast."""
    return torch._weight_int4pack_mm_for_cpu(input, table, group, grid)


def in_dispatch_mode() -> bool:
    """Return whether operators are observed, as by a tracer, which would take a cache for a
    constant.
    """
    return torch._C._len_torch_dispatch_stack() > 0


class LazyTensor(Tensor):
    """A tensor with the shape, dtype and device of another, which it makes when first needed.

    Only a wrapper subclass can have a real device and no memory.
    """

    _make: Callable[[], Tensor]
    _made: Tensor | None = None

    def __new__(
        cls, shape: Any, dtype: torch.dtype, device: torch.device, make: Callable[[], Tensor]
    ) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._make = make
        return tensor

    def _value(self) -> Tensor:
        if self._made is None:
            with torch.no_grad():
                self._made = self._make()
        return self._made

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._value().__deepcopy__(memo)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA and args[0]._made is None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._value, (args, kwargs or {}))
        return func(*args, **kwargs)
