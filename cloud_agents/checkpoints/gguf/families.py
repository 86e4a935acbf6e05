"""The model families that we write, and what llama.cpp must be told of each."""

from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor

from cloud_agents.errors import ConfigError

# These are llama.cpp's names for the model types.
NAMES = {
    "llama": "llama",
    "mistral": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
}
INTERLEAVED = ("llama", "smollm3")  # llama.cpp rotates neighbours, and transformers halves.
# llama.cpp fixes these. Every so many layers, one sees all tokens, or one has no rotation.
FULL_ATTENTION_EVERY, NO_ROPE_EVERY = {"gemma2": 2, "gemma3": 6}, 4
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def unknown(what: str) -> ConfigError:
    return ConfigError(
        f"--gguf does not know {what}. It writes Llama, Mistral, SmolLM, Qwen and Gemma.\n"
        "Export without --gguf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
    )


class Family:
    """This is a config as llama.cpp has it. It refuses what the file would silently lose."""

    def __init__(self, config: Any) -> None:
        if config.model_type not in NAMES:
            raise unknown(f"the architecture {config.model_type}")
        self.name, self._config = NAMES[config.model_type], config
        self._is_gemma = self.name.startswith("gemma")
        self._rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        even_share = config.hidden_size // config.num_attention_heads
        self._head = int(getattr(config, "head_dim", None) or even_share)
        for what, holds in self._as_usual().items():
            if not holds:
                raise unknown(f"{config.model_type} with {what}")

    def _as_usual(self) -> dict[str, bool]:
        """Say of each thing that a config may change whether llama.cpp would follow it."""
        config, rope_type = self._config, self._rope["rope_type"]
        layers = range(1, config.num_hidden_layers + 1)
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        usual = "gelu_pytorch_tanh" if self._is_gemma else "silu"
        as_usual = {
            f"the activation {activation}": activation == usual,
            f"the rope_type {rope_type}": rope_type in ("default", "linear")
            or (rope_type, self.name) == ("llama3", "llama"),
            "a partial_rotary_factor": self._rope.get("partial_rotary_factor", 1) == 1,
            "bidirectional attention": not getattr(config, "use_bidirectional_attention", False),
        }
        if every := FULL_ATTENTION_EVERY.get(self.name):
            is_27b = len(layers) == LAYERS_OF_27B[self.name]
            scale = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
            kinds = ["sliding_attention" if n % every else "full_attention" for n in layers]
            as_usual["these layer_types"] = list(config.layer_types) == kinds
            as_usual["this query_pre_attn_scalar"] = config.query_pre_attn_scalar == scale
            caps = config.attn_logit_softcapping, config.final_logit_softcapping
            as_usual["these caps"] = all(caps) if self.name == "gemma2" else not caps[0]
        if self.name == "smollm3":
            rotated = [int(n % NO_ROPE_EVERY > 0) for n in layers]
            as_usual["these no_rope_layers"] = list(config.no_rope_layers)[: len(layers)] == rotated
        return as_usual

    def describe(self, writer: GGUFWriter) -> None:
        config, rope = self._config, self._rope
        context, window = config.max_position_embeddings, getattr(config, "sliding_window", None)
        if self.name in FULL_ATTENTION_EVERY:
            writer.add_sliding_window(config.sliding_window)
        elif window and getattr(config, "use_sliding_window", True):
            context = min(context, window)  # llama.cpp would let these models see beyond it.
        writer.add_context_length(context)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(self._head)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        if local := config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(local["rope_theta"])
        if self.name == "gemma2":
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if cap := getattr(config, "final_logit_softcapping", None):
            writer.add_final_logit_softcapping(cap)

    def converted(self, name: str, values: Tensor) -> Tensor:
        if self._is_gemma and name.endswith("norm.weight"):
            return values.float() + 1  # Gemma's norms multiply by one more than their weights.
        if self.name in INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            halves = values.unflatten(0, (-1, 2, self._head // 2))
            return torch.reshape(halves.transpose(1, 2), values.shape)
        return values

    def rope_factors(self) -> Tensor | None:
        """Return by how much Llama 3 slows each frequency, which the file holds as a tensor."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if self._rope["rope_type"] != "llama3":
            return None
        plain = self._rope["rope_theta"] ** (-torch.arange(0, self._head, 2) / self._head)
        factors: Tensor = plain / ROPE_INIT_FUNCTIONS["llama3"](self._config)[0]
        return factors
