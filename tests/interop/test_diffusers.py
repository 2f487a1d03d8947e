"""LoRA files go both ways between this library and diffusers."""

import copy

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from torch.testing import assert_close

import functional_reparam as fr

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=[8],
        norm_num_groups=2,
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=8,
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
    )
    batch = {"sample": torch.randn(2, 4, 4, 4), "encoder_hidden_states": torch.randn(2, 3, 8)}
    return model, batch, diffusers.StableDiffusionPipeline, "unet"


def transformer():
    model = diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=8,
        pooled_projection_dim=8,
    )
    batch = {
        "hidden_states": torch.randn(2, 4, 4, 4),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "pooled_projections": torch.randn(2, 8),
    }
    return model, batch, diffusers.StableDiffusion3Pipeline, "transformer"


@pytest.fixture(params=[unet, transformer])
def case(request):
    model, batch, pipeline, component = request.param()
    batch["timestep"] = torch.tensor([3, 7])
    return model.eval().requires_grad_(False), batch, pipeline, component


def trained_in_diffusers(model, **options):
    config = peft.LoraConfig(target_modules=["to_q", "to_out.0"], r=2, **options)
    theirs = copy.deepcopy(model)
    theirs.add_adapter(config)
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.3 * torch.randn_like(parameter))
    return theirs.eval(), peft.get_peft_model_state_dict(theirs), config.to_dict()


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("writer", ["model", "pipeline", "training script"])
def test_reading(case, writer, use_dora, tmp_path):
    model, batch, pipeline, component = case
    alpha = 2 if writer == "training script" else 5  # Its file has no config.
    theirs, tensors, config = trained_in_diffusers(model, lora_alpha=alpha, use_dora=use_dora)
    if writer == "model":
        theirs.save_lora_adapter(tmp_path)
    elif writer == "pipeline":
        layers = {f"{component}_lora_layers": tensors, f"{component}_lora_adapter_metadata": config}
        pipeline.save_lora_weights(tmp_path, **layers)
    else:
        layers = {f"{component}_lora_layers": convert_state_dict_to_diffusers(tensors)}
        pipeline.save_lora_weights(tmp_path, **layers)
    expected = theirs(**batch).sample
    assert not torch.allclose(expected, model(**batch).sample, atol=1e-3)
    for path in (tmp_path, tmp_path / "pytorch_lora_weights.safetensors"):
        net = fr.reparametrize(model, *fr.interop.from_peft(model, path))
        assert_close(net(**batch).sample, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [fr.LoRA, fr.DoRA])
def test_writing(case, kind, tmp_path):
    model, batch, pipeline, component = case
    transforms = dict.fromkeys(fr.select(model, "*.to_q.weight"), kind(2, alpha=7))
    transforms |= dict.fromkeys(fr.select(model, "*.to_out.0.weight"), kind(3, alpha=1))
    params, buffers = fr.init(model, transforms)
    originals = fr.apply(lambda t: t + 0.3 * torch.randn_like(t), params), buffers
    fr.interop.to_diffusers(model, originals, transforms, tmp_path)

    theirs, loader = copy.deepcopy(model), object.__new__(pipeline)
    parts = dict.fromkeys(["text_encoder", "text_encoder_2"]) | {component: theirs}
    vars(loader).update(parts, _internal_dict={}, hf_device_map=None)
    loader_class = type("Loader", (pipeline,), {"components": parts})
    loader.__class__ = loader_class
    loader.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    expected = fr.reparametrize(model, originals, transforms)(**batch).sample
    assert not torch.allclose(expected, model(**batch).sample, atol=1e-3)
    assert_close(theirs.eval()(**batch).sample, expected, atol=1e-4, rtol=1e-4)
    assert fr.interop.from_peft(model, tmp_path)[1] == transforms


def test_a_file_for_two_models_needs_a_component(tmp_path):
    model, _, pipeline, _ = unet()
    _, tensors, _ = trained_in_diffusers(model, lora_alpha=2)
    pipeline.save_lora_weights(tmp_path, tensors, fr.clone(tensors))
    with pytest.raises(ValueError, match="component='unet'"):
        fr.interop.from_peft(model, tmp_path)
    _, transforms = fr.interop.from_peft(model, tmp_path, component="unet")
    assert len(transforms) == len(tensors) // 2


def test_what_diffusers_would_lose_is_refused(tmp_path):
    model = unet()[0]
    transforms = dict.fromkeys(fr.select(model, "*.to_q.weight"), fr.LoRA(2))
    params, buffers = fr.init(model, transforms, trainable=["*lora*", "conv_in.*"])
    originals = fr.apply(torch.randn_like, params), buffers
    with pytest.raises(ValueError, match="conv_in"):
        fr.interop.to_diffusers(model, originals, transforms, tmp_path)
    with pytest.raises(ValueError, match=r"fr\.materialize"):
        fr.as_module(model, originals, transforms).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
