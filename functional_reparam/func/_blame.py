"""Naming the user's line that made `vmap` slow."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from itertools import chain
from types import FrameType

import torch

_FOLDERS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(folder + os.sep for folder in _FOLDERS)


def users_line(error: BaseException | None = None) -> tuple[str, int]:
    """Return the innermost line outside torch and this library, that raised or that is running."""
    raised = list(traceback.walk_tb(error.__traceback__))[::-1] if error else []
    frames: Iterable[tuple[FrameType, int]] = chain(raised, traceback.walk_stack(sys._getframe()))
    lines = ((frame.f_code.co_filename, number) for frame, number in frames)
    return next((line for line in lines if not line[0].startswith(_LIBRARIES)), ("?", 0))


def blame(problem: str, error: BaseException | None = None) -> str:
    """Return a clause that names the user's line, its problem, and torch's reason."""
    file, number = users_line(error)
    reason = str(error.__cause__ or error).partition("\n")[0][:200] if error else ""
    return (
        f"{file}:{number} {problem}: `{linecache.getline(file, number).strip()}`. {reason}".strip()
    )
