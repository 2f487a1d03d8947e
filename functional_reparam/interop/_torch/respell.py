"""Writing a tensor in the form that torch's own tools gave it in another state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._base.draws import undoing_draws
from ..._base.protocol import Tensors
from ..._weights.chain import Chain
from ..._weights.foreign.adapt import FunctionTransform, ModuleTransform
from ...transforms import Mask, Orthogonal, SpectralNorm, WeightNorm
from .forms import Form
from .links import torch_orthogonal


class Speller:
    """Fills a form from the outside in, as the chain's links are taken from last to first.

    The form holds keys of `like` in place of tensors. A mask or weight norm that the chain lacks is
    written so that it changes nothing, and the links that are left are folded in.

    Attributes:
        written: The tensors by key.
    """

    def __init__(self, chain: Chain, tensors: Tensors, like: Mapping[str, Tensor]) -> None:
        self.chain, self.tensors, self.like = chain, tensors, like
        self.stop = len(chain.links)
        self.written: dict[Any, Tensor] = {}

    def _take(self, kind: type) -> Tensors | None:
        """Return what the last link owns, if it is of this kind."""
        if not self.stop or not isinstance(self.chain.links[self.stop - 1].transform, kind):
            return None
        self.stop -= 1
        return self.chain.links[self.stop].own(self.chain.given(self.tensors))

    def _value(self) -> Tensor:
        if not self.stop and self.chain.several:
            raise self.no_form()
        return self.chain.weight(self.tensors, self.stop)

    def fill(self, form: Form) -> None:
        own: dict[str, Any] = form.own
        if form.kind == "leaf":
            self.written[own["value"]] = self._value()
        elif form.kind == "Mask":
            found = self._take(Mask)
            self.written[own["mask"]] = found["mask"] if found else torch.ones_like(self._value())
            self.fill(form.inputs[0])
        elif form.kind == "SpectralNorm":
            self._spectral_norm(own["u"], own["v"])
            self.fill(form.inputs[0])
        elif form.kind == "WeightNorm":
            self._weight_norm(*form.inputs)
        else:
            self._list(form)

    def _spectral_norm(self, u: str, v: str) -> None:
        found = self._take(SpectralNorm)
        if not found:
            raise self.no_form()
        self.written |= {u: found["u"], v: found["v"]}

    def _weight_norm(self, magnitude: Form, direction: Form) -> None:
        inner: Any = magnitude
        while inner.kind == "Mask":
            shape, found = self.like[inner.own["mask"]].shape, self._take(Mask)
            mask = found["mask"].float() if found else torch.ones_like(self._value())
            self.written[inner.own["mask"]] = mask.sum_to_size(shape) != 0
            inner = inner.inputs[0]
        shape, found = self.like[inner.own["value"]].shape, self._take(WeightNorm)
        norm = found["magnitude"] if found else self._value().square().sum_to_size(shape).sqrt()
        self.written[inner.own["value"]] = norm
        self.fill(direction)

    def _list(self, form: Form) -> None:
        """Spell each link after a first weight norm as one parametrization of the list."""
        own: dict[str, Any] = form.own
        kinds = [type(link.transform) for link in self.chain.links[: self.stop]]
        inner = sum(each.depth for each in form.inputs[-1:])
        is_normed = len(form.inputs) == 2 and not self.chain.several
        first = inner + (is_normed and WeightNorm in kinds)
        for index in reversed(range(first, self.stop) if own or not is_normed else ()):
            link, start = self.chain.links[index], f"{index - first + is_normed}."
            keys = {key.removeprefix(start): own[key] for key in own if key.startswith(start)}
            if keys.keys() == {"_u", "_v"}:
                self._spectral_norm(keys["_u"], keys["_v"])
            elif type(link.transform) is Orthogonal and keys.keys() == {"base"} and not index:
                return self._orthogonal(link.transform, form.inputs[0], keys["base"])
            elif keys.keys() == link.keys.keys() and isinstance(
                link.transform, (FunctionTransform, ModuleTransform)
            ):
                found = self._take(type(link.transform)) or {}
                self.written |= {key: found[field] for field, key in keys.items()}
            else:
                raise self.no_form()
        if not is_normed and self.stop == len(kinds):  # No link stands for the parametrization.
            raise self.no_form()
        if is_normed:
            self._weight_norm(*form.inputs)
        elif form.several and len(form.inputs) == len(self.chain.inputs):
            pairs = zip(form.inputs, self.chain.inputs, strict=True)
            self.written |= {each.leaf: self.tensors[key] for each, key in pairs}
        else:
            self.fill(form.inputs[0])

    def _orthogonal(self, link: Orthogonal, original: Form, base: str) -> None:
        weight = self._value()
        theirs: Any = torch_orthogonal(weight, link.map, self.like[base].to(weight))
        with undoing_draws():  # It completes the base.
            self.written[original.leaf] = theirs.right_inverse(weight)
        self.written[base] = theirs.base

    def no_form(self) -> ValueError:
        return ValueError(
            f"{self.chain.name!r} has the chain {self.chain or 'of no links'}, which cannot be "
            "written as like= stores it. Fold the links that came after the conversion, or leave "
            "out like=."
        )
