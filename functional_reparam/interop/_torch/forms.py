"""Reading the keys that store one tensor as nested uses of torch's tools."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from ..._base.errors import listing
from .keys import LISTS, SELF


@dataclass
class Form:
    """How a tensor is stored.

    Attributes:
        kind: The outermost tool. A "list" is one of parametrizations, and "leaf" is no tool.
        inputs: The forms of what that tool takes. For weight norm, the magnitude comes first.
        own: The tool's own tensors. A list's are keyed `<position>.<name>`.
        several: Whether a list's inputs are numbered.
    """

    kind: Literal["leaf", "Mask", "WeightNorm", "SpectralNorm", "list"]
    inputs: list["Form"] = field(default_factory=list)
    own: dict[str, Tensor] = field(default_factory=dict)
    several: bool = False

    @property
    def depth(self) -> int:
        """How many links it takes, if it holds no list."""
        return (self.kind != "leaf") + sum(form.depth for form in self.inputs)

    @property
    def leaf(self) -> Tensor:
        """The stored tensor at the end of its last inputs."""
        return self.inputs[-1].leaf if self.inputs else self.own["value"]


def parse(tensors: dict[str, Tensor], keys: dict[str, str], name: str) -> Form:
    """Read one tensor's stored tensors, given by the form of their keys."""
    left = dict(tensors)
    form = _take(left, SELF)
    if form is None or left:
        raise ValueError(
            f"state_dict stores {name!r} as {listing(keys.values(), 8)}, which is not one of "
            "torch's forms: the tensor itself, _orig with _mask, _g with _v, _orig with _u and _v, "
            "or parametrizations.<name>.original. Is a key missing, or one too many?"
        )
    return form


def _take(left: dict[str, Tensor], name: str) -> Form | None:
    if name in left:
        return Form("leaf", own={"value": left.pop(name)})
    path, dot, attribute = name.rpartition(".")
    inside = f"{path}{dot}{LISTS}.{attribute}."
    if any(key.startswith(inside) for key in left):
        inputs = [form] if (form := _take(left, f"{inside}original")) else []
        while not form and (part := _take(left, f"{inside}original{len(inputs)}")):
            inputs.append(part)
        own = {key[len(inside) :]: left.pop(key) for key in list(left) if key.startswith(inside)}
        return Form("list", inputs, own, several=not form) if inputs else None
    if not any(key.startswith((f"{name}_", f"{inside[:-1]}_")) for key in left):
        return None
    if magnitude := _take(left, f"{name}_g"):
        direction = _take(left, f"{name}_v")
        return direction and Form("WeightNorm", [magnitude, direction])
    inner = _take(left, f"{name}_orig")
    if inner and f"{name}_mask" in left:
        return Form("Mask", [inner], {"mask": left.pop(f"{name}_mask")})
    if inner and f"{name}_u" in left and f"{name}_v" in left:
        return Form("SpectralNorm", [inner], {key: left.pop(f"{name}_{key}") for key in "uv"})
    return None
