"""The model families that we write, and what llama.cpp must be told of each."""

from typing import Any, NamedTuple

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor

from cloud_agents.errors import ConfigError


class Family(NamedTuple):
    """llama.cpp's Llama rotates neighbours where transformers rotates halves: it is `interleaved`.

    Gemma's norms multiply by one more than their weights.
    """

    name: str
    interleaved: bool = False

    @property
    def is_gemma(self) -> bool:
        return self.name.startswith("gemma")


FAMILIES = {
    "llama": Family("llama", interleaved=True),
    "mistral": Family("llama", interleaved=True),
    "smollm3": Family("smollm3", interleaved=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "gemma": Family("gemma"),
    "gemma2": Family("gemma2"),
    "gemma3_text": Family("gemma3"),
}
# llama.cpp fixes these. Every so many layers, one sees all tokens, or one has no rotation.
FULL_ATTENTION_EVERY, NO_ROPE_EVERY = {"gemma2": 2, "gemma3": 6}, 4
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def unknown(what: str) -> ConfigError:
    return ConfigError(
        f"--gguf does not know {what}. It writes Llama, Mistral, SmolLM, Qwen and Gemma.\n"
        "Export without --gguf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
    )


def family_of(config: Any) -> Family:
    """Return it, unless the config has something that the file would silently lose."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise unknown(f"the architecture {config.model_type}")
    layers, rope = range(1, config.num_hidden_layers + 1), rope_of(config)
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    as_usual = {
        f"the activation {activation}": activation
        in (("gelu_pytorch_tanh",) if family.is_gemma else ("silu",)),
        f"the rope_type {rope['rope_type']}": rope["rope_type"] in ("default", "linear")
        or (rope["rope_type"], family.name) == ("llama3", "llama"),
        "a partial_rotary_factor": rope.get("partial_rotary_factor", 1) == 1,
        "bidirectional attention": not getattr(config, "use_bidirectional_attention", False),
    }
    if every := FULL_ATTENTION_EVERY.get(family.name):
        is_27b = len(layers) == LAYERS_OF_27B[family.name]
        scale = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        kinds = ["sliding_attention" if n % every else "full_attention" for n in layers]
        as_usual["these layer_types"] = list(config.layer_types) == kinds
        as_usual["this query_pre_attn_scalar"] = config.query_pre_attn_scalar == scale
        caps = config.attn_logit_softcapping, config.final_logit_softcapping
        as_usual["these caps"] = all(caps) if family.name == "gemma2" else not caps[0]
    if family.name == "smollm3":
        rotated = [int(n % NO_ROPE_EVERY > 0) for n in layers]
        as_usual["these no_rope_layers"] = list(config.no_rope_layers)[: len(layers)] == rotated
    for what, holds in as_usual.items():
        if not holds:
            raise unknown(f"{config.model_type} with {what}")
    return family


def rope_of(config: Any) -> dict[str, Any]:
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def describe(writer: GGUFWriter, family: Family, config: Any) -> None:
    rope, head, window = rope_of(config), head_size(config), getattr(config, "sliding_window", None)
    context = config.max_position_embeddings
    if family.name in FULL_ATTENTION_EVERY:
        writer.add_sliding_window(config.sliding_window)
    elif window and getattr(config, "use_sliding_window", True):
        context = min(context, window)  # llama.cpp would let these models see beyond their window.
    writer.add_context_length(context)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if family.name == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    if cap := getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(cap)


def converted(family: Family, config: Any, name: str, values: Tensor) -> Tensor:
    if family.is_gemma and name.endswith("norm.weight"):
        return values.float() + 1
    if family.interleaved and (".q_proj." in name or ".k_proj." in name):
        halves = values.unflatten(0, (-1, 2, head_size(config) // 2))
        return torch.reshape(halves.transpose(1, 2), values.shape)
    return values


def rope_factors(config: Any) -> Tensor | None:
    """Return by how much Llama 3 slows each frequency, which the file holds as a tensor."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, head = rope_of(config), head_size(config)
    if rope["rope_type"] != "llama3":
        return None
    plain = rope["rope_theta"] ** (-torch.arange(0, head, 2) / head)
    factors: Tensor = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return factors
