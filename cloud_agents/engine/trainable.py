"""Refusing a model that cannot be trained. All of this is known before its weights are fetched."""

import shlex
from typing import Any

from cloud_agents.config import Settings
from cloud_agents.engine import nf4
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Quantization

# transformers can turn these back into plain weights with no further library.
DEQUANTISED_BY = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
DEQUANTISE = (
    "import sys, transformers as t; _, name, to = sys.argv; "
    "kind = getattr(t, t.AutoConfig.from_pretrained(name).architectures[0]); "
    "model = kind.from_pretrained(name, quantization_config=t.{}(dequantize=True)); "
    "model.save_pretrained(to, save_original_format=False); "
    "t.AutoTokenizer.from_pretrained(name).save_pretrained(to)"
)


def quantization_of(config: Settings, stored: dict[str, Any] | None) -> Quantization:
    """Return how the base is held, which is NF4 also where its files are. Refuse what cannot be."""
    if stored and not nf4.is_nf4(stored):
        raise _quantised_otherwise(config.model_id, str(stored.get("quant_method")))
    if not stored and config.quantization == "none":
        return "none"
    if not config.lora:
        raise ConfigError(
            "a base in NF4 is frozen, so only an adapter can be trained. Set lora: true"
        )
    if config.agent_parallel in ("fsdp", "pipeline"):
        raise ConfigError("a base in NF4 cannot be split over devices. Set agent_parallel: ddp")
    nf4.require_library()
    return "nf4"


def _quantised_otherwise(model_id: str, method: str) -> ConfigError:
    cause = f"model_id: {model_id} is quantised with {method}, and only NF4 can be trained over."
    if method not in DEQUANTISED_BY:
        return ConfigError(f"{cause} Name the original model, or a copy of it in NF4.")
    words = ["python", "-c", DEQUANTISE.format(DEQUANTISED_BY[method]), model_id, "bf16-copy"]
    return ConfigError(
        f"{cause} Name a copy of it in bf16. "
        f"This makes one, given 2 bytes of memory for each weight:\n{shlex.join(words)}"
    )


def require_trainable(model: Any, config: Settings) -> None:
    pass
