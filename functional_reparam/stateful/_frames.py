"""What one call of a stateful module remembers, so that each weight has one value in it.

A weight is derived when it is first read, which under FSDP is when its block is gathered. The
result is kept in a `Frame`. A sharded block and a checkpoint get frames of their own, so that their
weights go when they end, and so that a recomputation repeats the very operations of its first run.
A weight that is needed in a second frame is derived again, from the `Draw` that its `Call` keeps.
"""

import functools
import math
import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from .._base.protocol import Memo
from .._base.tensors import differs
from .._base.torch_private import (
    backward_pass,
    is_sharded,
    never_traced,
    next_node_number,
    node_number,
    running_node,
    version,
)
from .._weights.lean import PLAIN, Lean, region_now
from ._sites import Draw, Site

# How many calls may wait for a backward pass that recomputes their random or stateful weights.
WAITING = 64


@dataclass(eq=False)
class Call:
    """One outermost `forward` or other method.

    Attributes:
        entry: The id of the module that was called, and the method's name.
        is_plain: Whether it began with gradients on and outside any checkpoint.
        is_whole: Whether it began at the root's forward.
        first: The number of its first autograd node.
        end: The number after its last.
        draws: By the weight's name and mode.
        memo: What its random links share.
        buffers: The derived buffers that it has read, each with its name and version.
    """

    entry: tuple[int, str]
    is_plain: bool
    is_whole: bool
    first: int = field(default_factory=next_node_number)
    end: float = math.inf
    thread: int = field(default_factory=threading.get_ident)
    draws: dict[tuple[str, bool], Draw] = field(default_factory=dict)
    memo: Memo = field(default_factory=dict)
    buffers: list[tuple[str, Tensor, int]] = field(default_factory=list)


class Frame:
    """A running method of one module. `open_frame` fills it in."""

    call: Call
    parent: "Frame | None"
    region: tuple[object, bool]
    backward: int
    is_open = False
    starts_call = False
    lean: Lean | None = None
    # None in a method other than forward, which may step an optimizer between two reads.
    cache: Memo | None = None


class Calls:
    """What all modules of one tree share.

    Attributes:
        traced: While the root's forward is being compiled, its random and stateful weights.
        waiting: The latest calls that read such a weight inside a checkpoint.
        enclosing: By thread, the backward pass and the call of the outermost node that recomputes.
        lent: The weight that was last read outside a call: its name, its memory and a copy.
        on_gradient: Told of the gradient of each weight that is derived.
        has_warned: Whether `save_pretrained` has said what it writes.
    """

    def __init__(self) -> None:
        self.traced: Memo | None = None
        self.waiting: deque[Call] = deque(maxlen=WAITING)
        self.enclosing: dict[int, tuple[int, Call]] = {}
        self.lent: tuple[str, Tensor, Tensor] | None = None
        self.on_gradient: Callable[[str, Tensor], None] | None = None
        self.has_warned = False
        self.token: list[Calls] = []  # Stands for this object in a pickle.


@dataclass(eq=False)
class Part:
    """What one module of a stateful tree knows.

    Attributes:
        calls: What the tree shares.
        sites: The weights that the module reads, by attribute.
        is_root: Whether `as_module` returned this module.
        builds: Whether a tensor of a weight's size is derived in it or below it.
    """

    calls: Calls
    sites: dict[str, Site]
    is_root: bool
    builds: bool


class _Running(threading.local):
    def __init__(self) -> None:
        self.frames: dict[Calls, Frame] = {}


_running = _Running()


def _top(calls: Calls) -> Frame | None:
    frame = _running.frames.get(calls)
    while frame is not None and not frame.is_open:  # An interrupt has cut its closing short.
        frame = frame.parent
    return frame


def current(calls: Calls) -> Frame | None:
    """The running frame. One that has started a backward pass is not running inside it."""
    frame = _top(calls)
    return frame if frame is not None and frame.backward == backward_pass() else None


@never_traced
def continues(calls: Calls, module: nn.Module) -> bool:
    """Whether a forward can simply run in its caller's frame, as most can."""
    frame = current(calls)
    if frame is None or frame.cache is None or frame.region != region_now():
        return False
    return not is_sharded(module)


@never_traced
def open_frame(frame: Frame, part: Part, module: nn.Module, method: str) -> None:
    """Begin a method of a module: as a new call, a part of the running one, or a recomputation."""
    calls = part.calls
    if calls.lent is not None:
        take_back(calls)
    outer, entry, is_forward = current(calls), (id(module), method), method == "forward"
    frame.parent, frame.region, frame.backward = _top(calls), region_now(), backward_pass()
    call = recomputed(calls, entry) if outer is None else outer.call
    is_whole = part.is_root and is_forward
    # Each forward of the root inside a method such as `generate` or `fit` is a call of its own.
    if call is None or (is_whole and outer is not None and call.entry[1] != "forward"):
        call, frame.starts_call = Call(entry, frame.region == PLAIN, is_whole), True
        if frame.backward == -1:  # A backward pass that raised has left its entry.
            calls.enclosing.clear()
    elif outer is not None and outer.region == frame.region and not is_sharded(module):
        frame.cache = outer.cache
    if frame.cache is None and is_forward:
        frame.cache = {}
    frame.call, frame.is_open = call, True
    _running.frames[calls] = frame
    is_block = is_forward and not part.is_root and is_sharded(module)
    if is_block and part.builds and frame.region == PLAIN and frame.backward == -1:
        frame.lean = Lean()


@never_traced
def close_frame(frame: Frame, calls: Calls) -> None:
    """Let go of a frame that is no longer open."""
    frame.cache = None
    if frame.lean is not None:
        frame.lean.close()
    if frame.starts_call:
        frame.call.end = next_node_number()
    top = _top(calls)
    if top is None:
        _running.frames.pop(calls, None)
    else:
        _running.frames[calls] = top
    if frame.starts_call:
        buffers, frame.call.buffers = frame.call.buffers, []
        for name, tensor, before in buffers:
            if version(tensor) != before:
                raise RuntimeError(lost_write(name))


def take_back(calls: Calls) -> None:
    """Warn if the weight that was last read outside a call has been written, as by `nn.init`."""
    lent, calls.lent = calls.lent, None
    if lent is not None and differs(lent[2], lent[1]):
        warnings.warn(
            f"Code wrote into the derived weight {lent[0]!r}, as nn.init and reset_parameters do, "
            "but it is derived anew for each reader, so the write is lost. Set it with "
            "net.load_originals(fr.assign(...)), or initialise the module before fr.init.",
            stacklevel=5,
        )


def lost_write(name: str) -> str:
    """The error for a forward that changes a derived buffer."""
    return (
        f"The forward writes the derived buffer {name!r}, a change that the originals cannot "
        "hold. Drop its transform."
    )


def in_call(calls: Calls) -> bool:
    """Whether this thread is inside a call."""
    return current(calls) is not None


def recomputed(calls: Calls, entry: tuple[int, str] | None) -> Call | None:
    """The call that made the autograd node for which a part of it is now being run again."""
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
