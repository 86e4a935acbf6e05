"""Llama and its near relatives: Mistral, SmolLM 3, Ministral 3 and Phi-4."""

import torch
from torch import Tensor

from cloud_agents.checkpoints.gguf.family import Family, Metadata

ORIGINAL_CONTEXT = "original_max_position_embeddings"


class Llama(Family):
    rope_types = ("default", "linear", "llama3")
    rotates_neighbours = takes_biases = True

    def rope_tensors(self) -> dict[str, Tensor]:
        return self.rope_factors() if self.rope["rope_type"] == "llama3" else {}


class SmolLM3(Family):
    name = "smollm3"
    rotates_neighbours = True
    no_rope_every = 4  # llama.cpp fixes this.

    def followed(self) -> dict[str, bool]:
        count = self.config.num_hidden_layers
        rotated = [int(n % self.no_rope_every > 0) for n in range(1, count + 1)]
        own = list(self.config.no_rope_layers)[:count]
        return super().followed() | {"these no_rope_layers": own == rotated}


class Ministral3(Family):
    """It has YaRN, and scales its queries up with their position."""

    name = "mistral3"
    rope_types = ("yarn",)
    rotates_neighbours = True

    def followed(self) -> dict[str, bool]:
        is_yarn = self.rope["rope_type"] == "yarn"
        return super().followed() | {
            "YaRN that scales the attention": not is_yarn or _attention_factor(self) == 1,
            "YaRN without truncate": self.rope.get("truncate", True),
        }

    def metadata(self) -> Metadata:
        rope = self.rope
        factor = rope["factor"] or self.config.max_position_embeddings / rope[ORIGINAL_CONTEXT]
        return super().metadata() | {
            "rope_scaling_type": "yarn",
            "rope_scaling_factor": factor,
            "rope_scaling_orig_ctx_len": rope[ORIGINAL_CONTEXT],
            "rope_scaling_yarn_beta_fast": rope.get("beta_fast") or 32,
            "rope_scaling_yarn_beta_slow": rope.get("beta_slow") or 1,
            "rope_scaling_yarn_log_mul": 1,  # This cancels YaRN's own scaling of the attention.
            "attn_temperature_scale": rope["llama_4_scaling_beta"],
        }

    def ollama_metadata(self) -> dict[str, bool | float]:
        own = self.metadata()
        return {
            "rope.scaling.beta_fast": own["rope_scaling_yarn_beta_fast"],
            "rope.scaling.beta_slow": own["rope_scaling_yarn_beta_slow"],
            "rope.scaling.mscale": 1,
            "rope.scaling.mscale_all_dim": 1,
            "rope.scaling_beta": own["attn_temperature_scale"],
        }


class Phi3(Family):
    """Phi-4 has this type, and Phi-4-mini has LongRoPE too."""

    name = "phi3"
    rope_types = ("default", "longrope")
    takes_partial_rotation = True

    @property
    def context(self) -> int:
        """Return no more than the context of LongRoPE's short factors.

        transformers takes the long ones for a long text. llama.cpp takes them for every text
        once its context is long, and the file's context is its default.
        """
        is_long = self.rope["rope_type"] == "longrope"
        return min(super().context, self.rope[ORIGINAL_CONTEXT]) if is_long else super().context

    def followed(self) -> dict[str, bool]:
        width = self.head_size * self.config.num_attention_heads
        return super().followed() | {"this head_dim": width == self.config.hidden_size}

    def metadata(self) -> Metadata:
        if self.rope["rope_type"] != "longrope":
            return super().metadata()
        return super().metadata() | {
            "rope_scaling_orig_ctx_len": self.rope[ORIGINAL_CONTEXT],
            "rope_scaling_attn_factors": _attention_factor(self),
        }

    def rope_tensors(self) -> dict[str, Tensor]:
        return {
            f"rope_factors_{kind}.weight": torch.tensor(self.rope[f"{kind}_factor"]).float()
            for kind in ("long", "short")
            if self.rope["rope_type"] == "longrope"
        }


def _attention_factor(family: Family) -> float:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return float(ROPE_INIT_FUNCTIONS[family.rope["rope_type"]](family.config)[1])
