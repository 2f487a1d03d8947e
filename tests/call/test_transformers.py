"""Small random transformers models of several families."""

import pytest
import torch
import transformers as hf
from torch.func import grad, vmap
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam._call.writes import find_writes
from functional_reparam._modules.survey import Survey
from tests.oracle import Pruned, score, snapshot

TOKENS = torch.arange(3, 13).view(2, 5)
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
FAMILIES = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(
                vocab_size=20,
                n_positions=16,
                n_embd=16,
                n_layer=2,
                n_head=2,
                bos_token_id=0,
                eos_token_id=1,
            )
        ),
        {"input_ids": TOKENS},
    ),
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, num_key_value_heads=1, **SMALL)),
        {"input_ids": TOKENS},
    ),
    "bert": (
        lambda: hf.BertForMaskedLM(
            hf.BertConfig(vocab_size=20, max_position_embeddings=8, **SMALL)
        ),
        {"input_ids": TOKENS, "attention_mask": (TOKENS < 12).long()},
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=20,
                d_model=16,
                d_kv=8,
                d_ff=16,
                num_layers=2,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SMALL)),
        {"pixel_values": torch.arange(384.0).sin().view(2, 3, 8, 8)},
    ),
}
EACH = pytest.mark.parametrize("family", FAMILIES)


@EACH
def test_training_with_repeated_hidden_states(family):
    build, inputs = FAMILIES[family]
    case = Pruned(build)
    for _ in range(2):
        case.check(**inputs, output_hidden_states=True, tolerance=1e-4)


@EACH
def test_a_module_that_has_installed_its_hooks_already(family):
    build, inputs = FAMILIES[family]
    case = Pruned(build)
    case.module(**inputs, output_hidden_states=True)
    case.check(**inputs, output_hidden_states=True, tolerance=1e-4)


@EACH
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    build, inputs = FAMILIES[family]
    case = Pruned(build)
    for model in (case.module, case.plain):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    case.check(**inputs, tolerance=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_generate(family):
    case = Pruned(lambda: FAMILIES[family][0]().eval())
    case.module = fr.skeleton(case.module)
    before = snapshot(case.module)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found = case.net(method="generate")(TOKENS, **options)
    expected = case.plain.generate(TOKENS, **options)
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    assert snapshot(case.module) == before


@pytest.mark.parametrize("family", ["gpt2", "llama", "vit"])
def test_per_sample_gradients(family):
    build, inputs = FAMILIES[family]
    case, (batch,) = Pruned(lambda: build().eval()), inputs.values()
    found = vmap(grad(lambda p, x: score(case.net(p)(x[None]).logits)), (None, 0))(
        case.params, batch
    )
    expected = case.plain_gradients(score(case.plain(batch[1:]).logits))
    assert_close({key: value[1] for key, value in found.items()}, expected, atol=1e-3, rtol=1e-3)


def test_compile():
    case = Pruned(lambda: FAMILIES["gpt2"][0]().eval())
    net = case.net()
    compiled = torch.compile(
        lambda x: net(x, use_cache=False).logits, fullgraph=True, backend="eager"
    )
    assert_close(compiled(TOKENS), case.plain(TOKENS).logits)


def test_a_materialised_model_saves_and_loads(tmp_path):
    case = Pruned(lambda: FAMILIES["gpt2"][0]().eval())
    folded = fr.materialize(case.module, (case.params, case.buffers), case.transforms)
    assert folded.config is folded.transformer.config is not case.module.config
    folded.save_pretrained(tmp_path)
    loaded = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_close(loaded(TOKENS).logits, case.plain(TOKENS).logits)


@EACH
@pytest.mark.parametrize("method", [None, "generate"])
def test_no_parameter_is_copied_for_fear_of_a_write(family, method):
    assert find_writes(Survey(FAMILIES[family][0]()), method).parameters == {}
