"""A tiny config of any model type, made by shrinking its default one by the names of its keys."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY, LAYERS = 320, 4
DEPTH = r"(num_|n_)?((hidden|decoder|encoder|transformer)_)?(layers?|blocks)|depth"
KEY_HEADS = r".*(key_value|kv)_heads?.*|.*heads?_kv|num_query_groups"
# The first pattern that a key matches gives its value, unless the default is smaller.
COUNTS = {
    r"vocab_size.*|(src|tgt|text|unpadded)_vocab_size|.*hash.*vocab": VOCABULARY,
    r".*experts_per_tok.*|(moe_)?top_?k(_experts)?|moe_k|num_selected_experts": 2,
    r"n_group|topk_group|num_expert_groups|(mamba_)?n_?groups|num_nextn_predict_layers": 1,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|num_kv_shared_layers": 1,
    r"(moe_)?(n|num)_(local_|routed_)?experts|zero_expert_num": 4,
    r".*(intermediate|ffn|mlp|inner|ff)_?(hidden_)?(size|dim).*|d_ff|dff|n_inner|d_inner": 64,
    r".*(sliding_window|attention_window|window_size|attention_chunk_size)(_size)?": 16,
    r"(mamba_)?chunk_size|.*(state_size|d_state|ssm_state)": 16,
}
WIDTHS = {
    r"rotary_dim": 8,
    r"qk_head_dim|attention_head_dim": 32,
    r"mamba_d_ssm|attention_hidden_size": 128,
    r"(mamba_(n|num)_heads|n_mamba_heads)": 8,
    KEY_HEADS: 2,
    r".*heads|n_head|.*head_num": 4,
    r".*head_(dim|size)|.*d_head|d_kv|kv_channels|.*headdim|dim_head|query_pre_attn_scalar": 16,
    r".*lora_rank|hidden_size_per_layer_input": 16,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|width).*": 64,
    r"n_embd|emb_dim|dim|.*proj(ection)?_dims?|codebook_dim|base_channels": 64,
}
# What no name tells: sizes that depend on each other, and defaults that cannot be built.
UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "sliding_window": 16}
UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "vocabulary_map": {"<image>": 300}}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 1e4}
PARTICULAR: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [64, 64],
    },
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2"},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp_text": {f"indexer_{key}": 4 for key in ("n_heads", "budget", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note_text": {"per_layer_config": {}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"layer_types": ALTERNATING, "num_kv_shared_layers": 2},
    "gemma4_text": {"layer_types": ALTERNATING, "num_kv_shared_layers": 2},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mistral_large4_text": {"kv_source_layers": [0, 1, 2, 3], "indexer_types": ["full"] * 4},
    "mistral4": {
        "head_dim": 16,
        "rope_parameters": ROPE
        | {
            "llama_4_scaling_beta": 0.1,
            "original_max_position_embeddings": 64,
        },
    },
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
}


def tiny_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    """Yield ever milder attempts. The last ones keep the model's width."""
    kind = CONFIG_MAPPING[model_type]
    for rules in (COUNTS | WIDTHS, COUNTS | WIDTHS | {KEY_HEADS: 4}, COUNTS):
        for layers in (LAYERS, 2):
            with suppress(Exception):
                yield kind(**_shrunk(kind().to_dict(), rules, layers))


def _shrunk(values: dict[str, Any], rules: dict[str, int], layers: int) -> dict[str, Any]:
    depth = next((v for k, v in values.items() if re.fullmatch(DEPTH, k) and type(v) is int), 0)
    found = {}
    for number, (key, value) in enumerate(values.items()):
        if isinstance(value, dict) and not re.search("rope|label|2id|_dict$|per_layer", key):
            value = _shrunk(value, rules, layers)
        elif isinstance(value, list) and len(value) == depth > layers:
            value = _varied(value, layers)
        elif type(value) is int and re.search(r"token_id$|_idx$|_index$", key):
            value = value if value < VOCABULARY else 260 + number % 60
        elif type(value) is int:
            limits = (v for k, v in ({DEPTH: layers} | rules).items() if re.fullmatch(k, key))
            value = min(value, next(limits, value))
        found[key] = _otherwise(key, value)
    found.pop("per_layer_config", None)
    if "is_decoder" in found and "add_cross_attention" in found:
        found["is_decoder"] = True
    if "rope_parameters" in found and KEY_HEADS in rules:
        found["rope_parameters"] = _rope(found)
    return found | PARTICULAR.get(values.get("model_type", ""), {})


def _otherwise(key: str, value: Any) -> Any:
    if value is None:
        return UNSET.get(key)
    if isinstance(value, list) and key.endswith("token_id"):
        return [min(each, VOCABULARY - 1) for each in value]
    if isinstance(value, list) and key == "vision_feature_layer":
        return [0, 1]
    return 0.0 if isinstance(value, float) and re.search("drop|jitter", key) else value


def _varied(by_layer: list[Any], layers: int) -> list[Any]:
    """Keep the first layers, and end with one of a kind that they lack."""
    first = by_layer[:layers]
    other = next((each for each in by_layer if each not in first), None)
    return first if other is None else [*first[:-1], other]


def _rope(values: dict[str, Any]) -> Any:
    """Divide a small head's frequencies among an image's axes."""
    rope = values["rope_parameters"]
    if not rope or "rope_theta" not in rope:
        return rope
    half = int(16 * rope.get("partial_rotary_factor", 1)) // 2
    return rope | {"mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
