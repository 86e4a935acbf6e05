"""A tiny model of each family that `--gguf` writes, with a tokenizer of that family's kind.

The weights are large and uneven, and the settings far from their defaults, so that any part of a
conversion that is wrong or missing changes the result.
"""

import json
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEXTS = [
    "We'LL pay 12345 ducats,\n\n  my lord! It's getHTTPName at a.\n/b/c",
    "naïve Größe: 寿司 и хлеб 🙂\t<|im_end|>so",
]
# Only its combining marks tell Qwen 3.5's way of splitting from Qwen 2's.
WITH_MARKS = {"qwen3_5": ["नमस्ते दुनिया"]}
# These are as the families' `tokenizer.json` have them.
CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = O200K.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
# The first step of each tokenizer of bytes, and whether it takes whole words without merging.
BYTE_LEVEL = {
    "llama3": (pre_tokenizers.Split(Regex(CL100K), "isolated"), True),
    "cl100k": (pre_tokenizers.Split(Regex(CL100K), "removed", invert=True), False),
    "o200k": (pre_tokenizers.Split(Regex(O200K), "removed", invert=True), False),
    "tekken": (pre_tokenizers.Split(Regex(TEKKEN), "isolated"), True),
    "qwen2": (pre_tokenizers.Split(Regex(CL100K.replace("{1,3}", "")), "isolated"), False),
    "qwen3_5": (pre_tokenizers.Split(Regex(QWEN_3_5), "isolated"), False),
    "starcoder": (pre_tokenizers.Digits(individual_digits=True), False),
}
WITH_START = ("prefixed", "spaces", "llama3", "tekken")

SIZES = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.12}
TIED, NARROW = {"tie_word_embeddings": True}, {"head_dim": 16}


def rope(rope_type: str = "default", rope_theta: float = 1e3, **more: object) -> dict:
    return {"rope_type": rope_type, "rope_theta": rope_theta, **more}


def by_layer(full: dict) -> dict:
    return {"rope_parameters": {"full_attention": full, "sliding_attention": rope()}}


def layers(*kinds: str) -> dict:
    """Models with experts or a recurrent state have few layers, since each magnifies rounding."""
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


ORIGINAL = "original_max_position_embeddings"
LLAMA_3 = rope("llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = rope("yarn", factor=32.0, beta_fast=1.5, beta_slow=0.25, mscale=1.0, mscale_all_dim=1.0)
MINISTRAL = {"rope_parameters": YARN | {ORIGINAL: 32, "llama_4_scaling_beta": 0.3}}
LONG_ROPE = rope("longrope", partial_rotary_factor=0.75, short_factor=[1, 1.2, 1.5, 2, 3, 4])
LONG_ROPE |= {"long_factor": [2, 3, 5, 8, 13, 21], ORIGINAL: 256}
WINDOWED = {"sliding_window": 8, "query_pre_attn_scalar": 32}
GEMMA_3 = WINDOWED | by_layer(rope("linear", 1e5, factor=8.0))
GEMMA_4 = NARROW | by_layer(rope("proportional", 1e2, partial_rotary_factor=0.25))
GEMMA_4 |= {"global_head_dim": 32, "sliding_window": 8, "final_logit_softcapping": 3.0}
GEMMA_4 |= layers(*["sliding_attention", "full_attention"] * 3)
GEMMA_4_E = {
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA_4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_LARGE |= {"use_bidirectional_attention": "vision"}
GEMMA_4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_4_MOE |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
GEMMA_4_MOE |= layers("sliding_attention", "full_attention")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_3_5_SIZES = layers("linear_attention", "full_attention") | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": rope(
        partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True
    ),
}
GRANITE = NARROW | {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 0.8, "rope_parameters": rope()}
GRANITE_4 = GRANITE | {
    "shared_intermediate_size": 128,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}
