"""Files as people have them, and what cannot move between peft and this library."""

import copy
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import functional_reparam as fr
from functional_reparam.interop import from_peft, to_peft
from functional_reparam.interop._peft.config import (
    _NOT_IMPLEMENTED,
    _WITHOUT_EFFECT,
    Config,
    parse_config,
)
from tests.interop.peft_models import Zoo, edit_config, logits, saved_by_peft, trained

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LORA = fr.LoRA(2)


@pytest.fixture
def model():
    return Zoo().eval()


@pytest.fixture
def folder(model, tmp_path):
    saved_by_peft(model, tmp_path / "adapter", target_modules=["fc"], lora_alpha=5)
    return tmp_path / "adapter"


def output(model, folder):
    return logits(fr.reparametrize(model, *from_peft(model, folder)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, model, folder):
    expected = output(model, folder)
    options = json.loads((folder / CONFIG).read_text()) | {"base_model_name_or_path": "C:\\Zoë"}
    text = json.dumps(options, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode(encoding))
    assert torch.equal(output(model, str(folder)), expected)


def test_a_config_in_a_code_page_is_refused(model, folder):
    (folder / CONFIG).write_text('{"base_model_name_or_path": "Zoë"}', "cp1252")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        output(model, folder)


def test_unknown_fields_change_nothing(model, folder):
    expected = output(model, folder)
    edit_config(folder, r=2.0, use_future=False, future_config=None, rank_pattern=None)
    assert torch.equal(output(model, folder), expected)
    edit_config(folder, lora_aplha=32)
    with pytest.warns(UserWarning, match=r"unknown fields \['lora_aplha'\]"):
        assert torch.equal(output(model, folder), expected)


def test_dropout_that_a_layer_cannot_apply_is_kept_and_raises_in_training(tmp_path):
    class Own(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    model = torch.nn.Sequential(Own(5, 2))
    theirs = saved_by_peft(model, tmp_path, target_modules=["0"], lora_dropout=0.3)
    with pytest.raises(RuntimeError, match="dropout to 0"):
        output(model, tmp_path)
    assert_close(output(model.eval(), tmp_path), logits(theirs))


def test_every_option_of_peft_has_been_judged():
    judged = {field.name for field in dataclasses.fields(Config)}
    judged |= {*_NOT_IMPLEMENTED.split(), *_WITHOUT_EFFECT.split()}
    assert {name for name, value in peft.LoraConfig().to_dict().items() if value} <= judged


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("peft_type", "LOHA"),
        ("peft_type", None),
        ("layer_replication", [[0, 1]]),
        ("alora_invocation_tokens", [0]),
        ("use_qalora", True),
        ("init_lora_weights", "corda"),
        ("init_lora_weights", "loftq"),
        ("r", 0),
        ("r", "2"),
        ("r", None),
        ("lora_alpha", None),
        ("lora_alpha", float("nan")),
        ("lora_alpha", "5,0"),
        ("use_rslora", "false"),
        ("bias", "some"),
        ("alpha_pattern", {"(fc": 1}),
        ("rank_pattern", {"fc": 1.5}),
        ("modules_to_save", "head"),
    ],
)
def test_an_option_is_refused_by_name(name, value, model, folder):
    edit_config(folder, **{name: value})
    with pytest.raises(ValueError, match=rf"adapter_config\.json has {name}="):
        from_peft(model, folder)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text("(h.*[\\|0", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("h(", max_size=2), inner),
    max_leaves=3,
)


