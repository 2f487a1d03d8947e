"""Turning the form in which torch stores a tensor into a chain and its originals."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.errors import listing
from ..._base.layout import Layout
from ..._base.protocol import Tensors
from ..._base.tensors import leaf_like
from ..._modules.survey import Survey
from ..._weights.chain import Chain
from ..._weights.foreign.adapt import as_transform
from ..._weights.keys import key_of
from ..._weights.reach import reproduces
from ...transforms import Mask, Orthogonal, SpectralNorm, WeightNorm
from .forms import Form
from .links import as_builtin, is_near_orthogonal, magnitude_dims, spectral_dim, torch_orthogonal

_PACKAGE = __name__.partition(".")[0]


class Builder:
    """Builds one tensor's chain, link by link.

    Args:
        name: The tensor's first name.
        shape: Its shape.
        layout: Its layout.
        owner: The module that holds it.
        given: The whole chain, where the caller knows it.

    Attributes:
        links: The chain so far.
        listed: How many members of torch's list of parametrizations the links stand for.
        tensors: Its originals. They may be the very tensors of the form.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        layout: Layout,
        owner: nn.Module,
        given: tuple[Any, ...] | None,
    ) -> None:
        self.name, self.shape, self.layout, self.owner = name, shape, layout, owner
        self.is_given = given is not None
        self.waiting = [as_builtin(link) for link in given or ()]
        self.links: list[Any] = []
        self.tensors: Tensors = {}
        self.listed = 0

    def build(self, form: Form) -> None:
        with torch.no_grad():
            self._add(form, outer=0)
        if self.waiting:
            raise ValueError(
                f"transforms has {self.waiting[0]!r} for {self.name!r}, but state_dict stores no "
                "such link. Read it without, then call fr.add_transforms."
            )

    def chain(self, *more: Any) -> Chain:
        links = [as_transform(link) for link in (*self.links, *more)]
        return Chain(self.name, self.shape, self.layout, links, self.tensors)

    def _value(self) -> Tensor:
        """Return what the links so far derive to."""
        chain = self.chain()
        return chain.derive(self.tensors, chain.context())[0]

    def _add(self, form: Form, outer: int) -> None:
        """Add a form's links. The forms around it need `outer` links more."""
        if form.kind == "leaf":
            self.tensors[self.name] = form.leaf
        elif form.kind == "list":
            self._add_list(form, outer)
        elif form.kind == "WeightNorm":
            self._add_weight_norm(form, outer)
        else:
            self._add(form.inputs[0], outer + 1)
            if form.kind == "Mask":
                self._add_mask(form.own["mask"])
            elif form.leaf.is_complex():
                raise ValueError(
                    f"{self.name!r} is complex, and the older torch.nn.utils.spectral_norm does "
                    "not divide it by a singular value. Fold it in with remove_spectral_norm first."
                )
            else:
                self._add_spectral_norm(self._next(SpectralNorm), form.own)

    def _next(self, cls: type) -> Any:
        if not self.is_given:
            return cls()
        if not self.waiting or not isinstance(self.waiting[0], cls):
            has = repr(self.waiting[0]) if self.waiting else "no more links"
            raise ValueError(
                f"state_dict stores {self.name!r} with a {cls.__name__} as link {len(self.links)}, "
                f"but transforms has {has} there. Give the whole chain, or leave the tensor out."
            )
        return self.waiting.pop(0)

    def _append(self, link: Any, own: Tensors) -> None:
        """Add a link and what it owns, under a name of its own if its keys are taken."""
        transform = as_transform(link)
        fields = [*own, *(["original0"] if self.links else [])]
        if any(key_of(self.name, transform, field) in self.tensors for field in fields):
            link = transform = as_transform(link, name=str(len(self.links)))
        self.links.append(link)
        self.tensors |= {key_of(self.name, transform, field): own[field] for field in own}

    def _add_mask(self, mask: Tensor) -> None:
        self._require_shape(mask, "mask")
        is_binary = not mask.requires_grad and bool(((mask == 0) | (mask == 1)).all())
        self._append(self._next(Mask), {"mask": mask.bool() if is_binary else mask})

    def _require_shape(self, tensor: Tensor, what: str) -> None:
        if tensor.shape != self.shape:
            raise ValueError(
                f"state_dict has shape {tuple(tensor.shape)} for the {what} of {self.name!r}, but "
                f"the module has {self.shape}."
            )

    def _with_dim(self, link: Any, dims: list[Any]) -> Any:
        """Spell the layer's output dimension as the default."""
        is_default = self.layout.groups == 1 and self.layout.out_dim in dims and not link.layout
        return dataclasses.replace(link, dim="out" if is_default else dims[0])

    def _add_weight_norm(self, form: Form, outer: int) -> None:
        magnitude, direction = form.inputs
        self._add(direction, outer + 1 + magnitude.depth)
        self._require_shape(self._value(), "direction")
        dims = magnitude_dims(magnitude.leaf, self.shape)
        if not dims:
            raise ValueError(
                f"The magnitude of {self.name!r} has shape {tuple(magnitude.leaf.shape)}, which no "
                f"weight norm of the shape {self.shape} has."
            )
        link = self._next(WeightNorm)
        link = self._with_dim(link, dims) if link.dim == "out" else link
        self._append(link, {"magnitude": magnitude.leaf})
        while magnitude.kind == "Mask":  # Masking a magnitude masks its whole slice.
            self._add_mask(magnitude.own["mask"].expand(self.shape))
            magnitude = magnitude.inputs[0]
        if magnitude.kind != "leaf":
            raise self._no_chain("a magnitude that is itself reparametrized")

    def _add_spectral_norm(self, link: SpectralNorm, own: Tensors) -> None:
        x = self._value()
        self._require_shape(x, "input")
        if link.dim == "out":
            dim = spectral_dim(x, own["u"], own["v"], self.owner, self.name)
            link = self._with_dim(link, [dim])
        self._append(link, own)

    def _add_list(self, form: Form, outer: int) -> None:
        own, start = dict(form.own), 0
        if self._starts_with_weight_norm(form):
            self._add_weight_norm(form, outer)
            start = 1
        elif not form.several:
            self._add(form.inputs[0], outer + 1)
        elif self.is_given and not any(each.depth for each in form.inputs):
            self._add_inputs([each.leaf for each in form.inputs])
        else:
            raise self._no_chain("a reparametrized input") if self.is_given else self._unknown(own)
        position = start
        while (len(self.waiting) > outer) if self.is_given else (own or not position):
            prefix = f"{position}."
            mine = {key[len(prefix) :]: own.pop(key) for key in list(own) if key.startswith(prefix)}
            if not self.is_given and mine.keys() != {"_u", "_v"}:
                raise self._unknown(mine)
            self._add_listed(self.waiting.pop(0) if self.is_given else SpectralNorm(), mine)
            position += 1
        self.listed = position
        if own or not position:
            raise ValueError(
                f"transforms has too few links for {self.name!r}: nothing accounts for "
                f"{listing(own) or 'the first'} of its parametrizations."
            )

    def _starts_with_weight_norm(self, form: Form) -> bool:
        if len(form.inputs) != 2:
            return False
        magnitude, direction = form.inputs
        if self.is_given:
            return any(type(link) is WeightNorm for link in self.waiting[direction.depth :][:1])
        fits = direction.leaf.shape == self.shape and magnitude_dims(magnitude.leaf, self.shape)
        return bool(fits) and not any(key.startswith("0.") for key in form.own)

    def _add_inputs(self, inputs: list[Tensor]) -> None:
        if not self.waiting:
            return
        first = as_transform(self.waiting[0])
        stored = [key_of(self.name, first, f"original{index}") for index in range(len(inputs))]
        chain = Chain(self.name, self.shape, self.layout, [first], stored)
        if not chain.several or len(chain.inputs) != len(inputs):
            raise ValueError(
                f"state_dict stores {self.name!r} as {len(inputs)} originals, but {first!r} takes "
                f"{len(chain.inputs)}. A module needs a right_inverse to take several."
            )
        self.tensors |= dict(zip(chain.inputs, inputs, strict=True))

    def _add_listed(self, link: Any, own: Tensors) -> None:
        """Add one member of a list of parametrizations."""
        if type(link) is SpectralNorm and own.keys() == {"_u", "_v"}:
            self._add_spectral_norm(link, {"u": own["_u"], "v": own["_v"]})
        elif type(link) is SpectralNorm and not own and len(self.shape) == 1:
            # torch keeps no vectors for a vector, and divides by its exact norm.
            self._append(dataclasses.replace(link, exact=True, iterations=1), {})
        elif type(link) is Orthogonal and own.keys() <= {"base"}:
            self._add_orthogonal(link, own)
        else:
            if type(link) is not Mask and type(link).__module__ == _PACKAGE:
                raise ValueError(
                    f"{link!r} is not one of torch's parametrizations, and may read the tensor of "
                    f"{self.name!r} with another formula than the module that you registered. Put "
                    "that module in transforms=."
                )
            if isinstance(link, nn.Module):
                saved, slots = link.state_dict(), Survey(link).slots
                own = {key: slot.tensor for key, slot in slots.items() if key not in saved} | own
                aliases = Survey(link).aliases
                own = {aliases[key].name if key in aliases else key: own[key] for key in own}
            self._append(link, own)
            chain = self.chain()
            declared = chain.links[-1].keys
            if isinstance(link, nn.Module) and len(self.links) == 1 and not chain.several:
                self._require_inverse(link)
            if declared.keys() != own.keys():
                raise ValueError(
                    f"{link!r} on {self.name!r} owns {list(declared)}, but its parametrization in "
                    f"state_dict has {list(own)}."
                )

    def _require_inverse(self, link: nn.Module) -> None:
        shape = tuple(self.tensors[self.name].shape)
        if shape != self.shape and not hasattr(link, "right_inverse"):
            raise ValueError(
                f"{self.name!r} has shape {self.shape}, but its original has {shape}. Only a "
                "parametrization with a right_inverse can change the shape; if that is meant, "
                f"give {type(link).__name__} one, which may raise NotImplementedError."
            )

    def _add_orthogonal(self, link: Orthogonal, own: Tensors) -> None:
        x = self._value()
        self._require_shape(x, "original")
        theirs = torch_orthogonal(x, link.map, own.get("base"))
        precise = torch.promote_types(x.dtype, torch.float32)
        weight = torch.func.functional_call(
            theirs, {key: value.to(precise) for key, value in own.items()}, x.to(precise)
        ).to(x.dtype)
        ours = dataclasses.replace(link, batched=True) if len(self.shape) > 2 else link
        alone = Chain(self.name, self.shape, self.layout, [ours])
        # For a square weight the formula may be ours, and then training goes on as it would have.
        is_square = "base" in own and own["base"].shape == self.shape
        if is_square and reproduces(ours.forward(x, own, alone.context()), weight):
            return self._append(ours, own)
        if not self.links and is_near_orthogonal(weight):
            self.tensors[self.name] = leaf_like(torch.zeros_like(x), x)
            return self._append(ours, {"base": weight})
        warnings.warn(
            f"{self.name!r} keeps torch's own orthogonal module, because fr.Orthogonal cannot give "
            "its weight: it follows another link, or weight decay has left it not orthogonal.",
            stacklevel=2,
        )
        return self._append(theirs, own)

    def _unknown(self, own: Tensors) -> ValueError:
        if "base" in own:
            problem = "which map the orthogonal parametrization of"
            example = 'fr.Orthogonal(map="cayley")'
        else:
            problem, example = "which parametrization", "TheParametrization()"
        return ValueError(
            f"The keys cannot tell {problem} {self.name!r} used, and a wrong guess would give "
            f"wrong weights. Say which, as in transforms={{{self.name!r}: {example}}}."
        )

    def _no_chain(self, what: str) -> ValueError:
        return ValueError(
            f"{self.name!r} has {what}, which no chain of transforms can express. Fold that part "
            "in first, with torch's prune.remove or remove_parametrizations."
        )
