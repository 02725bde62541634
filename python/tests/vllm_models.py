"""Small models with random weights, one for each kind of cache, and prompts for them."""

import random

VOCABULARY = 384
# Three ranks can share each of these sizes.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 192,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    # So large that every token of a prompt bears on what follows.
    "initializer_range": 0.15,
}
KINDS = {
    "full": ("llama", {}),
    "one head": ("llama", {"num_key_value_heads": 1}),
    "windows": (
        "llama",
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 64},
    ),
    "recurrent": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"] * 2,
            "block_auto_adjust_ff_dim": False,
            "conv_dim": 192,
            "block_dim": 192,
            "block_ff_dim": 192,
        },
    ),
    "latent": (
        "deepseek_v2",
        {"num_key_value_heads": 6, "first_k_dense_replace": 4, "q_lora_rank": None},
    ),
}


def save(kind, folder, seed=0):
    import torch
    import transformers

    family, fields = KINDS[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def prompt(length):
    """One that no server has seen."""
    return random.choices(range(3, VOCABULARY), k=length)
