"""peft's `adapter_config.json`: what its options mean, and which of them we can follow."""

# ruff: noqa: RUF009
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

# The modules that peft saves whole for a task, whether or not the config lists them.
_CLASSIFIERS = ("classifier", "score", "pre_classifier")
HEADS_OF_TASK: dict[str | None, tuple[str, ...]] = {
    None: (),
    "CAUSAL_LM": (),
    "SEQ_2_SEQ_LM": (),
    "FEATURE_EXTRACTION": (),
    "SEQ_CLS": _CLASSIFIERS,
    "TOKEN_CLS": _CLASSIFIERS,
    "QUESTION_ANS": ("qa_outputs",),
}
MERGE_IN_PEFT = "Merge the adapter into its model with peft's merge_and_unload() instead."

_NEWEST_KNOWN = (0, 22)  # The release of peft whose options this file has judged.
_NOT_IMPLEMENTED = (
    "alora_invocation_tokens arrow_config enable_lora kasa_config layer_replication "
    "megatron_config monteclora_config use_bdlora use_qalora velora_config"
)
# Records, and the settings of initialisers and of what is refused above.
_WITHOUT_EFFECT = (
    "astra_config auto_mapping base_model_name_or_path corda_config eva_config "
    "inference_mode init_ia3_weights init_weights loftq_config lora_ga_config "
    "megatron_core merge_weights qalora_group_size revision runtime_config"
)
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_REWRITING = re.compile(r"olora|pissa(_niter_\d+)?")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_probability(value: Any) -> bool:
    return _is_number(value) and 0 <= value < 1


