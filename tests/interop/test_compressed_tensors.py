"""Quantized folders against what transformers makes of them."""

import itertools
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.compress.helpers import SMALL
from tests.interop.peft_models import loaded_by_peft, shake

IDS = torch.tensor([[3, 9, 4, 7], [5, 5, 8, 2]])
ONE, MIXED = [fr.Quantize(4, per=8)], [fr.Quantize(4, per=8), fr.Quantize(8, affine=True)]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "eos_token_id": 1}
MODELS = {
    "llama": SMALL,
    "mixtral": SMALL | {"num_local_experts": 2},
    "qwen3_moe": SMALL | EXPERTS | {"moe_intermediate_size": 8},
    "olmoe": SMALL | EXPERTS,
    "t5": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "falcon": {
        "vocab_size": 32,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "mamba": {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "time_step_rank": 8},
    "gpt_bigcode": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2},
}


def make(kind, **options):
    auto = hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM
    return auto.from_config(hf.AutoConfig.for_model(kind, **MODELS[kind] | options)).eval()


def exported(model, grids, folder):
    """Write the model with its linear layers on these grids in turn. Return what it must be."""
    transforms = dict(zip(fr.select(model, "*.weight", types=nn.Linear), itertools.cycle(grids)))
    originals = fr.init(model, transforms)
    fr.interop.to_compressed_tensors(model, originals, transforms, folder)
    return fr.materialize(model, originals, transforms)


@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_loads_and_generates(kind, tmp_path):
    ours = exported(make(kind, decoder_start_token_id=0), ONE, tmp_path)
    theirs = type(ours).from_pretrained(tmp_path)
    assert any(key.endswith("weight_packed") for key in load_file(tmp_path / "model.safetensors"))
    options = {"max_new_tokens": 2, "do_sample": False}
    assert_close(theirs.generate(IDS, **options), ours.generate(IDS, **options))
    assert_close(theirs(IDS, labels=IDS).logits, ours(IDS, labels=IDS).logits)


@pytest.mark.parametrize("grids", [ONE, MIXED], ids=["one grid", "two grids"])
def test_a_folder_loads_with_and_without_a_head(grids, tmp_path):
    ours = exported(make("llama"), grids, tmp_path / "head").model
    assert_close(hf.AutoModel.from_pretrained(tmp_path / "head")(IDS)[0], ours(IDS)[0])
    ours = exported(make("llama").model, grids, tmp_path / "bare")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "bare")
    assert_close(theirs(IDS, output_hidden_states=True).hidden_states[-1], ours(IDS)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("grid", [fr.Quantize(8), fr.Quantize(3, affine=True, per=8)], ids=repr)
def test_half_precision_is_exact_down_to_the_smallest_rows(grid, dtype, tmp_path):
    model = make("llama").to(dtype)
    model.lm_head.weight.data *= torch.logspace(-7, 0, 32)[:, None].to(dtype)
    ours = exported(model, [grid], tmp_path)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs.state_dict(), ours.state_dict(), atol=0, rtol=0)
    assert load_file(tmp_path / "model.safetensors")["lm_head.weight_scale"].to(dtype).all()


def test_a_tied_head_and_an_adapter_are_handed_over(tmp_path):
    model = make("llama", tie_word_embeddings=True).requires_grad_(False)
    blocks = fr.select(model, "*_proj.weight")
    transforms = dict.fromkeys(blocks, ONE[0]) | {"lm_head.weight": fr.Quantize(8)}
    base = fr.compress.pack(model, fr.init(model, transforms), transforms)
    adapted = fr.add_transforms(model, *base, dict.fromkeys(blocks, fr.LoRA(2, 4)))
    shake(adapted[0][0].values())
    fr.interop.to_compressed_tensors(fr.skeleton(model), *base, tmp_path / "base")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    with pytest.raises(ValueError, match="differ from the module's"):
        fr.interop.to_peft(model, *adapted, tmp_path / "adapter")
    fr.interop.to_peft(theirs, *adapted, tmp_path / "adapter")
    expected = fr.reparametrize(model, *adapted)(IDS).logits
    assert_close(loaded_by_peft(theirs, tmp_path / "adapter")(IDS).logits, expected)


