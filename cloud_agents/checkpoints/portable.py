"""Spelling a folder's settings as transformers 4 reads them too, which many serving tools pin."""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def make_portable(folder: Path) -> None:
    for name, change in {"config.json": _model, "tokenizer_config.json": _tokenizer}.items():
        if (path := folder / name).exists():
            changed = change(json.loads(path.read_bytes()))
            path.write_text(json.dumps(changed, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _model(config: Json) -> Json:
    """Repeat `rope_parameters` under its older names. Version 4 would take its defaults instead."""
    config = {
        k: _model(v) if k.endswith("_config") and isinstance(v, dict) else v
        for k, v in config.items()
    }
    by_layer = config.get("rope_parameters") or {}
    rope: Json = dict(by_layer.get("full_attention") or by_layer)
    older = {"torch_dtype": config.get("dtype")}
    if "rope_theta" in rope:
        is_neox = config.get("model_type") == "gpt_neox"
        theta, share = rope.pop("rope_theta"), rope.pop("partial_rotary_factor", None)
        older |= {
            "rotary_emb_base" if is_neox else "rope_theta": theta,
            "rotary_pct" if is_neox else "partial_rotary_factor": share,
            "rope_local_base_freq": by_layer.get("sliding_attention", {}).get("rope_theta"),
            "rope_scaling": None if rope.get("rope_type", "default") == "default" else rope,
        }
    return config | {key: value for key, value in older.items() if value is not None}


def _tokenizer(config: Json) -> Json:
    """Have both versions take `tokenizer.json` as it is. A model's own class would rebuild it."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if "auto_map" not in config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]
    return config
