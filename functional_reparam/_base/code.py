"""What a function's code names."""

import dis
import functools
from types import CodeType


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    """The globals that some code reads, in its inner functions too."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = [global_names(const) for const in code.co_consts if isinstance(const, CodeType)]
    return frozenset(names).union(*inner)
