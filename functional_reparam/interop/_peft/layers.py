"""The layers on which peft's LoRA and ours agree, and how peft stores their tensors."""

from collections.abc import Collection, Sequence

from torch import nn

from ..._base.errors import listing
from ..._modules.layers import is_conv1d
from ..._modules.survey import Slot, Survey
from .probing import own_forward_problem

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def layers_of(survey: Survey) -> dict[str, nn.Module]:
    """Return every module under each of its paths."""
    return dict(survey.modules[0].named_modules(remove_duplicate=False))


def stock_class(layer: nn.Module) -> type | None:
    """Return the class that peft takes a layer for, if it can adapt it."""
    kinds = (nn.Linear, nn.Embedding, nn.MultiheadAttention, *_CONVOLUTIONS)
    return next((cls for cls in type(layer).__mro__ if cls in kinds or is_conv1d(cls)), None)


def adapted_weights(path: str, layer: nn.Module) -> dict[str, str]:
    """Return the tensors that peft adapts in a layer, each with its keys' start in the file."""
    if isinstance(layer, nn.MultiheadAttention):
        return {
            f"{path}.in_proj_weight": path,
            f"{path}.out_proj.weight": f"{path}.base_layer.out_proj",
        }
    return {f"{path}.weight": path}


def file_key(stem: str, layer: nn.Module, field: str) -> str:
    """Return where the file keeps a field of our transforms."""
    if field == "magnitude":
        return f"{stem}.lora_magnitude_vector"
    if not field.startswith("lora"):
        return f"{stem}.{field}"
    if isinstance(layer, nn.Embedding):
        return f"{stem}.{field.replace('_', '_embedding_')}"
    return f"{stem}.{field}.weight"


def file_shape(layer: nn.Module, field: str, ours: Sequence[int], link: object) -> tuple[int, ...]:
    """Return a factor's shape in the file, where a convolution's factors are two kernels."""
    if field == "ia3_l" and not isinstance(layer, _CONVOLUTIONS):
        return (1, *ours) if getattr(link, "dim", None) == "in" else (*ours, 1)
    if not isinstance(layer, _CONVOLUTIONS):
        return tuple(ours)
    if field == "lora_A":
        return (ours[0], layer.in_channels, *layer.kernel_size)
    ones = (1,) * len(layer.kernel_size)
    return (*ours, *ones) if field == "lora_B" else (1, *ours, *ones)


def wrapped_name(name: str, stems: Collection[str]) -> str:
    """Return a tensor's name once peft has moved each adapted layer into a `base_layer`."""
    wrapped, *rest = name.split(".")
    for part in rest:
        wrapped += f".base_layer.{part}" if wrapped in stems else f".{part}"
    return wrapped


def check_target(
    survey: Survey, layers: dict[str, nn.Module], path: str, keeps_tie: bool = False
) -> None:
    """Raise unless peft's adapter on this layer is a change of its weight."""
    layer, parent = layers[path], layers[path.rpartition(".")[0]]
    stock = stock_class(layer)
    problem = ""
    if not path:
        problem = "peft adapts submodules only. Wrap it in nn.Sequential."
    elif stock is None:
        problem = "peft adapts only Linear, Conv1D, Conv1d to Conv3d, Embedding and attention."
    elif isinstance(layer, _CONVOLUTIONS) and layer.groups > 1:
        problem = f"with groups={layer.groups} peft's adapter mixes the groups, as no weight can."
    elif isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        problem = "with max_norm peft limits the base and the factor apart, and we their sum."
    elif isinstance(layer, nn.MultiheadAttention) and layer.in_proj_weight is None:
        problem = "peft does not adapt attention with its own kdim or vdim."
    elif isinstance(parent, nn.MultiheadAttention):
        problem = "an adapter on out_proj alone has no effect in peft. Target its attention."
    else:
        problem = own_forward_problem(layer, stock)
    if problem:
        raise ValueError(
            f"The adapter of the {type(layer).__name__} {path!r} cannot move between peft and "
            f"this library: {problem}"
        )
    for name in () if keeps_tie else adapted_weights(path, layer):
        refuse_tied(survey.find(name, "The adapter"), name)


def is_transposed(targets: Sequence[nn.Module], fan_in_fan_out: bool = False) -> bool:
    """Return whether peft sets `fan_in_fan_out`.

    It corrects that for each layer except attention.
    """
    transposed = fan_in_fan_out or any(is_conv1d(stock_class(t) or type(t)) for t in targets)
    if transposed and any(isinstance(target, nn.MultiheadAttention) for target in targets):
        raise ValueError(
            "With fan_in_fan_out, which a Conv1D target also sets, peft transposes the update of a "
            "MultiheadAttention's out_proj. Keep the two kinds of layer in separate adapters."
        )
    return transposed


def refuse_tied(slot: Slot, name: str) -> None:
    others = [alias for alias in slot.sites if alias != name]
    if others:
        raise ValueError(
            f"{name!r} is tied to {listing(others)}. peft changes one name of a tie and we change "
            "them all, so the outputs would differ. Start that name's chain with fr.Untied(), or "
            "untie it first, on both sides, as "
            "in layer.weight = nn.Parameter(layer.weight.detach().clone())."
        )
