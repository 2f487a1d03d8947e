"""Ways in which a forward could reach the user's own module, and not its replica."""

from typing import Any

from torch import Tensor

from .._base import torch_private as private
from .._base.objects import kind_of
from .._base.protocol import Tensors
from .._base.tensors import tensors_in
from .._modules.layers import is_stock
from .._modules.replica.bytecode import names_in_use
from .._modules.replica.references import References
from .._modules.survey import Survey


def own_tensors(survey: Survey, tensors: Tensors, arguments: object) -> dict[int, str]:
    """Return the names of the module's tensors by id, less those that the call was given."""
    own = dict(zip(map(id, survey.tensors()), survey.slots, strict=True))
    for tensor in (*tensors.values(), *tensors_in(arguments)):
        own.pop(id(private.unwrapped(tensor)), None)
    return own


def escape_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"The output depends on the module's own {name!r}, reached through a reference that cannot "
        "be redirected, so it would ignore the originals. Reach it through self, or through a "
        "hook's module argument."
    )


def refuse_escaped(
    survey: Survey, tensors: Tensors, arguments: object, output: object, first_node: int
) -> None:
    """Raise if the output's graph leads to one of the module's own parameters."""
    if not private.may_be_in_a_graph(*survey.tensors()):
        return
    own = own_tensors(survey, tensors, arguments)
    given = [private.unwrapped(t) for t in (*tensors.values(), *tensors_in(arguments))]
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in given)}
    pending: list[Any] = [private.unwrapped(tensor).grad_fn for tensor in tensors_in(output)]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        edges = node.next_functions
        if edges:
            if private.node_number(node) >= first_node:
                pending += [child for child, _ in edges]
        elif id(getattr(node, "variable", None)) in own:
            raise escape_error(own[id(node.variable)])


def class_reference(survey: Survey, method: str | None) -> str:
    """Return the error for a class attribute that the code reads and that holds a layer, or ""."""
    classes = {type(module) for module in survey.modules}
    names = names_in_use(classes, method)
    targets = {*survey.index_of, *map(id, survey.tensors())}
    for cls in {base for each in classes for base in each.__mro__[:-1] if not is_stock(base)}:
        for name in names & vars(cls).keys():
            value = vars(cls)[name]
            is_data = kind_of(type(value)) in ("container", "tuple", "helper") and not callable(
                value
            )
            if id(value) in targets or (is_data and References([value], targets).leads_back(value)):
                return (
                    f"The forward reads the class attribute {cls.__name__}.{name}, which holds a "
                    "part of the module itself, and so would ignore the originals. Keep it on "
                    "self."
                )
    return ""


def refuse_parameter_hooks(survey: Survey, tensors: Tensors) -> None:
    """Raise for a gradient hook on a parameter of the module, which no gradient would reach."""
    own: list[Tensor] = survey.tensors()
    if private.has_gradient_hooks(own):
        for name, tensor in zip(survey.slots, own, strict=True):
            if private.has_gradient_hooks([tensor]) and tensors.get(name) is not tensor:
                raise ValueError(
                    f"The module's {name!r} has a gradient hook, which would not run, since the "
                    "gradients go to the originals. Remove it, and register it on the original."
                )