def _is_rank(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


def _is_regex(value: Any) -> bool:
    try:
        re.compile(f"(.*)({value})")
    except re.error:
        return False
    return isinstance(value, str)


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_table_of(fits: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, dict) and all(_is_regex(k) and fits(v) for k, v in value.items())


def _is_selection(value: Any) -> bool:
    return _is_list_of(str, value) or _is_regex(value)


def _option(default: Any, fits: Callable[[Any], bool], expected: str) -> Any:
    return field(default=default, metadata={"fits": fits, "expected": expected})


def _flag() -> Any:
    return _option(False, lambda value: isinstance(value, bool), "true or false")


@dataclass(frozen=True)
class Config:
    """The options that we follow, with peft's names and defaults."""

    peft_type: str = _option("LORA", lambda v: isinstance(v, str), "a name")
    r: int = _option(8, _is_rank, "a whole number of at least 1")
    lora_alpha: float = _option(8, _is_number, "a number")
    lora_dropout: float = _option(0, _is_probability, "a number from 0 to below 1")
    vera_dropout: float = _option(0, _is_probability, "a number from 0 to below 1")
    d_initial: float = _option(0.1, _is_number, "a number")
    projection_prng_key: int = _option(0, lambda v: type(v) is int, "a whole number")
    save_projection: bool = _flag()
    init_lora_weights: bool | str | None = _option(
        None, lambda v: isinstance(v, (bool, str)), "a name"
    )
    target_parameters: list[str] | None = _option(
        None, lambda v: _is_list_of(str, v), "a list of names"
    )
    feedforward_modules: str | list[str] | None = _option(
        None, _is_selection, "a list of names or a regular expression"
    )
    trainable_token_indices: list[int] | dict[str, list[int]] | None = _option(
        None,
        lambda v: all(_is_list_of(int, x) for x in (v.values() if isinstance(v, dict) else [v])),
        "a list of indices, or a table of such lists",
    )
    lora_bias: bool = _flag()
    use_rslora: bool = _flag()
    use_dora: bool = _flag()
    fan_in_fan_out: bool = _flag()
    ensure_weight_tying: bool = _flag()
    rank_pattern: dict[str, int] | None = _option(
        None, lambda v: _is_table_of(_is_rank, v), "a table from regular expressions to ranks"
    )
    alpha_pattern: dict[str, float] | None = _option(
        None, lambda v: _is_table_of(_is_number, v), "a table from regular expressions to numbers"
    )
    bias: str = _option(
        "none", lambda v: v in ("none", "all", "lora_only"), "'none', 'all' or 'lora_only'"
    )
    modules_to_save: list[str] | None = _option(
        None, lambda v: _is_list_of(str, v), "a list of names"
    )
    target_modules: str | list[str] | None = _option(
        None, _is_selection, "a list of names or a regular expression"
    )
    exclude_modules: str | list[str] | None = _option(
        None, _is_selection, "a list of names or a regular expression"
    )
    layers_to_transform: int | list[int] | None = _option(
        None, lambda v: type(v) is int or _is_list_of(int, v), "an index or a list of them"
    )
    layers_pattern: str | list[str] | None = _option(
        None, lambda v: all(map(_is_regex, _listed(v))), "a name or a list of names"
    )
    task_type: str | None = _option(None, lambda v: isinstance(v, str), "a name")
    peft_version: str | None = _option(None, lambda v: isinstance(v, str), "a version in quotes")

    @property
    def start(self) -> str:
        return str(self.init_lora_weights).lower()

    @property
    def rewrites_base(self) -> bool:
        return _REWRITING.fullmatch(self.start) is not None

    def is_feedforward(self, path: str) -> bool:
        """Return whether IA3 scales this layer's inputs.

        Unlike other names, these may end mid-word.
        """
        names = self.feedforward_modules or []
        return selects(names, path) if isinstance(names, str) else path.endswith(tuple(names))

    def rank_of(self, path: str) -> int:
        return int(look_up(self.rank_pattern, path, self.r))

    def alpha_of(self, path: str) -> float:
        return look_up(self.alpha_pattern, path, self.lora_alpha)

    def saves(self, path: str) -> bool:
        """Return whether peft replaces the module at `path` with a trained copy."""
        heads = HEADS_OF_TASK.get(self.task_type, ())
        return selects([*(self.modules_to_save or ()), *heads], path)

    def saves_around(self, path: str) -> bool:
        """Return whether it does so with that module or one that contains it."""
        parts = path.split(".")
        return any(self.saves(".".join(parts[: end + 1])) for end in range(len(parts)))

    def targets(self, path: str) -> bool | None:
        """Return whether peft adapts the module at `path`, or None if that depends on the model."""
        if selects(self.exclude_modules or [], path) or self.saves_around(path):
            return False
        names = self.target_modules
        if names is None or str(names).lower() == "all-linear":
            return None
        if not selects(names, path):
            return None if self.ensure_weight_tying else False
        if isinstance(names, str) or path in names or self.layers_to_transform in (None, []):
            return True
        for stack in _listed(self.layers_pattern or r"(?<=\.)[^.]*"):
            if found := re.search(rf"(?:^|\.)(?:{stack})\.(?P<index>\d+)\.", path):
                return int(found["index"]) in _listed(self.layers_to_transform)
        return False

    @property
    def release(self) -> tuple[int, ...]:
        """The numbers in `peft_version`."""
        return tuple(int(number) for number in re.findall(r"\d+", self.peft_version or "0")[:3])

    @property
    def doubles_attention_output(self) -> bool:
        """Before 0.22, peft added the update of a MultiheadAttention's `out_proj` twice."""
        return self.release < ((0, 21, 1) if "dev" in (self.peft_version or "") else (0, 22))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def selects(names: str | list[str], path: str) -> bool:
    """Match as peft does: a string is a regular expression, and a list holds endings of paths."""
    if isinstance(names, str):
        return re.fullmatch(names, path) is not None
    return any(f".{path}".endswith(f".{name}") for name in names)


def look_up(table: Mapping[str, float] | None, path: str, default: float) -> float:
    """Find, as peft does, the first key that as a regular expression is an ending of the path."""
    table = table or {}
    found = (value for key, value in table.items() if re.fullmatch(rf"(?:.*\.)?(?:{key})", path))
    return next(found, table.get(path, default))


def parse_config(options: Any, file: str) -> tuple[Config, list[str]]:
    """Check the JSON of `file`. Return the config, and what to warn of."""
    if not isinstance(options, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(options).__name__}.")
    _refuse_other_methods(options, file)
    followed = {}
    for option in dataclasses.fields(Config):
        value = options.get(option.name, option.default)
        if value is None and not option.default:
            continue
        if not option.metadata["fits"](value):
            expected = option.metadata["expected"]
            raise ValueError(f"{file} has {option.name}={value!r}, but {expected} is expected.")
        followed[option.name] = value
    config = Config(**followed)

    notes = []
    if "niter" in config.start:
        raise ValueError(
            f"{file} has init_lora_weights={config.start!r}, so the adapter belongs to a base from "
            "a random approximation, which the files do not hold. Save it as plain LoRA, with "
            "save_pretrained's path_initial_model_for_weight_conversion=."
        )
    known = {*followed, *_WITHOUT_EFFECT.split()}
    if unknown := sorted(name for name, value in options.items() if value and name not in known):
        # The peft that we know ignores them. A newer one may not, nor a fork that adds a variant.
        switches = [n for n in unknown if n.startswith("use_") or n.endswith("_config")]
        if variants := unknown if config.release[:2] > _NEWEST_KNOWN else switches:
            raise ValueError(
                f"{file} has {variants}, which this library does not know and which may change the "
                f"result. If they do not, delete them. {MERGE_IN_PEFT}"
            )
        notes.append(f"{file} has the unknown fields {unknown}, which peft ignores too.")
    return config, notes


def _refuse_other_methods(options: dict[str, Any], file: str) -> None:
    if options.get("peft_type") not in ("LORA", "IA3", "VERA"):
        raise ValueError(
            f"{file} has peft_type={options.get('peft_type')!r}, but only 'LORA', which includes "
            f"rsLoRA and DoRA, 'IA3' and 'VERA' can be read. {MERGE_IN_PEFT}"
        )
    for name in _NOT_IMPLEMENTED.split():
        if options.get(name):
            raise ValueError(
                f"{file} has {name}={options[name]!r}, which changes the result and is not "
                f"implemented here. {MERGE_IN_PEFT}"
            )
    start = options.get("init_lora_weights")
    if str(start).lower() not in _PLAIN_INITS and not _REWRITING.fullmatch(str(start).lower()):
        raise ValueError(
            f"{file} has init_lora_weights={start!r}, so the adapter belongs to base weights "
            "that peft has rewritten from data or by quantizing, which the files do not hold. "
            "Save it as plain LoRA, with save_pretrained's "
            "path_initial_model_for_weight_conversion=, or merge it with merge_and_unload()."
        )
