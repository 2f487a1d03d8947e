"""What one call of a stateful module remembers, so that each weight has one value in it.

A weight is derived when it is first read, which under FSDP is when its block is gathered. The
result is kept in a `Frame`. A sharded block and a checkpoint get frames of their own, so that their
weights go when they end, and so that a recomputation repeats the very operations of its first run.
A weight that is needed in a second frame is derived again, from the `FirstUse` in its `Call`.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._base.draws import Draws
from .._base.protocol import Context, Memo, Tensors
from .._base.torch_private import (
    backward_pass,
    is_sharded,
    never_traced,
    next_node_number,
    node_number,
    running_node,
)
from .._weights.deferred.backward import PLAIN, autograd_scope
from .._weights.deferred.readers import WriteCheck
from .._weights.deferred.weight import Deferred, Value
from ._sites import Site
from ._writes import WrittenInCall

# How many calls may wait for a backward pass that recomputes their random or stateful weights.
WAITING = 64
_Result = TypeVar("_Result")


@dataclass
class FirstUse:
    """What a random or stateful weight was first derived from in a call.

    Attributes:
        state: Its running state before the call.
        draws: The generators before it was derived.
        versions: The in-place writes that its other originals had seen.
        memo: What the links of the call share.
        is_done: Whether the weight has been derived from it, and its next state stored.
    """

    state: Tensors
    draws: Draws
    versions: list[int]
    memo: Memo
    is_done: bool = False

    def derive(self, site: Site, reader: nn.Module, given: Tensors, ctx: Context) -> Value:
        """Derive the weight, and store its next state if this is the first time."""
        is_done, self.is_done = self.is_done, True
        return self.repeat(site, given, ctx) if is_done else site.advance(reader, given, ctx)

    def repeat(self, site: Site, given: Tensors, ctx: Context) -> Value:
        return self.draws.replay(lambda: site.derive(given | self.state, ctx)[0])


@dataclass(eq=False)
class Call:
    """One outermost `forward` or other method.

    Attributes:
        entry: The id of the module that was called, and the method's name.
        is_plain: Whether it began with gradients on and outside any checkpoint.
        is_whole: Whether it began at the root's forward.
        first: The number of its first autograd node.
        end: The number after its last.
        uses: By the weight's name and mode.
        memo: What its random links share.
        buffers_before: By key, the buffers that weights start from, as the call found them.
        buffers: The derived buffers that it has read, which it may not write.
        deferred: Likewise its deferred weights.
        written: By name, the weights that it may write.
    """

    entry: tuple[int, str]
    is_plain: bool
    is_whole: bool
    first: int = field(default_factory=next_node_number)
    end: float = math.inf
    thread: int = field(default_factory=threading.get_ident)
    uses: dict[tuple[str, bool], FirstUse] = field(default_factory=dict)
    memo: Memo = field(default_factory=dict)
    buffers_before: Tensors = field(default_factory=dict)
    buffers: list[WriteCheck] = field(default_factory=list)
    deferred: list[Deferred] = field(default_factory=list)
    written: dict[str, WrittenInCall] = field(default_factory=dict)


class Frame:
    """A running method of one module. `_open` fills it in."""

    call: Call
    parent: "Frame | None"
    scope: tuple[object, bool]
    backward: int
    is_open = False
    starts_call = False
    # None in a method other than forward, which may step an optimizer between two reads.
    cache: Memo | None = None


class Calls:
    """What all modules of one tree share.

    Attributes:
        lazy: As in `as_module`.
        generator: Likewise.
        traced: While the root's forward is being compiled, its random and stateful weights.
        waiting: The latest calls that read such a weight inside a checkpoint.
        enclosing: By thread, the backward pass and the call of the outermost node that recomputes.
        on_gradient: Told of the gradient of each weight that is derived.
    """

    def __init__(self, lazy: bool = False, generator: torch.Generator | None = None) -> None:
        self.lazy, self.generator = lazy, generator
        self.traced: Memo | None = None
        self.waiting: deque[Call] = deque(maxlen=WAITING)
        self.enclosing: dict[int, tuple[int, Call]] = {}
        self.on_gradient: Callable[[str, Tensor], None] | None = None
        self.token: list[Calls] = []  # Stands for this object in a pickle.

    def await_recomputation(self, call: Call) -> None:
        """Keep a call for backward, if the running code is inside a checkpoint."""
        hook, has_gradients = autograd_scope()
        is_inside = hook is not None or (call.is_plain and not has_gradients)
        if is_inside and backward_pass() == -1 and call not in self.waiting:
            self.waiting.append(call)


@dataclass(eq=False)
class ModuleState:
    """A module's derived attributes, and the state that all calls of its tree share.

    Attributes:
        calls: What the tree shares.
        sites: The weights that the module reads, by attribute.
        is_root: Whether `as_module` returned this module.
        builds: Whether a tensor of a weight's size is derived in it or below it.
        read_buffers: At the root, by key, the module and name of each buffer or written parameter
            that a weight starts from. The module is None for the root itself.
        groups: At the root, once known, the small weights that are derived in one go.
    """

    calls: Calls
    sites: dict[str, Site]
    is_root: bool
    builds: bool
    read_buffers: dict[str, tuple[nn.Module | None, str]] = field(default_factory=dict)
    groups: list[Any] | None = None


class _Running(threading.local):
    def __init__(self) -> None:
        self.frames: dict[Calls, Frame] = {}


_running = _Running()


def _top(calls: Calls) -> Frame | None:
    frame = _running.frames.get(calls)
    while frame is not None and not frame.is_open:  # An interrupt has cut its closing short.
        frame = frame.parent
    return frame


def current_frame(calls: Calls) -> Frame | None:
    """Return the running frame. One that has started a backward pass is not running inside it."""
    frame = _top(calls)
    return frame if frame is not None and frame.backward == backward_pass() else None


@never_traced
def can_reuse_callers_frame(calls: Calls, module: nn.Module) -> bool:
    """Return whether a forward can simply run in its caller's frame, as most can."""
    frame = current_frame(calls)
    if frame is None or frame.cache is None or frame.scope != autograd_scope():
        return False
    return not is_sharded(module)