@given(
    st.dictionaries(st.sampled_from([f.name for f in dataclasses.fields(Config)]), JSON, max_size=2)
)
def test_any_config_is_usable_or_refused(options):
    base = {"peft_type": "LORA", "target_modules": ["fc"], "layers_to_transform": 0}
    try:
        config, _ = parse_config(base | options, "the file")
    except ValueError as error:
        assert any(f"the file has {name}=" in str(error) for name in options)
    else:
        assert fr.LoRA(config.rank_of("a.h.0.fc"), config.alpha_of("a.h.0.fc")).rank >= 1
        assert config.targets("a.h.0.fc") in (True, False, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 4}, r"shape \(2, 16\) .* \(4, 16\) is expected\. Check r and rank_pattern"),
        ({"use_dora": True}, r"lacks 'block\.fc\.lora_magnitude_vector'"),
        ({"modules_to_save": ["norm"]}, r"lacks 'norm\.weight'"),
        ({"target_modules": ["block.fc"]}, "adapts 'fc', which target_modules"),
        ({"exclude_modules": "block.*"}, r"adapts 'block\.fc', which target_modules"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors(changes, message, model, folder):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        from_peft(model, folder)


def test_tensors_that_the_config_does_not_explain(model, tmp_path):
    saved_by_peft(model, tmp_path, target_modules=["fc"], use_dora=True)
    edit_config(tmp_path, use_dora=False)
    with pytest.raises(ValueError, match="lora_magnitude_vector', which belongs neither"):
        from_peft(model, tmp_path)


def test_another_model(model, folder):
    model.more = nn.ModuleDict({"fc": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match=r"no factors for 'more\.fc'"):
        from_peft(model, folder)
    with pytest.raises(ValueError, match=r"not a submodule of Sequential\. Did you mean '0\."):
        from_peft(nn.Sequential(model), folder)
    with pytest.raises(ValueError, match="already holds peft's layers"):
        from_peft(peft.PeftModel.from_pretrained(Zoo(), folder), folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (CONFIG, lambda data: data[:40], "is not valid JSON"),
        (CONFIG, lambda data: b"", "is not valid JSON"),
        (CONFIG, lambda data: b"[]", "must hold a JSON object"),
        (WEIGHTS, lambda data: data[:-4], "is damaged"),
        (WEIGHTS, lambda data: b"", "is damaged"),
        (WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS"),
        (WEIGHTS, lambda data: safetensors.torch.save({}), "has no LoRA factors"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message, model, folder):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=f"{file} {message}"):
        from_peft(model, folder)


def test_a_wrong_path(model, folder):
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*adapter\?"):
        from_peft(model, folder.parent)
    with pytest.raises(FileNotFoundError, match="Nothing is downloaded"):
        from_peft(model, folder / "someone" / "adapter")
    with pytest.raises(NotADirectoryError, match="Pass the folder"):
        from_peft(model, folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match="Copy it there"):
        from_peft(model, folder)


def test_loaded_tensors_outlive_their_file(model, folder):
    originals, transforms = from_peft(model, folder)
    expected = logits(fr.reparametrize(model, originals, transforms))
    with (folder / WEIGHTS).open("rb+") as stream:
        stream.write(bytes((folder / WEIGHTS).stat().st_size))
    assert torch.equal(logits(fr.reparametrize(model, originals, transforms)), expected)


@pytest.mark.parametrize(
    ("layer", "target", "message"),
    [
        (nn.Conv1d(4, 4, 1, groups=2), "0", "groups=2"),
        (nn.Embedding(4, 4, max_norm=1.0), "0", "max_norm"),
        (nn.MultiheadAttention(4, 2), "out_proj", "no effect in peft"),
    ],
)
def test_layers_on_which_peft_computes_something_else(layer, target, message, tmp_path):
    model = nn.Sequential(layer)
    saved_by_peft(model, tmp_path, target_modules=[target])
    with pytest.raises(ValueError, match=message):
        from_peft(model, tmp_path)


def test_attention_that_peft_would_transpose(model, tmp_path):
    saved_by_peft(model, tmp_path, target_modules=["attention"], fan_in_fan_out=True)
    with pytest.raises(ValueError, match="With fan_in_fan_out"):
        from_peft(model, tmp_path)
    model.fc = Conv1D(5, 5)
    names = ["attention.in_proj_weight", "attention.out_proj.weight", "fc.weight"]
    transforms = dict.fromkeys(names, LORA)
    with pytest.raises(ValueError, match="With fan_in_fan_out"):
        to_peft(model, trained(model, transforms), transforms, tmp_path)


@pytest.mark.parametrize(
    ("transforms", "also", "message"),
    [
        (
            {"fc.weight": (LORA, fr.Mask())},
            [],
            r"cannot express LoRA.* -> Mask\(\) on 'fc\.weight'",
        ),
        ({"fc.weight": (fr.Mask(), LORA)}, [], "cannot express Mask"),
        ({"fc.weight": LORA, "head.weight": fr.IA3()}, [], "both LoRA and IA3"),
        ({"fc.weight": LORA, "head.weight": fr.DoRA(2)}, [], "both LoRA and DoRA"),
        ({"fc.weight": fr.LoRA(2, layout=fr.Layout(1, 0))}, [], "reads the layer's layout"),
        ({}, [], "no adapter to save"),
        ({"attention.in_proj_weight": LORA}, [], "only together"),
        ({"attention.out_proj.weight": LORA}, [], "only together"),
        ({"fc.weight": LORA}, ["fc.weight"], r"base weights 'fc\.weight' are trained"),
        ({"block.head.weight": LORA}, ["head.weight"], r"'block\.head' whole, which holds an ad"),
    ],
)
def test_what_peft_cannot_express(transforms, also, message, model, folder):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        to_peft(model, trained(model, transforms, also), transforms, folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (nn.Linear(2, 2), "weight", "submodules only"),
        (nn.Sequential(nn.GRU(2, 2)), "0.weight_hh_l0", "peft adapts only"),
        (nn.Sequential(nn.ConvTranspose1d(2, 2, 1)), "0.weight", "peft adapts only"),
        (nn.Sequential(nn.Conv1d(2, 2, 1, groups=2)), "0.weight", "groups=2"),
        (nn.Sequential(nn.MultiheadAttention(2, 1, kdim=3)), "0.q_proj_weight", "kdim"),
        (nn.Sequential(*[nn.Linear(2, 2)] * 2), "0.weight", "is tied to '1.weight'"),
    ],
)
def test_layers_that_peft_does_not_adapt(model, name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        to_peft(model, fr.init(model, {name: LORA}), {name: LORA}, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_trained_tensors_with_no_place_in_the_file(model, tmp_path):
    model.offset = nn.Parameter(torch.zeros(2))
    model.head.register_buffer("cache", torch.zeros(2), persistent=False)
    transforms = {"fc.weight": LORA}
    with pytest.raises(ValueError, match=r"'offset', peft would have to save the root"):
        to_peft(model, trained(model, transforms, ["offset"]), transforms, tmp_path)
    with pytest.raises(ValueError, match=r"'head\.cache' changed"):
        to_peft(model, trained(model, transforms, ["head.cache"]), transforms, tmp_path)
    with pytest.raises(ValueError, match="task_type must be one of"):
        to_peft(model, trained(model, transforms), transforms, tmp_path, task_type="causal")


def test_dora_of_a_zero_row_is_refused(model, tmp_path):
    model.fc.weight.data[1] = 0
    transforms = {"fc.weight": fr.DoRA(2)}
    with pytest.raises(ValueError, match="peft's DoRA gives NaN"):
        to_peft(model, fr.init(model, transforms), transforms, tmp_path)


@pytest.mark.parametrize("failing", ["save_file", "fsync", "replace"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_keeps_the_old_adapter(failing, error, model, folder, monkeypatch):
    owner = safetensors.torch if failing == "save_file" else os
    real, before = getattr(owner, failing), contents(folder)

    def fail(*args, **kwargs):
        if failing != "replace" or Path(args[0]).name == WEIGHTS:
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, failing, fail)
    transforms = {"head.weight": LORA}
    with pytest.raises(error):
        to_peft(model, trained(model, transforms), transforms, folder)
    assert contents(folder) == before


def test_a_kill_between_renames_never_mixes_two_adapters(model, folder, monkeypatch):
    transforms = dict.fromkeys(["fc.weight", "block.fc.weight"], fr.LoRA(2, alpha=1))
    originals, old = trained(model, transforms), output(model, folder)
    real, moments = os.replace, []

    def replace(source, target):
        real(source, target)
        moments.append(shutil.copytree(folder, folder.parent / str(len(moments))))

    monkeypatch.setattr(os, "replace", replace)
    to_peft(model, originals, transforms, folder)
    new = output(model, folder)
    assert [(moment / CONFIG).exists() for moment in moments] == [False, False, True]
    assert not torch.equal(new, old)

    moments.clear()  # With an unchanged config, every moment has a whole adapter.
    shutil.rmtree(folder.parent / "0"), shutil.rmtree(folder.parent / "1")
    to_peft(model, originals, transforms, folder)
    assert [torch.equal(output(model, moment), new) for moment in moments] == [True, True]
    assert sorted(contents(folder)) == ["README.md", CONFIG, WEIGHTS]
    assert (folder / WEIGHTS).stat().st_mode == (folder / "README.md").stat().st_mode


def test_neither_peft_nor_transformers_is_imported(folder):
    script = (
        "import sys, functional_reparam as fr; from torch import nn\n"
        "model, transforms = nn.Sequential(nn.Linear(2, 2)), {'0.weight': fr.LoRA(1)}\n"
        "fr.interop.to_peft(model, fr.init(model, transforms), transforms, sys.argv[1])\n"
        "fr.interop.from_peft(model, sys.argv[1])\n"
        "assert not {'peft', 'transformers'} & set(sys.modules)"
    )
    root = Path(fr.__file__).parent.parent
    subprocess.run([sys.executable, "-c", script, str(folder)], check=True, cwd=root)


def test_a_parent_that_reads_the_weight_on_its_fast_path_is_refused(tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).requires_grad_(False)
    transforms = {"linear1.weight": LORA}
    with pytest.raises(ValueError, match=r"reads the weight of 'linear1'.*Leave those"):
        to_peft(
            model, fr.init(model, transforms), transforms, tmp_path, example=torch.ones(1, 2, 4)
        )


@pytest.mark.parametrize(
    "field",
    [
        {"init_lora_weights": "pissa_niter_4"},
        {"use_future": True},
        {"future_config": [1]},
        {"gain": 2, "peft_version": "0.23.0"},
    ],
)
def test_options_that_may_mean_another_model_are_refused(field, tmp_path):
    model, transforms = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False), {"0.weight": LORA}
    to_peft(model, fr.init(model, transforms), transforms, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | field))
    with pytest.raises(ValueError, match=next(iter(field))):
        from_peft(model, tmp_path)


def test_a_layer_that_trains_on_the_modules_own_memory_is_saved(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).requires_grad_(False)
    base, transforms, x = copy.deepcopy(model), {"0.weight": LORA}, torch.ones(1, 4)
    params, buffers = fr.init(model, transforms, copy=False)
    params["1.weight"] = buffers.pop("1.weight").add_(1).requires_grad_()
    to_peft(model, (params, buffers), transforms, tmp_path)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(x), model(x))


def test_a_layer_whose_key_transformers_would_garble(tmp_path, monkeypatch):
    """The dot in such a rule matches any letter, so it also rewrites the present name."""
    from transformers import LlamaConfig, LlamaModel, conversion_mapping, core_model_loading

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = LlamaModel(LlamaConfig(num_hidden_layers=1, **sizes)).requires_grad_(False)
    rules = [core_model_loading.WeightRenaming("0.ml.", "0.mlp.")]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: rules)
    transforms = {"layers.0.self_attn.q_proj.weight": LORA}
    to_peft(model, fr.init(model, transforms), transforms, tmp_path)
    transforms = {"layers.0.mlp.up_proj.weight": LORA}
    with pytest.raises(ValueError, match=r"would drop 'layers\.0\.mlp\.up_proj"):
        to_peft(model, fr.init(model, transforms), transforms, tmp_path)
