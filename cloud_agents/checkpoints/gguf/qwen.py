"""Qwen 2, Qwen 3 and the hybrid Qwen 3.5, the last two also with experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cloud_agents.checkpoints.gguf.family import (
    EXPERTS_IN,
    EXPERTS_OUT,
    FULL,
    Family,
    Metadata,
    decay_rate,
    plus_one,
    reshaped,
    transposed_rows,
)
from cloud_agents.engine.lazy import LazyTensor

_EXPERTS = {"mlp.experts.gate_up_proj": EXPERTS_IN, "mlp.experts.down_proj": EXPERTS_OUT}
_DELTA_NET: dict[str, tuple[str, ...]] = {"linear_attn.dt_bias": ("ssm_dt.bias",)}


class Qwen2(Family):
    name = "qwen2"


class Qwen3(Family):
    name = "qwen3"


class Qwen3Moe(Family):
    name = "qwen3moe"
    renamed = _EXPERTS

    def followed(self) -> dict[str, bool]:
        config = self.config
        return super().followed() | {
            "norm_topk_prob off": config.norm_topk_prob,
            "layers without experts": config.decoder_sparse_step == 1
            and not config.mlp_only_layers,
        }

    def metadata(self) -> Metadata:
        return super().metadata() | _experts(self.config)


class Qwen35(Family):
    """Most of its layers are gated delta nets, and every so many has attention."""

    name = "qwen35"
    rope_types = ("default",)
    takes_partial_rotation = True
    renamed = _DELTA_NET

    @property
    def _attention_every(self) -> int:
        return [*self.config.layer_types, FULL].index(FULL) + 1

    def followed(self) -> dict[str, bool]:
        config, every = self.config, self._attention_every
        attends = [kind == FULL for kind in config.layer_types]
        regular = [n % every == 0 for n in range(1, len(attends) + 1)]
        return super().followed() | {
            "these layer_types": attends == regular and 1 < every <= len(attends),
            "a linear_key_head_dim unlike its linear_value_head_dim": config.linear_key_head_dim
            == config.linear_value_head_dim,
        }

    def metadata(self) -> Metadata:
        config, pairs = self.config, self.rotated_size // 2
        return super().metadata() | {
            # Frequencies take turns among a picture's three axes. In text all three are the same.
            "rope_dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
            "full_attention_interval": self._attention_every,
            "ssm_conv_kernel": config.linear_conv_kernel_dim,
            "ssm_state_size": config.linear_key_head_dim,
            "ssm_group_count": config.linear_num_key_heads,
            "ssm_time_step_rank": config.linear_num_value_heads,
            "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def ollama_metadata(self) -> dict[str, bool | float]:
        return {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True}

    def converted(self, name: str, tensor: LazyTensor) -> LazyTensor:
        config = self.config
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim  # And the queries.
        match name.partition(".linear_attn.")[2].removesuffix(".weight"):
            case "in_proj_qkv":
                return tensor.then(partial(self._reordered, start=keys))
            case "conv1d":
                kernels = reshaped(tensor, tensor.shape[0], tensor.shape[-1])
                return kernels.then(partial(self._reordered, start=keys))
            case "in_proj_z" | "in_proj_a" | "in_proj_b" | "dt_bias":
                return tensor.then(self._reordered)
            case "A_log":
                return tensor.then(decay_rate).then(self._reordered)
            case "out_proj":
                return tensor.then(lambda values: self._reordered(values.T).T)
            case "" if name.endswith("norm.weight"):
                return tensor.then(plus_one)
        return tensor

    def _reordered(self, values: Tensor, start: int = 0) -> Tensor:
        """Reorder the value heads, whose rows begin at `start`.

        In transformers, neighbours share a key head. In llama.cpp, they take the key heads in turn.
        """
        keys = self.config.linear_num_key_heads
        sizes = 1, keys, self.config.linear_num_value_heads // keys, -1
        return torch.cat([values[:start], transposed_rows(values[start:], sizes)])


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    renamed = _DELTA_NET | _EXPERTS

    def metadata(self) -> Metadata:
        shared = {"expert_shared_feed_forward_length": self.config.shared_expert_intermediate_size}
        return super().metadata() | _experts(self.config) | shared

    def converted(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if ".shared_expert_gate." in name:
            return reshaped(tensor, self.config.hidden_size)
        return super().converted(name, tensor)


def _experts(config: Any) -> Metadata:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
