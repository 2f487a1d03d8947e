"""Compression in one shot from calibration data, and storage that is really packed or sparse."""

from ._hessians import hessians
from ._one_shot import one_shot
from ._pack import pack
from ._packed import Packed
from ._sparse import Sparse

__all__ = ["Packed", "Sparse", "hessians", "one_shot", "pack"]
