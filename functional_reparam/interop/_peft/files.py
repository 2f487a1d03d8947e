"""The two files of a peft adapter."""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..._base.protocol import Tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
_SHARED = ("vera_A", "vera_B")  # They belong to the wrapper, and not to the model inside it.


def as_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file. Pass the folder for {CONFIG} and {WEIGHTS}.")
    return path


def read_options(folder: Path) -> Any:
    """Return the JSON of the config, in any of the encodings that JSON allows."""
    file = folder / CONFIG
    if not file.is_file():
        inside = sorted(path.parent for path in folder.glob(f"*/{CONFIG}"))
        hint = f"Did you mean {inside[0]}?" if inside else "Nothing is downloaded."
        raise FileNotFoundError(
            f"{file} does not exist. Pass a local folder that peft's save_pretrained wrote. {hint}"
        )
    try:
        return json.loads(file.read_bytes())  # It tells UTF-8, UTF-16 and byte-order marks apart.
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not Unicode text: {error}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None


def weights_file(folder: Path) -> Path:
    for name in (WEIGHTS, "adapter_model.bin"):
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"{folder / WEIGHTS} does not exist. Copy it there, beside the config.")


def read_tensors(file: Path) -> Tensors:
    """Return the adapter's tensors, without the prefix of peft's wrapper.

    No code in a pickle runs.
    """
    from safetensors.torch import load_file

    is_pickle = file.suffix == ".bin"
    try:
        tensors = torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        with file.open("rb") as stream:
            is_pointer = stream.read(23) == b"version https://git-lfs"
        damage = "damaged, or holds more than tensors" if is_pickle else f"damaged: {error}"
        cause = "a Git LFS pointer; run git lfs pull" if is_pointer else damage
        raise ValueError(f"{file} is {cause}.") from None
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in tensors.items()
    ):
        raise ValueError(
            f"{file} must hold a dict of tensors, as peft's save_pretrained writes it."
        )
    return {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}


def write(folder: Path, options: dict[str, Any], tensors: Tensors) -> None:
    """Write both files in full beside the old ones, then rename them. Other files stay."""
    from safetensors.torch import save_file

    text = json.dumps(options, indent=2, sort_keys=True) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as name:
        stage = Path(name)
        (stage / CONFIG).write_bytes(text.encode())
        named = {
            ("base_model." if key in _SHARED else PREFIX) + key: t for key, t in tensors.items()
        }
        save_file(named, stage / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(stage / CONFIG, stage / WEIGHTS)  # safetensors ignores the umask.
        for file in (CONFIG, WEIGHTS):
            with (stage / file).open("rb+") as stream:
                os.fsync(stream.fileno())
        _swap_in(stage, folder)


def write_alone(file: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Write one file in full beside the old one, then rename it."""
    from safetensors.torch import save

    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=file.parent) as name:
        staged = Path(name) / file.name
        with staged.open("wb") as stream:
            stream.write(save(tensors, metadata))
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(staged, file)


def _swap_in(stage: Path, folder: Path) -> None:
    """Swap the files so that new tensors never lie beside another adapter's config."""
    config, old = folder / CONFIG, stage / f"old_{CONFIG}"
    try:
        if config.is_file() and config.read_bytes() != (stage / CONFIG).read_bytes():
            os.replace(config, old)
        os.replace(stage / WEIGHTS, folder / WEIGHTS)
    finally:
        if not (stage / WEIGHTS).exists():
            os.replace(stage / CONFIG, config)
        elif old.exists():
            os.replace(old, config)
