"""Adapters on tied heads, on layers of a model's own, and on weights that are read directly."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS, X = torch.arange(10).view(2, 5), torch.linspace(-1, 1, 12).view(3, 4)
SIZES = {"vocab_size": 16, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def tied_llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=16, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def reloaded(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


def trained(model, transforms):
    params, buffers = fr.init(model.requires_grad_(False), transforms)
    return fr.apply(lambda t: t + 0.3 * torch.randn_like(t), params), buffers


@pytest.mark.parametrize("moves_the_base", [False, True])
@pytest.mark.parametrize(
    ("targets", "saved"),
    [
        (["lm_head"], None),
        (["embed_tokens"], None),
        (["embed_tokens", "lm_head"], None),
        (["q_proj"], ["lm_head"]),
        (["q_proj"], ["embed_tokens"]),
        (["q_proj"], ["embed_tokens", "lm_head"]),
        (["lm_head"], ["embed_tokens"]),
    ],
)
def test_one_name_of_a_tie(targets, saved, moves_the_base, tmp_path):
    model = tied_llama()
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=saved)
    base = copy.deepcopy(model)
    base.lm_head.weight.data.mul_(1 + moves_the_base)
    writer = peft.get_peft_model(base, config)
    for parameter in filter(lambda p: p.requires_grad, writer.parameters()):
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    writer.save_pretrained(tmp_path, save_embedding_layers=moves_the_base)
    expected = reloaded(model, tmp_path)(TOKENS).logits

    three = model, *fr.interop.from_peft(model, tmp_path)
    for way in (fr.reparametrize, fr.as_module, fr.materialize):
        assert_close(way(*three)(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    fr.save(tmp_path / "ours", *three[1:])
    again = fr.reparametrize(fr.skeleton(model), *fr.load(tmp_path / "ours"))
    assert_close(again(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    fr.materialize(*three).save_pretrained(tmp_path / "merged")
    merged = type(model).from_pretrained(tmp_path / "merged")
    assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    if not moves_the_base:
        fr.interop.to_peft(*three, tmp_path / "back")
        back = reloaded(model, tmp_path / "back")
        assert_close(back(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_an_untied_head_has_its_own_gradient():
    model, transforms = tied_llama(), {"lm_head.weight": fr.Untied()}
    params, buffers = fr.init(model, transforms)
    for _ in range(2):  # The second call may use what the first remembered.
        net = fr.reparametrize(model, (params, buffers), transforms)
        found = torch.autograd.grad(net(TOKENS, labels=TOKENS).loss, list(params.values()))
        fr.reparametrize(model, fr.init(model, {}), {})(TOKENS)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model(TOKENS, labels=TOKENS).loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(dict(zip(params, found, strict=True)), expected)


def test_a_layer_that_is_used_twice_cannot_be_untied():
    with pytest.raises(ValueError, match="used twice"):
        fr.init(nn.Sequential(*[nn.Linear(4, 4)] * 2), {"1.weight": fr.Untied()})


class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return x @ (self.weight * self.scale).T + self.bias


def test_an_own_forward_is_judged_by_running_it(tmp_path):
    model, transforms = nn.Sequential(Scaled(4, 4)).eval(), {"0.weight": fr.LoRA(2, dropout=0.5)}
    originals = trained(model, transforms)
    fr.interop.to_peft(model, originals, transforms, tmp_path)
    assert_close(reloaded(model, tmp_path)(X), fr.reparametrize(model, originals, transforms)(X))
    assert fr.interop.from_peft(model, tmp_path)[1] == transforms
    model[0].scale = 0.5
    with pytest.raises(ValueError, match="own forward gives other values"):
        fr.interop.to_peft(model, originals, transforms, tmp_path / "other")
    with pytest.raises(ValueError, match="own forward gives other values"):
        fr.interop.from_peft(model, tmp_path)


class Reading(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.layer, self.reads = nn.Linear(4, 4), reads

    def forward(self, x):
        return self.shortcut(x) if self.reads else self.layer(x)

    def shortcut(self, x):
        return x @ self.layer.weight.T


def test_a_direct_read_is_judged_by_running_the_model(tmp_path):
    model, transforms = Reading(reads=False), {"layer.weight": fr.LoRA(2)}
    three = model, trained(model, transforms), transforms
    with pytest.raises(ValueError, match="example="):
        fr.interop.to_peft(*three, tmp_path)
    fr.interop.to_peft(*three, tmp_path, example=X)
    assert_close(reloaded(model, tmp_path)(X), fr.reparametrize(*three)(X))
    model.reads = True
    with pytest.raises(ValueError, match=r"reads the weight of 'layer'.*Leave those"):
        fr.interop.to_peft(*three, tmp_path / "other", example=X)
    with pytest.raises(ValueError, match="reads the weight"):
        fr.interop.from_peft(model, tmp_path, example=X)


def test_bloom_reads_a_weight_only_in_a_branch_that_is_off(tmp_path):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(**SIZES)).eval()
    transforms = dict.fromkeys(fr.select(model, "*.dense*.weight"), fr.LoRA(2))
    three = model, trained(model, transforms), transforms
    fr.interop.to_peft(*three, tmp_path)
    assert_close(reloaded(model, tmp_path)(TOKENS).logits, fr.reparametrize(*three)(TOKENS).logits)


def test_separate_experts_without_a_gate(tmp_path):
    config = transformers.NemotronHConfig(
        vocab_size=16,
        hidden_size=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        layers_block_type=["attention", "moe"],
        n_routed_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        moe_shared_expert_intermediate_size=8,
    )
    model = transformers.NemotronHForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "merged")
    file, factors = tmp_path / "merged" / "model.safetensors", {}
    weights = fr.clone(load_file(file))
    for key in [key for key in weights if key.endswith("up_proj.weight")]:
        a, b = torch.randn(2, 16) / 3, torch.randn(8, 2) / 3
        stem = f"base_model.model.{key.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        weights[key] += b @ a
    save_file(weights, file, {"format": "pt"})
    save_file(factors, tmp_path / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["up_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(options))
    merged = type(model).from_pretrained(tmp_path / "merged")
    net = fr.reparametrize(model, *fr.interop.from_peft(model, tmp_path))
    assert_close(net(TOKENS).logits, merged(TOKENS).logits, atol=1e-4, rtol=1e-4)