ATTENTION = layers("attention", "attention") | {"position_embedding_type": "rope"}
MAMBA = layers("mamba", "attention", "mamba") | {"position_embedding_type": "nope"}
MAMBA |= {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
GRANITE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The text model's type, its tokenizer's kind, and what else is particular to it.
FAMILIES = {
    "llama2": ("llama", "prefixed", NARROW | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama3", TIED | {"rope_parameters": LLAMA_3 | {ORIGINAL: 32}}),
    "mistral": ("mistral", "tekken", {"sliding_window": None}),
    "ministral3": ("ministral3", "tekken", MINISTRAL),
    "smollm3": ("smollm3", "llama3", {}),
    "phi4": ("phi3", "cl100k", NARROW | {"rope_parameters": rope()}),
    "phi4-mini": ("phi3", "o200k", NARROW | TIED | {"rope_parameters": LONG_ROPE, ORIGINAL: 256}),
    "qwen2": ("qwen2", "qwen2", NARROW),
    "qwen3": ("qwen3", "qwen2", {"rope_parameters": rope(rope_theta=1e6)}),
    "qwen3-moe": ("qwen3_moe", "qwen2", EXPERTS | {"norm_topk_prob": True, "num_hidden_layers": 2}),
    "qwen3.5": ("qwen3_5_text", "qwen3_5", QWEN_3_5_SIZES | TIED),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        "qwen3_5",
        QWEN_3_5_SIZES | EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "gemma": ("gemma", "spaces", {}),
    "gemma2": ("gemma2", "spaces", WINDOWED | {"final_logit_softcapping": 3.0}),
    "gemma3-text": ("gemma3_text", "spaces", GEMMA_3),
    "gemma3": ("gemma3_text", "spaces", GEMMA_3),
    "gemma4": ("gemma4_text", "spaces", GEMMA_4 | GEMMA_4_E),
    "gemma4-moe": ("gemma4_text", "spaces", GEMMA_4 | GEMMA_4_LARGE | GEMMA_4_MOE),
    "gemma4-unified": ("gemma4_unified_text", "spaces", GEMMA_4 | GEMMA_4_LARGE),
    "granite3": ("granite", "starcoder", GRANITE | TIED),
    "granite4": ("granitemoehybrid", "cl100k", GRANITE_4 | ATTENTION),
    "granite4-moe": ("granitemoehybrid", "cl100k", GRANITE_4 | ATTENTION | GRANITE_EXPERTS),
    "granite4-h": ("granitemoehybrid", "cl100k", GRANITE_4 | MAMBA | TIED),
    "granite4-h-moe": ("granitemoehybrid", "cl100k", GRANITE_4 | MAMBA | GRANITE_EXPERTS),
}
TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
}
GEMMA_4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
# These come as a part of a multimodal model, of this type and with this tower.
MULTIMODAL = {
    "ministral3": ("mistral3", TOWER | {"model_type": "pixtral", "head_dim": 32}),
    "qwen3.5": ("qwen3_5", QWEN_TOWER),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN_TOWER),
    "gemma3": ("gemma3", TOWER | {"image_size": 224, "patch_size": 14}),
    "gemma4": ("gemma4", GEMMA_4_TOWER),
    "gemma4-moe": ("gemma4", GEMMA_4_TOWER),
}


def save_model(name: str, text: str, folder: Path) -> None:
    model_type, kind, particular = FAMILIES[name]
    (tokenizer := tokenizer_of(kind, text)).save_pretrained(folder)
    sizes = SIZES | particular | {"vocab_size": len(tokenizer)}
    if "hidden_size_per_layer_input" in sizes:
        sizes["vocab_size_per_layer_input"] = len(tokenizer)
    config, auto = AutoConfig.for_model(model_type, **sizes), AutoModelForCausalLM
    if name in MULTIMODAL:
        (whole, tower), auto = MULTIMODAL[name], AutoModelForImageTextToText
        tied = {"tie_word_embeddings": config.tie_word_embeddings}
        config = AutoConfig.for_model(whole, text_config=config, vision_config=tower, **tied)
    torch.manual_seed(0)
    model = auto.from_config(config)
    for key, vector in model.get_decoder().state_dict().items():
        if vector.dim() == 1:
            vector += 0.2 * torch.randn_like(vector)
        if key.endswith(("A_log", "dt_bias")):  # As they begin, a state is forgotten or never used.
            vector.normal_(-1, 1)
        if "gemma4" in model_type and ".k_norm." in key:  # This is all that scales its attention.
            vector *= 0.25
    model.save_pretrained(folder)


def load_model(folder: Path):
    is_multimodal = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def tokenizer_of(kind: str, text: str) -> PreTrainedTokenizerFast:
    """Train a small one that splits its text as the family's does."""
    special = ["<unk>", "<bos>", "<eos>"]
    core = (_byte_level if kind in BYTE_LEVEL else _sentencepiece)(kind, text, special)
    if kind in WITH_START:
        core.post_processor = TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>")


def _byte_level(kind: str, text: str, special: list[str]) -> Tokenizer:
    """Its merges are learned across the splits of `TEXTS`, so that a wrong split shows."""
    first, ignore_merges = BYTE_LEVEL[kind]
    core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(
        [*text.splitlines(), *[TEXTS[0], *WITH_MARKS.get(kind, [])] * 99], trainer
    )
    core.model.ignore_merges = ignore_merges
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "starcoder")
    core.pre_tokenizer = pre_tokenizers.Sequence([first, as_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(kind: str, text: str, special: list[str]) -> Tokenizer:
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=tokens, show_progress=False)
    words.train_from_iterator(text.split(), trainer)
    found = json.loads(words.to_str())["model"]
    merges = [tuple(pair) for pair in found["merges"]]
    core = Tokenizer(models.BPE(found["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if kind == "prefixed" else []
    core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    return core
