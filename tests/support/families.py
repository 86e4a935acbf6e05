"""Tiny models of the families that we test."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cloud_agents.data import load_tokenizer

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "gpt2": {
        "n_layer": 2,
        "n_embd": 64,
        "n_head": 4,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "bloom": {"n_layer": 2, "hidden_size": 64, "n_head": 4},
    "gpt_neox": SIZES,
    "llama": SIZES,
    "qwen2": SIZES | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": SIZES | {"head_dim": 16},
    "mistral": SIZES | {"sliding_window": 8},
    "phi3": SIZES | {"sliding_window": 8},
    "smollm3": SIZES | {"no_rope_layer_interval": 2},
    "olmo2": SIZES,
    "qwen3_moe": SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"router_aux_loss_coef": 0.0, "use_sliding_window": True, "sliding_window": 8},
    "gemma": SIZES | {"head_dim": 16},
    # Caps so low, and scales so far from 1, that leaving one out would show.
    "gemma2": SIZES | {"head_dim": 16, "final_logit_softcapping": 0.5, "sliding_window": 8},
    "gemma3_text": SIZES | {"head_dim": 16, "final_logit_softcapping": 0.5, "sliding_window": 8},
    "gemma4_text": SIZES
    | {"head_dim": 16, "global_head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 0.5}
    | {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 8},
    "granite": SIZES | {"logits_scaling": 4.0},
    "cohere": SIZES | {"logit_scale": 0.25},
    "mamba2": {"num_hidden_layers": 1, "hidden_size": 64, "num_heads": 8, "head_dim": 16}
    | {"n_groups": 1, "state_size": 8, "chunk_size": 16},
    "mixtral": SIZES | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "deepseek_v3": SIZES
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 8},
}


def saved(folder, family, **changes):
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES[family] | tokens | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder).train()
