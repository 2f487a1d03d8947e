import torch

import functional_reparam as fr

STACKED = fr.Layout(1, 2)
SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def mixtral(implementation):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(1)
    config = MixtralConfig(**SMALL, num_local_experts=4, experts_implementation=implementation)
    return MixtralForCausalLM(config).eval()


def tokens_by_expert(model, ids):
    """What the router of the first layer sends to each expert."""
    seen, experts = [], model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: seen.extend(args)), torch.no_grad():
        model(ids)
    return [seen[0][(seen[1] == expert).any(1)] for expert in range(4)]
