"""Tensors on the meta device beside real ones. Some operators return uninitialised memory then."""

from typing import Any

from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import tensors_in
from .._base.torch_private import BUFFERS, PARAMETERS
from .._modules.replica.bytecode import names_in_use
from .._modules.survey import Survey


def refuse_meta_weights(tensors: Tensors, arguments: object) -> None:
    """Refuse meta originals for a real input."""
    for key, tensor in tensors.items():
        if tensor.is_meta and any(t.ndim and not t.is_meta for t in tensors_in(arguments)):
            raise ValueError(
                f"originals has {key!r} on the meta device, with no values, but the input is real. "
                "Load or initialise the originals."
            )
        break  # Plan.check has seen to it that all are meta or none is.


def meta_constants(survey: Survey, method: str | None) -> tuple[str, ...]:
    """Return the plain attributes that hold a meta tensor, and that the module's code names."""
    found = [
        (path, attribute)
        for path, module in zip(survey.paths, survey.modules, strict=True)
        for attribute, value in vars(module).items()
        if attribute not in (PARAMETERS, BUFFERS) and _holds_meta_constant(survey, value)
    ]
    if not found:
        return ()
    classes = {type(module) for module in survey.modules}
    named = names_in_use(classes, method)
    return tuple(path + attribute for path, attribute in found if attribute in named)


def _holds_meta_constant(survey: Survey, value: object) -> bool:
    """Return whether it holds a meta tensor that is neither an original nor computed from one."""
    if type(value) is dict:
        value = list(value.values())
    items: Any = value if type(value) in (list, tuple) else [value]
    tensors = [item for item in items if issubclass(type(item), Tensor)]  # It may be a dead proxy.
    hollow = {id(tensor) for tensor in tensors if tensor.is_meta and tensor.grad_fn is None}
    return bool(hollow) and not hollow <= set(map(id, survey.tensors()))


def refuse_meta_constants(survey: Survey, names: tuple[str, ...], given: object) -> None:
    """Raise if one of these attributes still has no values, while the `given` tensors are real."""
    hollow = []
    for name in names:
        index, attribute = survey.owner(name)
        value = None if index is None else vars(survey.modules[index]).get(attribute)
        if name not in survey.aliases and _holds_meta_constant(survey, value):
            hollow.append(name)
    if hollow and any([t.ndim and not t.is_meta for t in tensors_in(given)]):
        raise ValueError(
            f"The module's {listing(hollow)} is on the meta device, with no values. It is a plain "
            "attribute, which the originals do not hold. Build the module on a real device and "
            "take fr.skeleton of it, or register the tensor as a buffer."
        )
