"""Reading an adapter that peft saved."""

import os
import re
import warnings

import torch
from torch import Tensor, nn

from ..._base.errors import listing, suggest
from ..._base.protocol import Tensors, Transform
from ..._base.tensors import fresh
from ..._base.torch_private import PARAMETERS
from ..._modules.survey import Survey
from ..._originals.init import init
from ..._weights.plan import Plan
from ...transforms._lora import DoRA, LoRA
from . import files
from . import layers as peft
from .config import Config, parse_config

_FACTOR = re.compile(r"(.+?)(?:\.base_layer\.out_proj)?\.lora_(?:[AB]\.weight|embedding_[AB])")
# With bias="all", peft also writes the biases inside its wrapper of a module that it saves whole.
_SHADOWED = re.compile(r"(.+?)\.(?:original_module|modules_to_save)\..*")
_OTHER_MODEL = "Is this the model that the adapter was trained on?"


def from_peft(
    module: nn.Module, folder: str | os.PathLike[str], *, copy: bool = True
) -> tuple[tuple[Tensors, Tensors], dict[str, Transform]]:
    """Load a LoRA, rsLoRA or DoRA adapter that peft saved, as `((params, buffers), transforms)`.

    `params` has what peft would train: the factors, the biases that the config's `bias` names, and
    its `modules_to_save`. The rest of the module is in `buffers`. `lora_dropout` is not applied,
    and gives a warning.

    Args:
        module: The plain base model, not wrapped by peft. It is read, never changed.
        folder: A local folder with `adapter_config.json` and `adapter_model.safetensors`.
        copy: False lets the frozen base share the module's memory.

    Raises:
        ValueError: When the outputs would differ from peft's: an option that is not implemented,
            a tied target, or files that do not fit each other or the module.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4))
        >>> transforms = {"0.weight": fr.LoRA(2, alpha=4)}
        >>> fr.interop.to_peft(model, fr.init(model, transforms), transforms, "adapter")
        >>> (params, buffers), transforms = fr.interop.from_peft(model, "adapter")
        >>> transforms, list(params)
        ({'0.weight': LoRA(rank=2, alpha=4)}, ['0.weight_lora_A', '0.weight_lora_B'])
    """
    survey, folder = Survey(module), files.as_folder(folder)
    config, notes = parse_config(files.read_options(folder), str(folder / files.CONFIG))
    reader = _Reader(survey, config, files.read_tensors(folder), str(folder / files.WEIGHTS))
    transforms = reader.transforms()
    plan = Plan(module, transforms)
    adapters = reader.adapters(plan)
    loaded = adapters | reader.replacements()

    # Its own generator, since the factors that init draws are thrown away.
    _, buffers = init(module, transforms, trainable=(), copy=copy, generator=torch.Generator())
    for key, tensor in loaded.items():
        buffers[key] = fresh(tensor.to(buffers[key]))
    trained = [key for key in buffers if key in adapters or reader.trains(key)]
    params = {key: fresh(buffers.pop(key)).requires_grad_() for key in trained}
    for note in dict.fromkeys(notes + reader.notes):
        warnings.warn(note, stacklevel=2)
    return (params, buffers), transforms


