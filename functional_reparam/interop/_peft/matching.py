"""Matching the tensors of an adapter file to a module. Each one must find its place."""

import dataclasses
import re

import torch
from torch import Tensor, nn

from ..._base.errors import listing, suggest
from ..._base.protocol import Tensors, Transform
from ..._base.torch_private import PARAMETERS
from ..._modules.layers import is_stock
from ..._modules.survey import Survey
from ..._weights.plan import Plan
from ...transforms import IA3, DoRA, LoRA, VeRA
from . import files, parameters, patches, starts
from . import layers as peft
from .config import Config, selects
from .direct_reads import CONTAINERS
from .spelling import fuse_experts, respelled

_FACTOR = re.compile(
    r"(.+?)(?:\.base_layer\.out_proj|(?:\.base_layer)*)"
    r"\.(?:lora_[AB]\.weight|lora_embedding_[AB]|ia3_l|vera_lambda_[bd])"
)
# With bias="all", peft also writes the biases inside its wrapper of a module that it saves whole.
_SHADOWED = re.compile(r"(.+?)\.(?:original_module|modules_to_save)\..*")
_OTHER_MODEL = "Is this the model that the adapter was trained on?"


class Reader:
    """One file and one module.

    Attributes:
        left: The tensors that have not been taken yet.
        bare: The names of the tensors that are adapted as `target_parameters`.
        paths: The adapted layers.
        stems: For each adapted tensor, the start of its keys in the file.
        patches: The links that shift a bias or train tokens.
        saved_ties: The layers that peft replaces because their weight is that of a saved module.
    """

    def __init__(self, survey: Survey, config: Config, tensors: Tensors, file: str) -> None:
        self.survey, self.config, self.file = survey, config, file
        self.layers = peft.layers_of(survey)
        self.left = respelled(tensors, self.layers, file)
        self.notes: list[str] = []
        self.patches: dict[str, Transform] = {}
        if any(type(layer).__module__.startswith("peft.") for layer in self.layers.values()):
            raise ValueError(
                "The module already holds peft's layers. Pass the plain base model, which a "
                "PeftModel's unload() returns."
            )
        self.fused = fuse_experts(self.left, self.layers, file)
        self.bare = self._bare_tensors()
        self.saved_ties = self._saved_ties()
        self.ties = self._drop_tied_heads()
        self.paths = self._adapted_paths()
        peft.is_transposed([self.layers[path] for path in self.paths], config.fan_in_fan_out)
        self.stems = {
            name: stem
            for path in self.paths
            for name, stem in peft.adapted_weights(path, self.layers[path]).items()
        } | parameters.stems_of(name for name in self.bare if name not in self.fused)

    def _bare_tensors(self) -> list[str]:
        found = []
        for name in self.survey.aliases:
            path, _, attribute = name.rpartition(".")
            # A router was a Linear before transformers fused the experts.
            was_linear = (
                attribute == "weight" and path.endswith(".gate") and self.config.targets(path)
            )
            was_linear = was_linear and not peft.stock_class(self.layers[path])
            if (
                name in self.fused
                or was_linear
                or selects(self.config.target_parameters or [], name)
            ):
                peft.refuse_tied(self.survey.aliases[name], name)
                found.append(name)
        return found

    def _saved_ties(self) -> set[str]:
        """Follow `ensure_weight_tying` as peft does: for some names only, and then it saves every
        layer.
        """
        found = set()
        for slot in self.survey.slots.values() if self.config.ensure_weight_tying else ():
            paths = {name: name.rpartition(".")[0] for name in slot.sites}
            saved = [name for name, path in paths.items() if self.config.saves_around(path)]
            if saved and len(paths) > 1:
                if not paths.keys() <= self.left.keys():
                    peft.refuse_tied(slot, saved[0])
                found |= set(paths.values())
        return found

    def _drop_tied_heads(self) -> set[str]:
        """Drop a tied head's factors, which under `ensure_weight_tying` are its embedding's."""
        tied = set()
        for slot in self.survey.slots.values() if self.config.ensure_weight_tying else ():
            paths = [name.rpartition(".")[0] for name in slot.sites]
            first = next((p for p in paths if f"{p}.lora_embedding_A" in self.left), None)
            for path in set(paths) - {first} if first else ():
                for theirs, ours in ("AB", "BA"):
                    factor = self.left.get(f"{first}.lora_embedding_{ours}")
                    head = self.left.pop(f"{path}.lora_{theirs}.weight", None)
                    if head is None or factor is None or not torch.equal(head, factor.T):
                        peft.refuse_tied(slot, f"{path}.weight")
                tied |= set(paths)
        return tied

    def _adapted_paths(self) -> list[str]:
        paths = dict.fromkeys(found[1] for key in self.left if (found := _FACTOR.fullmatch(key)))
        if not paths and not self.fused:
            held = listing(self.left) or "no tensors"
            raise ValueError(
                f"{self.file} has no LoRA factors or other adapter in peft's spelling. "
                f"It has {held}."
            )
        for name in self.bare:
            paths.pop(name.rpartition(".")[0], None)
        for path in paths:
            if path not in self.layers:
                raise ValueError(
                    f"{self.file} adapts {path!r}, which is not a submodule of {self.survey.title}."
                    f"{suggest(path, self.layers)} {_OTHER_MODEL}"
                )
            peft.check_target(self.survey, self.layers, path, path in self.ties)
            if self.config.targets(path) is False:
                raise ValueError(
                    f"{self.file} adapts {path!r}, which target_modules and the other options of "
                    f"{files.CONFIG} leave out. Do the two files belong together?"
                )
        absent = [
            path
            for path, layer in self.layers.items()
            if path not in paths
            and path not in self.ties
            and f"{path}.weight" not in self.bare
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
        config, transforms = self.config, dict[str, Transform]()
        for path in self.paths:
            for name, stem in peft.adapted_weights(path, self.layers[path]).items():
                transforms |= self._of_layer(path, name, stem)
        for name in self.bare:
            layer = self.layers[name.rpartition(".")[0]]
            layout = parameters.layout_in_peft(layer, name, self.survey.aliases[name].tensor.ndim)
            rank, alpha = config.rank_of(name), config.alpha_of(name)
            if name in self.fused:  # Fused factors lie side by side.
                found = self.fused[name]["lora_A"].shape[1]
                rank, alpha = found, alpha * found / rank
            link = self._lora(name.rpartition(".")[0], rank, alpha, 0.0)
            transforms[name] = dataclasses.replace(link, layout=layout)
        self.patches = patches.shifts(self.survey, transforms) if config.lora_bias else {}
        if config.trainable_token_indices:
            self.patches |= patches.tokens(self.survey, config, self.left)
        return transforms | self.patches

    def _of_layer(self, path: str, name: str, stem: str) -> dict[str, Transform]:
        config = self.config
        if config.peft_type == "VERA":
            dropout = self._dropout(path, config.vera_dropout)
            return {name: VeRA(int(config.r), initial_d=config.d_initial, dropout=dropout)}
        if config.peft_type == "IA3":
            if config.is_feedforward(path):
                return {name: IA3("in")}
            if f"{path}.bias" not in self.survey.aliases:
                return {name: IA3()}
            # peft scales the layer's output, and so its bias too.
            return dict.fromkeys([name, f"{path}.bias"], IA3(share={"ia3_l": f"{name}_ia3_l"}))
        alpha = config.alpha_of(path) * (
            2 if stem != path and config.doubles_attention_output else 1
        )
        rank, stabilized = config.rank_of(path), config.use_rslora
        dropout = self._dropout(path, config.lora_dropout)
        if config.use_dora:
            return {name: DoRA(rank, alpha, dropout=dropout, rank_stabilized=stabilized)}
        return {name: self._lora(path, rank, alpha, dropout)}

    def _lora(self, path: str, rank: int, alpha: float, dropout: float) -> LoRA:
        config = self.config
        is_pissa = config.start.startswith("pissa") and self._is_rewritten(path) and alpha > 0
        return LoRA(
            rank,
            alpha,
            dropout,
            "pissa" if is_pissa else "zeros",
            rank_stabilized=config.use_rslora,
        )

    def _dropout(self, path: str, dropout: float) -> float:
        layer = self.layers[path]
        if not dropout or isinstance(layer, (nn.Embedding, nn.MultiheadAttention)):
            return 0.0  # peft drops nothing there either.
        return dropout

    def acting_paths(self) -> list[str]:
        """Return the layers whose adapter would matter if other code read their weight.

        An untrained LoRA changes nothing, and torch's own layers read weights only as a shortcut.
        """
        untrained = {k for k, t in self.left.items() if k.endswith("lora_B.weight") and not t.any()}
        return [
            path
            for path in self.paths
            if f"{path}.lora_B.weight" not in untrained or self.config.use_dora
            if not self._is_in_a_stock_layer(path)
        ]

    def _is_in_a_stock_layer(self, path: str) -> bool:
        parent = type(self.layers[path.rpartition(".")[0]])
        return is_stock(parent) and parent not in CONTAINERS

    def adapters(self, plan: Plan, started: Tensors) -> Tensors:
        """Take the adapter's tensors, under our keys and in our shapes."""
        found = self._vera_matrices(started) if self.config.peft_type == "VERA" else {}
        hint = f"Check r and rank_pattern in {files.CONFIG}. {_OTHER_MODEL}"
        for name, chain in plan.chains.items():
            layer, given = self.survey.modules[plan.owners[name]], plan.given[name]
            for field, key in chain.links[0].keys.items():
                if key in found or given not in (*self.stems, *self.fused, *self.patches):
                    continue
                ours = tuple(started[key].shape)
                if given in self.patches:
                    theirs = patches.file_key(given, self.patches[given])
                    found[key] = self._take(theirs, ours, _OTHER_MODEL)
                elif given in self.fused:
                    self.left[key] = self.fused[given][field]
                    found[key] = self._take(key, ours, hint)
                elif given in self.bare:
                    shape = tuple(parameters.to_file(field, started[key]).shape)
                    tensor = self._take(f"{self.stems[given]}.{field}.weight", shape, hint)
                    found[key] = parameters.from_file(field, tensor, ours)
                else:
                    shape = peft.file_shape(layer, field, ours, chain.links[0].transform)
                    theirs = peft.file_key(self.stems[given], layer, field)
                    found[key] = self._take(theirs, shape, hint).reshape(ours)
        return found

    def _vera_matrices(self, started: Tensors) -> Tensors:
        shapes = {key: started[key].shape for key in ("vera_A", "vera_B")}
        for key in [key for key in self.left if key.endswith((".vera_A", ".vera_B"))]:
            self.left[key.rpartition(".")[2]] = self.left.pop(key)
        if not self.config.save_projection and "vera_A" not in self.left:
            return starts.vera_matrices(self.config.projection_prng_key, shapes)
        return {key: self._take(key, tuple(shape), _OTHER_MODEL) for key, shape in shapes.items()}

    def _is_rewritten(self, path: str) -> bool:
        is_table = isinstance(self.layers[path], nn.Embedding) and f"{path}.weight" not in self.bare
        return self.config.rewrites_base and not is_table

    def rewritten(self, plan: Plan) -> Tensors:
        """Return the base weights that peft changes as it loads."""
        config, found = self.config, {}
        for name, chain in plan.chains.items():
            path, link = plan.given[name].rpartition(".")[0], chain.links[0].transform
            if not (isinstance(link, (LoRA, DoRA)) and self._is_rewritten(path)):
                continue
            if not starts.is_rewritable(name, chain.shape):
                raise ValueError(
                    f"{files.CONFIG} has init_lora_weights={config.start!r}, whose new base is "
                    f"known only for a matrix named weight, but it adapts {name!r}. Save it as "
                    "plain LoRA."
                )
            if getattr(link, "start", None) != "pissa":  # Otherwise init has done it.
                weight = self.survey.slots[name].tensor.detach()
                found[name] = starts.rewritten_base(
                    weight, config.start, link.rank, link.scaling, chain.context()
                )
        return found

    def replacements(self) -> Tensors:
        """Take the rest: trained biases, modules that are saved whole, and resized embeddings."""
        stems, given = {*self.stems.values(), *self.ties}, {}
        for name, slot in self.survey.aliases.items():
            key = peft.wrapped_name(name, stems)
            if key in self.left or (self._is_saved(name) and slot.kind == PARAMETERS):
                hint = f"{_OTHER_MODEL} If tokens were added, resize its embeddings first."
                given[name] = self._take(key, tuple(slot.tensor.shape), hint)
        for key in self.left:
            found = _SHADOWED.fullmatch(key)
            if not (found and (self.config.saves(found[1]) or found[1] in self.saved_ties)):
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

    def trains(self, name: str, is_adapter: bool) -> bool:
        """Return whether peft trains the original under this key."""
        if is_adapter:
            is_frozen = self.config.start == "mica" and name.endswith("_lora_B")
            return not (is_frozen or name in ("vera_A", "vera_B"))
        slot = self.survey.slots[name]
        if slot.kind != PARAMETERS or not slot.tensor.is_floating_point():
            return False
        if any(self._is_saved(alias) for alias in slot.sites):
            return True
        if self.config.bias == "none" or name.rpartition(".")[2] != "bias":
            return False
        return self.config.bias == "all" or f"{name.removesuffix('bias')}weight" in self.stems

    def _is_saved(self, name: str) -> bool:
        path = name.rpartition(".")[0]
        return self.config.saves_around(path) or path in self.saved_ties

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
