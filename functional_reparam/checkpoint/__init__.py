"""Checkpoints: one safetensors file that holds the originals and the transforms."""

from ._description import transforms_from_json, transforms_to_json
from ._files import load, save

__all__ = ["load", "save", "transforms_from_json", "transforms_to_json"]