class _Reader:
    """Matches the tensors of a file to a module. Each one must find its place."""

    def __init__(self, survey: Survey, config: Config, tensors: Tensors, file: str) -> None:
        self.survey, self.config, self.left, self.file = survey, config, tensors, file
        self.layers = peft.layers_of(survey)
        self.notes: list[str] = []
        if any(type(layer).__module__.startswith("peft.") for layer in self.layers.values()):
            raise ValueError(
                "The module already holds peft's layers. Pass the plain base model, which a "
                "PeftModel's unload() returns."
            )
        self.paths = self._adapted_paths()
        peft.is_transposed([self.layers[path] for path in self.paths], config.fan_in_fan_out)
        self.stems = {
            name: stem
            for path in self.paths
            for name, stem in peft.adapted_weights(path, self.layers[path]).items()
        }

    def _adapted_paths(self) -> list[str]:
        paths = dict.fromkeys(found[1] for key in self.left if (found := _FACTOR.fullmatch(key)))
        if not paths:
            held = listing(self.left) or "no tensors"
            raise ValueError(f"{self.file} has no LoRA factors in peft's spelling. It has {held}.")
        for path in paths:
            if path not in self.layers:
                raise ValueError(
                    f"{self.file} adapts {path!r}, which is not a submodule of {self.survey.title}."
                    f"{suggest(path, self.layers)} {_OTHER_MODEL}"
                )
            self.notes += peft.check_target(self.survey, self.layers, path)
            if self.config.targets(path) is False:
                raise ValueError(
                    f"{self.file} adapts {path!r}, which target_modules and the other options of "
                    f"{files.CONFIG} leave out. Do the two files belong together?"
                )
        absent = [
            path
            for path, layer in self.layers.items()
            if path not in paths
            and peft.stock_class(layer)
            and path.removesuffix(".out_proj") not in paths
            and self.config.targets(path)
        ]
        if absent:
            self.notes.append(
                f"{self.file} has no factors for {listing(absent)}, which target_modules names. "
                f"They get no adapter. {_OTHER_MODEL}"
            )
        return [path for path in self.layers if path in paths]

    def transforms(self) -> dict[str, Transform]:
        config, transforms = self.config, {}
        kind = DoRA if config.use_dora else LoRA
        for path in self.paths:
            for name, stem in peft.adapted_weights(path, self.layers[path]).items():
                twice = stem != path and config.doubles_attention_output
                alpha = config.alpha_of(path) * (2 if twice else 1)
                transforms[name] = kind(
                    config.rank_of(path), alpha, rank_stabilized=config.use_rslora
                )
        return dict(transforms)

    def adapters(self, plan: Plan) -> Tensors:
        """Take the factors and magnitudes, under our keys and in our shapes."""
        found = {}
        for name, chain in plan.chains.items():
            layer = self.survey.modules[plan.owners[name]]
            for field, key in chain.links[0].keys.items():
                ours, theirs = plan.shapes[key] or (), peft.file_key(self.stems[name], layer, field)
                hint = f"Check r and rank_pattern in {files.CONFIG}. {_OTHER_MODEL}"
                tensor = self._take(theirs, peft.file_shape(layer, field, ours), hint)
                found[key] = tensor.reshape(ours)
        return found

    def replacements(self) -> Tensors:
        """Take the rest: trained biases, modules that are saved whole, and resized embeddings."""
        stems, given = set(self.stems.values()), {}
        for name, slot in self.survey.aliases.items():
            key = peft.wrapped_name(name, stems)
            if key in self.left or (self._is_saved(name) and slot.kind == PARAMETERS):
                hint = f"{_OTHER_MODEL} If tokens were added, resize its embeddings first."
                given[name] = self._take(key, tuple(slot.tensor.shape), hint)
        for key in self.left:
            if not ((found := _SHADOWED.fullmatch(key)) and self.config.saves(found[1])):
                raise ValueError(
                    f"{self.file} has {key!r}, which belongs neither to {self.survey.title} nor to "
                    f"the adapter that {files.CONFIG} describes. {_OTHER_MODEL}"
                )
        for name, tensor in given.items():
            # peft loads a bare tensor into the tie, but a module that it saves whole leaves it.
            slot = self.survey.aliases[name]
            everywhere = any(self._is_saved(alias) for alias in slot.sites)
            for alias in slot.sites.keys() - {name}:
                if not torch.equal(given[alias], tensor) if alias in given else everywhere:
                    peft.refuse_tied(slot, name)
        return {self.survey.aliases[name].name: tensor for name, tensor in given.items()}

    def trains(self, name: str) -> bool:
        """Whether peft trains this tensor of the base model."""
        slot = self.survey.slots[name]
        if slot.kind != PARAMETERS or not slot.tensor.is_floating_point():
            return False
        if any(self._is_saved(alias) for alias in slot.sites):
            return True
        if self.config.bias == "none" or name.rpartition(".")[2] != "bias":
            return False
        return self.config.bias == "all" or f"{name.removesuffix('bias')}weight" in self.stems

    def _is_saved(self, name: str) -> bool:
        return self.config.saves_around(name.rpartition(".")[0])

    def _take(self, key: str, shape: tuple[int, ...], hint: str) -> Tensor:
        if key not in self.left:
            raise ValueError(
                f"{self.file} lacks {key!r}, which {files.CONFIG} calls for. Do the two files "
                "belong together?"
            )
        tensor = self.left.pop(key)
        if tensor.shape != shape:
            raise ValueError(
                f"{self.file} has shape {tuple(tensor.shape)} for {key!r}, but {shape} is "
                f"expected. {hint}"
            )
        return tensor
