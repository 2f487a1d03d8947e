"""Judging what a call has left in plain attributes: a cache is dropped, and state is an error."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from .._base import torch_private as private
from .._base.errors import listing
from .._base.globs import matches
from .._base.objects import ATOMS, copy_data
from .._base.protocol import Tensors
from .._modules.survey import Survey
from .._weights.plan import Plan
from .options import CallOptions
from .rehearsal import rehearse
from .stage import Stage, calls_that_write_no_tensor

# By module, what eager calls have shown to be caches. A compiled call cannot rehearse.
KNOWN_CACHES: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def as_given(arguments: tuple[Any, dict[str, Any]]) -> Any:
    """Return the arguments in new containers and helpers, since the forward may change them."""
    values = [*arguments[0], *arguments[1].values()]
    if all([type(value) in ATOMS or isinstance(value, Tensor) for value in values]):
        return arguments
    return copy_data(arguments, lambda value: value, {})


def settle(
    stage: Stage, plan: Plan, tensors: Tensors, options: CallOptions, arguments: Any, output: Any
) -> list[str]:
    """Raise if the call has lost state. Return the module's tensors that are caches too."""
    attributes, survey = stage.attributes, plan.survey
    touched = attributes.touched()
    writes_no_tensor = survey.cached(calls_that_write_no_tensor)
    writes_tensor = bool(touched) and attributes.has_written_a_tensor()
    writes_no_tensor[stage.mode] = writes_no_tensor.get(stage.mode, True) and not writes_tensor
    touched = [place for place in touched if not matches(attributes.name(place), options.discard)]
    if not touched:
        return []
    terms, verdicts = attributes.stored_terms(touched), survey.cached(_verdicts)
    key = stage.mode, tuple(touched), tuple(terms)
    if key not in verdicts:
        attributes.refuse_lost_terms(terms, output)
        changed = list(filter(attributes.has_changed, touched))
        names = list(map(attributes.name, changed))
        if not changed:
            KNOWN_CACHES.setdefault(survey.modules[0], set()).update(map(attributes.name, touched))
            return []
        if not all(map(private.has_values, tensors.values())):
            return []
        try:
            verdict = rehearse(plan, tensors, options, arguments, changed)
        except Exception as error:
            problem = "and could not be run again to see if the next call depends on that"
            raise RuntimeError(lost_attributes_message(names, problem)) from error
        if verdict.state:
            lost = list(map(attributes.name, verdict.state))
            raise RuntimeError(lost_attributes_message(lost, "and the next call depends on that"))
        verdicts[key] = verdict.caches
        known = KNOWN_CACHES.setdefault(survey.modules[0], set())
        known.update([*map(attributes.name, touched), *verdict.caches])
    return verdicts[key]


def _verdicts(survey: Survey) -> dict[Any, list[str]]:
    return {}


def lost_attributes_message(names: list[str], problem: str) -> str:
    """Return the error for attributes that a call changes and cannot keep."""
    example = repr(names[0] if len(names) == 1 or len(names) > 3 else names)
    return (
        f"The forward changes {listing(names)}, {problem}. But each call of fr.reparametrize "
        "starts from the module as it is. Use fr.as_module, or keep the value in a buffer and pass "
        f"return_updates=True. To drop a counter, a log or a cache, pass discard={example}."
    )
