"""The models that we write as GGUF, and why any other is refused.

This needs neither weights nor the gguf package.
"""

from typing import Any

from cloud_agents.checkpoints.gguf import gemma, granite, llama, qwen
from cloud_agents.checkpoints.gguf.family import Family
from cloud_agents.checkpoints.gguf.pre_tokenizer import PreTokenizer
from cloud_agents.errors import ConfigError

# The keys are the `model_type` of a text model, which may be a part of a multimodal one.
FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "mistral": llama.Llama,
    "smollm3": llama.SmolLM3,
    "ministral3": llama.Ministral3,
    "phi3": llama.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_5_text": qwen.Qwen35,
    "qwen3_5_moe_text": qwen.Qwen35Moe,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma.Gemma4,
    "gemma4_unified_text": gemma.Gemma4,
    "granite": granite.Granite,
    "granitemoehybrid": granite.Granite4,
}


def gguf_refusal(config: Any, tokenizer: Any) -> str | None:
    """Say in a sentence why `--gguf` would refuse this model, or return None.

    `config` is the whole model's, and `tokenizer` has the run's chat template.
    """
    what = _unknown_model(config.get_text_config()) or _unknown_tokenizer(tokenizer)
    return what and f"--gguf does not know {what}."


def family_of(config: Any, tokenizer: Any) -> Family:
    """Return the model's family. Refuse what llama.cpp would silently compute otherwise."""
    if reason := gguf_refusal(config, tokenizer):
        raise refused(reason)
    text = config.get_text_config()
    return FAMILIES[text.model_type](text)


def refused(reason: str) -> ConfigError:
    return ConfigError(
        f"{reason} It writes Llama, Mistral, SmolLM, Phi-4, Qwen, Gemma and Granite.\n"
        "Export without --gguf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
    )


def _unknown_tokenizer(tokenizer: Any) -> str | None:
    if not tokenizer.is_fast:
        return "this tokenizer: it has no tokenizer.json"
    return PreTokenizer(tokenizer).unknown()


def _unknown_model(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"the architecture {config.model_type}"
    followed = FAMILIES[config.model_type](config).followed()
    lost = [what for what, holds in followed.items() if not holds]
    return f"{config.model_type} with {' and '.join(lost)}" if lost else None
