"""Outputs match peft's own, in both directions."""

import copy
import json
import warnings

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import (
    BertConfig,
    BertForMaskedLM,
    Gemma3ForCausalLM,
    Gemma3TextConfig,
    GPT2ForSequenceClassification,
)

import functional_reparam as fr
from functional_reparam.interop import from_peft, to_peft
from tests.interop.peft_models import (
    TOKENS,
    Zoo,
    edit_config,
    gpt2,
    loaded_by_peft,
    logits,
    saved_by_peft,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KERNELS = ["embed", "line", "plane", "cube", "fc"]


def zoo():
    return Zoo().eval()


def untied():
    return gpt2(tie_word_embeddings=False)


SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def bert():
    return BertForMaskedLM(BertConfig(**SIZES, num_attention_heads=2)).eval()


def gemma():
    config = Gemma3TextConfig(**SIZES, head_dim=2, tie_word_embeddings=False)
    return Gemma3ForCausalLM(config).eval()


def same(ours, theirs):
    assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


CASES = {
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "lora_alpha": 5}),
    "all-linear": (gpt2, {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "rslora": (gpt2, {"r": 3, "use_rslora": True}),
    "dora": (gpt2, {"target_modules": ["c_attn", "c_fc"], "use_dora": True, "use_rslora": True}),
    "patterns": (
        gpt2,
        {
            "target_modules": r".*\.c_(attn|proj)",
            "rank_pattern": {"h.1.attn.c_attn": 4, "c_proj": 1, "attn": 7},
            "alpha_pattern": {r"^transformer\.h\.0\..*": 3.5},
        },
    ),
    "layers": (gpt2, {"target_modules": ["c_fc"], "layers_to_transform": 1}),
    "layers-pattern": (
        gpt2,
        {"target_modules": ["c_proj"], "layers_to_transform": [0], "layers_pattern": "h"},
    ),
    "excluded": (gpt2, {"target_modules": ["c_proj"], "exclude_modules": ["mlp.c_proj"]}),
    "own-biases": (gpt2, {"bias": "lora_only"}),
    "all-biases": (gpt2, {"bias": "all", "modules_to_save": ["ln_f"]}),
    "untied": (untied, {"target_modules": ["wte", "lm_head"]}),
    "untied-saved": (untied, {"modules_to_save": ["lm_head", "h.1.mlp"]}),
    "classifier": (lambda: gpt2(GPT2ForSequenceClassification), {"task_type": "SEQ_CLS"}),
    "kernels": (zoo, {"target_modules": KERNELS, "lora_alpha": 3}),
    "kernels-dora": (zoo, {"target_modules": KERNELS, "use_dora": True, "bias": "lora_only"}),
    "attention": (zoo, {"target_modules": ["attention"], "rank_pattern": {"attention": 3}}),
    "attention-biases": (zoo, {"target_modules": ["attention"], "bias": "all"}),
    "attention-own-biases": (zoo, {"target_modules": ["attention"], "bias": "lora_only"}),
    "saved": (zoo, {"target_modules": ["line"], "modules_to_save": ["head", "norm"]}),
    "wrong-flag": (zoo, {"target_modules": KERNELS, "fan_in_fan_out": True, "use_dora": True}),
    "tied-biases": (bert, {"bias": "all"}),
    "scaled-embedding": (gemma, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "gaussian": (zoo, {"target_modules": ["fc"], "init_lora_weights": "gaussian"}),
}


@pytest.mark.parametrize(("make", "options"), CASES.values(), ids=CASES)
def test_from_peft_and_back(make, options, tmp_path):
    model = make()
    before = copy.deepcopy(model.state_dict())
    theirs = saved_by_peft(model, tmp_path / "theirs", **options)
    expected = logits(theirs)
    assert (expected - logits(model)).abs().max() > 1e-2

    random_state = torch.get_rng_state()
    (params, buffers), transforms = from_peft(model, tmp_path / "theirs")
    assert torch.equal(torch.get_rng_state(), random_state)
    same(logits(fr.reparametrize(model, (params, buffers), transforms)), expected)
    # With bias="all", peft also unfreezes biases of the copies that it no longer runs.
    learning = [
        p for name, p in theirs.named_parameters() if p.requires_grad and "original_" not in name
    ]
    assert sum(p.numel() for p in params.values()) == sum(p.numel() for p in learning)
    assert all(p.requires_grad and p.is_leaf for p in params.values())
    assert not any(b.requires_grad for b in buffers.values())

    to_peft(model, (params, buffers), transforms, tmp_path / "ours")
    same(logits(loaded_by_peft(model, tmp_path / "ours")), expected)
    assert from_peft(model, tmp_path / "ours")[1] == transforms
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def check_export(model, transforms, originals, folder, **options):
    to_peft(model, originals, transforms, folder, **options)
    expected = logits(fr.reparametrize(model, originals, transforms))
    same(logits(loaded_by_peft(model, folder)), expected)
    same(logits(fr.reparametrize(model, *from_peft(model, folder))), expected)
    return json.loads((folder / "adapter_config.json").read_text())


@settings(max_examples=25)
@given(
    kind=st.sampled_from([fr.LoRA, fr.DoRA]),
    options=st.dictionaries(
        st.sampled_from(["embed", "plane", "fc", "block.fc"]),
        st.tuples(st.integers(1, 3), st.sampled_from([None, 0.5, 4]), st.booleans()),
        min_size=1,
    ),
    also=st.sets(st.sampled_from(["head.weight", "fc.bias", "line.bias", "norm.running_mean"])),
)
def test_any_mixture_exports(kind, options, also, tmp_path):
    """`fc` and `head` are also endings of other paths, which peft would match."""
    model = zoo()
    transforms = {
        f"{path}.weight": kind(rank, alpha, rank_stabilized=stabilized)
        for path, (rank, alpha, stabilized) in options.items()
    }
    check_export(model, transforms, trained(model, transforms, also), tmp_path)


def test_export_is_the_file_that_peft_writes(tmp_path):
    model = gpt2()
    saved_by_peft(model, tmp_path / "theirs", use_dora=True, bias="lora_only")
    originals, transforms = from_peft(model, tmp_path / "theirs")
    config = check_export(
        model, transforms, originals, tmp_path / "ours", task_type="CAUSAL_LM", base_model="gpt2"
    )
    ours, theirs = (
        load_file(tmp_path / f / "adapter_model.safetensors") for f in ("ours", "theirs")
    )
    assert_close(ours, theirs, atol=0, rtol=0)
    assert (config["target_modules"], config["bias"]) == (["c_attn"], "lora_only")
    assert (config["task_type"], config["base_model_name_or_path"]) == ("CAUSAL_LM", "gpt2")


def test_a_task_brings_its_untrained_head(tmp_path):
    model, transforms = gpt2(GPT2ForSequenceClassification), {}
    transforms["transformer.h.0.mlp.c_fc.weight"] = fr.LoRA(2, name="task")
    check_export(model, transforms, trained(model, transforms), tmp_path, task_type="SEQ_CLS")


def test_params_and_statistics_are_exported_but_not_beside_a_skeleton(tmp_path):
    model, transforms = zoo(), {"line.weight": fr.LoRA(2)}
    originals = trained(model, transforms, also=["head.weight"])
    originals[1]["norm.running_mean"] += 1
    with pytest.raises(ValueError, match="skeleton"):
        to_peft(fr.skeleton(model), originals, transforms, tmp_path)
    to_peft(model, originals, transforms, tmp_path)
    expected = logits(fr.reparametrize(model, originals, transforms))
    same(logits(loaded_by_peft(model, tmp_path)), expected)
    assert not any("plane" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


def test_a_cast_base_is_not_a_trained_one(tmp_path):
    model, transforms = zoo(), {"fc.weight": fr.LoRA(2)}
    params, buffers = trained(model, transforms)
    to_peft(model, (params, fr.to(buffers, dtype=torch.bfloat16)), transforms, tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 2


def test_half_precision_base_gets_float32_factors(tmp_path):
    model = gpt2().bfloat16()
    theirs = saved_by_peft(model, tmp_path)
    (params, buffers), transforms = from_peft(model, tmp_path, copy=False)
    assert {p.dtype for p in params.values()} == {torch.float32}
    own = model.state_dict()
    assert all(own[key].data_ptr() == value.data_ptr() for key, value in buffers.items())
    ours = logits(fr.reparametrize(model, (params, buffers), transforms))
    assert_close(ours, logits(theirs), atol=0.03, rtol=0.03)


def test_trained_biases_never_share_the_modules_memory(tmp_path):
    model = zoo()
    saved_by_peft(model, tmp_path, target_modules=["fc"])
    edit_config(tmp_path, bias="all")
    (params, _), _ = from_peft(model, tmp_path, copy=False)
    assert params["head.bias"].data_ptr() != model.head.bias.data_ptr()


def test_saved_embedding_weights_are_read_and_written(tmp_path):
    model, transforms = zoo(), {"embed.weight": fr.LoRA(2)}
    check_export(model, transforms, trained(model, transforms, ["embed.weight"]), tmp_path)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.21.0", "0.21.2.dev0@abc", "0.22.0", "1.0"])
def test_attention_saved_by_any_peft_reads_as_peft_reads_it(version, tmp_path):
    model = zoo()
    saved_by_peft(model, tmp_path, target_modules=["attention"])
    file = tmp_path / "adapter_config.json"
    config = json.loads(file.read_text()) | {"peft_version": version}
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    ours = logits(fr.reparametrize(model, *from_peft(model, tmp_path)))
    same(ours, logits(loaded_by_peft(model, tmp_path)))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("make", [gpt2, zoo])
def test_gradients_match(make, dora, tmp_path):
    model = make()
    targets = KERNELS if make is zoo else ["c_attn", "c_proj"]
    theirs = saved_by_peft(model, tmp_path, target_modules=targets, use_dora=dora, lora_alpha=3)
    (params, buffers), transforms = from_peft(model, tmp_path)
    for net in (theirs, fr.reparametrize(model, (params, buffers), transforms)):
        # No padding: training leaves its column of A at zero, but `shake` does not.
        output = net(TOKENS.clamp(min=1))
        getattr(output, "logits", output).square().mean().backward()
    assert all(p.grad.abs().max() > 0 for p in params.values())

    # Each side's gradients take the place of its factors, so that the file lines them up.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for p in theirs.parameters():
            p.copy_(p.grad if p.requires_grad else p)
        theirs.save_pretrained(tmp_path)
    expected = from_peft(model, tmp_path)[0][0]
    assert_close({key: p.grad for key, p in params.items()}, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"target_modules": ["wte"]}, {"target_modules": ["lm_head"], "use_dora": True}]
)
def test_a_tied_target_is_read_and_is_written_once_untied(options, tmp_path):
    model = gpt2()
    theirs = saved_by_peft(model, tmp_path / "theirs", **options)
    same(logits(fr.reparametrize(model, *from_peft(model, tmp_path / "theirs"))), logits(theirs))
    transforms = {"lm_head.weight": fr.LoRA(2)}
    with pytest.raises(ValueError, match=r"is tied to .* untie it"):
        to_peft(model, trained(model, transforms), transforms, tmp_path / "ours")

    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    same(logits(fr.reparametrize(model, *from_peft(model, tmp_path / "theirs"))), logits(theirs))
    check_export(model, transforms, trained(model, transforms), tmp_path / "ours")


def test_a_trained_tie_is_not_written(tmp_path):
    model = gpt2()
    transforms = {"transformer.h.0.mlp.c_fc.weight": fr.LoRA(2)}
    with pytest.raises(ValueError, match="untie it"):
        to_peft(model, trained(model, transforms, ["transformer.wte.weight"]), transforms, tmp_path)


def test_a_tie_that_peft_kept_loads(tmp_path):
    model = gpt2()
    theirs = saved_by_peft(model, tmp_path, modules_to_save=["lm_head"], ensure_weight_tying=True)
    same(logits(fr.reparametrize(model, *from_peft(model, tmp_path))), logits(theirs))


def test_ia3_is_pefts_where_no_bias_is_scaled():
    model = nn.Sequential(nn.Conv2d(2, 4, 2, bias=False), nn.Flatten(), nn.Linear(16, 3))
    config = peft.IA3Config(target_modules=["0", "2"], feedforward_modules=["2"])
    theirs = peft.get_peft_model(copy.deepcopy(model), config)
    transforms = {"0.weight": fr.IA3(), "2.weight": fr.IA3("in")}
    params, buffers = trained(model, transforms)
    gains = [p for p in theirs.parameters() if p.requires_grad]
    with torch.no_grad():
        for gain, ours in zip(gains, params.values(), strict=True):
            gain.copy_(ours.reshape(gain.shape))
    x = torch.randn(5, 2, 3, 3)
    ours, expected = fr.reparametrize(model, (params, buffers), transforms)(x), theirs(x)
    same(ours, expected)
    assert_close(
        torch.autograd.grad(ours.square().sum(), list(params.values())),
        [g.flatten() for g in torch.autograd.grad(expected.square().sum(), gains)],
    )
