"""Running the checks, and reporting all that fail."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base.draws import undoing_draws
from .._base.errors import describe, suggest
from .._weights.plan import Plan
from . import _composition, _fast_paths, _values
from ._subject import Subject

_CHECKS: dict[str, Callable[[Subject], None]] = {
    "constraint": _values.check_constraint,
    "round_trip": _values.check_round_trip,
    "dtypes": _values.check_dtypes,
    "degenerate": _values.check_degenerate,
    "purity": _values.check_purity,
    "copies": _values.check_copies,
    "derivatives": _composition.check_derivatives,
    "vmap": _composition.check_vmap,
    "compile": _composition.check_compile,
    "stackable": _fast_paths.check_stackable,
    "linear": _fast_paths.check_linear,
    "traits": _fast_paths.check_traits,
}

CHECKS: tuple[str, ...] = tuple(_CHECKS)
"""The names of the checks that `check_transform` runs, in order."""


def check_transform(
    transform: Any,
    layer: nn.Module | Tensor,
    name: str = "weight",
    *,
    constraint: Callable[[Tensor, float], Any] | None = None,
    members: Sequence[Tensor] = (),
    definition: Callable[[dict[str, Tensor], dict[str, Tensor]], Tensor] | None = None,
    overrides: Mapping[str, Tensor] | None = None,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64, torch.bfloat16),
    checks: str | Iterable[str] = CHECKS,
    skip: str | Iterable[str] = (),
    backend: str = "aot_eager",
) -> None:
    """Check a transform, or a chain, against the contract that the built-ins keep.

    | check | what must hold |
    |---|---|
    | `constraint` | finite, and `constraint` true, after `init` and 100 AdamW steps with decay |
    | `round_trip` | `members` and the transform's own results survive `init` and `assign` |
    | `dtypes` | each dtype is kept, and agrees with double precision |
    | `degenerate` | zeros, ones and identities give finite weights and derivatives |
    | `purity` | a call changes no argument and remembers nothing |
    | `copies` | a deep copy and a pickle give the same weight |
    | `derivatives` | orders one and two match finite differences, in every nesting of modes |
    | `vmap` | weights, gradients and updates equal a loop's |
    | `compile` | the same under `torch.compile(fullgraph=True)` |
    | `stackable` | a stack, and `forward_many`, give each member what `forward` gives |
    | `linear` | a last link's `on_input` equals a linear layer on its `forward` |
    | `traits` | what `fr.Traits` states of draws, entries and the mask is true |

    Trainable tensors are first moved off their initial values, so that a factor of zeros hides
    nothing. The checks are seeded, and leave the layer and torch's generator as they were.

    Args:
        transform: Anything that a value of `transforms` may be.
        layer: A small module, which gives the first weight and its layout. It is never called.
            A tensor stands for a parameter of an unknown layer.
        name: The tensor of `layer` to transform.
        constraint: `constraint(weight, tolerance)` returns whether it holds, as a bool or bools.
            The weight comes in double precision; the tolerance suits the dtype it was derived in.
        members: Weights that satisfy the constraint. Each serves for the dtypes that are no more
            precise than its own.
        definition: For a derivative that is not the true one by design. `definition(tensors,
            held)` returns the weight from the originals by key, and reads from `held` whatever
            counts as a constant. Its finite differences in `tensors` are then the reference.
        overrides: Originals by key that replace those of `init`, such as a mask with zeros.
        dtypes: The weight's dtypes. Add `torch.complex128` where complex weights have a meaning.
            `purity`, `copies` and `compile` use the first.
        checks: The checks to run.
        skip: The checks to leave out.
        backend: For `torch.compile`.

    Raises:
        AssertionError: With one line for each check that failed.

    Examples:
        >>> fr.testing.check_transform(
        ...     torch.tril,
        ...     nn.Linear(3, 3),
        ...     constraint=lambda weight, tolerance: weight.triu(1) == 0,
        ...     skip="compile",
        ... )

        A straight-through estimator is checked against its definition:

        >>> def sign(x):
        ...     return x.sign() + (x - x.detach())
        >>> def definition(tensors, held):
        ...     return held["weight"].sign() + tensors["weight"] - held["weight"]
        >>> fr.testing.check_transform(
        ...     sign, nn.Linear(3, 3), definition=definition, checks="derivatives"
        ... )
    """
    skipped = _names(skip, "skip")
    chosen = [check for check in _names(checks, "checks") if check not in skipped]
    if not chosen:
        raise ValueError(f"checks= and skip= leave nothing to check. The checks are {CHECKS}.")
    if isinstance(layer, Tensor):
        layer = nn.ParameterDict({name: nn.Parameter(layer.detach())})
    Plan(layer, {name: transform})
    subject = Subject(
        transform, layer, name, constraint, members, definition, overrides or {}, dtypes, backend
    )
    failures: dict[str, Exception] = {}
    with undoing_draws(), torch.enable_grad():
        _require_arguments(subject)
        for check in chosen:
            torch.manual_seed(0)
            try:
                _CHECKS[check](subject)
            except Exception as error:
                failures[check] = error
    if failures:
        lines = [f"\n  {check}: {_summary(error)}" for check, error in failures.items()]
        title = f"{transform!r} on {name!r} fails {len(failures)} of {len(chosen)} checks:"
        raise AssertionError(title + "".join(lines)) from next(iter(failures.values()))


def _names(given: str | Iterable[str], option: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in _CHECKS:
            hint = suggest(str(name), CHECKS) or f" The checks are {CHECKS}."
            raise ValueError(f"{option}= names {name!r}, which is not a check.{hint}")
    return names


def _require_arguments(subject: Subject) -> None:
    dtypes, shape = subject.dtypes, tuple(subject.weight.shape)
    if not (isinstance(dtypes, Sequence) and dtypes and all(map(_is_supported, dtypes))):
        raise ValueError(f"dtypes must list floating-point or complex dtypes, not {dtypes!r}.")
    for index, member in enumerate(subject.members):
        if not (isinstance(member, Tensor) and _is_supported(member.dtype)):
            raise TypeError(f"members[{index}] must be a float tensor, not {describe(member)}.")
        if member.shape != shape:
            raise ValueError(
                f"members[{index}] has shape {tuple(member.shape)}, but {shape} is expected. "
                "Give a list of whole weights."
            )
    keys = list(subject.start(dtypes[0]).tensors)
    for key in subject.overrides:
        if key not in keys:
            raise ValueError(f"overrides names {key!r}, but the transform's keys are {keys}.")


def _is_supported(dtype: object) -> bool:
    real = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    return dtype in (*real, torch.complex64, torch.complex128)


def _summary(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if type(error) is AssertionError else f"{type(error).__name__}: {line}"
