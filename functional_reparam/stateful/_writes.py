"""Writes into a derived weight, which reach its originals through the chain's inverse."""

from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.tensors import differs, tensors_in
from .._base.writes import SET_DATA, written_by
from .._weights.deferred.readers import Temporary
from .._weights.reach import take_write
from ._sites import Site


def store(site: Site, reader: nn.Module, weight: Tensor) -> None:
    """Change the originals so that they derive to this weight, or raise."""
    sites = site.lineage(reader)
    stored = {key: x for module, each in sites for key, x in each.stored_tensors(module).items()}
    chain = site.weight.chain
    for key, value in take_write(chain, weight, stored, {*chain.shared, *chain.sources}).items():
        original = stored[key]
        if original.requires_grad:
            original.detach().copy_(value)
        else:  # Its memory may be that of the user's module.
            original.data = value.detach().clone()
            torch.autograd.graph.increment_version(original)


@dataclass
class WrittenInCall:
    """A weight that a forward may write, and its value before that."""

    site: Site
    reader: nn.Module
    weight: Tensor
    before: Tensor

    def keep(self) -> None:
        """Store what the call has written."""
        if not (private.has_values(self.weight) and differs(self.before, self.weight.detach())):
            return
        if private.in_torch_func() or self.site.varies(self.reader):
            raise RuntimeError(cannot_store_message(self.site.weight.chain.name))
        store(self.site, self.reader, self.weight)


def cannot_store_message(name: str) -> str:
    return (
        f"The forward writes the derived {name!r}, which cannot be stored under torch.func or "
        "torch.compile, or if the weight is random or stateful. Make the write a link of its "
        "chain, or use fr.reparametrize with discard=."
    )


class _Origin:
    """A weight that code has read outside a forward."""

    def __init__(self, site: Site, reader: nn.Module, weight: Tensor, is_a_draw: bool) -> None:
        self.site, self.reader, self.weight, self.is_a_draw = site, reader, weight, is_a_draw
        self._seen = self._originals()

    def _originals(self) -> list[tuple[int, int]]:
        found = [each for each in self.site.originals(self.reader) if each is not None]
        return [(id(each), private.version(each)) for each in found]

    def require_current(self) -> None:
        if self.is_a_draw or self._originals() != self._seen:
            raise RuntimeError(
                f"Code writes into a value of the derived {self.site.weight.chain.name!r} that is "
                "out of date, or one random draw. Read it anew, outside the module's own methods."
            )

    def store(self) -> None:
        store(self.site, self.reader, self.weight)
        self._seen = self._originals()


class _LikeAnyTensor(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        """Let `torch.testing.assert_close` compare one with a `Parameter`."""
        return isinstance(value, Tensor)


class Writable(Temporary, metaclass=_LikeAnyTensor):
    """A derived weight, or a view of one, as `nn.init` and `reset_parameters` get it."""

    origin: _Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = [x.origin for x in written_by(func, args, kwargs) if _is_live(x)]
        with private.plain_tensors():
            if func is Tensor.__repr__:
                return repr(args[0].as_subclass(Tensor))
            for origin in written:
                origin.require_current()
            is_whole = func == SET_DATA and written and args[0].is_set_to(written[0].weight)
            result = func(*args, **kwargs)
            if is_whole:
                written[0].weight = args[0].detach()
            for origin in written:
                origin.store()
            sources = [x for x in tensors_in(args[:1]) if _is_live(x)]
            return _with_origin(result, sources[0].origin) if sources else result


def _is_live(tensor: Any) -> TypeGuard[Writable]:
    """Return False for all else, and for a `Parameter` that has been made of one."""
    return type(tensor) is Writable and not isinstance(tensor, nn.Parameter)


def _with_origin(result: Any, origin: _Origin) -> Any:
    """Return an operator's result, with each view of the weight made `Writable` too."""
    if type(result) is tuple:
        return tuple([_with_origin(part, origin) for part in result])
    if type(result) is not Tensor or private.memory_of(result) != private.memory_of(origin.weight):
        return result
    view = result.as_subclass(Writable)
    view.origin = origin
    return view


def as_writable(weight: Any, site: Site, reader: nn.Module, is_a_draw: bool = False) -> Any:
    """Return a derived weight in a form that passes each write on to its originals."""
    is_plain = type(weight) in (Tensor, Temporary) and weight.layout == torch.strided
    if not (is_plain and private.has_values(weight) and private.is_eager_autograd()):
        return weight
    originals = [each for each in site.originals(reader) if each is not None]
    if private.memory_of(weight) in map(private.memory_of, originals):
        return weight
    weight = weight.as_subclass(Tensor)
    return _with_origin(weight, _Origin(site, reader, weight.detach(), is_a_draw))
