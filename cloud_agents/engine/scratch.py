"""The config of a model that is trained from scratch."""

import difflib
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cloud_agents.errors import ConfigError


def scratch_config(given: dict[str, Any], max_length: int, tokenizer: Any) -> PreTrainedConfig:
    values = dict(given)
    model_type = str(values.pop("model_type"))
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise _unknown("model_type", model_type, list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    kind = CONFIG_MAPPING[model_type]
    known = [*kind().to_dict(), *kind.attribute_map, "rope_theta", "rope_scaling", "head_dim"]
    for key in values.keys() - known:
        raise _unknown(f"key for {model_type}", key, known)
    defaults = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": max_length,
        **{f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos")},
        "pad_token_id": None,
    }
    merged = {
        kind.attribute_map.get(key, key): value
        for key, value in (*defaults.items(), *values.items())
        if key in known
    }
    try:
        return kind(**merged)
    except Exception as error:  # Configs check themselves with errors of several libraries.
        raise ConfigError(f"architecture: {' '.join(str(error).split())}") from None


def _unknown(what: str, name: str, known: list[str]) -> ConfigError:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    return ConfigError(f'architecture: "{name}" is not a known {what}.{hint}')
