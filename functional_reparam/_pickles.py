"""The names by which pickles know our classes and functions, today and in earlier releases.

A pickle names a class by `__module__` and `__qualname__`. Ours give a public name or this module,
so files may move freely. This one may not: pickles depend on its name and on those in `_HOUSED`.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ._originals.summary import Row, Summary
from ._reparametrize import Options, Reparametrized
from ._weights.foreign.adapt import FunctionTransform, ModuleTransform
from ._weights.foreign.distributions import DistributionTransform, _restored
from .stateful._classes import _blank
from .stateful._storage import _after_saving, _before_loading

_PACKAGE = __name__.partition(".")[0]

# What users hold, but cannot import.
_HOUSED: tuple[Any, ...] = (
    DistributionTransform,
    FunctionTransform,
    ModuleTransform,
    Options,
    Reparametrized,
    Row,
    Summary,
    _after_saving,
    _before_loading,
    _blank,
    _restored,
)

# Where 0.1.0 defined what its pickles name.
_RELEASED = {
    "_adapters": "as_transform FunctionTransform ModuleTransform",
    "_assign": "assign",
    "_chain": "Chain Link",
    "_derive": "derive",
    "_distributions": "DistributionTransform _restored",
    "_edit": "add_transforms remove_transforms",
    "_init": "init",
    "_layout": "Layout",
    "_materialize": "materialize skeleton",
    "_names": "select",
    "_protocol": "Context Field Transform",
    "_recenter": "recenter",
    "_reparametrize": "reparametrize Reparametrized",
    "_run": "Options",
    "_summary": "summary Row Summary",
    "_tree": "apply clone to",
    "checkpoint._description": "transforms_from_json transforms_to_json",
    "checkpoint._files": "load save",
    "interop._peft_export": "to_peft",
    "interop._peft_import": "from_peft",
    "interop._torch_export": "to_state_dict",
    "interop._torch_import": "from_state_dict",
    "interop._torch_live": "from_torch",
    "prune._erk": "erk",
    "prune._masks": "masks",
    "prune._patterns": "Block Channel NofM",
    "prune._regrow": "regrow",
    "prune._reset": "reset_optimizer reset_state",
    "prune._schedules": "cosine_schedule polynomial_schedule",
    "prune._scores": "gradient_scores magnitude_scores random_scores taylor_scores",
    "prune._tickets": "current_masks overlap rewind shuffle sparsity",
    "prune._top_k": "TopK",
    "prune._wanda": "wanda_scores",
    "stateful._as_module": "as_module",
    "stateful._calls": "Calls Part",
    "stateful._storage": "Ledger",
    "stateful._weights": "Site Weight",
    "testing._suite": "check_transform",
    "transforms._definite": "PositiveDefinite PositiveSemidefinite",
    "transforms._invertible": "DeterminantOne Invertible",
    "transforms._lora": "DoRA IA3 LoRA",
    "transforms._low_rank": "LowRank",
    "transforms._mask": "Dropout Mask",
    "transforms._norms": "Sphere WeightNorm",
    "transforms._orthogonal": "Orthogonal",
    "transforms._quantize": "Quantize",
    "transforms._singular_values": "BoundedSingularValues FixedRank",
    "transforms._spectral_norm": "SpectralNorm",
    "transforms._structure": "Skew Symmetric Triangular",
}


class _Attributes(dict[str, Any]):
    """An internal object of 0.1.0, as a dict."""

    def __setstate__(self, state: Any) -> None:
        self.update(state[1] if isinstance(state, tuple) else state)  # A pair if it had slots.


class _Part(dict[str, Any]):
    """What a module of an `as_module` result knew in 0.1.0, as today's record."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state, tree=state["calls"], sites={})
        for attribute, site in state["sites"].items():
            weight, chain = site["weight"], site["weight"]["chain"]
            flags = weight["written"], weight["is_buffer"], weight["varies"]
            self["sites"][attribute] = {
                "place": (chain["name"], chain["shape"], chain["layout"]),
                "transforms": [link["transform"] for link in chain["links"]],
                "starts_from": [],
                "peers": [],
                "flags": (int(weight["factored"]), *flags),
                "owner": site["owner"],
                "stores": {key: (site["store"], at) for key, at in weight["attributes"].items()},
                "sources": {},
            }


# The names above that were internal, and what reads each today.
_INTERNAL: dict[str, Any] = dict.fromkeys(
    ["Chain", "Ledger", "Link", "Site", "Weight"], _Attributes
)
_INTERNAL |= {"Calls": list, "Part": _Part}


def install() -> None:
    """Give everything its lasting name, and make the old names lead to it."""
    homes = [*_exports(sys.modules[_PACKAGE]), *((__name__, value) for value in _HOUSED)]
    for home, value in homes:
        value.__module__ = home
    today = {value.__name__: value for _, value in homes}
    for path, names in _RELEASED.items():
        old = {name: today.get(name) for name in names.split()}
        module = _module_at(f"{_PACKAGE}.{path}")
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__, old)
        # `add_safe_globals([fr.LoRA])` allows today's name only. These classes are plain records.
        torch.serialization.add_safe_globals(
            [
                (value, f"{module.__name__}.{name}")  # type: ignore[misc]
                for name, value in old.items()
                if dataclasses.is_dataclass(value) and value not in _HOUSED
            ]
        )


def _exports(package: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in package.__all__:
        value = getattr(package, name)
        if isinstance(value, ModuleType):
            yield from _exports(value)
        elif getattr(value, "__qualname__", None) == name:
            yield package.__name__, value


def _module_at(path: str) -> ModuleType:
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module(path)
    return sys.modules.setdefault(path, ModuleType(path))


def _find(path: str, old: dict[str, Any], name: str) -> Any:
    if name not in old:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    return old[name] or _INTERNAL[name]
