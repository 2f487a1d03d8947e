"""`remat` under ordinary autograd: torch's checkpoint, with the replay and checks of ours."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._base.tensors import tensors_in
from ._digest import digest_of, require_same
from ._replay import Replay, changed_argument_error
from ._run import Run
from ._stand_ins.style import current_style
from ._trees import take_apart


class NeedsTorchFunc(Exception):
    """The function calls `torch.func.grad`, which torch refuses inside a checkpoint."""


def checkpointed(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return `f(*args, **kwargs)`, whose graph keeps only the arguments."""
    call = _Call(f, args, kwargs)
    options: dict[str, Any] = {"preserve_rng_state": False, "early_stop": False}
    return checkpoint(call, *call.take_tensors(), use_reentrant=False, **options)


class _Call:
    """Runs on the user's own arguments first, and later on copies of what they were then."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._f, self._given = f, [(args, kwargs)]
        self._tensors, self._arguments = take_apart((args, kwargs))
        style = current_style()._replace(in_own_checkpoint=True)
        self._replay = Replay(f, self._tensors, style, "remat")

    def take_tensors(self) -> list[Tensor]:
        tensors, self._tensors = self._tensors, []
        return tensors

    def __call__(self, *tensors: Tensor) -> Any:
        if self._given:
            return self._first(list(tensors), *self._given.pop())
        args, kwargs = self._arguments.filled(tensors, as_it_was=self._has_changed)
        output = self._replay.again(lambda: self._f(*args, **kwargs), self._start)
        require_same(self._digest, digest_of(list(tensors_in(output))), "remat")
        return output

    def _first(self, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        run = Run(tensors, self._replay.style, owns_backward=True)
        try:
            output, self._start = self._replay.first(run, lambda: self._f(*args, **kwargs))
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            run.draws.only(run.generators_used()).rewind()
            raise NeedsTorchFunc from None
        if run.written():
            raise changed_argument_error("remat")
        self._has_changed = not take_apart((args, kwargs))[1].is_like(self._arguments)
        self._digest = digest_of(list(tensors_in(output)))
        return output
