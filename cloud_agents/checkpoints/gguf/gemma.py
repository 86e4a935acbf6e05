"""The text models of Gemma 1 to 4."""

from typing import Any

from torch import Tensor

from cloud_agents.checkpoints.gguf.family import (
    EXPERTS_IN,
    EXPERTS_OUT,
    FULL,
    SLIDING,
    Family,
    Metadata,
    plus_one,
)
from cloud_agents.engine.lazy import LazyTensor

_GEMMA_4_NAMES = {
    "layer_scalar": ("layer_output_scale.weight",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
    "experts.gate_up_proj": EXPERTS_IN,
    "experts.down_proj": EXPERTS_OUT,
}


class Gemma(Family):
    name = "gemma"
    activation = "gelu_pytorch_tanh"
    takes_own_head = False

    def followed(self) -> dict[str, bool]:
        # "vision" only lets the tokens of a picture see each other.
        both_ways = getattr(self.config, "use_bidirectional_attention", None)
        return super().followed() | {
            "bidirectional attention": both_ways in (None, False, "vision"),
            "an lm_head that is not tied": self.takes_own_head or self.config.tie_word_embeddings,
        }

    def converted(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return tensor.then(plus_one) if name.endswith("norm.weight") else tensor


class WindowedGemma(Gemma):
    """From Gemma 2 on, most layers have a sliding window, and llama.cpp follows it."""

    @property
    def context(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def local_rope(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters.get(SLIDING, {}))

    def followed(self) -> dict[str, bool]:
        rope_type = self.local_rope.get("rope_type", "default")
        local = {f"the rope_type {rope_type} in its sliding layers": rope_type == "default"}
        return super().followed() | local

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "sliding_window": self.config.sliding_window,
            "rope_freq_base_swa": self.local_rope.get("rope_theta"),
            "final_logit_softcapping": self.config.final_logit_softcapping or None,
        }


class Gemma2(WindowedGemma):
    name = "gemma2"
    # llama.cpp fixes these. It knows the 27B model, which scales its queries otherwise, by depth.
    full_attention_every, layers_of_27b = 2, 46

    def followed(self) -> dict[str, bool]:
        config, count = self.config, self.config.num_hidden_layers
        kinds = [SLIDING if n % self.full_attention_every else FULL for n in range(1, count + 1)]
        even_share = config.hidden_size // config.num_attention_heads
        scale = even_share if count == self.layers_of_27b else config.head_dim
        return super().followed() | {
            "these layer_types": list(config.layer_types) == kinds,
            "this query_pre_attn_scalar": config.query_pre_attn_scalar == scale,
            "these caps": self._has_usual_caps(),
        }

    def metadata(self) -> Metadata:
        cap = self.config.attn_logit_softcapping or None
        return super().metadata() | {"attn_logit_softcapping": cap}

    def _has_usual_caps(self) -> bool:
        return bool(self.config.attn_logit_softcapping and self.config.final_logit_softcapping)


class Gemma3(Gemma2):
    name = "gemma3"
    takes_own_head = True
    full_attention_every, layers_of_27b = 6, 62

    def ollama_metadata(self) -> dict[str, bool | float]:
        return {"rope.local.freq_base": self.local_rope["rope_theta"]}

    def _has_usual_caps(self) -> bool:
        return not self.config.attn_logit_softcapping


class Gemma4(WindowedGemma):
    """Its layers differ in size, may have inputs of their own, and may share keys and values."""

    name = "gemma4"
    rope_types = ("proportional",)
    takes_own_head = True
    renamed = _GEMMA_4_NAMES

    @property
    def head_size(self) -> int:
        return self._head_sizes(FULL)[0]

    @property
    def rotated_size(self) -> int:
        return self.head_size  # The tensor of factors stops the rotation of the rest.

    def followed(self) -> dict[str, bool]:
        config, own = self.config, self._own_cache_layers
        # llama.cpp shares the caches of the last two layers that have one, whatever their types.
        shares_rightly = list(config.layer_types[:own][-2:]) == [SLIDING, FULL]
        per_layer_tokens = getattr(config, "vocab_size_per_layer_input", None)
        return super().followed() | {
            "these layer_types": all(len(self._head_sizes(kind)) == 1 for kind in (FULL, SLIDING)),
            "this num_kv_shared_layers": shares_rightly or not config.num_kv_shared_layers,
            "a vocab_size_per_layer_input unlike its vocab_size": not self._per_layer_input
            or per_layer_tokens == config.vocab_size,
        }

    def metadata(self) -> Metadata:
        config, local_head = self.config, self._head_sizes(SLIDING)[0]
        widths = [
            config.intermediate_size * (2 if config.use_double_wide_mlp and is_sharing else 1)
            for is_sharing in (n >= self._own_cache_layers for n in range(config.num_hidden_layers))
        ]
        has_experts = getattr(config, "enable_moe_block", False)
        return super().metadata() | {
            "feed_forward_length": widths,
            "sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
            "key_length_swa": local_head,
            "value_length_swa": local_head,
            "rope_dimension_count_swa": local_head,
            "shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": self._per_layer_input,
            "expert_count": config.num_experts if has_experts else None,
            "expert_used_count": config.top_k_experts if has_experts else None,
            "expert_feed_forward_length": config.moe_intermediate_size if has_experts else None,
        }

    def key_value_heads(self) -> list[int]:
        return [layer.num_key_value_heads for layer in self.config.per_layer_config]

    def rope_tensors(self) -> dict[str, Tensor]:
        return self.rope_factors(FULL)

    def converted(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return tensor  # Its norms multiply by their weights as they are.

    @property
    def _own_cache_layers(self) -> int:
        return int(self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    @property
    def _per_layer_input(self) -> int:
        return getattr(self.config, "hidden_size_per_layer_input", 0) or 0

    def _head_sizes(self, kind: str) -> list[int]:
        layers = zip(self.config.layer_types, self.config.per_layer_config, strict=True)
        return sorted({layer.head_dim for own, layer in layers if own == kind})
