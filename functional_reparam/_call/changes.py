"""Telling new state from old, where the values can be read and where they cannot."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import differs, unequal


def changed_state(
    before: Mapping[str, Tensor],
    after: Tensors,
    certain: Collection[str],
    returned: bool,
    training: bool,
) -> Tensors:
    """Keep the entries of `after` that are new state. A compiled graph raises if it would lose any.

    Values are compared, because `batch_norm` and writes through `.data` bump no version counter.

    Args:
        before: The originals.
        after: What the call left in the copies that it may have written.
        certain: The keys that count as changed whatever their values.
        returned: Whether the caller takes the updates.
        training: Whether any module is in training mode.
    """
    updates = {}
    for key, new in after.items():
        old = before[key]
        if key in certain or (new.shape, new.dtype) != (old.shape, old.dtype):
            updates[key] = new
        elif private.has_values(new):
            if differs(old, new):
                updates[key] = new
        elif returned:
            updates[key] = new
        elif torch.compiler.is_compiling():
            assert_unchanged(old, new, lost_state_message([key], training))
    return updates


def assert_unchanged(old: Tensor, new: Tensor, message: str) -> None:
    """Have a compiled graph raise if two tensors differ."""
    same = ~unequal(old, new).any()
    same = _in_all_members(same) if private.in_torch_func() else same
    # An assertion that fails on a GPU would end the process's use of it.
    private.assert_in_graph(same.cpu(), message)


@torch.library.custom_op("functional_reparam::in_all_members", mutates_args=())
def _in_all_members(flag: Tensor) -> Tensor:
    """Return one flag for a whole `vmap` batch, because an assertion cannot take a batched one."""
    return flag.clone()


_in_all_members.register_fake(lambda flag: torch.empty_like(flag))
_in_all_members.register_vmap(lambda info, dims, flag: (_in_all_members(flag.all()), None))


def lost_state_message(keys: list[str], training: bool) -> str:
    """Return the error for state that a call changes and does not return."""
    other_way = (
        "run in eval mode (module.eval() or training=False)" if training else "use fr.as_module"
    )
    return (
        f"This call changes the state {listing(keys)}, and the change would be lost. Pass "
        f"return_updates=True and merge the result (buffers |= updates), or {other_way}. To "
        "drop the change, name the state in discard=."
    )


def lost_write_message(names: list[str]) -> str:
    """Return the error for parameters that a call writes and does not return."""
    return (
        f"The forward writes the parameter {listing(names)}, and the change would be lost. Without "
        "torch.compile, pass return_updates=True and copy each update into its original, under "
        f"no_grad. Or use fr.as_module. To keep the write for one call, pass discard={names[0]!r}."
    )