def test_what_would_not_load_leaves_the_folder_as_it_was(tmp_path):
    class Halving(hf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, folder):
            model = super().from_pretrained(folder)
            model.lm_head.weight.data[0] /= 2
            return model

    stale = make("llama")
    stale.config.intermediate_size = 8
    exported(make("llama"), ONE, tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    for model, grids, folder, message in [
        (make("t5"), MIXED, tmp_path, "no attribute 'weight'.*one and the same Quantize"),
        (stale, ONE, tmp_path / "new", "would not load this Llama"),
        (Halving(make("llama").config), ONE, tmp_path, "our values in 'lm_head.weight'"),
    ]:
        with pytest.raises(ValueError, match=message):
            exported(model, grids, folder)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_headless_class_that_would_load_wrongly_is_refused(tmp_path):
    class Forgetful(hf.LlamaModel):
        def tie_weights(self, **options):
            self.norm.weight.data.zero_()

    model = make("llama")
    model.model.__class__ = Forgetful
    with pytest.raises(ValueError, match=r"without its head.*'norm\.weight'"):
        exported(model, ONE, tmp_path)


def test_an_earlier_model_goes_and_other_files_stay(tmp_path):
    model = make("llama")
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    (tmp_path / "tokenizer.json").touch()
    exported(model, ONE, tmp_path)
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(file.name for file in tmp_path.iterdir()) == names


@pytest.mark.filterwarnings("ignore:You passed")
@pytest.mark.parametrize("other", [fr.Quantize(8, per=8), fr.Quantize(4, affine=True, per=8)])
def test_asking_to_dequantize_two_grids_fails_aloud(other, tmp_path):
    exported(make("llama", hidden_size=64), [*ONE, other], tmp_path)
    with pytest.raises(RuntimeError, match=r"conversion|shapes cannot be multiplied"):
        config = hf.CompressedTensorsConfig(dequantize=True)
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)(IDS)


def test_without_the_package_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(ValueError, match="compressed-tensors package"):
        exported(make("llama"), ONE, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
def test_each_kind_of_grid(tmp_path):
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(**SMALL, tie_word_embeddings=True, initializer_range=0.2)
    )
    chains = [
        fr.Quantize(4, per=8),
        (fr.Mask(), fr.Quantize(3, affine=True, per=4)),
        fr.Quantize(8),
        fr.Quantize(2, affine=True),
        fr.Quantize(5, per="tensor"),
        fr.Quantize(8, affine=True, per="tensor"),
        fr.WeightNorm(),
    ]
    transforms = dict(zip(fr.select(model, "*proj.weight"), chains, strict=True))
    originals, ids = fr.init(model, transforms), torch.randint(32, (2, 5))
    fr.interop.to_compressed_tensors(model, originals, transforms, tmp_path)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs(ids).logits, fr.reparametrize(model, originals, transforms)(ids).logits)
    assert not hasattr(model.config, "quantization_config")


def test_what_compressed_tensors_cannot_hold(tmp_path):
    model = hf.GPT2Model(hf.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9))
    llama, name = hf.LlamaModel(hf.LlamaConfig(**SMALL)), "layers.0.mlp.up_proj.weight"
    for module, transforms, message in [
        (model, {"h.0.mlp.c_fc.weight": fr.Quantize(4)}, "not of a Conv1D"),
        (llama, {name: (fr.Quantize(4), fr.LoRA(1))}, "a link follows"),
        (llama, {name: fr.Quantize(4, per=5)}, "groups that divide"),
        (make("llama", tie_word_embeddings=True), {"lm_head.weight": fr.Quantize(4)}, "whose tie"),
    ]:
        with pytest.raises(ValueError, match=message):
            fr.interop.to_compressed_tensors(
                module, fr.init(module, transforms), transforms, tmp_path
            )
    assert not list(tmp_path.iterdir())
