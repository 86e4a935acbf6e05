"""LoRA: putting an adapter on a model, and reading one that training is to go on from."""

import json
import re
import warnings
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import nn

from cloud_agents.config import Lora, Settings
from cloud_agents.engine import files
from cloud_agents.engine.architecture import is_within
from cloud_agents.engine.kernels import ADAPTER
from cloud_agents.errors import ConfigError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENS = "trainable_token_indices"
# A saved adapter may have these besides our settings. They only say where it lies and how large.
PASSED_ON = (
    *("rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern"),
    *("exclude_modules", "target_parameters", "ensure_weight_tying", TOKENS),
)
REFUSED = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora")
_EMBEDDINGS = re.compile("embed|wte")
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|token_adapter|modules_to_save\.default)\b"
)


class Adapter(NamedTuple):
    """This is a saved adapter. `more` has those of its keys that are not among our settings."""

    folder: Path
    base: str
    revision: str | None
    lora: Lora
    more: dict[str, Any]

    def applied_to(self, config: Settings) -> Settings:
        """Return the settings with the adapter's own. Of the user's, only dropout may differ."""
        given = config.lora.model_dump(exclude_unset=True) if config.lora else {}
        wanted, own = self.lora.model_copy(update=given), self.lora.stated()
        for key, value in wanted.stated().items():
            is_everywhere = (key, value) == ("target_modules", "all-linear")
            if key != "dropout" and not is_everywhere and _plain(value) != _plain(own.get(key)):
                raise ConfigError(
                    f"lora.{key} is {value}, and the adapter {config.model_id} has {own.get(key)}. "
                    "Remove the setting, or name its merged model to train a new adapter on that."
                )
        lora = self.lora.model_copy(update={"dropout": wanted.dropout})
        return config.model_copy(update={"lora": lora})

    def adapts(self, path: str) -> bool:
        with safe_open(self.folder / WEIGHTS, "pt") as file:
            return any(is_within(plain_name(key), [path]) for key in file.keys())  # noqa: SIM118

    def require_trains(self, tokens: Mapping[int, str]) -> None:
        """Refuse tokens whose rows of the embeddings would stay as they were drawn."""
        own = self.more.get(TOKENS, [])
        trained = set(chain(*own.values()) if isinstance(own, dict) else own)
        if any(_EMBEDDINGS.search(name) for name in self.lora.modules_to_save or ()):
            return
        if untrained := [text for id, text in tokens.items() if id not in trained]:
            raise ConfigError(
                f"chat_template or special_tokens adds {', '.join(untrained)}, which the adapter "
                f"{self.folder} does not train. Name its merged model in model_id, with lora: true"
            )


def find_adapter(config: Settings) -> Adapter | None:
    """Return the adapter that `model_id` names, or None if it names a whole model."""
    folder = Path(config.model_id)
    if not folder.is_dir():
        folder = files.download_only(config.model_id, config.model_revision, "*config.json")
    if (folder / "config.json").exists() or not (folder / CONFIG).exists():
        return None
    if not Path(config.model_id).is_dir():
        folder = files.download_only(config.model_id, folder.name, WEIGHTS, "*token*", "*.jinja")
    if not (folder / WEIGHTS).exists():
        raise ConfigError(f"model_id: the adapter {config.model_id} has no {WEIGHTS}")
    try:
        return _adapter(folder.resolve(), json.loads((folder / CONFIG).read_bytes()))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ConfigError(f"model_id: cannot use {folder / CONFIG}: {cause}") from None


def adapter_sha256(folder: Path) -> str | None:
    return files.files_sha256([folder / WEIGHTS]) if (folder / WEIGHTS).exists() else None


def base_named_by(folder: Path) -> str:
    return str(json.loads((folder / CONFIG).read_bytes())["base_model_name_or_path"])


