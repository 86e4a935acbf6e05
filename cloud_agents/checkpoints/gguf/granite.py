"""Granite 3, and Granite 4 with or without Mamba layers and experts."""

from typing import Any

from cloud_agents.checkpoints.gguf.family import (
    EXPERTS_IN,
    EXPERTS_OUT,
    Family,
    Metadata,
    decay_rate,
    reshaped,
)
from cloud_agents.engine.lazy import LazyTensor

_NO_LIMIT = (0.0, float("inf"))
_MULTIPLIERS = {
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite(Family):
    name = "granite"
    rotates_neighbours = takes_biases = True

    def followed(self) -> dict[str, bool]:
        """llama.cpp takes a multiplier of 0 for none."""
        zeros = {f"{own} 0": bool(getattr(self.config, own)) for own in _MULTIPLIERS.values()}
        return super().followed() | zeros

    def metadata(self) -> Metadata:
        scales = {theirs: getattr(self.config, own) for theirs, own in _MULTIPLIERS.items()}
        return super().metadata() | scales


class Granite4(Granite):
    """llama.cpp has three architectures for it. Without experts, the shared MLP is the only one."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._attends = [kind in ("attention", "full_attention") for kind in config.layer_types]
        self._has_mamba, self._has_experts = not all(self._attends), config.num_local_experts > 0
        without_mamba = "granitemoe" if self._has_experts else "granite"
        self.name = "granitehybrid" if self._has_mamba else without_mamba
        shared = "_shexp" if self._has_experts else ""
        self.renamed = {
            "shared_mlp.input_linear.weight": (
                f"ffn_gate{shared}.weight",
                f"ffn_up{shared}.weight",
            ),
            "shared_mlp.output_linear.weight": (f"ffn_down{shared}.weight",),
            "block_sparse_moe.router.weight": ("ffn_gate_inp.weight",),
            "block_sparse_moe.experts.gate_up_proj": EXPERTS_IN,
            "block_sparse_moe.experts.down_proj": EXPERTS_OUT,
            "mamba.dt_bias": ("ssm_dt.bias",),
        }

    def followed(self) -> dict[str, bool]:
        config = self.config
        if not self._has_mamba:
            return super().followed()
        inner = config.mamba_expand * config.hidden_size
        return super().followed() | {
            "Mamba layers alone": any(self._attends),
            f"mamba_expand {config.mamba_expand}": config.mamba_expand == 2,
            "this mamba_d_state": inner % config.mamba_d_state == 0,
            "mamba_proj_bias": not config.mamba_proj_bias,
            "mamba_conv_bias off": config.mamba_conv_bias,
            "a time_step_limit": tuple(config.time_step_limit or _NO_LIMIT) == _NO_LIMIT,
        }

    def metadata(self) -> Metadata:
        config = self.config
        experts = {
            "expert_count": config.num_local_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_shared_feed_forward_length": config.shared_intermediate_size,
        }
        dense = {"feed_forward_length": config.shared_intermediate_size}
        mamba = {
            "ssm_conv_kernel": config.mamba_d_conv,
            "ssm_state_size": config.mamba_d_state,
            "ssm_group_count": config.mamba_n_groups,
            "ssm_time_step_rank": config.mamba_n_heads,
            "ssm_inner_size": config.mamba_expand * config.hidden_size,
        }
        return (
            super().metadata()
            | (experts if self._has_experts else dense)
            | (mamba if self._has_mamba else {})
            # For Granite, llama.cpp reads this as whether to rotate at all.
            | {"rope_scaling_finetuned": config.position_embedding_type == "rope"}
        )

    def key_value_heads(self) -> int | list[int]:
        """llama.cpp takes a layer without any for a Mamba layer."""
        heads = int(self.config.num_key_value_heads)
        return [heads if each else 0 for each in self._attends] if self._has_mamba else heads

    def converted(self, name: str, tensor: LazyTensor) -> LazyTensor:
        rows, groups = tensor.shape[0], self.config.mamba_n_groups
        match name.partition(".mamba.")[2]:
            case "A_log":
                return reshaped(tensor.then(decay_rate), rows, 1)
            case "D":
                return reshaped(tensor, rows, 1)
            case "conv1d.weight":
                return reshaped(tensor, rows, tensor.shape[-1])
            case "norm.weight":
                return reshaped(tensor, groups, rows // groups)
        return super().converted(name, tensor)