def in_frame(
    part: ModuleState, module: nn.Module, method: str, function: Callable[[Frame], _Result]
) -> _Result:
    """Run `function` as a method of a module, in a frame that ends with it."""
    frame = Frame()
    try:
        _open(frame, part, module, method)
        return function(frame)
    finally:
        frame.is_open = False
        _close(frame, part.calls)


@never_traced
def _open(frame: Frame, part: ModuleState, module: nn.Module, method: str) -> None:
    """Begin a method of a module: as a new call, a part of the running one, or a recomputation."""
    calls = part.calls
    outer, entry, is_forward = current_frame(calls), (id(module), method), method == "forward"
    frame.parent, frame.scope, frame.backward = _top(calls), autograd_scope(), backward_pass()
    call = recomputed(calls, entry) if outer is None else outer.call
    is_whole = part.is_root and is_forward
    # Each forward of the root inside a method such as `generate` or `fit` is a call of its own.
    if call is None or (is_whole and outer is not None and call.entry[1] != "forward"):
        call = frame.call = Call(entry, frame.scope == PLAIN, is_whole)
        frame.starts_call = True
        for key, (holder, name) in part.read_buffers.items():
            call.buffers_before[key] = getattr(module if holder is None else holder, name).clone()
        if frame.backward == -1:  # A backward pass that raised has left its entry.
            calls.enclosing.clear()
    elif outer is not None and outer.scope == frame.scope and not is_sharded(module):
        frame.cache = outer.cache
    if frame.cache is None and is_forward:
        frame.cache = {}
    frame.call, frame.is_open = call, True
    _running.frames[calls] = frame


@never_traced
def _close(frame: Frame, calls: Calls) -> None:
    """Let go of a frame that is no longer open."""
    frame.cache = None
    if frame.starts_call:
        frame.call.end = next_node_number()
    top = _top(calls)
    if top is None:
        _running.frames.pop(calls, None)
    else:
        _running.frames[calls] = top
    if frame.starts_call:
        call = frame.call
        buffers, deferred, call.buffers, call.deferred = call.buffers, call.deferred, [], []
        for weight in deferred:
            weight.refuse_lost_write()
        for check in filter(WriteCheck.has_changed, buffers):
            raise RuntimeError(lost_write(check.name))
        while call.written:
            call.written.popitem()[1].keep()


def lost_write(name: str) -> str:
    """Return the error for a forward that changes a derived buffer."""
    return (
        f"The forward writes the derived buffer {name!r}, a change that the originals cannot "
        "hold. Drop its transform."
    )


def recomputed(calls: Calls, entry: tuple[int, str] | None) -> Call | None:
    """Return the call that made the autograd node for which a part of it is now being run again."""
    node = running_node() if calls.waiting else None
    if node is None:
        return None
    thread, task = threading.get_ident(), backward_pass()
    outer_task, call = calls.enclosing.get(thread, (task, None))
    # The nodes of a nested backward pass were made on this thread, which numbers its own.
    if call is None or outer_task == task:
        number = node_number(node)
        found = [call for call in list(calls.waiting) if call.first <= number < call.end]
        if len({call.thread for call in found}) != 1:
            return None
        call = max(found, key=lambda call: call.first)
        if thread not in calls.enclosing:
            calls.enclosing[thread] = task, call
            node.register_hook(functools.partial(_leave_node, calls.enclosing, thread))
    # A checkpoint around a whole call may hold other calls too, which the node cannot tell apart.
    return call if call.is_plain or call.entry != entry else None


def _leave_node(enclosing: dict[int, tuple[int, Call]], thread: int, *gradients: object) -> None:
    enclosing.pop(thread, None)
