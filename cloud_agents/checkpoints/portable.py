"""Spelling a folder's settings as transformers 4 reads them too, which many serving tools pin."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

Json = dict[str, Any]

TOKENIZER = "tokenizer_config.json"
GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
# A named class reads these, and transformers 5 does not save them.
OF_THE_CLASS = ("tokenizer_class", "add_bos_token", "add_eos_token")


def save_config(config: Any, folder: Path) -> None:
    def read() -> Json:
        return dict(type(config).from_pretrained(folder).to_dict())

    config.save_pretrained(folder)
    before = read()
    _change_if(folder / "config.json", _model, lambda: _includes(read(), before))


def save_tokenizer(tokenizer: Any, folder: Path, base: Path | None) -> None:
    """Save it. Where it is the base's `tokenizer.json` as it was, it keeps the base's class.

    Other programs go by that name: llama.cpp's converter tells Phi-4 from Phi-3 by it.
    """

    def is_the_same() -> bool:
        read: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return bool(read.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str())

    tokenizer.save_pretrained(folder)
    if not tokenizer.is_fast:
        return
    _change_if(folder / TOKENIZER, _tokenizer, lambda: True)
    if type(tokenizer) is PreTrainedTokenizerFast and base and (base / TOKENIZER).exists():
        theirs = json.loads((base / TOKENIZER).read_bytes())
        named = {key: theirs[key] for key in OF_THE_CLASS if key in theirs}
        if named.get("tokenizer_class", GENERIC[0]) not in GENERIC:
            _change_if(folder / TOKENIZER, lambda own: own | named, is_the_same)


def _change_if(path: Path, change: Callable[[Json], Json], is_right: Callable[[], bool]) -> None:
    """Change a file, and put it back unless this transformers still reads it right."""
    before = path.read_bytes()
    text = json.dumps(change(json.loads(before)), indent=2, ensure_ascii=False)
    path.write_text(f"{text}\n", "utf-8")
    # Each model checks itself with errors and warnings of its own choice.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if is_right():
            return
    path.write_bytes(before)


def _includes(found: Any, wanted: Any) -> bool:
    if isinstance(found, dict) and isinstance(wanted, dict):
        return all(key in found and _includes(found[key], each) for key, each in wanted.items())
    return bool(found == wanted)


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
            "rope_local_base_freq": (by_layer.get("sliding_attention") or {}).get("rope_theta"),
            "rope_scaling": None if rope.get("rope_type", "default") == "default" else rope,
        }
    older |= _of_the_type(config, rope)
    return config | {key: value for key, value in older.items() if value is not None}


def _of_the_type(config: Json, rope: Json) -> Json:
    """Return what version 4 spells otherwise for this type alone. It fails to load without it."""
    match config.get("model_type"):
        case "phi3" if rope.get("rope_type") == "longrope":
            factors = {key: rope[key] for key in ("short_factor", "long_factor")}
            return {"rope_scaling": {"type": "longrope", **factors}}
        case "qwen3_moe":
            return {"num_experts": config.get("num_local_experts")}
        case "granitemoehybrid":
            older = {"linear_attention": "mamba", "full_attention": "attention"}
            return {"layer_types": [older.get(kind, kind) for kind in config["layer_types"]]}
    return {}


def _tokenizer(config: Json) -> Json:
    """Have both versions take `tokenizer.json` as it is. A model's own class would rebuild it."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if "auto_map" not in config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]
    return config
