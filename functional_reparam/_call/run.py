"""One call: originals, then derived weights, then a replica, then output and updates."""

from typing import Any

import torch

from .._base.protocol import Tensors
from .._base.torch_private import dynamo_is_on, never_traced
from .._weights.plan import Plan
from .compiled import TracedAttributes
from .extension import Extension
from .guards import Guard
from .options import CallOptions
from .settling import as_given, settle
from .stage import Stage


def run_call(
    plan: Plan,
    tensors: Tensors,
    options: CallOptions,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extension: Extension | None = None,
) -> tuple[Any, Tensors]:
    """Call the module on checked originals. Return its output, and the originals that change."""
    extension, is_eager = extension or Extension(), not torch.compiler.is_compiling()
    if is_eager and dynamo_is_on():
        # Dynamo has given up on this function, as it does after an error. It would still trace
        # the steps below, which must all be eager or all be traced.
        return never_traced(run_call)(plan, tensors, options, args, kwargs, extension)
    guard = Guard(plan.survey, tensors, (args, kwargs), options.method)
    stage = Stage(plan, tensors, options, (args, kwargs), "call", extension)
    before: Any = (
        as_given((args, kwargs)) if is_eager else TracedAttributes(plan.survey, stage.twins)
    )

    output = guard.check(stage.run(args, kwargs), stage.twins)

    if is_eager:
        caches = settle(stage, plan, extension.plain_originals(tensors), options, before, output)
    else:
        caches = before.settle(options.discard)
    return output, stage.state.updates(options, caches)
