"""Tiny random models of transformers' architectures, and padded batches for them."""

import torch
import transformers as hf

VOCABULARY, WIDTH, HEADS, SIDE, CLASSES = 64, 32, 4, 32, 3
KINDS = {
    "causal": hf.AutoModelForCausalLM,
    "masked": hf.AutoModelForMaskedLM,
    "seq2seq": hf.AutoModelForSeq2SeqLM,
    "image": hf.AutoModelForImageClassification,
}
# Each size, and what the configurations call it.
_SPELLINGS = [
    (VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size"),
    (WIDTH, "hidden_size n_embd d_model dim emb_dim embedding_size pooler_hidden_size lru_width"),
    (WIDTH, "intermediate_size n_inner d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim"),
    (WIDTH, "d_inner dff ffn_hidden_size word_embed_proj_dim attention_hidden_size"),
    (WIDTH, "input_embedding_size output_embedding_size intermediate_size_mlp"),
    (WIDTH, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (2, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers"),
    (2, "num_decoder_layers num_encoder_layers num_experts_per_tok"),
    (HEADS, "num_attention_heads n_head n_heads num_heads num_key_value_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads"),
    (HEADS, "num_encoder_attention_heads num_decoder_attention_heads"),
    (4, "num_experts num_local_experts n_routed_experts"),
    (WIDTH // HEADS, "head_dim d_kv d_head rotary_dim kv_channels"),
    (8, "v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank patch_size"),
    (1, "first_k_dense_replace n_group topk_group n_shared_experts"),
    (128, "max_position_embeddings n_positions max_seq_len"),
    (SIDE, "image_size"),
    (0, "pad_token_id pad_index"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
]
_SMALL = {name: size for size, names in _SPELLINGS for name in names.split()}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_WINDOWS = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}
_MAMBA = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 4}
# What the sizes above do not cover.
_OPTIONS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": _MAMBA,
    "longformer": {"attention_window": 4},
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "funnel": {"block_sizes": [1, 1]},
    "xmod": {"default_language": "en_XX"},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "resnet": _STAGES,
    "regnet": _STAGES | {"groups_width": 4},
    "bit": _STAGES | {"num_groups": 2},
    "convnext": _STAGES | {"patch_size": 4},
    "convnextv2": _STAGES | {"patch_size": 4},
    "poolformer": _STAGES,
    "segformer": _STAGES | {"num_attention_heads": [1, 1, 2, 2]},
    "pvt": _STAGES | {"num_attention_heads": [1, 1, 2, 2]},
    "swin": _WINDOWS,
    "swinv2": _WINDOWS,
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilenet_v2": {"depth_multiplier": 0.1},
}
# The architectures without sub-configurations that these sizes make tiny, and that run in a loop.
_NAMES = {
    "seq2seq": """
        bart bigbird_pegasus blenderbot blenderbot-small fsmt longt5 m2m_100 marian mbart mt5 mvp
        nllb-moe pegasus pegasus_x plbart prophetnet seamless_m4t seamless_m4t_v2
        switch_transformers t5 umt5
    """,
    "masked": """
        albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert
        electra ernie esmc eurobert flaubert fnet funnel gte ibert jina_embeddings_v3 layoutlm
        longformer megatron-bert mobilebert modernbert mpnet mra nomic_bert nystromformer rembert
        roberta roberta-prelayernorm roformer squeezebert tapas ultrabert xlm xlm-roberta
        xlm-roberta-xl xmod yoso
    """,
    "causal": """
        afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 beam bert-generation biogpt bitnet
        bloom codegen cohere cohere2 cohere2_moe ctrl cwm deepseek_v2 deepseek_v3 deepseek_v32
        diffllama doge dots1 dots3_note_text ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe
        falcon falcon_mamba flex_olmo flint gemma gemma2 gemma3_text gemma4_unified_text glm glm4
        glm4_moe glm4_moe_lite glm_moe_dsa gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox
        gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
        granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax
        internlm3 iquestcoder jais2 jetmoe kolibri1 laguna lara_mini lfm2 lfm3 llama llama4_text
        mamba mamba2 mellum minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral
        ministral3 mistral mixtral modernbert-decoder nanochat nemotron olmo olmo2 olmo3
        olmo_hybrid olmoe openai-gpt opt param2moe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3
        qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 trocr
        vaultgemma whisper xglm xlnet youtu
    """,
    "image": """
        beit bit convnext convnextv2 data2vec-vision dinov2 dinov2_with_registers ijepa
        mobilenet_v1 mobilenet_v2 poolformer pvt regnet resnet segformer swin swinv2 vit vit_msn
    """,
}
ARCHITECTURES = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def build(name):
    """The model in eval mode. The same seed gives the same weights."""
    kind = ARCHITECTURES[name]
    defaults = hf.AutoConfig.for_model(name).to_dict()
    small = {k: v for k, v in _SMALL.items() if type(defaults.get(k, "")) in (int, type(None))}
    if kind == "seq2seq":
        small["decoder_start_token_id"] = 1
    if kind == "image":
        small["num_labels"] = CLASSES
    config = hf.AutoConfig.for_model(name, **small | _OPTIONS.get(name, {}))
    return KINDS[kind].from_config(config, dtype=torch.float32).eval()


def batch(name, lengths=(6, 6, 4, 3)):
    """Keywords with a row for each length. Text is padded, and its labels are -100 there."""
    kind = ARCHITECTURES[name]
    if kind == "image":
        images = torch.randn(len(lengths), 3, SIDE, SIDE)
        return {"pixel_values": images, "labels": torch.randint(CLASSES, (len(lengths),))}
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, VOCABULARY, is_real.shape)
    return {
        "input_ids": tokens * is_real,
        "attention_mask": is_real.long(),
        "labels": torch.where(is_real, tokens, -100),
    }
