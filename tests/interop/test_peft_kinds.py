"""Dropout, initialisations, experts, IA3, VeRA and older files, each against peft itself."""

import copy
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam.interop import from_peft, to_peft
from tests.compress.helpers import SMALL, mixtral
from tests.interop.peft_models import TOKENS, Zoo, edit_config, gpt2, loaded_by_peft, logits, shake

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, initializer_range=0.2, **options)).eval()


def qwen():
    config = hf.Qwen3MoeConfig(
        **SMALL, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    )
    return hf.Qwen3MoeForCausalLM(config).eval()


def mamba():
    return hf.MambaForCausalLM(
        hf.MambaConfig(vocab_size=32, hidden_size=16, num_hidden_layers=1)
    ).eval()


def saved(model, config, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        theirs = peft.get_peft_model(copy.deepcopy(model), config)
        shake(p for p in theirs.parameters() if p.requires_grad)
        theirs.save_pretrained(folder, **options)
    return theirs.eval()


def lora(*targets, **options):
    return peft.LoraConfig(r=2, lora_alpha=3, target_modules=list(targets), **options)


ATTENTION = ("q_proj", "v_proj")
KINDS = {
    "pissa": (llama, lambda: lora(*ATTENTION, init_lora_weights="pissa")),
    "pissa on conv1d": (gpt2, lambda: lora("c_fc", init_lora_weights="pissa", fan_in_fan_out=True)),
    "pissa on a router": (
        lambda: mixtral("eager"),
        lambda: lora("q_proj", target_parameters=["gate.weight"], init_lora_weights="pissa"),
    ),
    "pissa on in_proj": (mamba, lambda: lora("in_proj", init_lora_weights="pissa")),
    "mica": (llama, lambda: lora(*ATTENTION, init_lora_weights="mica")),
    "mixtral": (lambda: mixtral("eager"), lambda: lora("q_proj", "gate", "w1", "w2", "w3")),
    "qwen3": (qwen, lambda: lora("gate_proj", "up_proj", "down_proj")),
    "one stack": (qwen, lambda: lora("q_proj", target_parameters=["experts.down_proj"])),
    "lora_bias": (gpt2, lambda: lora("c_fc", lora_bias=True, bias="all", fan_in_fan_out=True)),
    "tokens": (llama, lambda: lora("q_proj", trainable_token_indices=[1, 2, 3])),
    "tied tokens": (
        gpt2,
        lambda: lora("c_fc", trainable_token_indices=[3, 1], fan_in_fan_out=True),
    ),
    "tokens by layer": (
        llama,
        lambda: lora("q_proj", trainable_token_indices={"embed_tokens": [1, 2], "lm_head": [5]}),
    ),
    "ia3": (
        gpt2,
        lambda: peft.IA3Config(target_modules=["c_attn", "c_fc"], feedforward_modules=["c_fc"]),
    ),
    "vera": (
        llama,
        lambda: peft.VeraConfig(r=5, target_modules=["q_proj", "up_proj", "down_proj"]),
    ),
    "vera by seed": (
        llama,
        lambda: peft.VeraConfig(
            r=5, target_modules=["up_proj"], save_projection=False, projection_prng_key=3
        ),
    ),
}
ONE_WAY = {
    "olora": (llama, lambda: lora(*ATTENTION, init_lora_weights="olora")),
    "tied adapter": (
        lambda: llama(tie_word_embeddings=True),
        lambda: lora("embed_tokens", "q_proj", ensure_weight_tying=True),
    ),
    "tied and saved": (
        lambda: llama(tie_word_embeddings=True),
        lambda: lora("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS | ONE_WAY)
def test_there_and_back(kind, tmp_path):
    model, config = (make() for make in (KINDS | ONE_WAY)[kind])
    theirs = saved(model, config, tmp_path / "theirs")
    originals, transforms = from_peft(model, tmp_path / "theirs")
    assert_close(logits(fr.reparametrize(model, originals, transforms)), logits(theirs), **CLOSE)
    assert not torch.allclose(logits(model), logits(theirs), **CLOSE)
    trained = {p.data_ptr(): p.numel() for p in theirs.parameters() if p.requires_grad}
    assert sum(map(torch.numel, originals[0].values())) == sum(trained.values())
    if kind in KINDS:
        to_peft(model, originals, transforms, tmp_path / "ours")
        assert_close(logits(loaded_by_peft(model, tmp_path / "ours")), logits(theirs), **CLOSE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
def test_tokens_with_their_saved_embeddings(tied, tmp_path):
    model, config = llama(tie_word_embeddings=tied), lora("q_proj", trainable_token_indices=[1, 2])
    theirs = saved(model, config, tmp_path, save_embedding_layers=True)
    shake([model.get_input_embeddings().weight])
    assert_close(
        logits(fr.reparametrize(model, *from_peft(model, tmp_path))), logits(theirs), **CLOSE
    )


@pytest.mark.parametrize("name", ["embed_tokens", "lm_head"])
def test_a_trained_tie_with_its_saved_embeddings(name, tmp_path):
    model = llama(tie_word_embeddings=True)
    config = lora("q_proj", modules_to_save=[name], ensure_weight_tying=True)
    theirs = saved(model, config, tmp_path, save_embedding_layers=True)
    assert_close(logits(fr.reparametrize(model, *from_peft(model, tmp_path))), logits(theirs))


@pytest.mark.parametrize(("targets", "whole"), [(["wte"], None), (["c_fc"], ["wte"])])
def test_a_tie_that_peft_was_asked_to_keep_and_did_not_is_refused(targets, whole, tmp_path):
    model = gpt2()
    theirs = saved(model, lora(*targets, modules_to_save=whole, ensure_weight_tying=True), tmp_path)
    assert type(theirs.base_model.model.lm_head) is nn.Linear
    with pytest.raises(ValueError, match=r"is tied to.*untie it"):
        from_peft(model, tmp_path)


def test_pissa_on_a_tensor_that_peft_would_not_rewrite_is_not_written(tmp_path):
    model = nn.Sequential(nn.MultiheadAttention(4, 2)).requires_grad_(False)
    transforms = dict.fromkeys(["0.in_proj_weight", "0.out_proj.weight"], fr.LoRA(2, init="pissa"))
    with pytest.raises(ValueError, match="differ from the module's"):
        to_peft(model, fr.init(model, transforms), transforms, tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_bias": True}, r"no 'model.layers.0.self_attn.q_proj.bias'"),
        ({"trainable_token_indices": {"lm_head": [1]}}, "is tied to"),
    ],
)
def test_patches_that_no_link_equals_are_refused(options, cause, tmp_path):
    model = llama(tie_word_embeddings=True)
    saved(model, lora("q_proj", **options), tmp_path)
    with pytest.raises(ValueError, match=cause):
        from_peft(model, tmp_path)


def test_a_shift_that_is_not_pefts_is_not_written(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False)
    transforms = {"0.weight": fr.LoRA(2, 4), "0.bias": fr.Shift(1.0)}
    with pytest.raises(ValueError, match="each by its LoRA's scaling"):
        to_peft(model, fr.init(model, transforms), transforms, tmp_path)


def test_pissa_starts_where_pefts_does():
    model = nn.Sequential(nn.Linear(6, 5))
    theirs = peft.get_peft_model(copy.deepcopy(model), lora("0", init_lora_weights="pissa"))
    layer = theirs.base_model.model[0]
    params, _ = fr.init(model, {"0.weight": fr.LoRA(2, 3, init="pissa")})
    assert_close(params["0.weight"], layer.base_layer.weight)
    assert_close(params["0.weight_lora_A"].abs(), layer.lora_A["default"].weight.abs())
    assert_close(params["0.weight_lora_B"].abs(), layer.lora_B["default"].weight.abs())


@pytest.mark.parametrize("use_dora", [False, True])
def test_dropout_draws_what_pefts_does(use_dora, tmp_path):
    model = Zoo()
    targets = ("line", "plane", "fc", "embed")
    theirs = saved(model, lora(*targets, lora_dropout=0.4, use_dora=use_dora), tmp_path).train()
    originals, transforms = from_peft(model, tmp_path)
    net = fr.as_module(model, originals, transforms)
    to_peft(model, originals, transforms, tmp_path)
    outputs = []
    for each in (theirs, net, loaded_by_peft(model, tmp_path).train()):
        torch.manual_seed(5)
        outputs.append(each(TOKENS))
    assert_close(outputs[1:], outputs[:1] * 2, **CLOSE)
    assert not torch.allclose(net(TOKENS), outputs[0], **CLOSE)


def rewrite(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file({change(key): value for key, value in load_file(file).items()}, file)


@pytest.mark.parametrize(
    "change",
    [
        lambda key: key.replace("vector", "vector.weight"),
        lambda key: key.replace("vector", "vector.default.weight").replace("A.w", "A.default.w"),
        lambda key: key.replace("norm.", "norm.modules_to_save.default."),
    ],
)
def test_other_spellings(change, tmp_path):
    model = llama()
    theirs = saved(model, lora(*ATTENTION, use_dora=True, modules_to_save=["model.norm"]), tmp_path)
    rewrite(tmp_path, change)
    assert_close(
        logits(fr.reparametrize(model, *from_peft(model, tmp_path))), logits(theirs), **CLOSE
    )


class Calls:
    def __reduce__(self):
        return print, ("ran",)


def test_a_pickle_is_read_without_running_it(tmp_path, capsys):
    model = llama()
    theirs = saved(model, lora(*ATTENTION), tmp_path, safe_serialization=False)
    assert_close(logits(fr.reparametrize(model, *from_peft(model, tmp_path))), logits(theirs))
    for content, message in [({"a": Calls()}, "damaged"), ([torch.ones(1)], "dict of tensors")]:
        torch.save(content, tmp_path / "adapter_model.bin")
        with pytest.raises(ValueError, match=message):
            from_peft(model, tmp_path)
    assert "ran" not in capsys.readouterr().out


def test_experts_from_before_transformers_fused_and_renamed_them(tmp_path):
    model, tensors = mixtral("eager"), {}
    start = "base_model.model.model.layers.0.block_sparse_moe"
    shapes = {
        f"experts.{i}.w{n}": (16, 32) if n == 2 else (32, 16) for i in range(4) for n in (1, 2, 3)
    }
    for path, (outputs, inputs) in (shapes | {"gate": (4, 16)}).items():
        tensors[f"{start}.{path}.lora_A.weight"] = torch.randn(2, inputs) / 3
        tensors[f"{start}.{path}.lora_B.weight"] = torch.randn(outputs, 2) / 3
    lora("gate", "w1", "w2", "w3").save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    found = logits(fr.reparametrize(model, *from_peft(model, tmp_path)))
    assert_close(found, logits(loaded_by_peft(model, tmp_path)), **CLOSE)


def test_a_base_that_the_files_do_not_hold_is_the_named_cause(tmp_path):
    saved(llama(), lora(*ATTENTION), tmp_path)
    edit_config(tmp_path, init_lora_weights="loftq")
    with pytest.raises(ValueError, match=r"'loftq'.*files do not hold"):
        from_peft(llama(), tmp_path)