def _adapter(folder: Path, saved: dict[str, Any]) -> Adapter:
    start = saved.get("init_lora_weights", True)  # Some ways of starting change the base too.
    others = [key for key in REFUSED if saved.get(key)]
    if saved.get("bias", "none") != "none":
        others.append("bias")
    if start not in (True, False, "gaussian", "eva", "orthogonal"):
        others.append(start)
    if saved["peft_type"] != "LORA" or others:
        kind = ", ".join(others) or saved["peft_type"]
        raise ValueError(f"it has {kind}, and only plain LoRA can go on. Merge it first")
    base, targets = saved["base_model_name_or_path"], saved["target_modules"]
    if not base:
        raise ValueError("it names no base model. Write one in its base_model_name_or_path")
    lora = Lora(
        r=saved["r"],
        alpha=saved["lora_alpha"],
        dropout=saved.get("lora_dropout", 0.0),
        target_modules=sorted(targets) if isinstance(targets, list) else targets,
        modules_to_save=saved.get("modules_to_save"),
        use_rslora=saved.get("use_rslora", False),
    )
    more = {key: saved[key] for key in PASSED_ON if saved.get(key)} | {
        "ensure_weight_tying": bool(saved.get("ensure_weight_tying"))
    }
    return Adapter(folder, base, saved.get("revision"), lora, more)


def plain_name(name: str) -> str:
    """Return the name that a tensor has without PEFT's wrappers."""
    return _WRAPPERS.sub("", name)


def with_lora(model: Any, lora: dict[str, Any], left_out: list[str]) -> Any:
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer
    from transformers.pytorch_utils import Conv1D

    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    tied, saved = ends[0].weight is ends[1].weight, lora.get("modules_to_save", [])
    names = [next(name for name, each in model.named_modules() if each is end) for end in ends]
    are_saved = [name.endswith(tuple(saved)) for name in names]
    more: dict[str, Any] = {"ensure_weight_tying": tied and any(are_saved)} | {
        k: lora[k] for k in PASSED_ON if k in lora
    }
    if isinstance(ids := more.get(TOKENS), list):
        # PEFT gives a list only to the input's table. One that is trained whole needs none.
        tables = [name for name, is_saved in zip(names, are_saved, strict=True) if not is_saved]
        more[TOKENS] = (
            (None if any(are_saved) else ids) if tied else dict.fromkeys(tables, ids) or None
        )
    if left_out and not more.get("exclude_modules"):
        patterns = {re.sub(r"(?<=\.)\d+\b", r"\\d+", re.escape(path)) for path in left_out}
        more["exclude_modules"] = rf"({'|'.join(sorted(patterns))})(\..*)?"
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora["r"],
        lora_alpha=lora["alpha"],
        target_modules=lora["target_modules"],
        modules_to_save=(_in_full(model, saved, names, left_out) if left_out else saved) or None,
        use_rslora=lora.get("use_rslora", False),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **more,
    )
    with warnings.catch_warnings():  # The towers are gone here, but not from the base.
        warnings.filterwarnings("ignore", "You have passed exclude_modules")
        adapted = get_peft_model(model, config)
    _set_dropout(adapted, lora["dropout"])
    if missing := [
        name for name in saved if not any(n.endswith(name) for n, _ in model.named_modules())
    ]:
        raise ValueError(f"modules_to_save names {missing[0]}, which the model does not have")
    if tied and any(isinstance(model.get_submodule(name), LoraLayer) for name in names):
        raise ValueError(
            "its embeddings are tied, and merging an adapter into one would change the other. "
            "Take them out of target_modules."
        )
    return adapted


def _in_full(model: Any, saved: list[str], ends: list[str], left_out: list[str]) -> list[str]:
    """Spell out the names, which in the whole base could also mean a module of a tower."""
    paths = [path for path, _ in model.named_modules() if not is_within(path, left_out)]
    own = [name for name in saved if any(end.endswith(name) for end in ends)]  # PEFT ties by these.
    others = tuple(set(saved) - set(own))
    return own + [path for path in paths if path.endswith(others)]


def _set_dropout(model: Any, share: float) -> None:
    """Give dropout to the adapters of layers. PEFT refuses it beside any on fused experts."""
    config = model.peft_config[ADAPTER]
    config.lora_dropout = 0.0 if config.target_parameters else share
    for layer in model.modules() if share else ():
        if ADAPTER in getattr(layer, "lora_dropout", ()) and not hasattr(layer, "parameter_name"):
            layer.lora_dropout[ADAPTER] = nn.Dropout(share)


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, list) else value
