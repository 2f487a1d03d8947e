"""The callable that runs a module on derived weights."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ._base.dicts import Originals, Transforms, flatten
from ._base.errors import describe, require_flag, require_generator, suggest
from ._base.globs import Patterns, as_patterns
from ._base.protocol import Tensors
from ._base.torch_private import (
    BEFORE_2_13,
    break_graph,
    in_backward,
    never_traced,
    run_without_function_modes,
)
from ._base.tree import clone
from ._call import CallOptions, find_method, named_blocks, run_call
from ._modules.replica.replica import copy_module
from ._modules.survey import Survey
from ._samples.rows.call import can_compile, run_by_row
from ._samples.rows.members import check_members
from ._weights.plan import Plan
from ._weights.plan_cache import cached_plan, fits_last_plan

_TOO_OLD_TO_TRACE = (
    "Compiling fr.reparametrize needs torch 2.13 or later. Upgrade, or compile fr.as_module(...)."
)
_ROWS_NOT_TRACED = (
    "rows= must see where each layer gets the batch. Call it once without torch.compile, with "
    "arguments of these shapes. A module that routes rows by their values cannot be compiled."
)


@dataclasses.dataclass(frozen=True)
class Options(CallOptions):
    """All keyword arguments of `reparametrize`. Pickles hold them by name."""

    strict: bool = True
    rows: Tensor | None = None


def reparametrize(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    method: str | None = None,
    training: bool | None = None,
    generator: torch.Generator | None = None,
    return_updates: bool = False,
    strict: bool = True,
    rows: Tensor | None = None,
    lazy: bool = False,
    remat: Patterns = (),
    discard: Patterns = (),
) -> "Reparametrized":
    """Return a callable that runs `module` on the weights derived from `originals`.

    The callable takes the module's own arguments and derives each weight once per call. It holds
    the very dicts it was given, so it follows optimizer steps and a later `buffers |= ...`. It
    changes neither them nor the module, and it can be deep-copied and pickled.

    Args:
        module: The program. Its own tensors are not used, and may be on the meta device.
        originals: A dict of tensors, or a tuple of disjoint ones such as `(params, buffers)`.
            They decide dtype and device.
        transforms: For each tensor name, a transform or a tuple of them, applied left to right.
        method: A method to call in place of `forward`, such as `"generate"`.
        training: The mode for this callable, as `module.train(training)` would set it. None follows
            the module.
        generator: For transforms that draw random numbers. None is torch's global generator.
        return_updates: Return `(output, updates)`, where `buffers | updates` is the next state.
            Without it, a call that would change state raises.
        strict: False reads a module tensor that `originals` lacks from the module, detached.
        rows: An integer for each row of the batch, which is the arguments' first dimension. The
            adapters' trainable tensors are then stacks of members, and row i uses member
            `rows[i]`, or for -1 the base alone.
        lazy: Derive each weight when its layer runs, drop it afterwards, and derive it again in
            backward. It saves memory and costs time. Random, stateful and recurrent weights are
            derived first as usual, and so are all under `torch.func` and `torch.compile`.
        remat: Globs of submodules that keep only their inputs for backward, and there derive their
            weights and run again, as under `fr.func.remat`. `torch.compile` ignores it.
        discard: Globs of attributes, buffers and parameters whose changes last only for the call,
            such as counters and logs. Otherwise a change that the next call would miss raises.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        >>> transforms = {"0.weight": fr.SpectralNorm()}
        >>> params, buffers = fr.init(model, transforms)
        >>> net = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)
        >>> output, updates = net(torch.randn(5, 4))
        >>> buffers |= updates
        >>> list(updates)
        ['0.weight_u', '0.weight_v', '1.running_mean', '1.running_var', '1.num_batches_tracked']
    """
    blocks = as_patterns(remat, "remat") if remat else ()
    dropped = as_patterns(discard, "discard") if discard else ()
    options = Options(
        method, training, generator, return_updates, lazy, blocks, dropped, strict, rows
    )
    if (
        rows is not None
        or blocks
        or not run_without_function_modes(fits_last_plan, module, transforms, flatten(originals))
    ):
        _bind(module, originals, transforms, options)
    if method is not None and not callable(find_method(module, str(method))):
        hint = suggest(str(method), dir(module))
        raise ValueError(f"method={method!r} is not a method of {type(module).__name__}.{hint}")
    if training is not None and not isinstance(training, bool):
        raise TypeError(f"training must be True, False or None, not {describe(training)}.")
    require_generator(generator)
    require_flag(lazy, "lazy")
    return Reparametrized(module, originals, transforms, options)


def _bind(
    module: nn.Module, originals: Originals, transforms: Transforms, options: Options
) -> tuple[Plan, Tensors]:
    tensors = flatten(originals)
    plan = cached_plan(module, transforms, tensors)
    if options.remat and not torch.compiler.is_compiling():
        plan.survey.cached(named_blocks, options.remat)
    if options.rows is not None:
        return plan, check_members(plan, tensors, options.strict, options.rows)
    return plan, plan.check(tensors, options.strict)


class Reparametrized:
    """What `reparametrize` returns. Its attributes are the three values that it was given."""

    def __init__(
        self, module: nn.Module, originals: Originals, transforms: Transforms, options: Options
    ) -> None:
        self.module, self.originals, self.transforms = module, originals, transforms
        self._options = options
        self._last_used: list[int] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and (reason := self._untraceable((args, kwargs))):
            break_graph(reason)
            return never_traced(Reparametrized.__call__)(self, *args, **kwargs)
        plan, tensors = run_without_function_modes(
            _bind, self.module, self.originals, self.transforms, self._options
        )
        if not torch.compiler.is_compiling():
            self._refuse_stale_recomputation(tensors)
        options = self._options
        if options.rows is None:
            output, updates = run_call(plan, tensors, options, args, kwargs)
        else:
            output, updates = run_by_row(plan, tensors, options, options.rows, args, kwargs)
        return (output, updates) if options.return_updates else output

    def _untraceable(self, arguments: object) -> str | None:
        """Return why the compiler must leave this call out, if it must."""
        if BEFORE_2_13:
            return _TOO_OLD_TO_TRACE
        rows = self._options.rows
        if rows is not None and not can_compile(self.module, self._options, rows, arguments):
            return _ROWS_NOT_TRACED
        return None

    def _refuse_stale_recomputation(self, tensors: Tensors) -> None:
        used = list(
            map(id, (tensors if self._options.strict else flatten(self.originals)).values())
        )
        if not in_backward():
            self._last_used = used
        elif self._last_used not in (None, used):
            raise RuntimeError(
                "Activation checkpointing is recomputing this call, but the originals changed "
                "after the forward pass, so the gradient would be wrong. Merge updates and masks "
                "after backward()."
            )

    def __getattr__(self, name: str) -> Any:
        is_method = name[:1] != "_" and callable(getattr(self.__dict__.get("module"), name, None))
        message = f"The result of fr.reparametrize has no attribute {name!r}."
        if name[:1] != "_" and (hasattr(nn.Module, name) or name == "training"):
            message += " It is a function. Where a module is needed, use fr.as_module."
        if is_method and (name == "forward" or not hasattr(nn.Module, name)):
            message += f" To run the module's {name}, pass method={name!r} to fr.reparametrize."
        raise AttributeError(message)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_used": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reparametrized":
        # Plain deepcopy refuses tensors that are not leaves, and leaves closures on the old module.
        tensors: Tensors = flatten(self.originals)
        for old, new in zip(tensors.values(), clone(list(tensors.values())), strict=True):
            memo.setdefault(id(old), new)
        if id(self.module) not in memo:

            def copied(name: str, tensor: Tensor) -> Tensor:
                return copy.deepcopy(tensor, memo) if tensor.is_leaf else clone(tensor)

            memo[id(self.module)] = copy_module(Survey(self.module), copied)
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update({k: copy.deepcopy(v, memo) for k, v in self.__getstate__().items()})
        return twin

    def __repr__(self) -> str:
        lines = [type(self.module).__name__]
        plan = Plan(self.module, self.transforms, flatten(self.originals))
        lines += [
            f"{plan.given[name]}: {chain}" for name, chain in (plan.chains | plan.nested).items()
        ]
        lines += [
            f"{field.name}={getattr(self._options, field.name)!r}"
            for field in dataclasses.fields(self._options)
            if getattr(self._options, field.name) is not field.default
        ]
        return "reparametrize(\n" + "".join(f"  {line},\n" for line in lines) + ")"
