"""Trying a model's files out before they reach their folder."""

import contextlib
import importlib.util
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import listing
from ...compress import Packed

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give an empty folder whose files replace the model in `folder`, unless the block raises."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=nearest) as name:
        stage = Path(name)
        yield stage
        folder.mkdir(parents=True, exist_ok=True)
        # The config goes first and comes last, so that it never lies beside other weights.
        (folder / _CONFIG).unlink(missing_ok=True)
        for old in [file for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name)]:
            old.unlink()
        for file in sorted(stage.iterdir(), key=lambda file: file.name == _CONFIG):
            os.replace(file, folder / file.name)


def require_loadable(folder: Path, model: Any, grids: list[Packed], names: list[str]) -> None:
    """Raise unless transformers loads the folder with these tensors of `model`."""
    if importlib.util.find_spec("compressed_tensors") is None:
        raise ValueError(
            "Nothing was written, since it takes the compressed-tensors package to check that "
            "transformers loads the folder rightly. Install it."
        )
    ways_out = ["Give all weights one and the same Quantize."] if len(grids) > 1 else []
    if any(32 % grid.bits for grid in grids):
        ways_out.append("3, 5, 6 and 7 bits need compressed-tensors 0.18 or later.")
    ways_out.append("fr.save keeps any model small, and fr.materialize gives an ordinary one.")
    refusal = f"Nothing was written, since transformers would not load this {type(model).__name__}"
    try:
        wrong = _wrongly_loaded(folder, model, names)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".!")
        raise ValueError(" ".join([f"{refusal}: {cause}.", *ways_out])) from error
    if wrong:
        raise ValueError(" ".join([f"{refusal} with our values in {listing(wrong)}.", *ways_out]))
    if wrong := _wrong_without_head(folder, model):
        raise ValueError(
            f"Nothing was written, since without its head, as a {type(model.base_model).__name__}, "
            f"transformers would load other values into {listing(wrong)}. " + " ".join(ways_out)
        )


def _wrongly_loaded(folder: Path, model: Any, names: list[str]) -> list[str]:
    """Load the folder as the model's class, and return the names whose values differ."""
    with torch.random.fork_rng(devices=[]):
        loaded = type(model).from_pretrained(folder)
    if hasattr(loaded, "hf_quantizer"):  # It would unpack at its first call.
        loaded.hf_quantizer.compressor.decompress_model(loaded)
    return [n for n in dict.fromkeys(names) if not _agree(_tensor(model, n), _tensor(loaded, n))]


def _wrong_without_head(folder: Path, model: Any) -> list[str]:
    """Return the same for the headless class. If that raises, it misleads nobody."""
    if model.base_model is model:
        return []
    logger = logging.getLogger("transformers")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)  # It would report the head as unexpected.
        return _wrongly_loaded(folder, model.base_model, list(model.base_model.state_dict()))
    except Exception:
        return []
    finally:
        logger.setLevel(level)


def _tensor(model: Any, name: str) -> Any:
    for part in name.split("."):
        model = getattr(model, part, None)
    return model


def _agree(ours: Any, theirs: Any) -> bool:
    """Tell whether each entry is the same, up to the rounding of a scale and of its product."""
    if not isinstance(ours, Tensor):  # A module's extra state.
        return True
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return False
    if not (ours.is_floating_point() and theirs.is_floating_point()):
        return torch.equal(ours, theirs.to(ours))
    info = max(torch.finfo(ours.dtype), torch.finfo(theirs.dtype), key=lambda each: each.eps)
    return torch.allclose(theirs.to(ours), ours, 2 * info.eps, info.tiny * info.eps, equal_nan=True)
